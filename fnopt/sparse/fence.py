"""Keeping reads of a table ahead of the writes to it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.sparse.mesh import zeros_of

T = TypeVar("T")


def fenced(compute: Callable[[], T], needed: Callable[[], bool] = lambda: True) -> T:
    """Call `compute`, and have all its results in memory before anything that uses one of them starts.

    XLA fuses a gather into each of its consumers. When one of those is not ordered before the scatter into
    the same table, XLA copies the whole table. An optimization barrier prevents this on accelerators, but
    the CPU compiler of JAX 0.10 drops barriers before it fuses. Nothing fuses across a conditional, so on
    CPU the computation goes inside one whose condition the compiler cannot see to be true.

    `needed` is asked once `compute` has been traced, so it may depend on what that found.
    """
    traced = jax.jit(compute, inline=True)
    types = traced.eval_shape()
    if not needed():
        return traced()
    always = lax.platform_dependent(
        cpu=lambda: lax.optimization_barrier(jnp.bool_(True)), default=lambda: jnp.bool_(True)
    )
    return lax.optimization_barrier(lax.cond(always, traced, lambda: jax.tree.map(zeros_of, types)))
