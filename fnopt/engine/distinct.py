"""Finding the distinct ids of a batch."""

import functools
from typing import NamedTuple

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.indexing import at, in_range
from fnopt.engine.mesh import mesh_of

_GOLDEN = np.uint32(2654435761)  # Knuth's multiplier, 2**32 over the golden ratio.
_NONE = np.int32(-1)


class Distinct(NamedTuple):
    """`ids` has the `used` distinct ids, then filler. Input `i` is `ids[place[i]]`; filler has no place."""

    ids: jax.Array
    place: jax.Array
    used: jax.Array


def distinct(ids: jax.Array, num_rows: int) -> Distinct:
    """The distinct ids in no promised order, by the method that is fastest on the platform."""
    if mesh_of(ids) or not len(ids):
        return by_sorting(ids, num_rows)
    return lax.platform_dependent(
        ids, cpu=lambda ids: by_hashing(ids, num_rows), default=lambda ids: by_sorting(ids, num_rows)
    )


def by_sorting(ids: jax.Array, num_rows: int) -> Distinct:
    """The distinct ids in increasing order."""
    size = len(ids)
    ids = jnp.where(in_range(ids, num_rows), ids, num_rows)
    ordered, source = lax.sort_key_val(ids, jnp.arange(size, dtype=jnp.int32))
    first = (ordered != jnp.roll(ordered, 1)) | (jnp.arange(size) == 0)
    rank = jnp.where(ordered < num_rows, _running_count(first) - 1, size)
    place = at(jnp.zeros_like(ids), source, "set", rank)
    count = jnp.sum(first & (ordered < num_rows), dtype=jnp.int32)
    return Distinct(at(jnp.full_like(ids, num_rows), rank, "set", ordered), place, count)


def _running_count(flags: jax.Array) -> jax.Array:
    """`cumsum`, which some versions of JAX export for accelerators as a loop over the elements."""
    return lax.platform_dependent(flags.astype(jnp.int32), cpu=lax.cumsum, default=_by_doubling)


def _by_doubling(counts: jax.Array) -> jax.Array:
    """`cumsum` in shifts of 1, 2, 4 and so on. `associative_scan` would add a tenth of a second of tracing."""
    for level in range(max(len(counts) - 1, 0).bit_length()):
        counts = lax.add(counts, lax.pad(counts, np.int32(0), [(2**level, -(2**level), 0)]))
    return counts


def by_hashing(ids: jax.Array, num_rows: int) -> Distinct:
    """The distinct ids in the order they first appear. On CPU this is several times faster than a sort."""
    return _hash(jnp.where(in_range(ids, num_rows), ids, _NONE))


@jax.jit
@jax.custom_batching.sequential_vmap
def _hash(ids: jax.Array) -> Distinct:
    """Enter the ids in a hash table, one at a time.

    XLA compiles a loop that touches only a few scalars in each turn into one kernel. That runs about as fast
    as the dozens of kernels of a vectorized form, and compiles in a quarter of the time. Every read ends in
    the inner loop's carry, which orders it before the writes, so that no array is copied.
    """
    size = len(ids)
    bits = (2 * size - 1).bit_length()
    get = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

    def enter(carry: tuple[jax.Array, jax.Array, Distinct]) -> tuple[jax.Array, jax.Array, Distinct]:
        i, buckets, (found, places, used) = carry
        id = get(ids, i)
        stride = id | 1  # An odd stride visits every bucket.

        def probe(last: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            bucket = (last[0] + stride) & (2**bits - 1)
            place = get(buckets, bucket)
            return bucket, place, (place != _NONE) & (get(found, place) != id)

        home = (id.astype(jnp.uint32) * _GOLDEN >> (32 - bits)).astype(jnp.int32)
        bucket, place, _ = lax.while_loop(lambda last: last[2], probe, (home - stride, home, jnp.bool_(True)))
        is_new = (id != _NONE) & (place == _NONE)
        place = lax.select(is_new, used, place)
        found = put(found, lax.select(is_new, id, _NONE), used)
        used += is_new.astype(jnp.int32)
        return i + 1, put(buckets, place, bucket), Distinct(found, put(places, place, i), used)

    zero, blank = jnp.int32(0), jnp.full(size, _NONE)
    start = zero, jnp.full(2**bits, _NONE), Distinct(blank, blank, zero)
    return lax.while_loop(lambda carry: carry[0] < size, enter, start)[2]
