"""Telling the compiler where not to fuse, above all to keep reads of a table ahead of the writes to it."""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")


def fenced(compute: Callable[[], T], needed: Callable[[], bool] = lambda: True) -> T:
    """Call `compute`, and have all its results in memory before anything that uses one of them starts.

    XLA fuses a gather into each of its consumers. When one of those is not ordered before the scatter into
    the same table, XLA copies the whole table. An optimization barrier prevents this, but the CPU compiler of
    JAX 0.10 drops barriers before it fuses, so on CPU the computation is also kept apart.

    `needed` is asked once `compute` has been traced, so it may depend on what that found.
    """
    traced = jax.jit(compute)
    traced.eval_shape()
    return lax.optimization_barrier(_not_inlined(traced, traced)) if needed() else traced()


def apart(on_cpu: Callable[[], T], elsewhere: Callable[[], T]) -> T:
    """The result of either function. A CPU's compiler fuses nothing into `on_cpu` or out of it."""
    return _not_inlined(jax.jit(on_cpu), elsewhere)


def _not_inlined(jitted: Callable[[], T], elsewhere: Callable[[], T]) -> T:
    def on_cpu() -> T:
        return cast(T, set_xla_metadata(jitted(), inlineable="false"))  # It marks the call that made the values.

    return lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def is_copied_slowly(row_shape: tuple[int, ...]) -> bool:
    """Whether LLVM copies such a row entry by entry, at twice the cost, when a gather does nothing else."""
    return 32 < math.prod(row_shape) <= 64


def as_vectors(rows: jax.Array) -> jax.Array:
    """The same rows, through a select that has LLVM move them with vector instructions."""
    return jnp.where(rows == rows, rows, -rows)
