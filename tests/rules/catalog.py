"""Every rule, beside a float64 NumPy formula and, where there is one, Optax's version.

Each takes a rate and one more hyperparameter `h`, about 0.8. Epsilons are large, so a misplaced one shows.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

import fnopt

EPS = 0.03


def sgd(w, g, s, t, lr, h):
    return w - lr * g


def momentum(w, g, s, t, lr, h, nesterov=False):
    s["u"] = h * s["u"] + g
    return w - lr * (g + h * s["u"] if nesterov else s["u"])


def dynet_momentum(w, g, s, t, lr, h):
    s["u"] = h * s["u"] - lr * g
    return w + s["u"]


def adagrad(w, g, s, t, lr, h):
    s["v"] = s["v"] + g**2
    return w - lr * g / np.sqrt(h + s["v"] + EPS)


def rowwise_adagrad(w, g, s, t, lr, h):
    s["v"] = s["v"] + (g**2).mean(tuple(range(1, g.ndim)), keepdims=True)
    return w - lr * g / np.sqrt(s["v"] + h)


def adadelta(w, g, s, t, lr, h):
    g = g + 0.1 * w
    s["v"] = h * s["v"] + (1 - h) * g**2
    x = g * np.sqrt((s["d"] + EPS) / (s["v"] + EPS))
    s["d"] = h * s["d"] + (1 - h) * x**2
    return w - lr * x


def rmsprop(w, g, s, t, lr, h):
    s["v"] = h * s["v"] + (1 - h) * g**2
    return w - lr * g / np.sqrt(s["v"] + EPS)


def centered_rmsprop(w, g, s, t, lr, h):
    s["v"], s["m"] = h * s["v"] + (1 - h) * g**2, h * s["m"] + (1 - h) * g
    x = lr * g / (np.sqrt(s["v"] - s["m"] ** 2) + EPS)
    s["u"] = 0.5 * s["u"] + x
    return w - x - 0.5 * s["u"]


def moments(g, s, t, h, nesterov=False):
    s["m"], s["v"] = 0.7 * s["m"] + 0.3 * g, h * s["v"] + (1 - h) * g**2
    ahead = 0.7 * s["m"] / (1 - 0.7 ** (t + 1)) + 0.3 * g / (1 - 0.7**t)
    return ahead if nesterov else s["m"] / (1 - 0.7**t), s["v"] / (1 - h**t)


def adam(w, g, s, t, lr, h, nesterov=False, decay=0.0, eps_root=0.0):
    m, v = moments(g, s, t, h, nesterov)
    return w - lr * (m / (np.sqrt(v + eps_root) + EPS) + decay * w)


def dynet_adam(w, g, s, t, lr, h):
    m, _ = moments(g, s, t, h)
    return w - lr * np.sqrt(1 - h**t) * m / (np.sqrt(s["v"]) + EPS)


def amsgrad(w, g, s, t, lr, h):
    m, v = moments(g, s, t, h)
    s["top"] = np.maximum(s["top"], v)
    return w - lr * m / (np.sqrt(s["top"]) + EPS)


def lion(w, g, s, t, lr, h):
    direction = np.sign(0.7 * s["m"] + 0.3 * g)
    s["m"] = h * s["m"] + (1 - h) * g
    return w - lr * (direction + 0.1 * w)


def ftrl(w, g, s, t, lr, h):
    """Algorithm 1 of McMahan et al., with l1 = h."""
    n = 0.1 + s["n"]
    s["z"] = s["z"] + g - (np.sqrt(n + g**2) - np.sqrt(n)) / lr * w
    s["n"] = s["n"] + g**2
    return np.where(abs(s["z"]) <= h, 0, -(s["z"] - np.sign(s["z"]) * h) / ((0.5 + np.sqrt(n + g**2)) / lr + 0.2))


def exponentiated_gradient(w, g, s, t, lr, h):
    s["u"] = h * s["u"] - lr * g
    w = w * np.exp(s["u"])
    return w / w.sum(-1 if w.ndim else None, keepdims=True)


def muon(w, g, s, t, lr, h):
    """Newton-Schulz acts on the singular values alone."""
    if w.ndim < 2:
        return adam(w, g, s, t, lr, h, nesterov=True)
    left, values, right = np.linalg.svd(moments(g, s, t, h, nesterov=True)[0], full_matrices=False)
    values = values / (np.linalg.norm(values, axis=-1, keepdims=True) + EPS)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return w - lr * ((left * values[..., None, :]) @ right * max(1, w.shape[-1] / w.shape[-2]) ** 0.5 + 0.1 * w)


@fnopt.rule(init=lambda param, values: {"peak": values["floor"]})
def peak_scaled(param, grad, peak, *, lr, count, floor):
    peak = jax.numpy.maximum(peak, abs(grad))
    return param - lr / count * grad / peak, peak


def own_rule(w, g, s, t, lr, h):
    s["peak"] = np.maximum(s["peak"], abs(g))
    return w - lr / t * g / np.maximum(s["peak"], h)


class Case(NamedTuple):
    make: Callable
    formula: Callable
    optax: Callable | None = None
    couples_rows: bool = False


def in_both(name, formula, arguments, module=optax, **traits):
    """A rule to which fnopt and Optax give the same name and keywords."""
    own, peer = getattr(fnopt, name), getattr(module, name)
    return Case(lambda lr, h: own(lr, **arguments(h)), formula, lambda lr, h: peer(lr, **arguments(h)), **traits)


def betas(h):
    return {"b1": 0.7, "b2": h, "eps": EPS}


RULES = {
    "sgd": in_both("sgd", sgd, lambda h: {}),
    "momentum": in_both("sgd", momentum, lambda h: {"momentum": h}),
    "nesterov": in_both("sgd", lambda *a: momentum(*a, nesterov=True), lambda h: {"momentum": h, "nesterov": True}),
    "dynet_momentum": Case(lambda lr, h: fnopt.sgd(lr, h, lr_in_velocity=True), dynet_momentum),
    "adagrad": in_both("adagrad", adagrad, lambda h: {"initial_accumulator_value": h, "eps": EPS}),
    "rowwise_adagrad": Case(lambda lr, h: fnopt.rowwise_adagrad(lr, eps=h), rowwise_adagrad),
    "adadelta": in_both("adadelta", adadelta, lambda h: {"rho": h, "eps": EPS, "weight_decay": 0.1}),
    "rmsprop": in_both("rmsprop", rmsprop, lambda h: {"decay": h, "eps": EPS}),
    "centered_rmsprop": in_both(
        "rmsprop",
        centered_rmsprop,
        lambda h: {"decay": h, "eps": EPS, "eps_in_sqrt": False, "centered": True, "momentum": 0.5, "nesterov": True},
    ),
    "adam": in_both("adam", adam, betas),
    "nadamw": in_both(
        "adamw",
        lambda *a: adam(*a, nesterov=True, decay=0.3, eps_root=0.01),
        lambda h: betas(h) | {"nesterov": True, "weight_decay": 0.3, "eps_root": 0.01},
    ),
    "dynet_adam": Case(lambda lr, h: fnopt.adam(lr, **betas(h), eps_before_correction=True), dynet_adam),
    "amsgrad": in_both("amsgrad", amsgrad, betas),
    "lion": in_both("lion", lion, lambda h: {"b1": 0.7, "b2": h, "weight_decay": 0.1}),
    "ftrl": Case(lambda lr, h: fnopt.ftrl(lr, l1=h, l2=0.2, beta=0.5), ftrl),
    "exponentiated_gradient": Case(fnopt.exponentiated_gradient, exponentiated_gradient),
    "muon": in_both(
        "muon",
        muon,
        lambda h: {"beta": 0.7, "eps": EPS, "weight_decay": 0.1, "adam_b1": 0.7, "adam_b2": h},
        module=optax.contrib,
        couples_rows=True,
    ),
    "own_rule": Case(lambda lr, h: peak_scaled(lr, floor=h), own_rule),
    "rowwise_optax": Case(lambda lr, h: fnopt.from_optax(optax.sgd(lr, h), rowwise=True), momentum),
}


def falling(lr):
    return lambda step: lr / (1 + 0.5 * step)


def dense_and_touched(ids, values, rows):
    real = (ids >= 0) & (ids < rows)
    dense = np.zeros((rows, *values.shape[1:]))
    np.add.at(dense, ids[real], values[real])
    return dense, np.isin(np.arange(rows), ids)


def reference(name, w, grads, lr, h, touched=None):
    """The weights after a dense step on each of `grads`, undone on the rows that it has not `touched`."""
    w = np.asarray(w, float)
    slots = defaultdict(lambda: np.zeros(w.shape))
    for step, grad in enumerate(np.asarray(grads, float)):
        before = defaultdict(slots.default_factory, slots)
        new = np.array(RULES[name].formula(w, grad, slots, step + 1, falling(lr)(step), h))
        if touched is not None and not RULES[name].couples_rows:
            resting = ~touched[step]
            for after, old in [(new, w), *((slots[key], before[key]) for key in slots)]:
                after[resting] = old[resting]
        w = new
    return w
