"""Calls written for Optax give Optax's numbers."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close, assert_same_bits, batches, run, stacked_rows

RNG = np.random.default_rng(0)
PARAMS = {"a": {"w": RNG.normal(size=(3, 5)), "b": RNG.normal(size=5)}, "w": RNG.normal(size=(3, 5))}
PARAMS = jax.tree.map(np.float32, PARAMS)
GRADS = jax.tree.map(lambda x: RNG.normal(size=(5, *x.shape)).astype("f"), PARAMS)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def is_vector(path, leaf):
    return leaf.ndim < 2


def with_optax(tx, params, grads):
    def one(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(one, (params, tx.init(params)), grads)[0][0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {"weight_decay": 0.5, "mask": matrices}),
        ("lion", {"weight_decay": 0.5, "mask": {"a": False, "w": True}}),
        ("adadelta", {"weight_decay": 0.5, "weight_decay_mask": matrices(PARAMS)}),
        ("amsgrad", {"bias_correction_mu": False, "mu_dtype": None}),
        ("amsgrad", {"bias_correction_nu": False}),
        ("muon", {"adam_learning_rate": lambda step: 0.3 / (1 + step), "consistent_rms": 0.2, "ns_coeffs": "dion"}),
        ("muon", {"adaptive": True, "preconditioning": "spectral"}),
        ("muon", {"preconditioning": "aol", "weight_decay": 0.5, "weight_decay_mask": {"a": False, "w": True}}),
        ("muon", {"preconditioning": "schatten"}),
    ],
)
def test_the_same_keywords_give_the_same_steps(name, options):
    theirs = getattr(optax, name, optax.contrib.muon)
    if not options.keys() <= inspect.signature(theirs).parameters.keys():
        pytest.skip("This Optax lacks the keyword.")
    found = run(getattr(fnopt, name)(learning_rate=0.1, **options), PARAMS, GRADS)[0]
    assert_close(found, with_optax(theirs(learning_rate=0.1, **options), PARAMS, GRADS), 5e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {"weight_decay": 0.5, "mask": [True, False]}),
        ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False}),
    ],
)
def test_they_hold_under_exact(name, options):
    tables, rows = [jnp.ones((4096, 16))] * 2, stacked_rows(*batches(4096, 20, width=16), 4096)
    opt = fnopt.exact(getattr(fnopt, name)(0.1, **options), lag=True)
    expected = with_optax(getattr(optax, name)(0.1, **options), tables, [rows.to_dense()] * 2)
    assert_close(opt.settled(*run(opt, tables, [rows] * 2)[:2]), expected)


def test_every_rule_takes_learning_rate():
    rules = [getattr(fnopt, name) for name in fnopt.__all__ if inspect.isfunction(getattr(fnopt, name))]
    rules = [rule for rule in rules if next(iter(inspect.signature(rule).parameters), "") == "lr"]
    for rule in [*rules, fnopt.rule(lambda param, grad, *, lr=1.0: param - lr * grad)]:
        assert rule(learning_rate=0.5) == rule(0.5)
        with pytest.raises(TypeError, match="both lr and learning_rate"):
            rule(0.5, learning_rate=0.5)


def test_mu_dtype_changes_the_first_moment_alone():
    slots = jax.eval_shape(fnopt.adam(0.1, mu_dtype=jnp.bfloat16).init, PARAMS).slots["adam"]["w"]
    assert (slots["mu"].dtype, slots["nu"].dtype) == (jnp.bfloat16, jnp.float32)
    with pytest.raises(TypeError, match="no hyperparameter 'mu_dtype'"):
        fnopt.adagrad(0.1, mu_dtype=jnp.bfloat16)


def test_set_lr_scales_both_of_muons_rates():
    opt = fnopt.muon(0.5, adam_learning_rate=0.25)
    info = opt.info(opt.set_lr(opt.init(PARAMS), scale=0.5))
    assert (info["muon/lr"], info["muon/adam_learning_rate"]) == (0.25, 0.125)


def test_predicates_choose_leaves():
    opt = fnopt.by_path({is_vector: fnopt.adamw(0.1, weight_decay=0.0), "*": fnopt.adamw(0.1, weight_decay=0.5)})
    params, state, _ = run(opt, PARAMS, GRADS)
    assert_close(params, with_optax(optax.adamw(0.1, weight_decay=0.5, mask=matrices), PARAMS, GRADS))
    assert list(state.slots["adamw[#0]"]) == ["a/b"]
    frozen = fnopt.freeze(fnopt.adam(0.1), is_vector)
    assert list(jax.eval_shape(frozen.init, PARAMS).slots["adam"]) == ["a/w", "w"]
    assert pickle.loads(pickle.dumps(frozen)) == frozen
    assert "<is_vector>" in repr(opt) and "is_vector" in frozen._repr_html_()


@pytest.mark.parametrize(
    ("opt", "packed", "message"),
    [
        (fnopt.adamw(0.1, mask={"a": True}), False, "no entry for 'w'"),
        (fnopt.adamw(0.1, mask={"a": True, "w": True, "v": True}), False, "'v', which is no parameter"),
        (fnopt.adamw(0.1, mask="*w"), False, "True or False for 'a/b'"),
        (fnopt.adamw(0.1, mask=PARAMS), False, "True or False for 'a/b'"),
        (fnopt.adamw(0.1, mask=matrices), True, "packed buffer 'float32'"),
        (fnopt.freeze(fnopt.sgd(0.1), is_vector), True, "only some arrays in the packed buffer 'float32'"),
        (fnopt.freeze(fnopt.sgd(0.1), lambda path, leaf: False), False, "holds for none of 'a/b'"),
    ],
)
def test_wrong_masks_and_predicates(opt, packed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        opt.init(fnopt.pack(PARAMS) if packed else PARAMS)


def test_rowwise_multisteps_points_to_accumulate():
    with pytest.raises(ValueError, match=r"fnopt\.accumulate"):
        fnopt.from_optax(optax.MultiSteps(optax.sgd(0.1), 2), rowwise=True).init(PARAMS)


def test_packed_goes_through_flax_serialization():
    serialization = pytest.importorskip("flax.serialization")
    packed = fnopt.pack(PARAMS, align=32)
    stored = serialization.to_bytes(packed)
    assert_same_bits(serialization.from_bytes(jax.tree.map(jnp.zeros_like, packed), stored), packed)
    with pytest.raises(ValueError, match=r"'w' has shape \(5, 3\) in the target"):
        serialization.from_bytes(fnopt.pack(PARAMS | {"w": PARAMS["w"].T}), stored)


@pytest.mark.parametrize(
    "function",
    [
        optax.tree.norm,
        jax.jit(optax.tree.norm),
        lambda grads: optax.tree.cast_like(grads, grads),
        lambda grads: optax.tree.cast(grads, jnp.float16),
        lambda grads: optax.tree.add(grads, grads),
        lambda grads: optax.tree.scale(2.0, grads),
        lambda grads: optax.clip_by_global_norm(1.0).update(grads, ()),
        lambda grads: optax.apply_updates({"w": jnp.ones(3)}, grads),
    ],
)
def test_optaxs_tree_functions_on_rows_name_fnopts_own(function):
    with pytest.raises(TypeError, match=r"fnopt\.scale"):
        function({"w": fnopt.Rows([1, 1], [1.0, 2.0], 3)})
