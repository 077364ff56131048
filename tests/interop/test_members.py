"""Optax members that need more than a gradient, and reading their state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close, assert_same_bits

START = {"w": jnp.array([[1.0, -2.0], [0.5, 3.0]]), "b": jnp.array([0.5, -1.0])}
BATCH = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)


def loss(params, x):
    return jnp.mean(jnp.cosh(0.3 * (x @ params["w"] + params["b"] - 1)))


def under_optax(tx, function, params, extra=lambda value, grads: {}):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(function)(params)
        updates, state = tx.update(grads, state, params, **extra(value, grads))
        return optax.apply_updates(params, updates), state

    return step(*step(*step(params, tx.init(params))))


def under_fnopt(opt, **options):
    step, params, state = fnopt.train_step(loss, opt, **options), START, opt.init(START)
    for _ in range(3):
        params, state, _ = step(params, state, BATCH)
    return params, state


@pytest.mark.parametrize("rowwise", [False, True])
def test_a_members_state_is_optaxs(rowwise):
    tx = optax.adam(optax.linear_schedule(0.1, 0, 5))
    opt = fnopt.from_optax(tx, rowwise)
    assert_close(opt.optax_state(*under_fnopt(opt)), under_optax(tx, lambda p: loss(p, BATCH), START)[1])


def test_one_of_several_members_is_chosen_by_name():
    opt = fnopt.by_path({"w": optax.adam(0.1), "b": optax.sgd(0.1, 0.9)})
    with pytest.raises(ValueError, match="stage="):
        opt.optax_state(START, opt.init(START))
    assert_same_bits(opt.optax_state(START, opt.init(START), "optax[b]")[0].trace, {"w": None, "b": jnp.zeros(2)})


def test_a_schedule_free_run_is_evaluated_at_its_average():
    tx = optax.contrib.schedule_free_adamw(0.1)
    params, state = under_optax(tx, lambda w: loss(START | w, BATCH), {"w": START["w"]})
    opt = fnopt.freeze(fnopt.chain(optax.clip(9.0), tx), "b")
    assert_close(opt.averaged(*under_fnopt(opt)), START | optax.contrib.schedule_free_eval_params(state, params))
