"""Adam and its relatives."""

from typing import Unpack

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, flags, is_zero, number, rate
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle, Mask, Slots
from fnopt.rules.formula import Scheduled, Updated
from fnopt.rules.idle import adam_coasting, coasting, decoupled_decay
from fnopt.rules.roots import sqrt
from fnopt.rules.rule import Options, builtin_rule


def checked_betas(owner: str, b1: Rate, b2: Rate, **others: Scalar) -> dict[str, Rate]:
    """The two decay rates, checked to be schedules or in [0, 1), and the other values, checked to be at least 0."""
    betas = {"b1": rate(owner, "b1", b1, below=1), "b2": rate(owner, "b2", b2, below=1)}
    return betas | {name: number(owner, name, value, low=0) for name, value in others.items()}


def corrected_mean(mu: jax.Array, grad: Scalar, b1: Scalar, count: jax.Array, nesterov: bool) -> jax.Array:
    """The first moment with its bias corrected. With `nesterov` it looks one step ahead, as NAdam does."""
    if nesterov:
        return b1 * mu / (1 - b1 ** (count + 1)) + (1 - b1) * grad / (1 - b1**count)
    return mu / (1 - b1**count)


def with_decay(step: jax.Array, param: jax.Array, weight_decay: Scalar) -> jax.Array:
    """The step with decoupled weight decay added."""
    return step if is_zero(weight_decay) else step + weight_decay * param


def _idle_numerator(context: Hyperparameters, faded: Slots) -> jax.Array:
    """What multiplies the stored `mu` in an idle step."""
    mean = context["b1"] * faded["mu"]
    if context.get("bias_correction_mu", True):
        mean = corrected_mean(mean, 0, context["b1"], context["count"], context.get("nesterov", False))
    return (
        context["lr"]
        * mean
        * (jnp.sqrt(1 - context["b2"] ** context["count"]) if context.get("eps_before_correction") else 1)
    )


def adam_idle(values: Hyperparameters) -> Idle | str:
    """The closed form of Adam's zero-gradient step, or the reason why these hyperparameters have none."""
    if is_zero(values["b1"]):
        return Idle(fade={"mu": 0.0, "nu": values["b2"]}, shrink=decoupled_decay(values))
    uncorrected = values.get("eps_before_correction")
    return adam_coasting(values, _idle_numerator, lambda b2, count: 1.0 if uncorrected else 1 - b2**count)


@builtin_rule(idle=adam_idle)
def adam_formula(
    param: jax.Array,
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    *,
    lr: Scalar,
    count: jax.Array,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    weight_decay: Scalar,
    nesterov: bool,
    eps_before_correction: bool = False,
) -> Updated:
    mu = b1 * mu + (1 - b1) * grad
    nu = b2 * nu + (1 - b2) * grad**2
    if eps_before_correction:
        root = (sqrt(nu + eps_root) + eps) / jnp.sqrt(1 - b2**count)
    else:
        root = sqrt(nu / (1 - b2**count) + eps_root) + eps
    step = corrected_mean(mu, grad, b1, count, nesterov) / root
    return param - lr * with_decay(step, param, weight_decay), mu, nu


def adam(
    lr: Rate | None = None,
    b1: Rate = 0.9,
    b2: Rate = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    nesterov: bool = False,
    eps_before_correction: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), as `optax.adam`.

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        param = param - lr * mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    `t` counts the optimizer's steps, not a row's. With `eps_before_correction`, as in DyNet and PyTorch's
    SparseAdam, `eps` is added to `sqrt(nu)` before that is divided by `sqrt(1 - b2**t)`.

    >>> opt, w = adam(0.5), jnp.zeros(2)
    >>> opt.update(w, jnp.array([3.0, -0.01]), opt.init(w))[0].round(3).tolist()
    [-0.5, 0.5]
    """
    values = checked_betas("adam", b1, b2, eps=eps, eps_root=eps_root) | {"weight_decay": 0.0}
    values |= flags("adam", nesterov=nesterov, eps_before_correction=eps_before_correction)
    return adam_formula.build("adam", lr, values, **options)


def adamw(
    lr: Rate | None = None,
    b1: Rate = 0.9,
    b2: Rate = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    weight_decay: Rate = 1e-4,
    mask: Mask | None = None,
    nesterov: bool = False,
    eps_before_correction: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `optax.adamw`.

        param = param - lr * (adam_step + weight_decay * param)

    Rows that the batch missed do not decay, unless it is wrapped in `exact`. Nor do the leaves for which
    `mask` is False: it is a tree of flags, a prefix of one, or a function from the parameters to either.

    >>> opt, w = adamw(0.5, weight_decay=1.0), jnp.ones(1)
    >>> opt.update(w, jnp.zeros(1), opt.init(w))[0].tolist()
    [0.5]
    """
    values = checked_betas("adamw", b1, b2, eps=eps, eps_root=eps_root)
    values |= {"weight_decay": rate("adamw", "weight_decay", weight_decay)}
    values |= flags("adamw", nesterov=nesterov, eps_before_correction=eps_before_correction)
    return adam_formula.build("adamw", lr, values, mask, **options)


def _amsgrad_idle(values: Hyperparameters) -> Idle | str:
    """An idle row's `nu` only falls, so its `nu_max` stands still."""
    if isinstance(values["b2"], Scheduled) and values["bias_correction_nu"] and not values["eps_before_correction"]:
        return "a schedule for b2 may raise an idle row's corrected nu"
    return coasting(
        lambda slots: slots["mu"] / (sqrt(slots["nu_max"] + values["eps_root"]) + values["eps"]),
        _idle_numerator,
        fade={"mu": values["b1"], "nu": values["b2"]},
        constants=(values["eps"], values["eps_root"]),
    )


@builtin_rule(idle=_amsgrad_idle)
def _amsgrad(
    param: jax.Array,
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    nu_max: jax.Array,
    *,
    lr: Scalar,
    count: jax.Array,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    eps_before_correction: bool,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Updated:
    mu = b1 * mu + (1 - b1) * grad
    nu = b2 * nu + (1 - b2) * grad**2
    correction = 1 - b2**count if bias_correction_nu else 1
    nu_max = jnp.maximum(nu_max, nu if eps_before_correction else nu / correction)
    root = (sqrt(nu_max + eps_root) + eps) / (jnp.sqrt(correction) if eps_before_correction else 1)
    mean = mu / (1 - b1**count) if bias_correction_mu else mu
    return param - lr * (mean / root), mu, nu, nu_max


def amsgrad(
    lr: Rate | None = None,
    b1: Rate = 0.9,
    b2: Rate = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    eps_before_correction: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """AMSGrad (Reddi et al., 2018), as `optax.amsgrad`: Adam with the largest `nu` so far under the root.

        nu_max = max(nu_max, nu / (1 - b2**t))
        param = param - lr * mu / (1 - b1**t) / (sqrt(nu_max + eps_root) + eps)

    With `eps_before_correction`, as in DyNet, both the maximum and `eps` apply to the uncorrected `nu`. With
    both bias corrections off, it is the paper's rule.

    >>> opt, w = amsgrad(0.5), jnp.zeros(1)
    >>> opt.update(w, jnp.array([3.0]), opt.init(w))[0].round(3).tolist()
    [-0.5]
    """
    values = checked_betas("amsgrad", b1, b2, eps=eps, eps_root=eps_root)
    values |= flags("amsgrad", eps_before_correction=eps_before_correction and bias_correction_nu)
    values |= flags("amsgrad", bias_correction_mu=bias_correction_mu, bias_correction_nu=bias_correction_nu)
    return _amsgrad.build("amsgrad", lr, values, **options)


def _lion_idle(values: Hyperparameters) -> Idle:
    """An idle row keeps its direction until its `mu` has faded to zero."""
    return coasting(
        lambda slots: jnp.sign(slots["mu"]),
        lambda context, faded: context["lr"] * jnp.sign(context["b1"] * faded["mu"]),
        fade={"mu": values["b2"]},
        shrink=decoupled_decay(values),
    )


@builtin_rule(idle=_lion_idle)
def _lion(
    param: jax.Array, grad: jax.Array, mu: jax.Array, *, lr: Scalar, b1: Scalar, b2: Scalar, weight_decay: Scalar
) -> Updated:
    step = jnp.sign(b1 * mu + (1 - b1) * grad)
    return param - lr * with_decay(step, param, weight_decay), b2 * mu + (1 - b2) * grad


def lion(
    lr: Rate | None = None,
    b1: Rate = 0.9,
    b2: Rate = 0.99,
    *,
    weight_decay: Rate = 1e-3,
    mask: Mask | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Lion (Chen et al., 2023), as `optax.lion`.

        param = param - lr * (sign(b1 * mu + (1 - b1) * grad) + weight_decay * param)
        mu = b2 * mu + (1 - b2) * grad

    >>> opt, w = lion(0.5), jnp.zeros(2)
    >>> opt.update(w, jnp.array([3.0, -0.01]), opt.init(w))[0].tolist()
    [-0.5, 0.5]
    """
    values = checked_betas("lion", b1, b2) | {"weight_decay": rate("lion", "weight_decay", weight_decay)}
    return _lion.build("lion", lr, values, mask, **options)
