"""Muon: momentum, orthogonalized."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from fnopt.optim import hyper
from fnopt.optim.hyper import Rate, Scalar, number
from fnopt.optim.optimizer import Optimizer
from fnopt.rules.adam import adam_formula, corrected_mean, decayed
from fnopt.rules.roots import sqrt
from fnopt.rules.rule import Options, shipped


def _orthogonalize(x: jax.Array, coefficients: tuple[float, ...], steps: int, eps: Any) -> jax.Array:
    """Push the singular values of each matrix towards 1 by Newton-Schulz iteration."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalize(x.mT, coefficients, steps, eps).mT
    a, b, c = coefficients

    def iterate(_: Any, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    return jax.lax.fori_loop(0, steps, iterate, x / (sqrt(jnp.sum(x**2, (-2, -1), keepdims=True)) + eps))


@shipped(
    init=lambda param, values: {"nu": None} if param.ndim > 1 else {},
    span=lambda ndim: "leaf" if ndim > 1 else "element",
    idle=lambda values: "it is Muon's fallback for vectors (fnopt.adamw has one)",
)
def _muon(
    param: jax.Array,
    grad: jax.Array,
    mu: jax.Array,
    nu: Any,
    *,
    lr: Any,
    count: jax.Array,
    ns_coeffs: tuple[float, ...],
    ns_steps: int,
    beta: Any,
    eps: Any,
    weight_decay: Any,
    nesterov: bool,
    adam_b1: Any,
    adam_b2: Any,
    adam_eps_root: Any,
    adam_weight_decay: Any,
) -> Any:
    if nu is not None:
        own = {"b1": adam_b1, "b2": adam_b2, "eps_root": adam_eps_root, "weight_decay": adam_weight_decay}
        return adam_formula.function(param, grad, mu, nu, lr=lr, count=count, eps=eps, nesterov=nesterov, **own)
    mu = beta * mu + (1 - beta) * grad
    step = _orthogonalize(corrected_mean(mu, grad, beta, count, nesterov), ns_coeffs, ns_steps, eps)
    step = step * math.sqrt(max(1, param.shape[-1] / param.shape[-2]))
    return param - lr * decayed(step, param, weight_decay), mu, None


def muon(
    lr: Rate,
    ns_coeffs: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.0,
    *,
    nesterov: bool = True,
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: Scalar = 0.0,
    **options: Unpack[Options],
) -> Optimizer:
    """Muon (Jordan et al., 2024) for matrices of shape `[..., inputs, outputs]`, as `optax.contrib.muon`.

        mu = beta * mu + (1 - beta) * grad
        step = orthogonalize(bias-corrected Nesterov mean) * sqrt(max(1, outputs / inputs))
        param = param - lr * (step + weight_decay * param)

    Leading axes are a batch of matrices, which Optax would give to AdamW. Vectors and scalars get AdamW
    with the `adam_` hyperparameters, as in Optax. Muon couples rows, so give tables another rule. For a weight
    stored as `[outputs, inputs]`, as Equinox's are, only the factor under the root differs.

    >>> opt, w = muon(1.0), jnp.zeros((2, 2))
    >>> step = opt.update(w, jnp.diag(jnp.array([100.0, 10.0])), opt.init(w))[0]
    >>> bool(0.6 < step[1, 1] / step[0, 0] < 1.6)
    True
    """
    if len(ns_coeffs) != 3:
        raise ValueError(f"muon needs three ns_coeffs, but got {ns_coeffs!r}.")
    betas = {"beta": beta, "adam_b1": adam_b1, "adam_b2": adam_b2}
    others = {"eps": eps, "adam_eps_root": adam_eps_root, "adam_weight_decay": adam_weight_decay}
    values = {
        "ns_coeffs": tuple(number("muon", "ns_coeffs", value) for value in ns_coeffs),
        "ns_steps": hyper.count("muon", "ns_steps", ns_steps),
        "weight_decay": hyper.rate("muon", "weight_decay", weight_decay),
        **hyper.flags("muon", nesterov=nesterov),
        **{name: number("muon", name, value, low=0, below=1) for name, value in betas.items()},
        **{name: number("muon", name, value, low=0) for name, value in others.items()},
    }
    return _muon.build("muon", lr, values, **options)
