"""Closed forms of idle steps that several rules share."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from fnopt.optim.hyper import is_zero
from fnopt.optim.stage import Arrays, Idle

_TOLERANCE = 3e-6  # Of the distance that a row coasts, which is itself a few times the rate.
_DEGREES = (4, 6, 8, 10, 12, 16, 20, 24, 32)


def decoupled_decay(values: Mapping[str, Any]) -> Callable[[Any], Any] | None:
    return None if is_zero(values["weight_decay"]) else lambda now: now["lr"] * now["weight_decay"]


def coasting(
    direction: Callable[[Arrays], jax.Array],
    distance: Callable[[Any, jax.Array], jax.Array],
    fade: Mapping[str, Any],
    shrink: Callable[[Any], Any] | None = None,
) -> Idle:
    """An idle step of `param -= distance(hyperparameters, age) * direction(slots)`."""
    return Idle(
        fade=fade,
        shrink=shrink,
        width=1,
        push=lambda now, age, anchor: distance(now, age)[:, None],
        drift=lambda weights, anchor, slots: -weights[0] * direction(slots),
    )


def adam_coasting(
    b1: float,
    b2: float,
    eps: float,
    numerator: Callable[[Any, jax.Array], jax.Array],
    correction: Callable[[jax.Array], Any],
    shrink: Callable[[Any], Any] | None,
) -> Idle | str:
    """An idle step of `param -= numerator * mu / (sqrt(nu * b2**age / correction(count)) + eps)`.

    Write `root` for `sqrt(b2**age / correction)`, and `anchor` for its value at a typical age. With
    `s = sqrt(nu) * anchor` and `u = s / (s + eps)`, the step is

        mu / (s + eps) * numerator / (u * root / anchor + (1 - u))

    The first factor belongs to the row. The second depends on the row only through `u`, which lies in
    [0, 1], and is smooth in it. So the ledger adds up its Chebyshev series, and a read evaluates the sum.
    """
    if b1 * b1 >= b2:
        return f"b1**2 = {b1 * b1:.4g} is not below b2 = {b2:.4g}, so an idle row's steps grow"
    if eps == 0:
        return "eps is 0"
    width = _terms_needed(b1, b2)
    if width is None:
        return f"b1**2 = {b1 * b1:.4g} is too close to b2 = {b2:.4g} for the series to converge"
    nodes, to_series = _interpolation(width)
    typical = _typical_age(b1, b2)

    def push(now: Any, age: jax.Array, anchor: jax.Array) -> jax.Array:
        u = nodes.astype(age.dtype)[None]
        ratio = jnp.sqrt(b2**age / correction(now["count"])) / anchor
        at_nodes = numerator(now, age)[:, None] / (u * ratio[:, None] + (1 - u))
        return jnp.matmul(at_nodes, to_series.astype(at_nodes.dtype), precision="highest")

    def drift(series: list[jax.Array], anchor: jax.Array, slots: Arrays) -> jax.Array:
        s = jnp.sqrt(slots["nu"]) * anchor
        inverse = 1 / (s + eps)
        return -slots["mu"] * inverse * _clenshaw(series, (s - eps) * inverse)

    def anchor(now: Any) -> jax.Array:
        return jnp.sqrt(b2**typical / correction(now["count"] - 1 + typical))

    return Idle(fade={"mu": b1, "nu": b2}, shrink=shrink, width=width, push=push, drift=drift, anchor=anchor)


def _typical_age(b1: float, b2: float) -> float:
    return 1 / (1 - b1 / math.sqrt(b2))


def _interpolation(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Chebyshev nodes on [0, 1], and the matrix from values there to the series in `2u - 1`."""
    points = chebyshev.chebpts1(width)
    return (points + 1) / 2, np.linalg.inv(chebyshev.chebvander(points, width - 1)).T


def _clenshaw(series: list[jax.Array], x: jax.Array) -> jax.Array:
    nearer, further = series[-1], 0
    for coefficient in series[-2:0:-1]:
        nearer, further = coefficient + 2 * x * nearer - further, nearer
    return series[0] + x * nearer - further


@functools.lru_cache(maxsize=64)
def _terms_needed(b1: float, b2: float) -> int | None:
    """The shortest series that is accurate for a row last written at the first step, and at a late one."""
    typical = _typical_age(b1, b2)
    if typical > 5000:
        return None
    age = np.arange(1.0, 20 * typical)[:, None]
    share = np.concatenate([np.linspace(0, 1, 41), 1 - np.logspace(-8, -2, 7)])

    def error(width: int, written: float) -> float:
        ratio = np.sqrt(b2 ** (age - typical) * (1 - b2 ** (written + typical)) / (1 - b2 ** (written + age)))

        def distance(u: np.ndarray) -> np.ndarray:
            return (b1**age / (1 - b1 ** (written + age)) / np.maximum(u * ratio + (1 - u), 1e-300)).sum(0)

        nodes, to_series = _interpolation(width)
        truth = distance(share)
        return np.abs(chebyshev.chebval(2 * share - 1, distance(nodes) @ to_series) / truth - 1).max()

    return next((width for width in _DEGREES if max(error(width, 1), error(width, 1e9)) < _TOLERANCE), None)
