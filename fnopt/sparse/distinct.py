"""Finding the distinct ids of a batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.sparse.mesh import mesh_of, take_rows

_GOLDEN = np.uint32(2654435761)  # Knuth's multiplier, 2**32 over the golden ratio.


class Distinct(NamedTuple):
    """`ids` has the `used` distinct ids, then filler. Input `i` is `ids[place[i]]`; filler has no place."""

    ids: jax.Array
    place: jax.Array
    used: jax.Array


def in_range(ids: jax.Array, num_rows: int) -> jax.Array:
    return (ids >= 0) & (ids < num_rows)


def at(array: jax.Array, ids: jax.Array, method: str, values: jax.typing.ArrayLike) -> jax.Array:
    """`array.at[ids].<method>(values)`, ignoring filler ids."""
    return getattr(array.at[ids], method)(values, mode="drop", wrap_negative_indices=False)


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
    counts = flags.astype(jnp.int32)
    return lax.platform_dependent(counts, cpu=lax.cumsum, default=lambda x: lax.associative_scan(jnp.add, x))


def by_hashing(ids: jax.Array, num_rows: int) -> Distinct:
    """The distinct ids in the order they first appear. On CPU this is several times faster than a sort."""
    size = len(ids)
    leader = _first_appearance(ids, num_rows)
    rank = jnp.cumsum(leader == jnp.arange(size), dtype=jnp.int32)
    place = jnp.where(leader < size, take_rows(rank, leader) - 1, size)
    return Distinct(at(jnp.full_like(ids, num_rows), place, "set", ids), place, rank[-1])


def _first_appearance(ids: jax.Array, num_rows: int) -> jax.Array:
    """For each id, the first position that holds it; for filler, `len(ids)`.

    In each round the ids still unplaced claim a bucket, and the earliest position wins it. Those that lose
    to a different id try again under another hash. Every round places some id; three usually place all.
    """
    size = len(ids)
    bits = (4 * size - 1).bit_length()
    positions = jnp.arange(size, dtype=jnp.int32)

    def winners(buckets: jax.Array, count: int) -> jax.Array:
        return take_rows(at(jnp.full(count, size, jnp.int32), buckets, "min", positions), buckets)

    if num_rows <= 2**bits:
        return jnp.where(in_range(ids, num_rows), winners(ids, num_rows), size)

    def one_round(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leader, multiplier = carry
        hashed = (ids.astype(jnp.uint32) * multiplier >> (32 - bits)).astype(jnp.int32)
        winner = winners(jnp.where(leader < 0, hashed, -1), 2**bits)
        return jnp.where((leader < 0) & (take_rows(ids, winner) == ids), winner, leader), multiplier * _GOLDEN

    unplaced = jnp.where(in_range(ids, num_rows), -1, size).astype(jnp.int32)
    return lax.while_loop(lambda carry: carry[0].min() < 0, one_round, (unplaced, jnp.uint32(_GOLDEN)))[0]


def sum_by(place: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """`segment_sum` into `size` rows, leaving out filler."""
    return jax.ops.segment_sum(values, place, size, mode="drop")
