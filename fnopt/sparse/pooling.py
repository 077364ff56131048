"""Handing lookups and bags to a backend, and keeping the gradient of a bag as one row."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.compat import JaxprEqn
from fnopt.engine.backend import read_rows
from fnopt.engine.indexing import along_rows, in_range
from fnopt.engine.mesh import ShardAxes, by_example, mesh_of, on_auto_axes, replicate, shard_axes, spec_of, typed_like
from fnopt.engine.program import LookupGradient
from fnopt.params.paths import wide_dtype
from fnopt.sparse.notes import BroadcastProduct, Cause, Gathered, Noted, Table
from fnopt.sparse.rows import as_ids

_FEWEST_ENTRIES = 2**12  # A smaller lookup is left as it was written: a kernel would gain nothing.
_NARROWEST = 8  # So is one of narrower rows, unless they are pooled: XLA can fuse it into its use.
_MOST_FACTORS = 8
_LONGEST_BAG = 1024  # One thread adds up a bag, one row after another.


def table_note(read: Callable[..., jax.Array], arrays: Any, table: jax.Array, stored: bool = False) -> Table:
    """The note for a table that `read(shard_axes, widen, arrays, ids, weights)` reads, as `read_rows` does."""
    axes, is_known = shard_axes(table), spec_of(table) is not None

    def rows(ids: jax.Array, weights: jax.Array | None = None, widen: bool = False) -> jax.Array:
        function, mesh = functools.partial(read, axes, widen), mesh_of((table, ids))
        if mesh and mesh.explicit_axes:
            function = on_auto_axes(function, mesh, jax.P(*tuple(jax.typeof(ids).sharding.spec)[:1]))
        elif mesh and is_known and axes is None:  # The model would be split by the table's columns.
            return by_example(function(arrays, replicate(ids, mesh), weights), mesh)
        return function(arrays, ids, weights)

    # Where the sharding is not known, the partitioner does best with a gather as it was written.
    return Table(rows, stored, functools.partial(rows, widen=True) if is_known or not mesh_of(table) else None)


def stored_table(array: jax.Array) -> Noted:
    return Noted(array, table_note(_read_stored, array, array, stored=True))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read_stored(
    axes: ShardAxes, widen: bool, table: jax.Array, ids: jax.Array, weights: jax.Array | None
) -> jax.Array:
    return read_rows(lambda rows: [rows.astype(wide_dtype(rows.dtype)) if widen else rows], [table], ids, weights, axes)


def _is_large(value: jax.Array) -> bool:
    """Whether to follow a value. One whose type says how it is sharded could not be rearranged freely."""
    mesh = mesh_of(value)
    is_untyped = not mesh or not (mesh.explicit_axes or mesh.manual_axes)
    return jnp.issubdtype(value.dtype, jnp.floating) and value.size >= _FEWEST_ENTRIES and is_untyped


def is_split_by_example(*arrays: jax.Array) -> bool:
    """Whether explicit axes split these arrays along the first axis at most."""
    return not any(any(tuple(jax.typeof(array).sharding.spec)[1:]) for array in arrays)


def gathered(eqn: JaxprEqn, note: Table, table: jax.Array, indices: jax.Array, value: jax.Array) -> Noted | None:
    """A gather of whole rows, as the table's own read."""
    axes, row = eqn.params["dimension_numbers"], table.shape[1:]
    if axes.start_index_map != (0,) or axes.operand_batching_dims or eqn.params["slice_sizes"][1:] != row:
        return None
    if value.shape != indices.shape[:-1] + row or min(axes.offset_dims, default=value.ndim) < indices.ndim - 1:
        return None
    if mesh := mesh_of((table, indices)):
        is_left = indices.size < mesh.size or (note.stored and not note.pool) or not is_split_by_example(indices)
    else:
        is_left = not _is_large(value)
    if is_left or (mesh and mesh.manual_axes):
        return None
    ids, fill = as_ids(indices[..., 0], "A lookup"), 0.0
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = float(eqn.params["fill_value"])
        ids = jnp.where(in_range(ids, len(table)), ids, -1)
    else:
        ids = lax.clamp(np.int32(0), ids, np.int32(len(table) - 1))
    if note.stored and math.prod(row) < _NARROWEST and not mesh:
        return Noted(value, Gathered(note, ids, fill) if note.pool else None)
    rows = note.read(ids.reshape(-1)).reshape(value.shape)
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and (fill or not note.pool):
        rows = jnp.where(along_rows(ids < 0, rows.ndim), jnp.asarray(fill, rows.dtype), rows)
    return Noted(typed_like(rows, value), Gathered(note, ids, fill) if note.pool and _is_large(value) else None)


def follow(eqn: JaxprEqn, inputs: list[Noted], value: jax.Array) -> Noted | None:
    """Follow the rows looked up through casts and weights, and their gradient through products."""
    rule = _FOLLOWED.get(eqn.primitive)
    return rule(eqn, *inputs, value) if rule and _is_large(value) else None


def _multiply(eqn: JaxprEqn, left: Noted, right: Noted, value: jax.Array) -> Noted | None:
    for (rows, note), other in ((left, right), (right, left)):
        factors = _factors(other, value)
        if isinstance(note, Gathered) and rows.shape == value.shape and _per_id(factors, note.ids):
            weights = _product(factors, note.ids, value)
            return Noted(value, note._replace(weights=weights if note.weights is None else note.weights * weights))
    factors = _factors(left, value) + _factors(right, value)
    return Noted(value, BroadcastProduct(factors)) if len(factors) <= _MOST_FACTORS else None


def _negate(eqn: JaxprEqn, operand: Noted, value: jax.Array) -> Noted | None:
    return _multiply(eqn, operand, Noted(-1), value)


def _cast(eqn: JaxprEqn, operand: Noted, value: jax.Array) -> Noted | None:
    note = operand.note
    if isinstance(note, BroadcastProduct) and len(note.factors) == 1:
        return Noted(value, BroadcastProduct((note.factors[0].astype(value.dtype),)))
    return Noted(value, note) if isinstance(note, Gathered) and value.dtype == wide_dtype(operand.value.dtype) else None


def _broadcast(eqn: JaxprEqn, operand: Noted, value: jax.Array) -> Noted | None:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], np.shape(operand.value)))
    if value.ndim < 2 or list(sizes) != sorted(sizes):
        return None
    factor = jnp.asarray(operand.value, value.dtype).reshape([sizes.get(axis, 1) for axis in range(value.ndim)])
    return Noted(value, BroadcastProduct((factor,)))


_FOLLOWED = {
    lax.mul_p: _multiply,
    lax.neg_p: _negate,
    lax.convert_element_type_p: _cast,
    lax.broadcast_in_dim_p: _broadcast,
}


def _factors(item: Noted, result: jax.Array) -> tuple[jax.Array, ...]:
    """An operand as a product of arrays with the result's type and number of axes."""
    if isinstance(item.note, BroadcastProduct):
        return item.note.factors
    return (jnp.array(item.value, result.dtype, copy=False, ndmin=result.ndim),)


def _per_id(factors: Sequence[jax.Array], ids: jax.Array) -> bool:
    return all(math.prod(factor.shape[ids.ndim :]) == 1 for factor in factors)


def _product(factors: Sequence[jax.Array], ids: jax.Array, rows: jax.Array) -> jax.Array:
    """One weight for each id."""
    ones = jnp.ones(ids.shape + (1,) * (rows.ndim - ids.ndim), rows.dtype)
    return functools.reduce(jnp.multiply, factors, ones).reshape(ids.shape)


def as_it_is(item: Noted) -> Noted:
    """The item without a note on how to compute it again, which would go round a barrier or a custom derivative."""
    return Noted(item.value) if isinstance(item.note, Gathered | BroadcastProduct) else item


def pool(eqn: JaxprEqn, note: Gathered, value: jax.Array) -> Noted | None:
    """Add up a bag as its rows are read, so that they are never written out."""
    axis, *others = eqn.params["axes"] or (note.ids.ndim,)
    if others or axis >= note.ids.ndim or note.ids.shape[axis] > _LONGEST_BAG or not note.table.pool:
        return None

    def by_bag(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    ids, weights = by_bag(note.ids), None if note.weights is None else by_bag(note.weights)
    sums = note.table.pool(ids, weights)
    if note.fill:
        filled = jnp.where(ids < 0, note.fill * (1 if weights is None else weights), 0)
        sums += along_rows(filled.sum(1, sums.dtype), sums.ndim)
    return Noted(sums.reshape(value.shape).astype(value.dtype), Cause(eqn))


def as_terms(ids: jax.Array, updates: Noted) -> LookupGradient | None:
    """What a scatter adds to whole rows `ids`, as rows and a weight for each id, which a backend multiplies as it adds.

    The ids along their last axis are a bag if they share one row.
    """
    if not isinstance(updates.note, BroadcastProduct) or not ids.ndim:
        return None
    value, row = updates.value, updates.value.shape[ids.ndim :]
    weights = [factor for factor in updates.note.factors if _per_id([factor], ids)]
    rows = [factor for factor in updates.note.factors if not _per_id([factor], ids)]
    if math.prod(row) == 1:  # A weight is then a whole row.
        rows, weights = (
            [x for x in weights if x.shape[ids.ndim - 1] == 1],
            [x for x in weights if x.shape[ids.ndim - 1] > 1],
        )
    is_bag = ids.ndim > 1 and all(factor.shape[ids.ndim - 1] == 1 for factor in rows)
    if not is_bag and (len(rows) != 1 or rows[0].shape != value.shape or math.prod(row) < _NARROWEST):
        return None  # The values must be written out anyway.
    length, bags = (ids.shape[-1], (*ids.shape[:-1], 1)) if is_bag else (1, ids.shape)
    values = functools.reduce(jnp.multiply, rows, jnp.ones(bags + row, value.dtype))
    per_id = _product(weights, ids, value).reshape(-1, length) if weights else None
    return LookupGradient(ids.reshape(-1, length), values.reshape(-1, *row), per_id)
