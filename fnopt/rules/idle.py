"""Closed forms that several rules share for an idle step, which is a step with a zero gradient. See `Idle`."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from fnopt.optim.hyper import Hyperparameters, Scalar, is_zero
from fnopt.optim.stage import Idle, Slots
from fnopt.rules.roots import sqrt

_TOLERANCE = 1e-5  # Of the distance that a row coasts. Bias correction in float32 errs by as much.
_WIDTHS = (4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48)


def decoupled_decay(values: Hyperparameters) -> Callable[[Hyperparameters], Scalar] | None:
    """`Idle.shrink` for the weight decay of AdamW and Lion."""
    return None if is_zero(values["weight_decay"]) else lambda context: context["lr"] * context["weight_decay"]


def coasting(
    direction: Callable[[Slots], jax.Array],
    distance: Callable[[Hyperparameters, jax.Array], jax.Array],
    fade: Mapping[str, Scalar],
    shrink: Callable[[Hyperparameters], Scalar] | None = None,
    constants: tuple[Scalar, ...] = (),
) -> Idle:
    """An idle step of `param -= distance(hyperparameters, age) * direction(slots)`."""
    return Idle(
        fade=fade,
        shrink=shrink,
        width=1,
        push=lambda context, age, anchor: distance(context, age)[:, None],
        drift=lambda weights, anchor, slots: -weights[0] * direction(slots),
        constants=constants,
    )


def adam_coasting(
    b1: float,
    b2: float,
    eps: float,
    numerator: Callable[[Hyperparameters, jax.Array], jax.Array],
    correction: Callable[[jax.Array], Scalar],
    shrink: Callable[[Hyperparameters], Scalar] | None,
) -> Idle | str:
    """An idle step of `param -= numerator * mu / (sqrt(nu * b2**age / correction(count)) + eps)`.

    Write `root` for `sqrt(b2**age / correction)`, and `anchor` for its value at a typical age. With
    `s = sqrt(nu) * anchor` and `share = eps / (s + eps)`, the step is

        mu / (s + eps) * numerator / ((1 - share) * root / anchor + share)

    The first factor belongs to the row. The second depends on the row only through `share`, which lies in
    [0, 1]. So the ledger adds up its Chebyshev series, and a read evaluates the sum. When `b1**2` is near
    `b2` that sum bends sharply at 0, and a series in a repeated square root of `share` is much shorter.
    """
    if b1 * b1 >= b2:
        return f"b1**2 = {b1 * b1:.4g} is not below b2 = {b2:.4g}, so an idle row's steps grow"
    if eps == 0:
        return "eps is 0"
    if (series := _shortest_series(b1, b2)) is None:
        return f"b1**2 = {b1 * b1:.4g} is too close to b2 = {b2:.4g} for its series to converge"
    width, roots = series
    shares, to_series = _interpolation(width, roots)
    typical = _typical_age(b1, b2)

    def push(context: Hyperparameters, age: jax.Array, anchor: jax.Array) -> jax.Array:
        share = shares.astype(age.dtype)[None]
        ratio = jnp.sqrt(b2**age / correction(context["count"])) / anchor
        at_nodes = numerator(context, age)[:, None] / ((1 - share) * ratio[:, None] + share)
        return jnp.matmul(at_nodes, to_series.astype(at_nodes.dtype), precision="highest")

    def drift(series: list[jax.Array], anchor: jax.Array, slots: Slots) -> jax.Array:
        inverse = 1 / (sqrt(slots["nu"]) * anchor + eps)
        variable = eps * inverse
        for _ in range(roots):
            variable = jnp.sqrt(variable)
        return -slots["mu"] * inverse * _clenshaw(series, 2 * variable - 1)

    def anchor(context: Hyperparameters) -> jax.Array:
        return jnp.sqrt(b2**typical / correction(context["count"] - 1 + typical))

    return Idle(
        fade={"mu": b1, "nu": b2}, shrink=shrink, width=width, push=push, drift=drift, anchor=anchor, constants=(eps,)
    )


def _typical_age(b1: float, b2: float) -> float:
    """The time constant of an idle row's steps, which shrink by `b1 / sqrt(b2)` each."""
    return 1 / (1 - b1 / math.sqrt(b2))


def _interpolation(width: int, roots: int) -> tuple[np.ndarray, np.ndarray]:
    """The shares at the Chebyshev nodes, and the matrix from the values there to the series."""
    points = chebyshev.chebpts1(width)
    return ((points + 1) / 2) ** 2**roots, np.linalg.inv(chebyshev.chebvander(points, width - 1)).T


def _clenshaw(series: list[jax.Array], x: jax.Array) -> jax.Array:
    """Evaluate a Chebyshev series at `x`."""
    nearer, further = series[-1], 0
    for coefficient in series[-2:0:-1]:
        nearer, further = coefficient + 2 * x * nearer - further, nearer
    return series[0] + x * nearer - further


@functools.lru_cache(maxsize=64)
def _shortest_series(b1: float, b2: float) -> tuple[int, int] | None:
    """The fewest terms, and square roots, that are accurate for a row last written at step 1 and at a late one."""
    typical = _typical_age(b1, b2)
    if typical > 2000:
        return None
    age, written = np.arange(1.0, 20 * typical)[:, None], np.array([1, 1e9])[:, None, None]
    ratio = np.sqrt(b2 ** (age - typical) * (1 - b2 ** (written + typical)) / (1 - b2 ** (written + age)))
    numerator = b1**age / (1 - b1 ** (written + age))

    def distance(share: np.ndarray) -> np.ndarray:
        return (numerator / ((1 - share) * ratio + share)).sum(axis=1)

    tried = np.concatenate([np.logspace(-30, -2, 29), np.linspace(0.02, 1, 50)])
    truth = distance(tried)
    for width, roots in itertools.product(_WIDTHS, range(4)):
        shares, to_series = _interpolation(width, roots)
        found = chebyshev.chebval(2 * tried**0.5**roots - 1, (distance(shares) @ to_series).T)
        if np.abs(found / truth - 1).max() < _TOLERANCE:
            return width, roots
    return None
