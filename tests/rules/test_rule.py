"""`fnopt.rule`, and what is particular to one built-in rule."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close, run
from tests.rules.catalog import RULES, falling, reference

TABLE = {"w": np.ones((9, 2), np.float32)}
ROW = {"w": fnopt.Rows([4], np.float32([[3, 4]]), 9)}


def row_normalized(param, grad, *, lr=1.0):
    return param - lr * grad / (jnp.linalg.norm(grad, axis=-1, keepdims=True) + 1e-9)


def normalized(param, grad, *, lr):
    return param - lr * grad / jnp.linalg.norm(grad)


def test_a_rule_may_see_whole_rows_and_have_a_default_rate():
    opt = fnopt.rule(span="row")(row_normalized)()
    assert_close(np.asarray(opt.update(TABLE, ROW, opt.init(TABLE))[0]["w"])[3:5], np.array([[1, 1], [0.4, 0.2]]))
    assert repr(opt) == "row_normalized(lr=1.0)"
    assert repr(pickle.loads(pickle.dumps(opt))) == repr(opt)  # Also after `init` has tried the formula.


def test_a_rule_that_sees_the_leaf_is_dense_and_says_so():
    opt = fnopt.rule(normalized, span="leaf")(1.0)
    with pytest.warns(UserWarning, match="'w' is dense.*'normalized'"):
        assert_close(np.asarray(opt.update(TABLE, ROW, opt.init(TABLE))[0]["w"])[4], np.array([0.4, 0.2]))


@pytest.mark.parametrize(
    ("function", "span"),
    [
        (row_normalized, "element"),
        (normalized, "row"),
        (lambda param, grad, *, lr: param - lr * grad / len(grad), "row"),
        (lambda param, grad, *, lr: param - lr * grad / jnp.maximum(1, abs(grad).max() / 1e9), "row"),
        (lambda param, grad, top, *, lr: (param - lr * grad, top + grad.max()), "row"),
    ],
)
def test_a_rule_that_couples_more_than_it_declares_is_refused(function, span):
    with pytest.raises(ValueError, match=f"span='{span}', but on 'w'"):
        fnopt.rule(function, span=span)(0.1).init(TABLE)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fnopt.rule(lambda param, grad, lr: param), TypeError, r"\*, lr"),
        (lambda: fnopt.rule(normalized, span="table"), ValueError, "'element', 'row' or 'leaf'"),
        (lambda: fnopt.rule(normalized)(0.1, beta=1), TypeError, "no hyperparameter 'beta'"),
        (lambda: fnopt.rule(normalized)(), TypeError, "one number for lr"),
        (lambda: fnopt.rule(lambda p, g, *, lr, beta: p)(0.1), TypeError, "needs a value for 'beta'"),
        (lambda: fnopt.rule(lambda p, g, m, *, lr: p)(0.1).init(TABLE), TypeError, r"must return \(param, m\)"),
        (lambda: fnopt.rule(lambda p, g, *, lr: p[0])(0.1).init(TABLE), ValueError, "changed the shape"),
        (
            lambda: fnopt.rule(lambda p, g, m, *, lr: (p, m), init=lambda p, h: {"n": 1})(0.1).init(TABLE),
            TypeError,
            r"gives \['n'\]",
        ),
        (
            lambda: fnopt.rule(lambda p, g, m, *, lr: (p, m), init=lambda p, h: {"m": p[0]})(0.1).init(TABLE),
            ValueError,
            "must start with the rows of 'w'",
        ),
    ],
)
def test_a_malformed_rule_is_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_slot_that_starts_as_the_parameter_does_not_alias_it():
    @fnopt.rule(init=lambda param, values: {"start": param})
    def anchored(param, grad, start, *, lr):
        return start - lr * grad, start

    opt, w = anchored(1.0), jnp.ones(3)
    w, state, _ = fnopt.train_step(jnp.sum, opt)(w, opt.init(w))
    assert (w.tolist(), state.slots["anchored"][""]["start"].tolist()) == ([0, 0, 0], [1, 1, 1])


def test_defaults_and_remaining_options_are_optaxs():
    names = ["sgd", "adagrad", "adadelta", "rmsprop", "adam", "adamw", "amsgrad", "lion", "muon"]
    settings = {name: (name, {}) for name in names} | {
        "corrected": ("rmsprop", {"bias_correction": True, "centered": True, "eps": 0.1}),
        "started": ("rmsprop", {"initial_scale": 0.5, "momentum": 0.9}),
        "scheduled": ("adamw", {"weight_decay": falling(0.5)}),
    }
    own = {key: getattr(fnopt, name)(0.1, **options) for key, (name, options) in settings.items()}
    for key, (name, options) in settings.items():
        own[f"optax_{key}"] = getattr(optax.contrib if name == "muon" else optax, name)(0.1, **options)
    grads = (np.random.default_rng(0).normal(size=(8, 3, 3)) * [1, 1e-3, 1e-7]).astype("f")
    w, *_ = run(fnopt.by_path(own), dict.fromkeys(own, np.ones((3, 3), "f")), dict.fromkeys(own, grads))
    assert_close({key: w[key] for key in settings}, {key: w[f"optax_{key}"] for key in settings}, 2e-5)


def test_muon_takes_leading_axes_as_a_batch():
    grads = np.random.default_rng(0).normal(size=(3, 2, 5, 3)).astype("f")
    w, *_ = run(RULES["muon"].make(falling(0.2), 0.8), np.ones((2, 5, 3), "f"), grads)
    assert_close(list(w), [reference("muon", np.ones((5, 3)), grads[:, i], 0.2, 0.8) for i in range(2)], 2e-5)


def test_exponentiated_gradient_stays_on_the_simplex_under_huge_gradients():
    start = np.float32([[0.2, 0.8, 0], [0.3, 0.3, 0.4]])
    w, *_ = run(fnopt.exponentiated_gradient(1.0), start, np.float32([[[1e4, -1e4, -1e5], [5e3, 5e3, 6e3]]]))
    assert_close(w, np.array([[0, 1, 0], [0.5, 0.5, 0]]))


def test_centered_rmsprop_survives_a_constant_gradient():
    grads = np.tile(np.linspace(1, 9, 50, dtype="f"), (400, 1))
    assert (run(fnopt.rmsprop(1e-3, centered=True), np.zeros(50, "f"), grads)[0] < 0).all()


def test_ftrl_survives_a_warm_up_from_zero():
    w, *_ = run(
        fnopt.ftrl(lambda step: step, initial_accumulator_value=0.0), np.zeros(2, "f"), np.float32([[3, 0], [4, 0]])
    )
    assert_close(w, np.array([-0.8, 0]))


def test_an_optimizer_is_a_value_that_can_be_pickled():
    def make():
        return fnopt.skip_nonfinite(fnopt.chain(fnopt.adam(fnopt.cyclical(0.1, 0.2, 5)), fnopt.average(0.9)))

    assert make() == make() == pickle.loads(pickle.dumps(make())) != fnopt.adam(0.1)
    assert hash(make()) == hash(make())
    assert jax.tree.leaves(make()) == [make()]
