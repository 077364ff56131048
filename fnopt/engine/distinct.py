"""Finding the distinct ids of a batch in few kernels: a sort, and a search that XLA fuses into its use."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.indexing import in_range, take_entries


@jax.jit
def search(ordered: jax.Array, keys: jax.Array) -> jax.Array:
    """For each key, how many of the `ordered` ones are smaller. `jnp.searchsorted` takes longer to trace, or loops."""
    place, size = lax.full_like(keys, 0, np.int32), len(ordered)
    while size > 1:
        middle = lax.add(place, np.int32(size // 2))
        place, size = lax.select(lax.lt(take_entries(ordered, middle), keys), middle, place), size - size // 2
    return place + (take_entries(ordered, place) < keys) if size else place


def starts_a_run(ordered: jax.Array) -> jax.Array:
    before = lax.iota(np.int32, len(ordered)) - 1
    return (before < 0) | (ordered != take_entries(ordered, before)) if len(ordered) else before < 0


def distinct(ids: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The distinct ids in increasing order, then `num_rows` as filler; and each id's place there, or -1 for filler."""
    ids = jnp.where(in_range(ids, num_rows), ids, num_rows)
    ordered = lax.sort(ids, is_stable=False)
    found = lax.sort(jnp.where(starts_a_run(ordered), ordered, num_rows), is_stable=False)
    return found, jnp.where(ids < num_rows, search(found, ids), -1)
