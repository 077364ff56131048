"""`loss_scale`, on gradients that float16 cannot hold without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from tests.optim.helpers import assert_same_bits, run

IDS, TINY = np.array([[3, 3], [7, 3]]), 2.0**-30


def loss_fn(params, ids, factor):
    rows = params["table"][ids].astype(jnp.float16) * params["gain"].astype(jnp.float16)
    return rows.astype(jnp.float32).sum() * factor


def start(dtype=jnp.float32, rows=100):
    return {"table": jnp.ones((rows, 8), dtype), "gain": jnp.ones((), dtype)}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_gradients_that_would_underflow_come_back_unscaled_in_float32(dtype):
    opt, params = fnopt.loss_scale(fnopt.sgd(1.0)), start(dtype)
    assert not jax.grad(loss_fn)(params, IDS, TINY)["table"].any()
    loss, grads = opt.value_and_grad(loss_fn, sparse="table")(params, opt.init(params), IDS, TINY)
    assert loss == 32 * TINY == grads["gain"] and grads["table"].dtype == grads["gain"].dtype == jnp.float32
    np.testing.assert_array_equal(grads["table"].to_dense()[:, 0], TINY * np.bincount(IDS.ravel(), minlength=100))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_overflow_changes_only_the_scale_and_stages_see_true_gradients(microbatches):
    opt = fnopt.loss_scale(fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.adam(0.1)))
    step = fnopt.train_step(loss_fn, opt, donate=False, microbatches=microbatches)
    before = opt.init(start())
    params, state, loss = step(start(), before, IDS, factor=4.0)
    assert_same_bits(
        (params, state._replace(stages=state.stages | {"loss_scale": before.stages["loss_scale"]})), (start(), before)
    )
    assert (loss, opt.info(state)["loss_scale/scale"]) == (128 / microbatches, 2**14)
    opt.check(state)

    info = opt.info(step(params, state, IDS, factor=TINY)[1])
    assert info["clip_by_global_norm/norm"] / TINY == pytest.approx(np.sqrt(32**2 + 8 * 10) / microbatches)
    assert (info["step"], info["loss_scale/skips"]) == (1, 1)


def test_the_scale_grows_after_an_unbroken_run_and_an_overflow_at_its_floor_is_a_fault():
    opt = fnopt.loss_scale(fnopt.sgd(1.0), initial=4, growth_interval=2)
    values = np.float32([1, 1, 1, np.inf, 1, 1, np.nan, np.inf, np.inf, np.inf])
    grads = jax.vmap(lambda x: fnopt.Rows([0, -1], jnp.array([x, np.nan]), 3))(values)
    params, state, infos = run(opt, jnp.zeros(3), grads, watch=lambda params, state: opt.info(state))
    assert infos["loss_scale/scale"].tolist() == [4, 8, 8, 4, 4, 8, 4, 2, 1, 1]
    assert params.tolist() == [-5, 0, 0]
    with pytest.raises(FloatingPointError, match="on 1 step"):
        opt.check(state)


def test_a_step_has_no_table_sized_temporary():
    opt, params = fnopt.loss_scale(fnopt.adam(0.1)), start(jnp.float16, 200_000)
    compiled = fnopt.train_step(loss_fn, opt).lower(params, opt.init(params), IDS, 1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["table"].nbytes / 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda sgd: fnopt.by_path({"table": fnopt.loss_scale(sgd), "*": sgd}), "'gain' is outside 'loss_scale'"),
        (lambda sgd: fnopt.loss_scale(fnopt.loss_scale(sgd, name="inner")), "in one loss_scale"),
        (lambda sgd: fnopt.loss_scale(sgd, initial=0), "initial to be above 0"),
        (lambda sgd: fnopt.loss_scale(sgd, initial=np.inf), "initial to be at least 0 and below"),
        (lambda sgd: fnopt.loss_scale(sgd, growth_interval=0), "growth_interval to be a whole number"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(fnopt.sgd(0.1)).init(start())
