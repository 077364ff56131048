"""Keeping reads of a table ahead of the writes to it."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")


def fenced(compute: Callable[[], T], needed: Callable[[], bool] = lambda: True) -> T:
    """Call `compute`, and have all its results in memory before anything that uses one of them starts.

    XLA fuses a gather into each of its consumers. When one of those is not ordered before the scatter into
    the same table, XLA copies the whole table. An optimization barrier prevents this on accelerators, but
    the CPU compiler of JAX 0.10 drops barriers before it fuses. Nothing fuses across a call, so on CPU the
    computation is one that the compiler may not inline.

    `needed` is asked once `compute` has been traced, so it may depend on what that found.
    """
    traced = jax.jit(compute)
    traced.eval_shape()
    if not needed():
        return traced()
    return lax.platform_dependent(cpu=lambda: _not_inlined(traced), default=lambda: lax.optimization_barrier(traced()))


def apart(compute: Callable[[], T]) -> T:
    """Call `compute` so that a CPU's compiler fuses nothing into it or out of it."""
    return _not_inlined(jax.jit(compute))


def _not_inlined(jitted: Callable[[], T]) -> T:
    return set_xla_metadata(jitted(), inlineable="false")
