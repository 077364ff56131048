"""Gradient descent, with momentum, and on the simplex."""

from collections.abc import Mapping
from typing import Unpack

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, flags, is_zero, rate
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Fade, Idle, Slots
from fnopt.rules.formula import SlotValues, Updated
from fnopt.rules.idle import coasting
from fnopt.rules.rule import Options, builtin_rule


def checked_momentum(owner: str, momentum: Rate | None, nesterov: bool = False) -> Rate | None:
    if nesterov and momentum is None:
        raise ValueError(f"{owner} has nesterov=True but no momentum. Pass one, such as momentum=0.9.")
    return None if momentum is None else rate(owner, "momentum", momentum, below=1)


def velocity_slot(param: jax.Array, values: Hyperparameters) -> SlotValues:
    return {"velocity": None} if is_zero(values["momentum"]) else {}


def with_momentum(
    step: jax.Array, velocity: jax.Array | None, momentum: Scalar | None, nesterov: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The step after momentum, and the new velocity. Without momentum there is no velocity."""
    if velocity is None or momentum is None:
        return step, None
    velocity = step + momentum * velocity
    return (step + momentum * velocity if nesterov else velocity), velocity


def momentum_idle(values: Hyperparameters, lr_in_velocity: bool, fade: Mapping[str, Fade]) -> Idle:
    """The zero-gradient step of a rule with momentum. `fade` is for its slots other than the velocity."""
    if is_zero(values["momentum"]):
        return Idle(fade=fade)

    def distance(context: Hyperparameters, faded: Slots) -> jax.Array:
        step = faded["velocity"] * context["momentum"] ** (2 if values["nesterov"] else 1)
        return step if lr_in_velocity else context["lr"] * step

    return coasting(lambda slots: slots["velocity"], distance, fade={**fade, "velocity": values["momentum"]})


@builtin_rule(init=velocity_slot, idle=lambda values: momentum_idle(values, values["lr_in_velocity"], {}), linear=True)
def _sgd(
    param: jax.Array,
    grad: jax.Array,
    velocity: jax.Array | None,
    *,
    lr: Scalar,
    momentum: Scalar | None,
    nesterov: bool,
    lr_in_velocity: bool,
) -> Updated:
    step, velocity = with_momentum(lr * grad if lr_in_velocity else grad, velocity, momentum, nesterov)
    return param - (step if lr_in_velocity else lr * step), velocity


def sgd(
    lr: Rate | None = None,
    momentum: Rate | None = None,
    nesterov: bool = False,
    *,
    lr_in_velocity: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Stochastic gradient descent, as `optax.sgd`.

        velocity = momentum * velocity + grad
        param = param - lr * velocity

    With `nesterov` the step is `lr * (grad + momentum * velocity)`. With `lr_in_velocity`, as in DyNet, the
    velocity adds up `lr * grad`, so a change of rate takes effect gradually.

    >>> opt, w = sgd(0.5, momentum=0.5), jnp.zeros(1)
    >>> w, state = opt.update(w, jnp.ones(1), opt.init(w))
    >>> opt.update(w, jnp.ones(1), state)[0].tolist()
    [-1.25]
    """
    values = {"momentum": checked_momentum("sgd", momentum, nesterov)}
    values |= flags("sgd", nesterov=nesterov, lr_in_velocity=lr_in_velocity)
    return _sgd.build("sgd", lr, values, **options)


@builtin_rule(
    init=velocity_slot,
    span=lambda ndim: "row" if ndim > 1 else "leaf",
    idle=lambda values: "it renormalizes each row at every step",
)
def _exponentiated_gradient(
    param: jax.Array, grad: jax.Array, velocity: jax.Array | None, *, lr: Scalar, momentum: Scalar | None
) -> Updated:
    step, velocity = with_momentum(lr * grad, velocity, momentum, nesterov=False)
    axes = tuple(range(1 if param.ndim > 1 else 0, param.ndim))
    logits = jnp.where(param == 0, -jnp.inf, jnp.log(jnp.where(param == 0, 1, param)))  # Differentiable at 0.
    return jax.nn.softmax(logits - step, axis=axes), velocity


def exponentiated_gradient(
    lr: Rate | None = None, momentum: Rate | None = None, **options: Unpack[Options]
) -> Optimizer:
    """Exponentiated gradient (Kivinen and Warmuth, 1997): a vector, or each row, stays on the simplex.

        velocity = momentum * velocity + lr * grad
        param = param * exp(-velocity)
        param = param / sum(param)

    The parameters must start positive; a negative one gives NaN.

    >>> opt, w = exponentiated_gradient(1.0), jnp.array([0.5, 0.5])
    >>> [round(p, 3) for p in opt.update(w, jnp.log(jnp.array([3.0, 1.0])), opt.init(w))[0].tolist()]
    [0.25, 0.75]
    """
    values = {"momentum": checked_momentum("exponentiated_gradient", momentum)}
    return _exponentiated_gradient.build("exponentiated_gradient", lr, values, **options)
