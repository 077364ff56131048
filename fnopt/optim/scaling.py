"""Dynamic loss scaling: a guard whose factor keeps float16 gradients from underflowing."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from fnopt.optim.nodes import Guard
from fnopt.optim.stage import Scope
from fnopt.params.paths import Arrays

_GROWTH_LIMIT = 2.0**64  # Gradients that are all zero would let the scale grow until it is infinite.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LossScale(Guard):
    """It sees gradients that are already unscaled, so it only has to notice that one is not finite."""

    initial: float
    growth_interval: int
    min_scale: float
    rehearses: ClassVar = False
    kind: str = "loss_scale"

    def init_shared(self, scope: Scope) -> Arrays:
        own = {"scale": jnp.full((), self.initial, jnp.float32), "streak": jnp.zeros((), jnp.int32)}
        return super().init_shared(scope) | own

    def can_recover(self, shared: Arrays) -> jax.Array:
        """Whether an overflow now is routine. At the lowest scale it is a fault, which `check` reports."""
        return shared["scale"] > self.min_scale

    def judge(self, shared: Arrays, finite: jax.Array) -> tuple[jax.Array, Arrays]:
        streak, scale = jnp.where(finite, shared["streak"] + 1, 0), shared["scale"]
        grows = streak >= self.growth_interval
        grown = jnp.where(grows & (scale < _GROWTH_LIMIT), 2 * scale, scale)
        own = {"scale": jnp.where(finite, grown, jnp.maximum(scale / 2, self.min_scale))}
        return finite, super().judge(shared, finite)[1] | own | {"streak": jnp.where(grows, 0, streak)}

    def info(self, shared: Arrays, step: jax.Array) -> Arrays:
        return {"scale": shared["scale"], "skips": shared["skips"]}
