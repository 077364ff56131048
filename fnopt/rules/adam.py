"""Adam and its relatives."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Rate, Scalar, flags, is_known, is_zero, number, rate
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle
from fnopt.rules.idle import adam_coasting, coasting, decoupled_decay
from fnopt.rules.roots import sqrt
from fnopt.rules.rule import Options, builtin_rule


def checked_betas(owner: str, b1: Any, b2: Any, **others: Any) -> dict[str, Any]:
    betas = {"b1": number(owner, "b1", b1, low=0, below=1), "b2": number(owner, "b2", b2, low=0, below=1)}
    return betas | {name: number(owner, name, value, low=0) for name, value in others.items()}


def corrected_mean(mu: Any, grad: Any, b1: Any, count: jax.Array, nesterov: bool) -> jax.Array:
    if nesterov:
        return b1 * mu / (1 - b1 ** (count + 1)) + (1 - b1) * grad / (1 - b1**count)
    return mu / (1 - b1**count)


def decayed(step: jax.Array, param: jax.Array, weight_decay: Any) -> jax.Array:
    return step if is_zero(weight_decay) else step + weight_decay * param


def _idle_numerator(now: Mapping[str, Any], age: jax.Array) -> jax.Array:
    """What multiplies the stored `mu` in an idle step."""
    mean = now["b1"] ** age
    if now.get("bias_correction_mu", True):
        mean = corrected_mean(mean, 0, now["b1"], now["count"], now.get("nesterov", False))
    return now["lr"] * mean * (jnp.sqrt(1 - now["b2"] ** now["count"]) if now.get("eps_before_correction") else 1)


def adam_idle(values: Mapping[str, Any]) -> Idle | str:
    b1, b2, eps, shrink = values["b1"], values["b2"], values["eps"], decoupled_decay(values)
    if is_zero(b1):
        return Idle(fade={"mu": b1, "nu": b2}, shrink=shrink)
    if not all(map(is_known, (b1, b2, eps))):
        return "b1, b2 or eps is traced"
    if not is_zero(values["eps_root"]):
        return "eps_root is not 0"
    raw = values.get("eps_before_correction")
    return adam_coasting(b1, b2, eps, _idle_numerator, lambda count: 1.0 if raw else 1 - b2**count, shrink)


@builtin_rule(idle=adam_idle)
def adam_formula(
    param: jax.Array,
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    *,
    lr: Any,
    count: jax.Array,
    b1: Any,
    b2: Any,
    eps: Any,
    eps_root: Any,
    weight_decay: Any,
    nesterov: bool,
    eps_before_correction: bool = False,
) -> Any:
    mu = b1 * mu + (1 - b1) * grad
    nu = b2 * nu + (1 - b2) * grad**2
    if eps_before_correction:
        root = (sqrt(nu + eps_root) + eps) / jnp.sqrt(1 - b2**count)
    else:
        root = sqrt(nu / (1 - b2**count) + eps_root) + eps
    step = corrected_mean(mu, grad, b1, count, nesterov) / root
    return param - lr * decayed(step, param, weight_decay), mu, nu


def adam(
    lr: Rate | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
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
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    weight_decay: Rate = 1e-4,
    mask: Any = None,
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


def _amsgrad_idle(values: Mapping[str, Any]) -> Idle:
    """An idle row's `nu` only falls, so its `nu_max` stands still."""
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
    lr: Any,
    count: jax.Array,
    b1: Any,
    b2: Any,
    eps: Any,
    eps_root: Any,
    eps_before_correction: bool,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Any:
    mu = b1 * mu + (1 - b1) * grad
    nu = b2 * nu + (1 - b2) * grad**2
    correction = 1 - b2**count if bias_correction_nu else 1
    nu_max = jnp.maximum(nu_max, nu if eps_before_correction else nu / correction)
    root = (sqrt(nu_max + eps_root) + eps) / (jnp.sqrt(correction) if eps_before_correction else 1)
    mean = mu / (1 - b1**count) if bias_correction_mu else mu
    return param - lr * (mean / root), mu, nu, nu_max


def amsgrad(
    lr: Rate | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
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


def _lion_idle(values: Mapping[str, Any]) -> Idle:
    """An idle row keeps its direction until its `mu` has faded to zero."""
    return coasting(
        lambda slots: jnp.sign(slots["mu"]),
        lambda now, age: now["lr"] * jnp.sign(now["b1"] * now["b2"] ** (age - 1)),
        fade={"mu": values["b2"]},
        shrink=decoupled_decay(values),
    )


@builtin_rule(idle=_lion_idle)
def _lion(param: jax.Array, grad: jax.Array, mu: jax.Array, *, lr: Any, b1: Any, b2: Any, weight_decay: Any) -> Any:
    step = jnp.sign(b1 * mu + (1 - b1) * grad)
    return param - lr * decayed(step, param, weight_decay), b2 * mu + (1 - b2) * grad


def lion(
    lr: Rate | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    *,
    weight_decay: Rate = 1e-3,
    mask: Any = None,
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
