"""Adam with one second moment for each row."""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp

from fnopt.engine.indexing import along_rows
from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, is_zero
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle, Slots
from fnopt.rules.adam import adam_idle, checked_betas
from fnopt.rules.formula import SlotValues, Updated
from fnopt.rules.roots import sqrt
from fnopt.rules.rule import Options, builtin_rule


def _slots(param: jax.Array, values: Hyperparameters) -> SlotValues:
    return {"mu": None if is_zero(values["b1"]) else 0.0, "nu": jnp.zeros(param.shape[:1])}


def _idle(values: Hyperparameters) -> Idle | str:
    """That of Adam, with every entry of a row given the row's `nu`."""
    if is_zero(values["b1"]):
        return Idle(fade={"nu": values["b2"]})
    idle = adam_idle({**values, "weight_decay": 0.0, "eps_root": 0.0})
    if isinstance(idle, str) or not (adam_drift := idle.drift):
        return idle

    def drift(series: list[jax.Array], anchor: jax.Array, slots: Slots) -> jax.Array:
        return adam_drift(series, anchor, slots | {"nu": along_rows(slots["nu"], slots["mu"].ndim)})

    return dataclasses.replace(idle, drift=drift)


@builtin_rule(init=_slots, span="row", idle=_idle)
def _rowwise_adam(
    param: jax.Array,
    grad: jax.Array,
    mu: jax.Array | None,
    nu: jax.Array,
    *,
    lr: Scalar,
    count: jax.Array,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
) -> Updated:
    mu = grad if mu is None else b1 * mu + (1 - b1) * grad
    nu = b2 * nu + (1 - b2) * jnp.mean(grad**2, axis=tuple(range(1, grad.ndim)))
    rate = lr / (1 - b1**count) / (sqrt(nu / (1 - b2**count)) + eps)
    return param - along_rows(rate, mu.ndim) * mu, mu, nu


def rowwise_adam(
    lr: Rate | None = None, b1: Rate = 0.9, b2: Rate = 0.999, eps: Scalar = 1e-8, **options: Unpack[Options]
) -> Optimizer:
    """Adam with one second moment for each row, as FBGEMM's partial row-wise Adam.

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * mean(grad**2 over the row)
        param = param - lr * mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t)) + eps)

    A table and its slots take twice its size, where Adam's take three times. With `b1=0` there is no `mu`, and they
    take little more than the table. Each entry of a vector is a row.

    >>> opt, w = rowwise_adam(0.5), jnp.zeros((1, 2))
    >>> [round(x, 3) for x in opt.update(w, jnp.array([[1.0, -7.0]]), opt.init(w))[0][0].tolist()]
    [-0.1, 0.7]
    """
    return _rowwise_adam.build("rowwise_adam", lr, checked_betas("rowwise_adam", b1, b2, eps=eps), **options)
