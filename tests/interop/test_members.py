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


def only_w(params):
    return loss(START | params, BATCH)


def for_a_line_search(value, grads):
    return {"value": value, "grad": grads, "value_fn": only_w}


SAM = optax.contrib.sam(optax.adam(0.1), optax.chain(optax.contrib.normalize(), optax.sgd(0.5)), opaque_mode=True)
BACKTRACKING = optax.chain(optax.clip(0.1), optax.sgd(30.0), optax.scale_by_backtracking_linesearch(9, store_grad=True))
ASKING = {
    "lbfgs": (optax.lbfgs(), for_a_line_search, {}),
    "backtracking": (BACKTRACKING, for_a_line_search, {"microbatches": 2}),
    "sam": (SAM, lambda *_: {"grad_fn": lambda params, _: jax.grad(only_w)(params)}, {"microbatches": 2}),
    "sophia": (optax.contrib.sophia(0.1, update_interval=1), lambda *_: {"obj_fn": only_w}, {}),
}


@pytest.mark.parametrize("name", ASKING)
def test_a_member_gets_the_loss_that_it_asks_for_beside_a_frozen_leaf(name):
    tx, extra, options = ASKING[name]
    expected = under_optax(tx, only_w, {"w": START["w"]}, extra)[0]
    assert_close(under_fnopt(fnopt.loss_scale(fnopt.freeze(tx, "b")), **options)[0], START | expected, 1e-4)


def test_update_takes_the_gradient_and_the_loss_of_the_whole_tree():
    opt, function = fnopt.freeze(optax.lbfgs(), "b"), jax.tree_util.Partial(loss, x=BATCH)
    params, state = START, opt.init(START)
    for _ in range(3):
        value, grads = jax.value_and_grad(function)(params)
        params, state = opt.update(params, grads, state, value=value, grad=grads, value_fn=function)
    assert_close(params, START | under_optax(optax.lbfgs(), only_w, {"w": START["w"]}, for_a_line_search)[0], 1e-4)


def test_sam_reads_a_lagging_table_up_to_date():
    def run(rows):
        params = {"table": jnp.ones((rows, 8)), "w": jnp.arange(8.0)}
        opt = fnopt.by_path({"table": fnopt.exact(fnopt.adamw(0.1, weight_decay=1.0), lag=True), "w": SAM})
        step, state = fnopt.train_step(lambda p, i: jnp.sin(p["table"][i] * p["w"]).sum(), opt), opt.init(params)
        for row in range(3):
            params, state, _ = step(params, state, np.array([row + 3]))
        return params["w"]

    assert_close(run(8192), run(8))


def test_under_accumulate_the_limit_is_named():
    with pytest.raises(TypeError, match="microbatches"):
        under_fnopt(fnopt.accumulate(optax.lbfgs(), 2))
