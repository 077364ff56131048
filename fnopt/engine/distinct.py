"""Finding the distinct ids of a batch by sorting, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.indexing import at, in_range


def distinct(ids: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The distinct ids in increasing order, then filler; and each id's place among them, which filler lacks."""
    size = len(ids)
    ids = jnp.where(in_range(ids, num_rows), ids, num_rows)
    ordered, source = lax.sort_key_val(ids, jnp.arange(size, dtype=jnp.int32))
    first = (ordered != jnp.roll(ordered, 1)) | (jnp.arange(size, dtype=jnp.int32) == 0)
    rank = jnp.where(ordered < num_rows, _running_count(first) - 1, size)
    return at(jnp.full_like(ids, num_rows), rank, "set", ordered), at(
        jnp.zeros_like(ids), source, "set", rank, unique=True
    )


def _running_count(flags: jax.Array) -> jax.Array:
    """`cumsum`, which some versions of JAX export for accelerators as a loop over the elements."""
    return lax.platform_dependent(flags.astype(jnp.int32), cpu=lax.cumsum, default=_by_doubling)


def _by_doubling(counts: jax.Array) -> jax.Array:
    """`cumsum` in shifts of 1, 2, 4 and so on. `associative_scan` would add a tenth of a second of tracing."""
    for level in range(max(len(counts) - 1, 0).bit_length()):
        counts = lax.add(counts, lax.pad(counts, np.int32(0), [(2**level, -(2**level), 0)]))
    return counts
