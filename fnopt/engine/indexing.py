"""Addressing rows by ids, of which those out of range are filler."""

import jax


def in_range(ids: jax.Array, num_rows: int) -> jax.Array:
    return (ids >= 0) & (ids < num_rows)


def at(array: jax.Array, ids: jax.Array, method: str, values: jax.typing.ArrayLike) -> jax.Array:
    """`array.at[ids].<method>(values)`, ignoring filler ids."""
    return getattr(array.at[ids], method)(values, mode="drop", wrap_negative_indices=False)


def sum_by(place: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """`segment_sum` into `size` rows, leaving out filler."""
    return jax.ops.segment_sum(values, place, size, mode="drop")


def along_rows(flags: jax.Array, ndim: int) -> jax.Array:
    """Shape one number per row so that it broadcasts over rows of `ndim - 1` axes."""
    return flags.reshape(flags.shape + (1,) * (ndim - flags.ndim))
