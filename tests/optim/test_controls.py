"""Freezing, pausing, skipping, rates, restarts, growing models, checks and microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import Rows
from tests.optim.helpers import assert_close, assert_same_bits

ONES = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}
BAD_B = ONES | {"b": np.float32([1, np.nan])}


def steps(opt, params, *grads, state=None):
    state = opt.init(params) if state is None else state
    for grad in grads:
        params, state = opt.update(params, grad, state)
    return jax.device_get((params, state))


def test_a_clip_measures_the_unfrozen_leaves_in_its_scope():
    clipped = fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.freeze(fnopt.sgd(1.0), "in/frozen"))
    opt = fnopt.by_path({"in/*": clipped, "*": fnopt.sgd(1.0)})
    start = fnopt.Params(dict.fromkeys(["in/a", "in/b", "in/frozen", "out"], np.float32(0)))
    w, state = steps(opt, start, fnopt.Params(dict(zip(start, np.float32([3, 4, np.nan, 7])))))
    assert_close(list(w.values()), [-0.6, -0.8, 0, -7])
    assert opt.info(state)["clip_by_global_norm/norm"] == 5


def test_frozen_rows_hold_under_a_dense_gradient():
    opt = fnopt.freeze(fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.adamw(0.1)), "*", rows=[True, False])
    w, state = steps(opt, np.ones(2, "f"), np.float32([np.nan, 3]))
    assert (w[0], opt.info(state)["clip_by_global_norm/norm"]) == (1, 3)
    assert_close(w[1], 0.9, 1e-4)


@pytest.mark.parametrize(
    "rule", [fnopt.sgd(0.1, 0.5), optax.sgd(0.1, 0.5), fnopt.from_optax(optax.sgd(0.1, 0.5), rowwise=True)]
)
def test_none_pauses_a_leaf_and_its_slots_for_one_step(rule):
    opt = fnopt.chain(rule, fnopt.weight_decay(0.5))
    w, state = steps(opt, ONES, ONES, ONES | {"b": None}, ONES)
    assert_close((w["a"], w["b"], state.step), (-0.0125, 0.15, 3))


def test_a_leaf_may_get_rows_and_then_an_array():
    opt = fnopt.chain(fnopt.sgd(1.0, 0.5), fnopt.average())
    w, state = steps(opt, np.zeros(3, "f"), Rows([0], [1.0], 3), np.float32([0, 1, 0]), Rows([2], [1.0], 3))
    assert_close((w, opt.averaged(w, state)), (np.array([-1.5, -1, -1]), np.array([-4, -2, -1]) / 3))


def test_integer_and_static_leaves_are_carried():
    start = {"w": np.ones(2, "f"), "ids": np.arange(2, dtype="i"), "act": "relu", "rate": 0.5}
    opt = fnopt.adamw(0.1, weight_decay=1.0)
    w, _ = opt.update(start, {"w": np.zeros(2, "f"), "ids": None, "act": None, "rate": None}, opt.init(start))
    assert (w["ids"].tolist(), w["act"], w["rate"]) == ([0, 1], "relu", 0.5)
    assert_close(w["w"], 0.9)


def test_a_guard_inside_by_path_holds_back_only_its_own_leaves():
    opt = fnopt.by_path({"a": fnopt.sgd(0.1), "b": fnopt.skip_nonfinite(fnopt.adam(0.1))})
    w, state = steps(opt, ONES, BAD_B, ONES)
    assert_close((w["a"], w["b"], opt.info(state)["skip_nonfinite/skips"]), (0.8, 0.9, 1))


def test_a_skip_holds_back_optax_members_too():
    rules = fnopt.by_path({"a": optax.adam(0.1), "b": fnopt.from_optax(optax.adam(0.1), rowwise=True)})
    assert_close(steps(fnopt.skip_nonfinite(rules), ONES, BAD_B, ONES)[0], {"a": 0.9, "b": 0.9})


def test_set_lr_overrides_scales_and_undoes_without_recompiling():
    opt = fnopt.by_path({"a": fnopt.sgd(lambda step: 1.0 + step), "b": fnopt.sgd(1.0, name="other")})
    step, state, moves = jax.jit(opt.update), opt.init(ONES), []
    for setting in [{"lr": 0.5}, None, {"scale": 2.0}, {}, {"lr": 0.0, "stage": "other"}, {"lr": 3.0, "scale": 2.0}]:
        state = state if setting is None else opt.set_lr(state, **setting)
        rates = [opt.info(state)[f"{name}/lr"] for name in ("sgd", "other")]
        w, state = step(ONES, ONES, state)
        moves.append([1 - w[key].tolist()[0] for key in "ab"])
        assert moves[-1] == rates
    assert moves == [[0.5, 0.5], [0.5, 0.5], [1, 1], [4, 1], [5, 0], [6, 6]]
    assert step._cache_size() == 1


def test_set_lr_scales_an_optax_rule():
    opt = fnopt.from_optax(optax.sgd(0.1))
    assert_close(steps(opt, ONES, ONES, state=opt.set_lr(opt.init(ONES), scale=3.0))[0]["a"], 0.7)


def test_restart_resets_slots_and_bias_correction_but_not_schedules_or_averages():
    rules = fnopt.by_path({"a": fnopt.adam(lambda step: 0.1 * (step + 1)), "b": optax.adam(0.1)})
    opt, back = fnopt.chain(rules, fnopt.average()), jax.tree.map(lambda x: -5 * x, ONES)
    w, state = steps(opt, ONES, ONES, ONES)
    w, state = opt.restart(w, opt.set_lr(state, scale=2.0))
    w, state = steps(opt, w, back, state=state)
    assert_close(w, {"a": 0.7 + 0.6, "b": 0.8 + 0.2})
    assert_close(opt.averaged(w, state)["a"], (0.9 + 0.7 + 1.3) / 3)


@pytest.mark.parametrize("rule", [fnopt.adagrad(1.0, 9.0), fnopt.from_optax(optax.adagrad(1.0, 9.0), rowwise=True)])
def test_keep_carries_a_state_into_a_grown_table_and_a_changed_model(rule):
    opt, start = fnopt.chain(rule, fnopt.average()), {"table": np.zeros(2, "f"), "gone": np.zeros(1, "f")}
    w, state = steps(opt, start, {"table": Rows([1], [4.0], 2), "gone": np.ones(1, "f")})
    w = {"added": np.zeros(1, "f"), "table": np.append(w["table"], np.float32(1))}
    grads = {"added": np.float32([4]), "table": Rows([1, 2], [12.0, 4.0], 3)}
    w, state = steps(opt, w, grads, state=opt.init(w, keep=state))
    assert_close(w, {"added": -0.8, "table": np.array([0, -0.8 - 12 / 13, 0.2])})
    assert_close(opt.averaged(w, state), {"added": -0.8, "table": np.array([0, -0.8 - 6 / 13, 0.6])})
    assert state.step == 2


def test_keep_carries_slots_across_unfreezing_and_regrouping():
    _, old = steps(fnopt.freeze(fnopt.adam(0.1), "b"), ONES, ONES)
    opt = fnopt.chain(fnopt.clip_by_value(1.0), fnopt.by_path({"a": fnopt.adam(0.1), "*": fnopt.adam(0.2)}))
    state = jax.device_get(opt.init(ONES, keep=old))
    assert_same_bits(state.slots["adam[a]"]["a"], old.slots["adam"]["a"])
    assert not state.slots["adam[*]"]["b"]["nu"].any()


@pytest.mark.parametrize("opt", [fnopt.sgd(0.1), fnopt.adam(0.1), fnopt.skip_nonfinite(fnopt.adam(0.1))], ids=repr)
def test_check_names_the_bad_path(opt):
    w, state = steps(opt, ONES, ONES)
    opt.check(state)
    with pytest.raises(FloatingPointError, match="'b'") as raised:
        opt.check(steps(opt, w, BAD_B, ONES, state=state)[1])
    assert "'a'" not in str(raised.value)


def test_check_names_the_first_bad_path_and_step():
    opt = fnopt.sgd(0.1)
    with pytest.raises(FloatingPointError, match=r"on 2 step.*first for 'b' at step 1"):
        opt.check(steps(opt, ONES, ONES, BAD_B, dict.fromkeys("ab", BAD_B["b"]))[1])


def test_microbatches_equal_one_large_batch():
    def loss(w, ids, targets, *, scale):
        errors = scale * w["table"][ids] @ w["out"] - targets
        return jnp.mean(errors**2), {"mean": errors.mean(), "each": errors}

    rng = np.random.default_rng(0)
    opt = fnopt.chain(fnopt.clip_by_global_norm(0.1), fnopt.adamw(0.1, eps=0.01, weight_decay=0.5))
    start = {"table": rng.normal(size=(50, 2)).astype("f"), "out": np.float32([1, -1])}
    batch = rng.integers(5, size=12), rng.normal(size=12).astype("f")
    (w, _, (value, aux)), (split_w, state, (split_value, split_aux)) = (
        fnopt.train_step(loss, opt, True, microbatches=n, sparse="table")(start, opt.init(start), *batch, scale=2.0)
        for n in (1, 3)
    )
    assert_close((split_w, split_value, split_aux), (w, value, aux | {"each": np.reshape(aux["each"], (3, 4))}))
    assert_same_bits(np.asarray(split_w["table"])[5:], start["table"][5:])
    assert opt.info(state)["step"] == 1


def test_each_microbatch_gets_its_own_random_key():
    def loss(w, x, key):
        return (w * x).sum(), jax.random.uniform(key, (1,))

    opt, w = fnopt.sgd(0.1), np.ones(1, "f")
    step = fnopt.train_step(loss, opt, has_aux=True, microbatches=3)
    _, _, (_, draws) = step(w, opt.init(w), np.ones(6, "f"), jax.random.key(0))
    assert len(np.unique(draws)) == 3


def test_the_first_matching_pattern_wins_and_a_hidden_one_is_refused():
    opt = fnopt.by_path({"*": fnopt.sgd(0.1), "b": fnopt.sgd(1.0)})
    with pytest.raises(ValueError, match="'b' of by_path gets no leaf"):
        opt.init(ONES)
    assert_close(steps(fnopt.by_path({"b": fnopt.sgd(1.0), "*": fnopt.sgd(0.1)}), ONES, ONES)[0], {"a": 0.9, "b": 0})


def test_exact_can_step_densely_without_a_warning():
    opt = fnopt.exact(fnopt.chain(fnopt.sgd(1.0), fnopt.clip_params(None, 0.5)), warn=False)
    assert steps(opt, np.ones(9, "f"), Rows([0], [1.0], 9))[0].tolist() == [0] + [0.5] * 8
