"""Keeping reads of a table ahead of the writes to it."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from fnopt import jax_internals

T = TypeVar("T")


def fenced(compute: Callable[[], T], needed: Callable[[], bool] = lambda: True) -> T:
    """Call `compute`, and have all its results in memory before anything that uses one of them starts.

    XLA fuses a gather into each of its consumers. When one of those is not ordered before the scatter into
    the same table, XLA copies the whole table. An optimization barrier prevents this, but the CPU compiler of
    JAX 0.10 drops barriers before it fuses, so on CPU the computation is also kept in a call of its own.

    The fence is left out if `needed()` is false. That is called after `compute` has been traced, so it may depend on
    what tracing found out.
    """
    traced = jax.jit(compute)
    traced.eval_shape()
    if not needed():
        return traced()
    results = lax.platform_dependent(cpu=lambda: jax_internals.not_inlined(traced()), default=traced)
    leaves, structure = jax.tree.flatten(results)
    axes = list(map(jax_internals.varying_axes, leaves))
    # Inside `shard_map`, JAX 0.10 makes all of a barrier's operands vary between devices if one does.
    held = {
        own: iter(lax.optimization_barrier([x for x, a in zip(leaves, axes) if a == own]))
        for own in dict.fromkeys(axes)
    }
    return structure.unflatten(next(held[own]) for own in axes)
