"""Dynamic loss scaling: a guard whose factor keeps float16 gradients from underflowing."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Scalar
from fnopt.optim.nodes import Guard
from fnopt.optim.stage import Metrics, Scope, Shared

_GROWTH_LIMIT = 2.0**64  # Gradients that are all zero would let the scale grow until it is infinite.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LossScale(Guard):
    """The stage behind `loss_scale`. Gradients reach it unscaled, so it only checks them and adjusts the scale."""

    initial: Scalar
    growth_interval: int
    min_scale: Scalar
    dry_runs: ClassVar = False
    kind: str = "loss_scale"

    def init_shared(self, scope: Scope) -> Shared:
        scaling = {"scale": jnp.full((), self.initial, jnp.float32), "streak": jnp.zeros((), jnp.int32)}
        return super().init_shared(scope) | scaling

    def can_recover(self, shared: Shared) -> jax.Array:
        """Whether an overflow now is routine. At the lowest scale it is a fault, which `check` reports."""
        return shared["scale"] > self.min_scale

    def judge(self, shared: Shared, finite: jax.Array) -> tuple[jax.Array, Shared]:
        streak, scale = jnp.where(finite, shared["streak"] + 1, 0), shared["scale"]
        grows = streak >= self.growth_interval
        grown = jnp.where(grows & (scale < _GROWTH_LIMIT), 2 * scale, scale)
        scale = jnp.where(finite, grown, jnp.maximum(scale / 2, self.min_scale))
        return finite, super().judge(shared, finite)[1] | {"scale": scale, "streak": jnp.where(grows, 0, streak)}

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        return {"scale": shared["scale"], "skips": shared["skips"]}
