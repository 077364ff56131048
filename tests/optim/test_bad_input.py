"""Mistakes get an error that names the path or the argument."""

import numpy as np
import optax
import pytest
from flax import nnx

import fnopt
from fnopt import Rows, adam, by_path, chain, sgd

PARAMS = {"embed": {"table": np.ones((6, 2), np.float32)}, "bias": np.ones(2, np.float32)}
MIXED = by_path({"bias": optax.sgd(0.1), "*": adam(0.1)})


def with_table(table):
    return PARAMS | {"embed": {"table": table}}


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"bias": PARAMS["bias"]}, ValueError, "none for 'embed/table'"),
        (PARAMS | {"other": PARAMS["bias"]}, ValueError, "no parameter 'other'"),
        ((np.float32(1), PARAMS), ValueError, "structure of the parameters"),
        (with_table(np.ones(2)), ValueError, r"'embed/table' has shape \(2,\).*\(6, 2\)"),
        (with_table(np.ones((4, 6, 2))), ValueError, "'embed/table'.*per-example"),
        (with_table(Rows([0], np.ones((1, 2)), 7)), ValueError, r"'embed/table' has shape \(7, 2\)"),
        (with_table(Rows([0], np.ones((1, 1)), 6)), ValueError, r"'embed/table' has shape \(6, 1\)"),
        (with_table("zero"), TypeError, "'embed/table' must be an array, Rows or None"),
        (with_table(np.ones((6, 2), np.complex64)), TypeError, "'embed/table' must be real"),
    ],
)
def test_a_wrong_gradient(grads, error, message):
    opt = adam(0.1)
    with pytest.raises(error, match=message):
        opt.update(PARAMS, grads, opt.init(PARAMS))


def test_arguments_in_another_order():
    opt, sparse = adam(0.1), with_table(Rows([0], np.ones((1, 2)), 6))
    state = opt.init(PARAMS)
    for grads in (PARAMS, sparse):
        with pytest.raises(TypeError, match="Optax's order"):
            opt.update(grads, state, PARAMS)
    with pytest.raises(TypeError, match=r"gradient \(Rows\) at 'embed/table'"):
        opt.update(sparse, PARAMS, state)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fnopt.adamw(0.1).init(PARAMS), ValueError, "another optimizer.*adamw"),
        (lambda: sgd(0.1).init(PARAMS), ValueError, "lacks 'slots/sgd/bias/velocity'"),
        (lambda: sgd(0.1, 0.9).init(with_table(np.ones((5, 2)))), ValueError, r"embed/table/velocity' is float32\[5"),
        (lambda: optax.sgd(0.1, 0.9).init(PARAMS), TypeError, "expected the state from `init`"),
    ],
)
def test_a_state_from_elsewhere(make, error, message):
    with pytest.raises(error, match=message):
        sgd(0.1, 0.9).update(PARAMS, PARAMS, make())


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (by_path({"*tabel": sgd(0.1), "*": adam(0.1)}), r"'\*tabel' matches no path.*'embed/table'"),
        (fnopt.freeze(sgd(0.1), "table"), "'table' matches no path.*'embed/table'"),
        (by_path({"bias": sgd(0.1)}), "No pattern of by_path matches 'embed/table'"),
        (chain(), "'bias' has no rule"),
        (chain(fnopt.clip_by_value(1.0), fnopt.average()), "'bias' has no rule"),
        (chain(sgd(0.1), adam(0.1)), "'bias' meets more than one rule"),
        (chain(adam(0.1), adam(0.2)), "two rules"),
        (chain(adam(0.1), optax.sgd(0.1)), "'bias' meets more than one rule"),
        (chain(adam(0.1), fnopt.average(), optax.scale(0.5)), "'optax' after 'average'"),
        (chain(fnopt.weight_decay(0.1), adam(0.1)), "'adam' after 'weight_decay'"),
        (chain(adam(0.1), fnopt.average(0.9), fnopt.average(0.5)), "pass name="),
        (
            chain(
                fnopt.from_optax(optax.clip(1.0), True),
                fnopt.clip_by_value(1.0),
                fnopt.clip_by_global_norm(1.0),
                adam(0.1),
            ),
            "after the row-wise",
        ),
        (fnopt.freeze(sgd(0.1), "*table", rows=[True]), "mask of 1 rows, but 'embed/table'"),
    ],
)
def test_a_composition_that_cannot_work_is_refused_at_init(opt, message):
    with pytest.raises(ValueError, match=message):
        opt.init(PARAMS)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: adam(-0.1), ValueError, "lr to be finite and at least 0"),
        (lambda: adam(float("nan")), ValueError, "lr to be finite"),
        (lambda: adam("1e-3"), TypeError, "one number for lr"),
        (lambda: adam(np.ones(2)), TypeError, "jax.vmap"),
        (lambda: adam(0.1, b2=1.0), ValueError, "b2 to be at least 0 and below 1"),
        (lambda: adam(0.1, eps=lambda step: 1e-8), TypeError, "schedule"),
        (lambda: adam(0.1, eps=-1e-8), ValueError, "eps"),
        (lambda: adam(0.1, betas=(0.9, 0.99)), TypeError, "no hyperparameter 'betas'.*b1"),
        (lambda: adam(0.1, weight_decay=0.1), TypeError, "no hyperparameter 'weight_decay'"),
        (lambda: adam(0.1, rounding="up"), ValueError, "'stochastic' or 'nearest'"),
        (lambda: adam(0.1, slot_dtype=np.float16), ValueError, "bfloat16"),
        (lambda: adam(0.1, name="a/b"), ValueError, "without '/'"),
        (lambda: sgd(0.1, momentum=1.5), ValueError, "momentum"),
        (lambda: sgd(0.1, 0.9, 0.01), TypeError, "nesterov to be True or False"),
        (lambda: sgd(0.1, nesterov=True), ValueError, "no momentum"),
        (lambda: fnopt.adamw(0.1, weight_decay=-1), ValueError, "weight_decay"),
        (lambda: fnopt.rmsprop(0.1, decay=2), ValueError, "decay"),
        (lambda: fnopt.adadelta(rho=1), ValueError, "rho"),
        (lambda: fnopt.ftrl(0.1, l1=-1), ValueError, "l1"),
        (lambda: fnopt.muon(0.1, ns_steps=0), ValueError, "ns_steps"),
        (lambda: fnopt.clip_by_global_norm(np.float32(0)), ValueError, "max_norm to be above 0"),
        (lambda: fnopt.clip_by_value(np.float32(1), np.float32(2)), ValueError, "holds 0"),
        (lambda: fnopt.clip_params(np.float32(1), np.float32(0)), ValueError, "low at most high"),
        (lambda: fnopt.max_norm(-1), ValueError, "radius"),
        (lambda: fnopt.weight_decay(1.0), ValueError, "below 1"),
        (lambda: fnopt.average(1.0), ValueError, "decay"),
        (lambda: fnopt.average(every=0.5), ValueError, "every"),
        (lambda: fnopt.cyclical(0.2, 0.1, 10), ValueError, "high"),
        (lambda: fnopt.cyclical(0.1, 0.2, 0), ValueError, "half_period"),
        (lambda: chain(adam), TypeError, r"Call it, as in adam\("),
        (lambda: chain([adam(0.1)]), TypeError, "needs an fnopt optimizer"),
        (lambda: by_path({}), TypeError, "dict from pattern"),
        (lambda: fnopt.freeze(adam(0.1), "*", rows=[0, 3]), TypeError, "boolean vector"),
        (lambda: fnopt.from_optax(adam(0.1)), TypeError, "needs an Optax transformation"),
        (lambda: fnopt.to_optax(optax.adam(0.1)), TypeError, "needs an fnopt optimizer"),
        (lambda: fnopt.train_step(sum, optax.adam(0.1)), TypeError, "from_optax"),
        (lambda: fnopt.train_step(sum, adam(0.1), microbatches=0), ValueError, "microbatches"),
        (lambda: Rows([0.0], [1.0], 3), TypeError, "integer ids"),
        (lambda: adam(0.1).init({"w": 1.0}), ValueError, "nothing to train"),
        (lambda: adam(0.1).init({"w": np.ones(1, np.complex64)}), TypeError, "'w' is complex64"),
        (lambda: adam(0.1).init(nnx.Dropout(0.5)), TypeError, r"nnx\.split"),
    ],
)
def test_a_bad_argument(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt, state: opt.set_lr(state, 0.1, stage="adm"), "no rule called 'adm'"),
        (lambda opt, state: opt.set_lr(state, 0.1), "Optax, which hides its rate"),
        (lambda opt, state: opt.set_lr(state, scale=-1), "scale"),
        (lambda opt, state: opt.averaged(PARAMS, state), "no average"),
        (lambda opt, state: sgd(0.1).info(state), "another optimizer"),
        (
            lambda opt, state: fnopt.train_step(lambda w, x: x.sum(), opt, microbatches=2)(PARAMS, state, np.ones(3)),
            r"microbatches=2.*shape \(3,\)",
        ),
    ],
)
def test_a_control_that_cannot_apply(call, message):
    with pytest.raises(ValueError, match=message):
        call(MIXED, MIXED.init(PARAMS))
