"""Deduplicating a batch's ids in few kernels: a sort, and a binary search that XLA fuses into its consumer."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.indexing import in_range, take_entries


@jax.jit
def search(ordered: jax.Array, keys: jax.Array) -> jax.Array:
    """`jnp.searchsorted(ordered, keys)`, unrolled. JAX's takes longer to trace, or compiles to a loop."""
    index, size = lax.full_like(keys, 0, np.int32), len(ordered)
    while size > 1:
        middle = lax.add(index, np.int32(size // 2))
        index, size = lax.select(lax.lt(take_entries(ordered, middle), keys), middle, index), size - size // 2
    return index + (take_entries(ordered, index) < keys) if size else index


def starts_a_run(ordered: jax.Array) -> jax.Array:
    """A mask of the first occurrence of each value in a sorted vector."""
    before = lax.iota(np.int32, len(ordered)) - 1
    return (before < 0) | (ordered != take_entries(ordered, before)) if len(ordered) else before < 0


def distinct(ids: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The sorted unique ids, padded with `num_rows`; and the inverse, each id's index there or -1 for padding."""
    ids = jnp.where(in_range(ids, num_rows), ids, num_rows)
    ordered = lax.sort(ids, is_stable=False)
    unique = lax.sort(jnp.where(starts_a_run(ordered), ordered, num_rows), is_stable=False)
    return unique, jnp.where(ids < num_rows, search(unique, ids), -1)
