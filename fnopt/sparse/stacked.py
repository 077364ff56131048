"""Row gradients that name only a part of each row on axis 0, as that of a stack of tables does."""

import math

import jax
import jax.numpy as jnp

from fnopt.engine.indexing import at, in_range
from fnopt.sparse.rows import Rows, terms_of, with_terms


def stacked(rows: Rows, shape: tuple[int, ...]) -> Rows:
    """The gradient of an array of this shape, from that of the same array with its leading axes merged."""
    leading = shape[: len(shape) - rows.values.ndim + 1]
    return rows if len(leading) == 1 else with_terms(Rows(rows.ids, rows.values, leading), terms_of(rows))


def named_rows(dense: jax.Array, ids: jax.Array) -> Rows:
    """A dense gradient that touches the rows `ids`. For more ids than rows it is the smaller form."""
    is_named = at(jnp.zeros(len(dense), bool), ids, "set", True)
    return Rows(jnp.where(is_named, jnp.arange(len(dense), dtype=jnp.int32), -1), dense, len(dense))


def unstacked(rows: Rows) -> Rows:
    """The same gradient as whole rows of axis 0. It is never larger than the dense one."""
    count, *inner = rows.leading_shape
    if not inner:
        return rows
    if rows.ids.ndim > 1:
        return jax.vmap(unstacked)(rows)
    size, found = math.prod(inner), in_range(rows.ids, rows.num_rows)
    ids = jnp.where(found, rows.ids // size, -1)
    if len(ids) > count:
        return named_rows(rows.to_dense(), ids)
    places = jnp.where(found, jnp.arange(len(ids), dtype=jnp.int32) * size + rows.ids % size, -1)
    return Rows(ids, Rows(places, rows.values, (len(ids), *inner)).to_dense(), count)
