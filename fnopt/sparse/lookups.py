"""Lookups with padding, and pooled bags. Plain indexing is sparse too; these add conveniences."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from fnopt.engine.indexing import along_rows, in_range, sum_by
from fnopt.engine.mesh import mesh_of
from fnopt.engine.placement import host
from fnopt.engine.program import Lookup, RowProgram
from fnopt.params.paths import wide_dtype
from fnopt.params.placement import is_on_host
from fnopt.sparse.rows import Ids, as_ids


def lookup(
    table: ArrayLike,
    ids: Ids,
    padding_id: int | None = None,
    grad_scale: ArrayLike | None = None,
    check: bool = False,
) -> jax.Array:
    """The rows `table[ids]`, where a negative id or `padding_id` gives zeros and touches no row.

    An id past the end reads NaN, as in `jnp.take`, or zeros from a table of integers. A step that meets one changes
    nothing, and `opt.check` names it.

    Args:
        table: An array whose first axis is the row. It may lie in host memory.
        ids: Integers of any shape.
        padding_id: An id that stands for nothing.
        grad_scale: Multiplies the gradient and leaves the value alone. It broadcasts against `ids`.
        check: Raise at once for an id past the end, unless the ids are traced.

    >>> lookup(jnp.array([10.0, 20.0, 30.0]), [2, -1, 0], padding_id=0).tolist()
    [30.0, 0.0, 0.0]
    """
    table, ids = _table_and_ids("lookup", table, ids, padding_id, check)
    rows = _read(table, ids)
    if grad_scale is None:
        return rows
    return _scale_gradient(rows, along_rows(_per_id(grad_scale, ids, "lookup", "grad_scale"), rows.ndim))


def bag(
    table: ArrayLike,
    ids: Ids,
    weights: ArrayLike | None = None,
    segments: Ids | None = None,
    num_bags: int | None = None,
    combine: Literal["sum", "mean", "sqrtn", "max"] = "sum",
    padding_id: int | None = None,
    check: bool = False,
) -> jax.Array:
    """Look up rows and pool them. Padding takes no part, and an empty bag is zero.

    A bag with an id past the end is NaN, as that row is for `lookup`.

    Args:
        table: An array whose first axis is the row. It may lie in host memory.
        ids: Integers. Without `segments`, the last axis is the bag.
        weights: One factor for each id.
        segments: The bag of each id, in any order. One outside `[0, num_bags)` is left out.
        num_bags: How many bags `segments` refers to.
        combine: `"mean"` divides the sum by the sum of the weights, and `"sqrtn"` by the root of the sum
            of their squares. Without `weights` each is 1.
        padding_id: An id that stands for nothing, as negative ids do.
        check: Raise for an id past the end, as `lookup` does.

    >>> bag(jnp.array([10.0, 20.0, 30.0]), [[0, 2], [1, -1], [-1, -1]], combine="mean").tolist()
    [20.0, 20.0, 0.0]
    """
    if combine not in ("sum", "mean", "sqrtn", "max"):
        raise ValueError(f"bag cannot combine by {combine!r}. Use 'sum', 'mean', 'sqrtn' or 'max'.")
    table, ids = _table_and_ids("bag", table, ids, padding_id, check)
    factors = _per_id(1 if weights is None else weights, ids, "bag", "weights")
    dtype = wide_dtype(table.dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        stays_integer = combine == "sum" and not jnp.issubdtype(factors.dtype, jnp.inexact)
        dtype = jnp.result_type(dtype, factors if stays_integer else float)
    factors = factors.astype(dtype)
    if segments is None:
        if ids.ndim == 0 or num_bags is not None:
            raise ValueError("bag needs ids with an axis to pool over, or both `segments` and `num_bags`.")
        total = functools.partial(jnp.sum, axis=ids.ndim - 1)
        largest = functools.partial(jnp.max, axis=ids.ndim - 1, initial=-jnp.inf)
    else:
        segments = as_ids(segments, "bag's `segments`")
        if num_bags is None or ids.ndim != 1 or segments.shape != ids.shape:
            raise ValueError(
                f"With `segments`, bag needs `num_bags` and one segment for each of a vector of ids, but "
                f"got num_bags={num_bags}, ids of shape {ids.shape} and segments of shape {segments.shape}."
            )
        ids = jnp.where(in_range(segments, num_bags), ids, -1)
        total = functools.partial(sum_by, segments, size=num_bags)
        largest = functools.partial(jax.ops.segment_max, segment_ids=segments, num_segments=num_bags)

    is_valid = ids >= 0
    factors = jnp.where(is_valid, factors, 0)
    rows = _read(table, ids).astype(dtype)
    if weights is not None:
        rows = rows * along_rows(factors, rows.ndim)
    if combine == "max":
        pooled = largest(jnp.where(along_rows(is_valid, rows.ndim), rows, -jnp.inf))
        pooled = jnp.where(along_rows(total(is_valid.astype(dtype)) > 0, pooled.ndim), pooled, 0)
    else:
        pooled = total(rows)
    if combine in ("mean", "sqrtn"):
        divisor = total(factors if combine == "mean" else factors**2)
        divisor = jnp.where(divisor == 0, 1, divisor)
        pooled = pooled / along_rows(divisor if combine == "mean" else jnp.sqrt(divisor), pooled.ndim)
    return pooled.astype(table.dtype) if jnp.issubdtype(table.dtype, jnp.floating) else pooled


def _table_and_ids(
    caller: str, table: ArrayLike, ids: Ids, padding_id: int | None, check: bool
) -> tuple[jax.Array, jax.Array]:
    """Check both arguments and make them arrays. The ids become int32, with -1 for `padding_id`."""
    table, ids32 = jnp.asarray(table), as_ids(ids, caller)
    if table.ndim == 0:
        raise ValueError(f"{caller} needs a table with an axis of rows, but got a scalar.")
    if padding_id is not None:
        ids32 = jnp.where(ids32 == padding_id, -1, ids32)
    if check and not any(isinstance(x, jax.core.Tracer) for x in (ids, padding_id)):
        given = np.asarray(ids)
        if (too_large := given[(given >= len(table)) & (given != padding_id)]).size:
            raise IndexError(
                f"{caller} got id {too_large[0]}, but the table has {len(table)} rows, so ids must be below "
                f"{len(table)}. Grow the table, or map unknown ids to -1."
            )
    return table, ids32


def _per_id(numbers: ArrayLike, ids: jax.Array, caller: str, name: str) -> jax.Array:
    try:
        return jnp.broadcast_to(jnp.asarray(numbers), ids.shape)
    except ValueError:
        raise ValueError(
            f"{caller} needs `{name}` to broadcast against the ids, but their shapes are "
            f"{np.shape(numbers)} and {ids.shape}."
        ) from None


def _read(table: jax.Array, ids: jax.Array) -> jax.Array:
    """NaN is added, not selected, so that the gradient passes unchanged and a bag is still summed as it is read."""
    with jax.disable_jit(False):
        rows = (_host_rows if is_on_host(table) else padded_rows)(table, ids)
        if not jnp.issubdtype(rows.dtype, jnp.inexact):
            return rows
        return rows + nan_past(ids, len(table), rows.ndim, rows.dtype)


@jax.jit
def padded_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Zeros for an id out of range. The rewrite knows it by name, and takes only negative ids as padding."""
    mesh, sharding = mesh_of((table, ids)), None
    if mesh and mesh.explicit_axes:  # The rows are laid out as their ids are.
        sharding = NamedSharding(mesh, PartitionSpec(*jax.typeof(ids).sharding.spec))
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding)


@jax.jit
def _host_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    ((rows,),), _ = host.read(RowProgram(lambda own, rows: [rows]), [[table]], [[Lookup(ids.reshape(-1, 1))]], [()])
    return rows.reshape(ids.shape + table.shape[1:])


@functools.partial(jax.jit, static_argnums=(2, 3))
def nan_past(ids: jax.Array, length: ArrayLike, ndim: int, dtype: np.dtype) -> jax.Array:
    """What to add to rows: NaN from id `length` on, else the zero that changes nothing. `pooling` knows it by name."""
    return along_rows(jnp.where(ids >= length, jnp.asarray(jnp.nan, dtype), jnp.asarray(-0.0, dtype)), ndim)


@jax.custom_jvp
def _scale_gradient(rows: jax.Array, factor: jax.Array) -> jax.Array:
    return rows


@_scale_gradient.defjvp
def _scale_gradient_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    rows, factor = primals
    return rows, (tangents[0] * lax.stop_gradient(factor)).astype(rows.dtype)
