"""Closed forms that several rules share for an idle step, which is a step with a zero gradient. See `Idle`."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from fnopt.optim.hyper import Hyperparameters, Scalar, is_known, is_zero
from fnopt.optim.stage import Fade, Idle, Slots
from fnopt.rules.formula import Scheduled
from fnopt.rules.roots import sqrt

Range = tuple[float, float]
"""The least and the greatest value of a hyperparameter."""

_TOLERANCE = 1e-5  # Of the distance that a row coasts. Bias correction in float32 errs by as much.
_WIDTHS = (4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48)


def decoupled_decay(values: Hyperparameters) -> Callable[[Hyperparameters], Scalar] | None:
    """`Idle.shrink` for the weight decay of AdamW and Lion."""
    return None if is_zero(values["weight_decay"]) else lambda context: context["lr"] * context["weight_decay"]


def coasting(
    direction: Callable[[Slots], jax.Array],
    distance: Callable[[Hyperparameters, Slots], jax.Array],
    fade: Mapping[str, Fade],
    shrink: Callable[[Hyperparameters], Scalar] | None = None,
    constants: tuple[Scalar, ...] = (),
) -> Idle:
    """An idle step of `param -= distance(hyperparameters, faded) * direction(slots)`."""
    return Idle(
        fade=fade,
        shrink=shrink,
        width=1,
        push=lambda context, faded, anchor: distance(context, faded)[:, None],
        drift=lambda weights, anchor, slots: -weights[0] * direction(slots),
        constants=constants,
    )


def adam_coasting(
    values: Hyperparameters,
    numerator: Callable[[Hyperparameters, Slots], jax.Array],
    correction: Callable[[Scalar, jax.Array], Scalar],
) -> Idle | str:
    """An idle step of `param -= numerator * mu / denominator(sqrt(nu * b2**age / correction(b2, count)))`.

    Here `denominator(x)` is `sqrt(x**2 + eps_root) + eps`. Write `root` for `sqrt(b2**age / correction)`, and `anchor`
    for its value at a typical age. With `s = sqrt(nu) * anchor`, the step is

        mu / denominator(s) * numerator / (denominator(s * root / anchor) / denominator(s))

    The first factor belongs to the row. The second depends on the row only through
    `share = denominator(0) / denominator(s)`, which lies in [0, 1]. So the ledger adds up its Chebyshev series, and a
    read evaluates the sum. When `b1**2` is near `b2` that sum bends sharply at 0, and a series in a repeated square
    root of `share` is much shorter.
    """
    b1, b2, eps, eps_root = _range(values["b1"]), _range(values["b2"]), values["eps"], values["eps_root"]
    if b1 is None or b2 is None or not (is_known(eps) and is_known(eps_root)):
        return "b1, b2, eps or eps_root is traced"
    if b1[1] ** 2 >= b2[0]:
        return f"b1**2 = {b1[1] ** 2:.4g} is not below b2 = {b2[0]:.4g}, so an idle row's steps grow"
    if (floor := math.sqrt(eps_root) + eps) == 0:
        return "eps and eps_root are 0"
    outside, typical = eps / floor, _typical_age(b1[1], b2[0])
    if (series := _shortest_series(b1, b2, outside)) is None:
        return f"its series does not converge for b1 = {b1[1]:.4g} and b2 = {b2[0]:.4g}"
    width, roots = series
    shares, to_series = _interpolation(width, roots)

    def push(context: Hyperparameters, faded: Slots, anchor: jax.Array) -> jax.Array:
        ratio = jnp.sqrt(faded["nu"] * context["b2"] / correction(context["b2"], context["count"])) / anchor
        growth = _growth(shares[None].astype(ratio.dtype), ratio[:, None], outside)
        at_nodes = numerator(context, faded)[:, None] / growth
        return jnp.matmul(at_nodes, to_series.astype(at_nodes.dtype), precision="highest")

    def drift(series: list[jax.Array], anchor: jax.Array, slots: Slots) -> jax.Array:
        inverse = 1 / ((sqrt(slots["nu"] * anchor**2 + eps_root) if eps_root else sqrt(slots["nu"]) * anchor) + eps)
        variable = floor * inverse
        for _ in range(roots):
            variable = jnp.sqrt(variable)
        return -slots["mu"] * inverse * _clenshaw(series, 2 * variable - 1)

    def anchor(context: Hyperparameters) -> jax.Array:
        return jnp.sqrt(context["b2"] ** typical / correction(context["b2"], context["count"] - 1 + typical))

    fade = {"mu": values["b1"], "nu": values["b2"]}
    constants = (eps, eps_root, roots) if eps_root or any(map(callable, fade.values())) else (eps,)
    return Idle(fade, decoupled_decay(values), width, push, drift, anchor, constants)


def _range(beta: object) -> Range | None:
    """None if it is traced."""
    return beta.range if isinstance(beta, Scheduled) else (beta, beta) if is_known(beta) else None


def _growth(share: Any, ratio: Any, outside: float) -> Any:
    """`denominator(s * ratio) / denominator(s)`, where `outside` is `eps / denominator(0)`."""
    if outside == 1:
        return (1 - share) * ratio + share
    spread = (1 - share) * (1 + share - 2 * outside * share)
    return (spread * ratio**2 + ((1 - outside) * share) ** 2) ** 0.5 + outside * share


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
def _shortest_series(b1s: Range, b2s: Range, outside: float) -> tuple[int, int] | None:
    """The fewest terms, and square roots, that are accurate for a row last written at step 1 and at a late one.

    A schedule is tried at both ends of its range. That of `b2` may also jump to the other after one idle step.
    A stored ledger holds the series but does not say which it is, so the choice must not change between releases.
    """
    typical = _typical_age(b1s[1], b2s[0])
    if typical > 2000 or b2s[1] >= 1:
        return None
    cases = sorted(set(itertools.product([b1s[0] or b1s[1] / 100, b1s[1]], b2s, b2s, [1, 1e9])))
    age, (b1, first, later, written) = np.arange(1.0, 20 * typical)[:, None], np.array(cases).T[..., None, None]
    root = np.sqrt(first * later ** (age - 1) / (1 - np.where(age > 1, later, first) ** (written + age)))
    ratio = root / np.sqrt(first**typical / (1 - first ** (written + typical)))
    numerator = b1**age / (1 - b1 ** (written + age))

    def distance(share: np.ndarray) -> np.ndarray:
        return (numerator / _growth(share, ratio, outside)).sum(axis=1)

    near_one = 1 - np.logspace(-5, -2, 4) if outside < 1 else []  # Only `eps_root` bends the sum there.
    tried = np.concatenate([np.logspace(-30, -2, 29), np.linspace(0.02, 1, 50), near_one])
    truth = distance(tried)
    for width, roots in itertools.product(_WIDTHS, range(4)):
        shares, to_series = _interpolation(width, roots)
        found = chebyshev.chebval(2 * tried**0.5**roots - 1, (distance(shares) @ to_series).T)
        if np.abs(found / truth - 1).max() < _TOLERANCE:
            return width, roots
    return None
