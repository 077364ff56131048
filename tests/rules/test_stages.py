"""Clipping, decay, constraints, averages and schedules, alone and all together."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from tests.optim.helpers import SIZES, assert_close, assert_same_bits, batches, run, stacked_rows
from tests.rules.catalog import dense_and_touched

AVERAGES = {"mean": (None, 1), "ema": (0.7, 1), "sampled_mean": (None, 4), "sampled_ema": (0.6, 3), "last": (0.0, 2)}


def frozen_rows(rows):
    return np.arange(rows) % 5 == 0


@functools.cache
def everything(way):
    """Every stage in one chain, with frozen rows and a step to skip."""
    rows, count = SIZES[way]
    ids, values = batches(rows, count, steps=9)
    ids[4, 0], values[4, 0] = 1, np.inf
    values[frozen_rows(rows)[ids % rows]] = np.nan
    rng = np.random.default_rng(1)
    start = {"table": rng.normal(size=(rows, 3)).astype("f"), "bias": rng.normal(size=3).astype("f")}
    biases = rng.normal(size=(9, 3)).astype("f")
    stages = fnopt.chain(
        fnopt.clip_by_value(-1.0, 1.5),
        fnopt.clip_by_global_norm(2.5),
        fnopt.sgd(0.5, momentum=0.8),
        fnopt.weight_decay(lambda step: 0.1 / (1 + step)),
        fnopt.max_norm(1.5),
        fnopt.clip_params(-1.0, None),
        *(fnopt.average(*settings, name=name) for name, settings in AVERAGES.items()),
    )
    opt = fnopt.skip_nonfinite(fnopt.freeze(stages, "table", rows=frozen_rows(rows)))

    def watch(w, state):
        averages = {(name, flag): opt.averaged(w, state, flag, name) for name in AVERAGES for flag in (True, False)}
        return w, state, opt.info(state), averages

    grads = {"table": stacked_rows(ids, values, rows), "bias": biases}
    return by_hand(start, ids, values, biases), start, run(opt, start, grads, watch=watch)[2]


def by_hand(start, ids, values, biases):
    """The weights, gradient norm and count of rows at each step that is not skipped."""
    w, velocity = dict(start), {key: np.zeros(x.shape) for key, x in start.items()}
    rows, steps = len(w["table"]), []
    for own_ids, own_values, bias in zip(ids, values, biases):
        table, touched = dense_and_touched(np.where(frozen_rows(rows)[own_ids % rows], -1, own_ids), own_values, rows)
        if not np.isfinite(table).all():
            continue
        grads = {"table": table.clip(-1, 1.5), "bias": bias.clip(-1, 1.5)}
        norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
        for key, moved in {"table": touched[:, None], "bias": True}.items():
            velocity[key] = np.where(moved, 0.8 * velocity[key] + grads[key] * min(1, 2.5 / norm), velocity[key])
            new = (w[key] - 0.5 * velocity[key]) * (1 - 0.1 / (1 + len(steps)))
            length = np.linalg.norm(new, axis=1, keepdims=True) if new.ndim > 1 else abs(new)
            w[key] = np.where(moved, (new * np.minimum(1, 1.5 / length)).clip(-1), w[key])
        steps.append((dict(w), norm, touched.sum()))
    return steps


def taken(tree):
    """The steps other than the skipped one."""
    return [jax.tree.map(lambda x, step=step: x[step], tree) for step in range(9) if step != 4]


@pytest.mark.parametrize("way", SIZES)
def test_all_stages_together_match_numpy(way):
    expected, _, (weights, *_) = everything(way)
    assert_close(taken(weights), [w for w, *_ in expected])


@pytest.mark.parametrize("way", SIZES)
def test_info_reports_steps_norms_clips_skips_and_rows(way):
    expected, _, (_, _, info, _) = everything(way)
    _, norms, rows = zip(*expected)
    assert info["step"].tolist() == [1, 2, 3, 4, 4, 5, 6, 7, 8]
    assert info["skip_nonfinite/skips"].tolist() == info["nonfinite"].tolist() == [0] * 4 + [1] * 5
    np.testing.assert_allclose(taken(info["clip_by_global_norm/norm"]), norms, rtol=1e-5)
    assert taken(info["clip_by_global_norm/clips"]) == np.cumsum(np.array(norms) > 2.5).tolist()
    assert taken(info["rows_updated"]) == list(rows)
    assert (info["sgd/lr"] == 0.5).all()


@pytest.mark.parametrize("way", SIZES)
def test_a_skipped_step_changes_only_its_counters(way):
    _, _, (weights, state, *_) = everything(way)
    stages = {label: shared for label, shared in state.stages.items() if label != "skip_nonfinite"}
    kept = (weights, state.step, state.slots, stages)
    assert_same_bits(jax.tree.map(lambda x: x[4], kept), jax.tree.map(lambda x: x[3], kept))


@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("way", SIZES)
def test_an_average_of_touched_rows_equals_the_dense_average(way, name, debias):
    (expected, start, (*_, averages)), (decay, every) = everything(way), AVERAGES[name]
    frozen = frozen_rows(len(start["table"]))
    for step, found in enumerate(taken(averages[name, debias])):
        samples = [w for w, *_ in expected[: step + 1 : every]]
        weights = np.ones(len(samples)) if decay is None else (1 - decay) * decay ** np.arange(len(samples))[::-1]
        weights /= weights.sum() if debias or decay is None else 1
        mean = {key: sum(weight * w[key] for weight, w in zip(weights, samples)) for key in start}
        mean["table"][frozen] = start["table"][frozen]
        assert_close(found, mean)


def test_averaged_is_the_present_value_where_there_is_no_average():
    opt = fnopt.by_path({"a": fnopt.chain(fnopt.sgd(1.0), fnopt.average(0.5)), "b": fnopt.sgd(1.0)})
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "ids": jnp.arange(2)}
    averaged = opt.averaged(params, opt.init(params), debias=False)
    assert_same_bits(averaged, params)
    assert all(averaged[key].unsafe_buffer_pointer() != params[key].unsafe_buffer_pointer() for key in params)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_guard_clip_adamw_and_average_make_no_table_sized_temporary(microbatches):
    opt = fnopt.skip_nonfinite(
        fnopt.chain(fnopt.clip_by_global_norm(5.0), fnopt.adamw(1e-3), fnopt.average(0.999, lag=True))
    )
    table, ids = jax.ShapeDtypeStruct((1_000_000, 64), "float32"), jax.ShapeDtypeStruct((8192,), "int32")
    step = fnopt.train_step(lambda w, ids: jnp.mean((w[ids] - 1) ** 2), opt, microbatches=microbatches)
    compiled = step.lower(table, jax.eval_shape(opt.init, table), ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 2**20


def test_a_clip_is_differentiable_at_a_zero_gradient():
    opt, w = fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.sgd(0.5)), np.zeros(2, "f")
    assert jax.jit(jax.grad(lambda grad: opt.update(w, grad, opt.init(w))[0].sum()))(w).tolist() == [-0.5, -0.5]


@pytest.mark.parametrize(("half_period", "gamma"), [(4, 1.0), (2.25, 0.97)])
def test_cyclical_matches_smiths_formula(half_period, gamma):
    steps = np.arange(40)
    cycle = np.floor(1 + steps / (2 * half_period))
    expected = 0.1 + 0.4 * np.maximum(0, 1 - abs(steps / half_period - 2 * cycle + 1)) * gamma**steps
    assert_close(jax.jit(fnopt.cyclical(0.1, 0.5, half_period, gamma))(steps), expected, 1e-6)


def test_cyclical_keeps_its_phase_past_the_precision_of_float32():
    assert jax.jit(fnopt.cyclical(0.0, 1.0, 2))(2**30 + np.arange(4)).tolist() == [0, 0.5, 1, 0.5]
