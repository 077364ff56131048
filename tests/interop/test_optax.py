"""Optax inside fnopt, and fnopt inside Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import SIZES, assert_close, assert_same_bits, batches, run, stacked_rows

START = {"w": np.float32([[1, -2], [0.5, 3], [2, 1]]), "b": np.float32([1, 2])}
GRADS = {key: np.random.default_rng(0).normal(size=(4, *x.shape)).astype("f") for key, x in START.items()}


def in_optax(tx, params=START, grads=GRADS):
    def one(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.device_get(jax.jit(lambda: jax.lax.scan(one, (params, tx.init(params)), grads)[0][0])())


@pytest.mark.parametrize(
    "tx",
    [
        optax.lamb(0.1, weight_decay=0.5, mask={"w": True, "b": False}),
        optax.MultiSteps(optax.sgd(optax.linear_schedule(0.1, 0.2, 3)), 2),
    ],
    ids=["masked lamb", "MultiSteps"],
)
def test_a_transformation_gives_its_own_numbers(tx):
    assert_close(run(fnopt.chain(tx), START, GRADS)[0], in_optax(tx, START, GRADS))


def test_adjacent_transformations_merge_into_a_gradient_stage_or_the_rule():
    rules = {"w": fnopt.sgd(0.1, 0.5), "b": fnopt.chain(optax.trace(0.5), optax.scale(-0.1))}
    before = optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1)
    found = run(fnopt.chain(*before, fnopt.by_path(rules)), START, GRADS)[0]
    assert_close(found, in_optax(optax.chain(*before, optax.sgd(0.1, 0.5))))


def test_rows_under_a_plain_transformation_are_dense_and_warn():
    grads = GRADS | {"w": stacked_rows([[0], [1], [1], [2]], GRADS["w"][:, :1], 3)}
    with pytest.warns(UserWarning, match="'w' is dense.*'optax'"):
        found = run(fnopt.chain(optax.sgd(0.1, 0.5)), START, grads)[0]
    assert_close(found, in_optax(optax.sgd(0.1, 0.5), START, fnopt.to_dense(grads)))


def test_rowwise_adamw_with_a_schedule_is_lazy_adamw():
    rate, (rows, count) = optax.linear_schedule(0.1, 0.3, 5), SIZES["tasks"]
    rowwise = fnopt.from_optax(optax.adamw(rate, weight_decay=0.5), rowwise=True)
    opt = fnopt.by_path({"own": fnopt.adamw(rate, weight_decay=0.5), "optax": rowwise})
    start = dict.fromkeys(["own", "optax"], np.ones((rows, 3), "f"))
    w, *_ = run(opt, start, dict.fromkeys(start, stacked_rows(*batches(rows, count), rows)))
    assert_close(w["optax"], w["own"])


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1e9), optax.sgd(0.1)),
        optax.noisy_sgd(0.1, key=0),
        optax.adafactor(0.1, clipping_threshold=None, multiply_by_parameter_scale=False),
    ],
    ids=["global clip", "noise", "factored only when large"],
)
def test_rowwise_refuses_what_couples_rows(tx):
    with pytest.raises(ValueError, match=r"governs 'w'.*Drop rowwise=True"):
        jax.eval_shape(fnopt.from_optax(tx, rowwise=True).init, {"w": np.ones((200, 128), "f")})


@pytest.mark.parametrize(
    ("stages", "message"),
    [((optax.sgd(0.1), fnopt.adam(0.1)), "a whole optimizer"), ((optax.clip(1.0),), "no learning rate")],
)
def test_a_transformation_that_would_climb_the_loss_is_refused(stages, message):
    with pytest.raises(ValueError, match=f"'b' would move up its gradient.*{message}"):
        fnopt.chain(*stages).init(START)


def test_train_step_gives_the_loss_to_those_that_take_it():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.25))
    opt, start = fnopt.by_path({"a": optax.polyak_sgd(9.0), "b": sam}), {"a": np.float32([3]), "b": np.float32([1])}
    w, *_ = fnopt.train_step(lambda w: (w["a"] ** 2 + w["b"]).sum(), opt)(start, opt.init(start))
    assert_close(w, {"a": 3 - 10 / 6, "b": 1.25})


def test_a_transformation_of_per_example_gradients_is_refused():
    opt, w = fnopt.chain(optax.contrib.dpsgd(0.1, 1.0, 0.1, 0)), {"w": START["w"]}
    with pytest.raises(ValueError, match=r"gradient of 'w'.*per-example"):
        opt.update(w, w, opt.init(w))


def test_to_optax_composes_with_optax():
    own = fnopt.to_optax(fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.adamw(0.1)))
    peer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    found, expected = (
        in_optax(optax.partition({"x": optax.MultiSteps(tx, 2), "y": optax.sgd(0.1)}, {"w": "x", "b": "y"}))
        for tx in (own, peer)
    )
    assert_close(found, expected)


def test_to_optax_keeps_stochastic_rounding():
    opt, start, grads = fnopt.sgd(1e-3), np.ones(50, jnp.bfloat16), np.ones((5, 50), "f")
    assert_same_bits(in_optax(fnopt.to_optax(opt), start, grads), run(opt, start, grads)[0])


def test_to_optax_needs_the_parameters():
    tx = fnopt.to_optax(fnopt.sgd(0.1))
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(START, tx.init(START))


@pytest.mark.parametrize(
    ("opt", "tx"),
    [
        (fnopt.adam(1e-6), optax.adam(1e-6)),
        (fnopt.skip_nonfinite(fnopt.exact(fnopt.adamw(1e-6, weight_decay=0.1))), optax.adamw(1e-6, weight_decay=0.1)),
        (fnopt.chain(optax.sgd(1e-6), fnopt.average()), optax.sgd(1e-6)),
        (
            fnopt.chain(fnopt.sgd(1e-6), fnopt.weight_decay(1e-8), fnopt.clip_params(0, None)),
            optax.chain(optax.add_decayed_weights(1e-2), optax.sgd(1e-6)),
        ),
    ],
)
def test_to_optax_keeps_an_update_that_is_small_beside_its_weight(opt, tx):
    w, own = jnp.array([100.0, 1.0]), fnopt.to_optax(opt)
    updates, state = own.update(jnp.ones(2), own.init(w), w)
    np.testing.assert_allclose(updates, tx.update(jnp.ones(2), tx.init(w), w)[0], rtol=1e-5)
    assert_same_bits(state, opt.update(w, jnp.ones(2), opt.init(w))[1])


def test_to_optax_meets_a_bound_exactly_and_leaves_skipped_and_frozen_entries():
    opt = fnopt.freeze(fnopt.chain(fnopt.sgd(0.7), fnopt.clip_params(0, None)), "*", rows=slice(1))
    tx, w = fnopt.to_optax(fnopt.skip_nonfinite(opt)), jnp.array([0.3, 0.1, 1e-3])
    assert (w + tx.update(jnp.ones(3), tx.init(w), w)[0]).tolist() == [w[0], 0, 0]
    assert tx.update(jnp.array([1, 1, jnp.nan]), tx.init(w), w)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("opt", [fnopt.adam(0.1), fnopt.by_path({"w": optax.adam(0.1)})], ids=repr)
def test_to_optax_may_have_a_label_that_no_leaf_has(opt):
    tx = optax.partition({"unused": fnopt.to_optax(opt), "all": optax.sgd(0.1)}, dict.fromkeys(START, "all"))
    assert_close(in_optax(tx), in_optax(optax.sgd(0.1)))


def test_tree_map_params_reaches_the_slots_and_nothing_else():
    tx = fnopt.to_optax(fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.adam(0.1)))
    state = tx.update(START, tx.init(START), START)[1]
    zeroed = optax.tree_map_params(tx, jnp.zeros_like, state)
    assert_same_bits(zeroed, state._replace(slots=tx.init(START).slots))
    only_slots = optax.tree_map_params(tx, lambda x: x, state, transform_non_params=lambda _: None)
    assert_same_bits(jax.tree.leaves(only_slots), jax.tree.leaves(state.slots))


@pytest.mark.parametrize("opt", [fnopt.exact(fnopt.adam(0.1)), fnopt.accumulate(fnopt.adam(0.1), 2)])
def test_tree_map_params_takes_a_log_with_more_keys(opt):
    tx = fnopt.to_optax(opt)
    state = tx.init(jnp.zeros(2**16))
    ones = optax.tree_map_params(tx, jnp.ones_like, state)
    assert ones.slots["adam"][""]["mu"].all()
    assert_same_bits(ones.log, state.log)


@pytest.mark.parametrize(
    ("tx", "text"),
    [
        (optax.lamb(0.1), "<scale_by_adam, add_decayed_weights, scale_by_trust_ratio, scale>"),
        (optax.contrib.prodigy(), "<prodigy"),
        (optax.inject_hyperparams(optax.adam)(0.1), "<inject_hyperparams(adam)>"),
        (optax.MultiSteps(optax.sgd(0.1), 2), "<MultiSteps"),
        (optax.contrib.sam(optax.sgd(0.1), optax.adam(0.1)), "<sam("),
    ],
)
def test_a_member_prints_what_it_is_made_of(tx, text):
    assert text in repr(fnopt.from_optax(tx))


@pytest.mark.parametrize("rowwise", [False, True])
def test_info_gives_an_injected_rate(rowwise):
    opt = fnopt.from_optax(optax.inject_hyperparams(optax.sgd)(lambda step: 1 / (1 + step)), rowwise)
    state = run(opt, START, GRADS)[1]
    assert opt.info(state)["optax/lr"] == 0.25 and opt.info(opt.set_lr(state, scale=2))["optax/lr"] == 0.5
