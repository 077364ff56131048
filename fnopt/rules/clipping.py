"""Gradient stages. They see a table's gradient after repeated ids have been summed."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from fnopt.optim.counts import incremented
from fnopt.optim.hyper import Scalar, is_known, positive, scalar, stage_name
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Applied, Idle, Metrics, Prepared, Scope, Shared, Slots, Stage, StepInputs
from fnopt.rules.roots import sqrt
from fnopt.rules.stages import builtin_stage


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _ClipByGlobalNorm(Stage):
    max_norm: Scalar
    phase: ClassVar = "grad"
    reduces: ClassVar = True
    kind: str = "clip_by_global_norm"

    def init_shared(self, scope: Scope) -> Shared:
        return {"norm": jnp.zeros((), jnp.float32), "clips": jnp.zeros((), jnp.int32)}

    def prepare(self, shared: Shared, inputs: StepInputs) -> Prepared:
        squares, scale = inputs.square_sum()
        norm = sqrt(squares)
        clipped = norm > self.max_norm * scale
        factor = jnp.where(clipped, self.max_norm / jnp.where(clipped, norm, 1), 1)
        factor += 0 * norm  # An infinite norm must not pass for a zero gradient, so this makes it NaN.
        shared = {"norm": (norm / scale).astype(jnp.float32), "clips": incremented(shared["clips"], clipped)}
        return Prepared((jnp.where(clipped, scale, 1), factor), shared, jnp.isfinite(norm))

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: tuple[jax.Array, jax.Array]) -> Applied:
        scale, factor = context  # Their product may underflow.
        return param, grad * scale.astype(grad.dtype) * factor.astype(grad.dtype), slots

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        return shared


def clip_by_global_norm(max_norm: Scalar, *, name: str | None = None) -> Optimizer:
    """Scale the gradients down together if their joint norm exceeds `max_norm`.

    The norm covers the unfrozen leaves that this stage applies to. If a gradient is not finite, the step is
    counted as non-finite and all become NaN: add `skip_nonfinite` to survive that.

    >>> import fnopt
    >>> opt, w = fnopt.chain(clip_by_global_norm(2.5), fnopt.sgd(1.0)), jnp.zeros(2)
    >>> w, state = opt.update(w, jnp.array([3.0, 4.0]), opt.init(w))
    >>> w.tolist(), opt.info(state)["clip_by_global_norm/norm"]
    ([-1.5, -2.0], 5.0)
    """
    kind = "clip_by_global_norm"
    return Optimizer(_ClipByGlobalNorm(name=stage_name(kind, name), max_norm=positive(kind, "max_norm", max_norm)))


@builtin_stage("grad", idle=lambda values: Idle())
def _clip_by_value(param: jax.Array, grad: jax.Array, *, limit: Scalar, high: Scalar) -> jax.Array:
    return jnp.clip(grad, limit, high)


def clip_by_value(limit: Scalar, high: Scalar | None = None, *, name: str | None = None) -> Optimizer:
    """Limit each entry of the gradient to `[-limit, limit]`, or to `[limit, high]` if both are given.

    >>> import fnopt
    >>> opt, w = fnopt.chain(clip_by_value(1.0), fnopt.sgd(1.0)), jnp.zeros(2)
    >>> opt.update(w, jnp.array([3.0, -0.5]), opt.init(w))[0].tolist()
    [-1.0, 0.5]
    """
    kind = "clip_by_value"
    lower = -positive(kind, "limit", limit) if high is None else scalar(kind, "limit", limit)
    upper = -lower if high is None else scalar(kind, "high", high)
    if (is_known(lower) and not lower <= 0) or (is_known(upper) and not upper >= 0):
        raise ValueError(
            f"{kind} needs a range that holds 0, the gradient of an untouched row, but got [{lower}, {upper}]."
        )
    return _clip_by_value(limit=lower, high=upper, name=name)
