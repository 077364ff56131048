"""Making fewer passes over a large lookup's rows, and keeping the gradient of a bag as one row.

A CPU's step is bound by these passes. Other platforms get the lookup as it was written.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fnopt import compat
from fnopt.engine.fence import apart, as_vectors, is_copied_slowly
from fnopt.engine.mesh import mesh_of
from fnopt.engine.terms import Terms
from fnopt.sparse.notes import Cause, Cut, Gathered, Noted, Spread

_FEWEST_ENTRIES = 2**16  # A lookup this small stays in cache anyway.
_FEWEST_AT_ONCE = 2**11  # Entries written for each position in the bags.
_LONGEST_UNROLLED_BAG = 64
_ARITHMETIC = (lax.add_p, lax.sub_p, lax.mul_p, lax.div_p)


def _is_large(value: jax.Array) -> bool:
    return value.dtype in (jnp.float32, jnp.float64) and value.size >= _FEWEST_ENTRIES and not mesh_of(value)


def gathered(eqn: JaxprEqn, table: jax.Array, indices: jax.Array, value: jax.Array) -> Noted | None:
    """Note how to repeat a lookup in a stored table, for all of its ids or for some."""
    axes, id_axes = eqn.params["dimension_numbers"], indices.ndim - 1
    leading = all(axis >= id_axes for axis in axes.offset_dims) and not axes.operand_batching_dims
    if not _is_large(value) or not leading or mesh_of((table, indices)):
        return None
    return Noted(value, Gathered(lambda cut: compat.bind(eqn, table, cut(indices))[0], id_axes))


def follow(eqn: JaxprEqn, inputs: list[Noted], value: jax.Array) -> Noted | None:
    """Follow the rows looked up, or the gradient of their bags, through arithmetic with something smaller."""
    if eqn.primitive not in (*_ARITHMETIC, lax.broadcast_in_dim_p) or not _is_large(value):
        return None
    if eqn.primitive is lax.broadcast_in_dim_p:
        return _broadcast(eqn, inputs[0].value, value)
    left, right = (_factors(item, value) for item in inputs)
    if left and right and eqn.primitive is lax.mul_p:
        return Noted(value, Spread(left + right))
    for index, factors in enumerate((right, left)):
        rows, note = inputs[index]
        if isinstance(note, Gathered) and factors and (rows.shape, rows.dtype) == (value.shape, value.dtype):
            return Noted(value, note._replace(read=functools.partial(_combined, eqn, index, note, factors)))
    return None


def _broadcast(eqn: JaxprEqn, operand: jax.Array, value: jax.Array) -> Noted | None:
    sizes = dict(zip(eqn.params["broadcast_dimensions"], np.shape(operand)))
    if value.ndim < 3 or list(sizes) != sorted(sizes):
        return None
    factor = jnp.asarray(operand, value.dtype).reshape([sizes.get(axis, 1) for axis in range(value.ndim)])
    return Noted(value, Spread((factor,)))


def _factors(item: Noted, result: jax.Array) -> tuple[jax.Array, ...]:
    """An operand as a product of arrays that are smaller than the result; empty if it is no such product."""
    if isinstance(item.note, Spread):
        return item.note.factors
    if np.shape(item.value) == result.shape:
        return ()
    return (jnp.array(item.value, result.dtype, copy=False, ndmin=result.ndim),)


def _combined(eqn: JaxprEqn, index: int, rows: Gathered, factors: tuple[jax.Array, ...], cut: Cut) -> jax.Array:
    operands = [functools.reduce(jnp.multiply, map(cut, factors))]
    operands.insert(index, rows.read(cut))
    return compat.bind(eqn, *operands)[0]


def written_once(item: Noted) -> Noted:
    """For a value with several uses: if it is rows looked up, write them out in one pass, arithmetic included.

    XLA would write out the bare rows, and then repeat the arithmetic for each use.
    """
    value, note = item
    if not isinstance(note, Gathered):
        return item

    def rows() -> jax.Array:
        rows = note.read(lambda whole: whole)
        return as_vectors(rows) if is_copied_slowly(rows.shape[note.id_axes :]) else rows

    return Noted(apart(rows, lambda: value))


def as_it_is(item: Noted) -> Noted:
    """The item without a note on how to compute it again, which would go round a barrier or a custom derivative."""
    return Noted(item.value) if isinstance(item.note, Gathered | Spread) else item


def pool(eqn: JaxprEqn, note: Gathered, rows: jax.Array, value: jax.Array) -> Noted | None:
    """Add up a bag as its rows are read. XLA would write all the rows out first, at four times the cost."""
    axis, *others = eqn.params["axes"] or (note.id_axes,)
    if others or axis >= note.id_axes or rows.shape[axis] > _LONGEST_UNROLLED_BAG:
        return None

    def position(i: int) -> jax.Array:
        return note.read(lambda whole: lax.index_in_dim(whole, min(i, whole.shape[axis] - 1), axis))

    def total() -> jax.Array:
        return functools.reduce(jnp.add, map(position, range(rows.shape[axis]))).squeeze(axis)

    # Were it fused, the reads would be repeated in every use of the sum, and for each id in the backward pass.
    return Noted(apart(total, lambda: value), Cause(eqn))


def as_terms(ids: jax.Array, updates: Noted) -> Terms | None:
    """What a scatter adds to whole rows `ids`, if the ids along their last axis share one row but for a weight."""
    if not isinstance(updates.note, Spread) or ids.ndim < 2:
        return None
    axis, (*bags, length), row = ids.ndim - 1, ids.shape, updates.value.shape[ids.ndim :]
    shared = [factor for factor in updates.note.factors if factor.shape[axis] == 1]
    weights = [factor for factor in updates.note.factors if factor.shape[axis] > 1]
    if length < 2 or updates.value.size < length * _FEWEST_AT_ONCE:
        return None
    if any(math.prod(factor.shape[ids.ndim :]) > 1 for factor in weights):
        return None

    def product(factors: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
        return functools.reduce(jnp.multiply, factors, jnp.ones(shape, updates.value.dtype))

    return Terms(
        ids.reshape(-1, length),
        product(shared, (*bags, 1, *row)).reshape(-1, *row),
        product(weights, ids.shape + (1,) * len(row)).reshape(-1, length) if weights else None,
    )
