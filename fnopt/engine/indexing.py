"""Gathers and scatters by row id. An id out of range is padding."""

import jax
from jax import lax


def in_range(ids: jax.Array, num_rows: int) -> jax.Array:
    return (ids >= 0) & (ids < num_rows)


def at(array: jax.Array, ids: jax.Array, method: str, values: jax.typing.ArrayLike, unique: bool = False) -> jax.Array:
    """`array.at[ids].<method>(values)`, ignoring padding. `unique` promises that no id repeats, padding included."""
    return getattr(array.at[ids], method)(values, mode="drop", wrap_negative_indices=False, unique_indices=unique)


def take_entries(vector: jax.Array, indices: jax.Array) -> jax.Array:
    """`vector[indices]`, clamped. A row program must index an array that all rows share with this."""
    axes = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(vector, lax.expand_dims(indices, [indices.ndim]), axes, (1,), mode="clip")


def sum_by(segment_ids: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """`segment_sum` into `size` rows, leaving out padding."""
    return jax.ops.segment_sum(values, segment_ids, size, mode="drop")


def along_rows(per_row: jax.Array, ndim: int) -> jax.Array:
    """Shape one number per row so that it broadcasts over rows of `ndim - 1` axes."""
    return per_row.reshape(per_row.shape + (1,) * (ndim - per_row.ndim))
