"""The schedule that Optax lacks. Any function of the step is a schedule, Optax's included."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnopt.optim.hyper import Scalar, is_known, number, positive


@dataclasses.dataclass(frozen=True, repr=False)
class _Cyclical:
    low: Scalar
    high: Scalar
    half_period: Scalar
    gamma: Scalar

    def __call__(self, step: ArrayLike) -> jax.Array:
        step, period = jnp.asarray(step), 2 * self.half_period
        whole = is_known(period) and period == int(period) < 2**31  # Then the phase is exact at any step.
        phase = (step % int(period)).astype(float) if whole else step.astype(float) % period
        height = 1 - jnp.abs(phase / self.half_period - 1)
        return self.low + (self.high - self.low) * height * self.gamma ** step.astype(float)

    def __repr__(self) -> str:
        return f"cyclical({self.low}, {self.high}, {self.half_period}, gamma={self.gamma})"


def cyclical(low: Scalar, high: Scalar, half_period: Scalar, gamma: Scalar = 1.0) -> Callable[[ArrayLike], jax.Array]:
    """A triangular cycle (Smith, 2017): from `low` up to `high` in `half_period` steps, and down again.

        lr = low + (high - low) * (1 - abs(step / half_period % 2 - 1)) * gamma**step

    >>> [cyclical(1.0, 3.0, 2)(step).item() for step in range(6)]
    [1.0, 2.0, 3.0, 2.0, 1.0, 2.0]
    """
    low = number("cyclical", "low", low, low=0)
    high = number("cyclical", "high", high, low=float(low) if is_known(low) else 0)
    gamma = number("cyclical", "gamma", gamma, low=0)
    if is_known(gamma) and gamma > 1:
        raise ValueError(f"cyclical needs gamma to be at most 1, but got {gamma}.")
    return _Cyclical(
        low, high, number("cyclical", "half_period", positive("cyclical", "half_period", half_period)), gamma
    )
