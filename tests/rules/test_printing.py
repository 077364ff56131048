"""An optimizer's printed form rebuilds it."""

import math

import pytest

import fnopt


@fnopt.rule
def damped(param, grad, *, lr, damping=0.5, flip=True, bias=None):
    return param - lr * (1 - damping) * grad


@pytest.mark.parametrize(
    "opt",
    [
        fnopt.adam(0.1, b1=0, b2=0, eps=0),
        fnopt.adamw(0.0, weight_decay=0),
        fnopt.amsgrad(0.1, b1=0, slot_dtype="bfloat16", rounding="nearest", name="other"),
        fnopt.lion(0.1, weight_decay=0),
        fnopt.sgd(fnopt.cyclical(0, 1, 2), momentum=0),
        fnopt.adagrad(0.1, 0, 0),
        fnopt.rowwise_adagrad(0.1, eps=0),
        fnopt.ftrl(0.1, initial_accumulator_value=0),
        fnopt.rmsprop(0.1, decay=0, eps_in_sqrt=False),
        fnopt.adadelta(0.1, rho=0),
        fnopt.muon(0.1, nesterov=False, adam_b1=0),
        fnopt.exponentiated_gradient(0.1),
        fnopt.presets.clstm(0.1, momentum=0, clip=None),
        fnopt.presets.cslm(0.1, 4, lr_coeff=0),
        fnopt.presets.dynet("adam", weight_decay=0.1, sparse=False),
        damped(0.1, damping=0, flip=False, bias=0),
        fnopt.chain(fnopt.clip_by_value(1.0), fnopt.sgd(0.1), fnopt.clip_params(0, None), fnopt.average(0)),
        fnopt.freeze(fnopt.by_path({("a", "b"): fnopt.max_norm(1.0)}), "a", rows=slice(2)),
    ],
)
def test_it_evaluates_to_an_equal_optimizer(opt):
    assert eval(repr(opt), {**vars(fnopt.presets), **vars(fnopt), "damped": damped, "inf": math.inf}) == opt
