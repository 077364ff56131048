"""Addressing rows by ids, of which those out of range are filler."""

import jax
from jax import lax


def in_range(ids: jax.Array, num_rows: int) -> jax.Array:
    return (ids >= 0) & (ids < num_rows)


def at(array: jax.Array, ids: jax.Array, method: str, values: jax.typing.ArrayLike, unique: bool = False) -> jax.Array:
    """`array.at[ids].<method>(values)`, ignoring filler ids. `unique` promises that no id repeats, filler included."""
    return getattr(array.at[ids], method)(values, mode="drop", wrap_negative_indices=False, unique_indices=unique)


def take_entries(vector: jax.Array, indices: jax.Array) -> jax.Array:
    """`vector[indices]`, clamped. A row program reads in this way what rows share."""
    axes = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(vector, lax.expand_dims(indices, [indices.ndim]), axes, (1,), mode="clip")


def sum_by(place: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """`segment_sum` into `size` rows, leaving out filler."""
    return jax.ops.segment_sum(values, place, size, mode="drop")


def along_rows(flags: jax.Array, ndim: int) -> jax.Array:
    """Shape one number per row so that it broadcasts over rows of `ndim - 1` axes."""
    return flags.reshape(flags.shape + (1,) * (ndim - flags.ndim))
