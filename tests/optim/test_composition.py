"""Stages after a rule, `scale_lr`, labels and masks, against Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers, reduce_on_plateau

import fnopt
from fnopt import by_path, chain, exact, scale_lr
from tests.interop.test_optax import GRADS, START, in_optax
from tests.optim.helpers import assert_close, batches, run, stacked_rows
from tests.optim.test_exact import RATE, ROWS, loss, table, zipf

FALLING = optax.linear_schedule(1.0, 0.1, 50)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def trained(opt, tx, params, steps):
    """The parameters after `train_step`, its state, and the parameters after dense Optax."""
    step, tx = fnopt.train_step(loss, opt, sparse="*"), optax.with_extra_args_support(tx)

    def both(carry, ids):
        own, state, dense, tx_state = carry
        value, grads = jax.value_and_grad(loss)(dense, ids)
        updates, tx_state = tx.update(grads, tx_state, dense, value=value)
        return (*step(own, state, ids)[:2], optax.apply_updates(dense, updates), tx_state), None

    own, state, dense, _ = jax.lax.scan(both, (params, opt.init(params), params, tx.init(params)), zipf(steps))[0]
    return opt.settled(own, state), state, dense


@pytest.mark.parametrize(
    ("own", "peer"),
    [
        ([optax.scale(0.5), optax.ema(0.7)], None),
        ([optax.clip_by_global_norm(0.1)], None),
        ([optax.add_decayed_weights(-0.1, matrices)], None),
        ([optax.partition({0: optax.scale(2.0), 1: optax.identity()}, {"w": 0, "b": 1})], None),
        (
            [fnopt.clip_by_value(0.08), optax.ema(0.7), fnopt.clip_by_global_norm(0.1), optax.scale(3.0)],
            [optax.clip(0.08), optax.ema(0.7), optax.clip_by_global_norm(0.1), optax.scale(3.0)],
        ),
    ],
    ids=["by rows", "dense", "reads the parameters", "factors", "mixed"],
)
def test_stages_after_a_rule_give_optaxs_numbers_also_through_to_optax(own, peer):
    opt = chain(optax.clip(1.0), by_path({"w": fnopt.adamw(0.1), "b": optax.adamw(0.1)}), *own)
    expected = in_optax(optax.chain(optax.clip(1.0), optax.adamw(0.1), *(peer or own)))
    assert_close(run(opt, START, GRADS)[0], expected)
    assert_close(in_optax(fnopt.to_optax(opt)), expected)


def test_an_update_far_below_the_spacing_of_the_parameter_is_not_lost():
    opt = chain(fnopt.sgd(1e-9), optax.scale(1e9))
    assert_close(run(opt, np.float32([100]), np.float32([[3]]))[0], np.array([97]))


def test_scalar_factors_and_scale_lr_are_sparse_under_exact():
    def after():
        return optax.scale_by_schedule(FALLING), reduce_on_plateau(0.7, patience=4, min_scale=0.2)

    own = {"a": fnopt.adamw(RATE, eps=1e-4, weight_decay=0.3), "b": fnopt.sgd(RATE, 0.9)}
    peer = {
        "a": optax.chain(optax.adamw(RATE, eps=1e-4, weight_decay=0.3), optax.scale(0.25)),
        "b": optax.sgd(RATE, 0.9),
    }
    opt = scale_lr(chain(exact(by_path(own), lag=True), *after()), {"a": 0.25})
    tx = optax.chain(optax.partition(peer, {"a": "a", "b": "b"}), *after())
    found, state, expected = trained(opt, tx, {"a": table(), "b": table()}, 100)
    assert state.ledgers.keys() == {"a", "b"} and state.stages["optax"]["optax"]["1/scale"] < 1
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("own", "peer"),
    [(optax.ema(0.8), optax.ema(0.8)), (fnopt.clip_by_global_norm(0.02), optax.clip_by_global_norm(0.02))],
)
def test_any_other_stage_after_an_exact_rule_is_dense_and_right(own, peer):
    with pytest.warns(UserWarning, match="more than a scalar factor"):
        found, _, expected = trained(
            chain(exact(fnopt.sgd(0.1, 0.9)), own), optax.chain(optax.sgd(0.1, 0.9), peer), table(), 12
        )
    assert_close(found, expected)


def test_a_stage_that_treats_rows_apart_is_lazy_as_its_rule_is():
    grads, start = stacked_rows(*batches(ROWS, 9), ROWS), np.ones((ROWS, 3), "f")
    found = run(chain(fnopt.sgd(0.1), optax.ema(0.8, debias=False)), start, grads)[0]
    assert_close(found, run(fnopt.sgd(0.02, momentum=0.8), start, grads)[0])


def test_one_that_would_lose_the_updates_of_idle_rows_is_dense():
    grads, start = stacked_rows(*batches(ROWS, 9), ROWS), np.ones((ROWS, 3), "f")
    with pytest.warns(UserWarning, match="is dense"):
        found = run(chain(fnopt.sgd(0.1), optax.apply_every(3)), start, grads)[0]
    assert_close(found, run(fnopt.sgd(0.1), start, grads)[0])


@pytest.mark.parametrize(
    "opt",
    [
        exact(chain(fnopt.adam(0.1), reduce_on_plateau()), lag=True),
        chain(fnopt.adam(0.1), optax.ema(0.9), reduce_on_plateau(), fnopt.clip_by_global_norm(1.0)),
    ],
)
def test_they_need_nothing_as_large_as_the_table(opt):
    w = jax.ShapeDtypeStruct((1_000_000, 64), jnp.float32)
    found = fnopt.report(fnopt.train_step(loss, opt), w, jax.eval_shape(opt.init, w), jnp.zeros(1024, int))
    assert not found.table_sized and found.temporary_bytes < 16e6 and found.backends[""].name == "native"


@pytest.mark.parametrize(
    "tx",
    [
        optax.scale(-1.0),
        optax.adamw(0.1, mask={"w": True, "b": False}),
        optax.adam(optax.linear_schedule(0, 1, 5, 100)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), 5),
        optax.lbfgs(),
        optax.contrib.muon(0.1),
    ],
    ids=["sign", "masked", "starts late", "sam", "lbfgs", "muon"],
)
def test_a_second_rule_or_a_change_of_sign_is_refused(tx):
    with pytest.raises(ValueError, match="more than one rule, or would move up its gradient"):
        chain(fnopt.adam(0.1), tx).init(START)


def test_scale_lr_changes_the_rate_itself_of_any_rule():
    def rules(a, b):
        return by_path({"w": fnopt.ftrl(a, l1=0.1), "b": optax.adam(b)})

    opt = scale_lr(scale_lr(rules(0.4, 0.4), {"w": 0.5}), {True: 0.5, False: 0.1}, labels=matrices)
    assert_close(run(opt, START, GRADS)[0], run(rules(0.1, 0.04), START, GRADS)[0])
    with pytest.raises(ValueError, match="scale_lr can only scale"):
        scale_lr(optax.contrib.schedule_free_sgd(0.1), {"w": 0.5}).init(START)


@pytest.mark.parametrize("labels", [{"w": "fast", "b": 0}, lambda p: jax.tree.map(lambda x: x.ndim - 1 and "fast", p)])
def test_by_path_takes_the_labels_of_partition(labels):
    rates = {"fast": 0.3, 0: 0.1, "unused": 1.0}
    opt = by_path({label: fnopt.adam(rate) for label, rate in rates.items()}, labels)
    found, state, _ = run(opt, START, GRADS)
    assert state.stages.keys() == {"adam[fast]", "adam[0]", "adam[unused]"}
    assert_close(found, in_optax(optax.partition({"w": optax.adam(0.3), "b": optax.adam(0.1)}, {"w": "w", "b": "b"})))
    with pytest.raises(ValueError, match="'b' has the label 0"):
        by_path({"fast": fnopt.adam(0.1)}, labels).init(START)


def test_weight_decay_takes_a_mask():
    opt = chain(fnopt.sgd(0.0), fnopt.weight_decay(lambda step: 0.5, mask=matrices))
    assert_close(run(opt, START, GRADS)[0], {"w": START["w"] / 16, "b": START["b"]})


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"adaptive": True, "consistent_rms": 0.2}])
def test_muon_takes_optaxs_dimension_numbers(options):
    shapes = {"query": (4, 2, 3), "out": (2, 3, 4), "experts": (3, 2, 5), "table": (6, 3), "bias": (3,)}
    axes = {"query": (0, (1, 2)), "out": ((0, 1), -1), "experts": (2, 0)}
    numbers = {path: MuonDimensionNumbers(*axes[path]) if path in axes else None for path in shapes}
    start = {path: np.ones(shape, "f") for path, shape in shapes.items()}
    grads = {path: np.random.default_rng(0).normal(size=(3, *shape)).astype("f") for path, shape in shapes.items()}
    opt = fnopt.muon(0.1, muon_weight_dimension_numbers=lambda params: numbers, **options)
    tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers, **options)
    assert_close(run(opt, start, grads)[0], in_optax(tx, start, grads), 5e-5)


def test_a_table_that_muon_gives_to_adam_stays_sparse_and_bad_axes_are_named():
    opt = fnopt.muon(0.1, muon_weight_dimension_numbers={"w": None})
    params = {"w": START["w"]}
    new = opt.update(params, {"w": fnopt.Rows([1], np.ones((1, 2), "f"), 3)}, opt.init(params))[0]
    assert (new["w"] != params["w"]).any(1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=r"for 'b', which has shape \(2,\)"):
        fnopt.muon(0.1, muon_weight_dimension_numbers=MuonDimensionNumbers()).init(START)


def test_a_line_search_may_follow_a_rule():
    search = optax.scale_by_backtracking_linesearch(10, decrease_factor=0.5)
    opt, w = chain(fnopt.sgd(4.0), search), jnp.ones(2)
    w, _, _ = fnopt.train_step(lambda w: jnp.sum(w**2), opt)(w, opt.init(w))
    assert w.tolist() == [0, 0]


def test_two_optax_rules_are_refused_with_a_stage_between_them():
    clip, first = fnopt.clip_by_value(0.05), optax.sgd(0.1)
    with pytest.raises(ValueError, match="'optax' is a whole optimizer"):
        chain(first, clip, optax.adam(0.1)).init(START)
    expected = in_optax(optax.chain(first, optax.clip(0.05), optax.scale(0.5)))
    assert_close(run(chain(first, clip, optax.scale(0.5)), START, GRADS)[0], expected)
