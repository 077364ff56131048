"""16-bit parameters and slots, and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from tests.optim.helpers import assert_close, assert_same_bits, batches, run, stacked_rows


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_updates_survive_unless_rounding_is_nearest(dtype):
    opt = fnopt.by_path({"nearest": fnopt.sgd(1.0, rounding="nearest"), "*": fnopt.sgd(1.0)})
    start = {name: np.ones(1000, dtype) for name in ("nearest", "a", "b")} | {"table": np.ones((8, 1000), dtype)}
    small = np.full((1000, 1000), 1e-4, np.float32)
    w, *_ = run(opt, start, dict.fromkeys(start, small) | {"table": stacked_rows([[3]] * 1000, small[:, None], 8)})
    assert (w["nearest"] == 1).all()
    assert_close([x.astype(float).mean() for x in (w["a"], w["b"], w["table"][3])], [0.9] * 3, 3e-3)
    assert abs(np.corrcoef(w["a"].astype(float), w["b"].astype(float))[0, 1]) < 0.15
    assert (np.delete(w["table"], 3, 0) == 1).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_picks_a_neighbour_without_bias(dtype):
    targets = np.float32([0.1, -0.1, 1 - 1e-5, 1 + 1e-5, -333.3, 3e-8, -1e-6, 0.5])
    opt, w = fnopt.sgd(1.0), np.zeros((len(targets), 20_000), dtype)
    w = np.asarray(opt.update(w, np.broadcast_to(-targets[:, None], w.shape), opt.init(w))[0])
    for row, target in zip(w, targets):
        low, high = row.min(), row.max()
        assert float(low) <= target <= float(high) <= float(np.nextafter(low, dtype(np.inf)))
        assert abs(row.astype(float).mean() - target) <= 0.015 * (float(high) - float(low))


def test_the_bits_follow_from_the_state_however_the_rows_are_batched():
    opt, start = fnopt.sgd(0.01, momentum=0.5, slot_dtype=jnp.bfloat16), np.ones((60, 3), jnp.bfloat16)
    ids, values = batches(60, 7)
    padded = np.pad(ids, ((0, 0), (0, 30)), constant_values=-1), np.pad(values, ((0, 0), (0, 30), (0, 0)))
    whole = run(opt, start, stacked_rows(ids, values, 60))
    w, state, _ = run(opt, start, stacked_rows(ids[:3], values[:3], 60))
    assert_same_bits(run(opt, w, stacked_rows(padded[0][3:], padded[1][3:], 60), state), whole)


def test_16_bit_slots_follow_a_slow_decay():
    """Rounded to nearest, a bfloat16 `nu` would stall at about a quarter."""
    opt, w = fnopt.adam(1e-3, slot_dtype=jnp.bfloat16), np.zeros(200, np.float32)
    w, state, _ = run(opt, w, np.ones((2000, 200), np.float32))
    nu = state.slots["adam"][""]["nu"]
    assert (w.dtype, nu.dtype) == (np.float32, jnp.bfloat16)
    assert_close((nu.astype(float).mean(), w.mean()), (1 - 0.999**2000, -2), 0.02)


def test_repeated_16_bit_gradients_are_summed_in_float32():
    opt, w = fnopt.sgd(1.0), np.zeros(40_000, jnp.bfloat16)
    grad = fnopt.Rows(np.ones(1024, int), np.ones(1024, jnp.bfloat16), 40_000)
    assert np.asarray(opt.update(w, grad, opt.init(w))[0])[1] == -1024


def test_float64_is_kept_beside_float32():
    with jax.enable_x64(True):
        opt = fnopt.chain(fnopt.clip_by_global_norm(9.0), fnopt.adam(0.1, eps=0.0), fnopt.average(0.9))
        start = {"double": np.zeros(90), "single": np.zeros(90, np.float32)}
        w, state, _ = run(opt, start, dict.fromkeys(start, stacked_rows([[1]] * 3, [[0.3]] * 3, 90)))
    assert (w["double"].dtype, w["single"].dtype) == (np.float64, np.float32)
    assert state.slots["adam"]["double"]["nu"].dtype == np.float64
    assert_close(w["double"][1], -0.3, 1e-14)
