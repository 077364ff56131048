"""Rules that divide by the root of a running mean of squared gradients."""

from typing import Unpack

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, flags, is_known, is_zero, number, rate
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Fade, Idle, Mask
from fnopt.rules.formula import SlotValues, Updated
from fnopt.rules.roots import inverse_sqrt, sqrt
from fnopt.rules.rule import Options, builtin_rule
from fnopt.rules.sgd import checked_momentum, momentum_idle, velocity_slot, with_momentum


def _rmsprop_slots(param: jax.Array, values: Hyperparameters) -> SlotValues:
    return {
        "nu": values["initial_scale"],
        "mu": 0.0 if values["centered"] else None,
        **velocity_slot(param, values),
    }


def _rmsprop_idle(values: Hyperparameters) -> Idle:
    fade: dict[str, Fade] = dict.fromkeys(("nu", "mu") if values["centered"] else ("nu",), values["decay"])
    return momentum_idle(values, lr_in_velocity=True, fade=fade)


@builtin_rule(init=_rmsprop_slots, idle=_rmsprop_idle)
def _rmsprop(
    param: jax.Array,
    grad: jax.Array,
    nu: jax.Array,
    mu: jax.Array | None,
    velocity: jax.Array | None,
    *,
    lr: Scalar,
    count: jax.Array,
    decay: Scalar,
    eps: Scalar,
    initial_scale: Scalar,
    eps_in_sqrt: bool,
    centered: bool,
    momentum: Scalar | None,
    nesterov: bool,
    bias_correction: bool,
) -> Updated:
    correction = 1 - decay**count if bias_correction else 1
    nu = decay * nu + (1 - decay) * grad**2
    variance = nu / correction
    if mu is not None:  # The slot exists if `centered`.
        mu = decay * mu + (1 - decay) * grad
        variance = jnp.maximum(variance - (mu / correction) ** 2, 0)  # Rounding can take it below zero.
    scaled = grad * inverse_sqrt(variance + eps) if eps_in_sqrt else grad / (sqrt(variance) + eps)
    step, velocity = with_momentum(lr * scaled, velocity, momentum, nesterov)
    return param - step, nu, mu, velocity


def rmsprop(
    lr: Rate | None = None,
    decay: Rate = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Rate | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """RMSProp (Tieleman and Hinton, 2012), as `optax.rmsprop`.

        nu = decay * nu + (1 - decay) * grad**2
        param = param - lr * grad / sqrt(nu + eps)

    `eps_in_sqrt=False` gives PyTorch's `sqrt(nu) + eps`. `centered` subtracts the square of the running mean
    gradient from `nu`. `momentum` acts on the whole step, rate included.

    >>> opt, w = rmsprop(1.0, decay=0.75, eps=0.0), jnp.zeros(1)
    >>> opt.update(w, jnp.array([4.0]), opt.init(w))[0].tolist()
    [-2.0]
    """
    values = {
        "decay": rate("rmsprop", "decay", decay, below=1),
        "eps": number("rmsprop", "eps", eps, low=0),
        "initial_scale": number("rmsprop", "initial_scale", initial_scale, low=0),
        "momentum": checked_momentum("rmsprop", momentum, nesterov),
        **flags("rmsprop", eps_in_sqrt=eps_in_sqrt, centered=centered),
        **flags("rmsprop", nesterov=nesterov, bias_correction=bias_correction),
    }
    return _rmsprop.build("rmsprop", lr, values, **options)


def _adadelta_idle(values: Hyperparameters) -> Idle | str:
    if not is_zero(values["weight_decay"]):
        return "its weight_decay is added to the gradient (fnopt.weight_decay has one)"
    return Idle(fade={"nu": values["rho"], "delta": values["rho"]})


@builtin_rule(idle=_adadelta_idle)
def _adadelta(
    param: jax.Array,
    grad: jax.Array,
    nu: jax.Array,
    delta: jax.Array,
    *,
    lr: Scalar,
    rho: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
) -> Updated:
    grad = grad if is_zero(weight_decay) else grad + weight_decay * param
    nu = rho * nu + (1 - rho) * grad**2
    step = jnp.sqrt(delta + eps) / jnp.sqrt(nu + eps) * grad
    return param - lr * step, nu, rho * delta + (1 - rho) * step**2


def adadelta(
    lr: Rate = 1.0,
    rho: Rate = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Adadelta (Zeiler, 2012), as `optax.adadelta`.

        grad = grad + weight_decay * param
        nu = rho * nu + (1 - rho) * grad**2
        step = grad * sqrt(delta + eps) / sqrt(nu + eps)
        delta = rho * delta + (1 - rho) * step**2
        param = param - lr * step

    >>> opt, w = adadelta(rho=0.25, eps=1.0), jnp.zeros(1)
    >>> opt.update(w, jnp.array([2.0]), opt.init(w))[0].tolist()
    [-1.0]
    """
    values = {
        "rho": rate("adadelta", "rho", rho, below=1),
        "eps": number("adadelta", "eps", eps, low=0),
        "weight_decay": rate("adadelta", "weight_decay", weight_decay),
    }
    is_replaced = "learning_rate" in options and is_known(lr) and lr == 1
    return _adadelta.build("adadelta", None if is_replaced else lr, values, weight_decay_mask, **options)
