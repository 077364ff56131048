"""`train_step(return_grads=)`, against `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from tests.optim.helpers import assert_close

IDS, OFFSETS = np.array([1, 1, 4, 2]), jnp.zeros(2)


def model():
    return {"points": {"means": jnp.arange(12.0).reshape(6, 2)}, "gain": jnp.array(0.5), "fixed": jnp.ones(2)}


def loss(params, ids, offsets):
    return jnp.sin(params["gain"] * (params["points"]["means"][ids] + offsets) + params["fixed"]).mean(), ids.max()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_gradients_come_back_unscaled_and_unclipped_and_the_step_is_the_same(microbatches):
    opt = fnopt.loss_scale(fnopt.freeze(fnopt.chain(fnopt.clip_by_global_norm(0.01), fnopt.adam(0.1)), "fixed"))
    step = fnopt.train_step(loss, opt, has_aux=True, microbatches=microbatches, return_grads=("*means", 2))
    params, _, ((value, _), (chosen, of_offsets)) = step(model(), opt.init(model()), IDS, OFFSETS)
    expected = jax.grad(loss, (0, 2), has_aux=True)(model(), IDS, OFFSETS)[0]
    assert isinstance(chosen["points/means"], fnopt.Rows)
    assert_close((fnopt.to_dense(chosen), of_offsets), ({"points/means": expected[0]["points"]["means"]}, expected[1]))
    plain, _, (same, _) = fnopt.train_step(loss, opt, has_aux=True)(model(), opt.init(model()), IDS, OFFSETS)
    assert_close((params, value), (plain, same))


def test_position_zero_is_the_tree_of_parameters():
    opt = fnopt.sgd(0.1)
    grads = fnopt.train_step(loss, opt, has_aux=True, return_grads=0)(model(), opt.init(model()), IDS, OFFSETS)[2][1]
    assert_close(fnopt.to_dense(grads), jax.grad(loss, has_aux=True)(model(), IDS, OFFSETS)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_grads": True}, "a pattern"),
        ({"return_grads": 1, "carry": True}, "not the carry"),
        ({"return_grads": "mean"}, "nearest paths"),
        ({"return_grads": 1}, "no floating-point array"),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(options, message):
    opt = fnopt.sgd(0.1)
    with pytest.raises(ValueError, match=message):
        fnopt.train_step(loss, opt, has_aux=True, **options)(model(), opt.init(model()), IDS, OFFSETS)
