"""Stochastic rounding of float32 results to 16 bits."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from fnopt.engine.indexing import along_rows


def noise(seed: jax.Array, step: jax.Array, rows: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    """Uniform numbers in [0, 1) for a block of `rows`, or for a whole array.

    Each is a hash of the array's seed, the step, the row and the column. So a run repeats from its state,
    and gives the same bits however its rows are batched or sharded.
    """
    seed = _mix(_mix(step.astype(jnp.uint32)) ^ seed)
    rows = jnp.arange(shape[0] if shape else 1) if rows is None else rows
    columns = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(1, *shape[1:])
    bits = _mix(along_rows(_mix(rows.astype(jnp.uint32) ^ seed), columns.ndim) + columns)
    return (bits >> 8).astype(jnp.float32).reshape(shape) * 2.0**-24


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_stochastically(x: jax.Array, uniform: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round float32 up or down, with the probabilities that make the expected result `x`."""
    info = jnp.finfo(dtype)
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint32) & 0x7F800000, jnp.float32)
    smallest = max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))
    spacing = jnp.maximum(power_of_two * float(info.eps), smallest)
    steps = x / spacing
    below = jnp.floor(steps)
    rounded = jnp.where(uniform < steps - below, below + 1, below) * spacing
    return jnp.where(jnp.isfinite(x), rounded, x).astype(dtype)


@round_stochastically.defjvp
def _round_jvp(
    dtype: DTypeLike, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return round_stochastically(*primals, dtype), tangents[0].astype(dtype)
