"""`flush`, against an optimizer that is given the mean itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt

from .helpers import assert_close, assert_same_bits


@pytest.mark.parametrize("max_ids", [None, {"w": 1}])
def test_the_last_calls_move_their_rows(max_ids):
    opt, params = fnopt.accumulate(fnopt.sgd(0.1), 4, max_ids), {"w": jnp.zeros(8)}
    step, state = fnopt.train_step(lambda p, i: p["w"][i].sum(), opt), opt.init(params)
    for row in range(6):
        params, state, _ = step(params, state, np.array([row]))
    params, state = opt.flush(params, state)
    assert_close(params["w"], np.array([-0.025] * 4 + [-0.05] * 2 + [0] * 2), 1e-8)
    assert (opt.info(state)["step"], opt.info(state)["accumulate/calls"]) == (2, 0)
    assert_same_bits(opt.flush(params, state), (params, state))


def test_without_accumulate_nothing_changes():
    opt, params = fnopt.adam(0.1), jnp.ones(2)
    assert_same_bits(opt.flush(params, opt.init(params)), (params, opt.init(params)))


INNER = {
    "lazy": lambda: fnopt.chain(fnopt.clip_by_global_norm(0.5), fnopt.adamw(0.1, weight_decay=0.5)),
    "exact": lambda: fnopt.skip_nonfinite(fnopt.exact(fnopt.sgd(0.1, momentum=0.9))),
    "plateau": lambda: fnopt.from_optax(optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())),
}


@pytest.mark.parametrize("name", INNER)
def test_a_flush_is_a_step_on_the_mean(name):
    """The stack's rows that no call names must not move under a lazy rule."""
    inner, key = INNER[name](), jax.random.key(0)
    shapes = {"table": (8192, 8), "small": (6, 8), "stack": (2, 5, 8), "bias": (8,), "gain": ()}
    start = {path: jax.random.normal(key, shape) for path, shape in shapes.items()}
    options = {"donate": False} | ({"dense": "*"} if name == "plateau" else {})

    def loss(p, ids):
        rows = p["table"][ids] + p["small"][ids % 6] + p["stack"][ids % 2, ids % 5] + p["bias"]
        return jnp.sin(rows * p["gain"]).mean()

    opt = fnopt.accumulate(inner, 3, None if name == "plateau" else {"table": 2})
    step, whole = fnopt.train_step(loss, opt, **options), fnopt.train_step(loss, inner, **options)
    (params, state), (expected, reference) = (start, opt.init(start)), (start, inner.init(start))
    for epoch in np.array([[[1, 2], [2, 700]], [[3, 3], [4, 8000]]]):
        for ids in epoch:
            params, state, _ = step(params, state, ids)
        params, state = opt.flush(params, state)
        expected, reference, _ = whole(expected, reference, epoch.ravel())
    assert_close(params, expected)
    assert_close({label: state.stages[label] for label in reference.stages}, reference.stages)
