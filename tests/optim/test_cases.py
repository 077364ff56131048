"""Small cases in which optimizers go wrong, with values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt import Rows
from tests.optim.helpers import assert_close, assert_same_bits, run, stacked_rows

ABSENT = -1
# With one or two ids, the XLA backend steps the first table whole under a mask, and the second by its rows.
both_sizes = pytest.mark.parametrize("rows", [2, 40])


def once(opt, params, grads):
    return jax.device_get(opt.update(params, grads, opt.init(params)))


def zeros(*shape):
    return np.zeros(shape, np.float32)


def history(opt, rows, grads):
    """Row 1 of a table after each step."""
    ids = [[ABSENT if grad is None else 1] for grad in grads]
    given = stacked_rows(ids, [[grad or 0] for grad in grads], rows)
    return run(opt, zeros(rows), given, watch=lambda w, state: w[1])[2]


@both_sizes
def test_repeated_ids_are_summed_before_the_rule(rows):
    w, state = once(fnopt.sgd(0.1, momentum=0.9), {"w": zeros(rows)}, {"w": Rows([1, 1], [1.0, 1.0], rows)})
    assert_close((state.slots["sgd"]["w"]["velocity"][1], w["w"][1]), (2, -0.2))


def test_two_lookups_of_one_table_are_one_gradient():
    opt, w = fnopt.rowwise_adagrad(0.1), {"w": zeros(9, 2)}
    step = fnopt.train_step(lambda p, ids: p["w"][ids].sum() + 2 * p["w"][ids].sum(), opt, sparse="w")
    w, state, _ = jax.device_get(step(w, opt.init(w), np.array([1])))
    assert_close((state.slots["rowwise_adagrad"]["w"]["total"][1], w["w"][1]), (9, -0.1))


@both_sizes
def test_a_zero_gradient_still_touches(rows):
    assert_close(history(fnopt.sgd(0.1, momentum=0.9), rows, [1, 0])[-1], -0.19)


@both_sizes
def test_lazy_rows_rest(rows):
    first, *later = history(fnopt.adam(0.1), rows, [1, None, None])
    assert_close(first, -0.1)
    assert_same_bits(later, [first, first])


def test_all_leaves_share_one_step_count():
    opt = fnopt.adam(0.1)
    w, state = once(opt, {"a": zeros(), "b": zeros(5)}, {"a": 1.0, "b": Rows([0], [1.0], 5)})
    assert_close((w["a"], w["b"][0], opt.info(state)["step"]), (-0.1, -0.1, 1))


@both_sizes
def test_a_clip_measures_after_summing(rows):
    opt = fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.sgd(1.0))
    w, state = once(opt, {"w": zeros(rows), "b": zeros()}, {"w": Rows([1, 1], [3.0, 1.0], rows), "b": 3.0})
    assert_close((opt.info(state)["clip_by_global_norm/norm"], w["w"][1], w["b"]), (5, -0.8, -0.6))


def test_a_half_precision_norm_does_not_overflow():
    opt, grad = fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.sgd(1.0)), np.float16([300, 400])
    w, state = once(opt, np.zeros(2, np.float16), grad)
    assert opt.info(state)["clip_by_global_norm/norm"] == 500
    assert_close(w, np.array([-0.6, -0.8]), 1e-3)


@pytest.mark.parametrize("clip", [fnopt.clip_by_global_norm, fnopt.clip_by_value])
def test_a_clip_does_not_hide_an_infinite_gradient(clip):
    opt = fnopt.chain(clip(1.0), fnopt.adam(0.1))
    w, state = once(opt, {"w": zeros(2)}, {"w": np.float32([np.inf, 1])})
    assert opt.info(state)["nonfinite"] == 1
    assert not (w["w"] == 0).any()
    with pytest.raises(FloatingPointError, match="first for 'w' at step 0"):
        opt.check(state)


@pytest.mark.parametrize("rows", [4, 400])
def test_filler_does_not_leak_into_the_first_or_last_row(rows):
    opt, start = fnopt.adamw(0.1, weight_decay=0.5), np.ones(rows, np.float32)
    w, state = once(opt, start, Rows([2, 2, 2], [1.0, 1.0, 1.0], rows))
    for after, before in zip(jax.tree.leaves((w, state.slots)), [start, zeros(rows), zeros(rows)]):
        assert np.flatnonzero(after != before).tolist() == [2]


def test_a_negative_id_and_its_positive_twin_are_one_update():
    opt, w = fnopt.adagrad(0.1, 0.0), zeros(4)
    w, state, _ = fnopt.train_step(lambda w, ids: w[ids].sum(), opt)(w, opt.init(w), np.array([-1, 3]))
    assert_close((w, state.slots["adagrad"][""]["total"]), (np.array([0, 0, 0, -0.1]), np.array([0, 0, 0, 4])))


@pytest.mark.parametrize("padding", [1, 769, 5000])
def test_the_padding_row_keeps_its_bits(padding):
    opt, start = fnopt.adamw(0.1, weight_decay=0.5), np.ones((50_000, 2), np.float32)
    step = fnopt.train_step(lambda w, ids: fnopt.lookup(w, ids, padding_id=0).sum(), opt)
    w, _, _ = step(start, opt.init(start), np.array([0] * padding + [7]))
    assert np.flatnonzero((np.asarray(w) != start).any(1)).tolist() == [7]


def test_a_one_row_table_without_jit_and_with_nan_checks():
    opt, w = fnopt.adam(0.1), zeros(1, 2)
    with jax.disable_jit(), jax.debug_nans(True):
        w, _ = once(opt, w, Rows([0, 0], np.ones((2, 2), "f"), 1))
    assert_close(w, -0.1)


def test_half_precision_adam_with_a_zero_gradient():
    start = np.float16([1, -2])
    assert_same_bits(once(fnopt.adam(0.1), start, np.zeros(2, np.float16))[0], start)


def test_a_frozen_leaf_keeps_its_bits_and_has_no_slots():
    opt = fnopt.freeze(fnopt.chain(fnopt.adamw(0.1), fnopt.weight_decay(0.5), fnopt.average()), "b")
    start = {"w": np.float32([1]), "b": np.float32([1])}
    w, state = once(opt, start, start)
    assert_close(w["w"], 0.45, 1e-4)
    assert_same_bits(w["b"], start["b"])
    assert [list(by_path) for by_path in state.slots.values()] == [["w"]] * 3


def test_a_schedule_starts_at_step_zero():
    opt, start = fnopt.sgd(lambda step: step), {"dense": zeros(), "sparse": zeros(3)}
    grads = {"dense": np.ones(3, "f"), "sparse": stacked_rows([[1]] * 3, [[1]] * 3, 3)}
    seen = run(opt, start, grads, watch=lambda w, state: (w["dense"], w["sparse"][1], opt.info(state)["sgd/lr"]))[2]
    assert [x.tolist() for x in seen] == [[0, -1, -3], [0, -1, -3], [1, 2, 3]]
    assert opt.info(opt.init(start))["sgd/lr"] == 0


@both_sizes
def test_a_skipped_step(rows):
    assert_close(history(fnopt.skip_nonfinite(fnopt.sgd(0.1)), rows, [np.nan, 1]), np.array([0, -0.1]))


def test_the_state_does_not_grow_and_the_step_compiles_once():
    opt, w, traces = fnopt.chain(fnopt.adam(0.1), fnopt.average(0.9)), jnp.zeros((500, 2)), []

    def loss(w, ids):
        traces.append(ids)
        return ((w[ids] - 1) ** 2).sum()

    step, state = fnopt.train_step(loss, opt), opt.init(w)
    types = jax.tree.map(jax.typeof, state)
    for ids in np.random.default_rng(0).integers(500, size=(1000, 8)):
        w, state, _ = step(w, state, ids)
    assert (len(traces), state.step) == (1, 1000)
    assert jax.tree.map(jax.typeof, state) == types


def test_a_step_passes_the_check_for_leaked_tracers():
    opt, table, ids = fnopt.adagrad(1.0, 0.0), np.zeros((4000, 64), "f"), np.arange(600) * 3
    with jax.check_tracer_leaks(True):
        found = fnopt.train_step(lambda w, ids: w[ids].sum(), opt)(table, opt.init(table), ids)[0]
    assert_close(found, np.where(np.isin(np.arange(4000), ids)[:, None], -1, table))
