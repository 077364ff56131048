"""Gathering rows of some tables, changing them, and writing them back in place."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
from jax import lax

from fnopt.sparse.distinct import at
from fnopt.sparse.fence import fenced
from fnopt.sparse.mesh import mesh_of, take_rows

T = TypeVar("T")


def chunk_rows(row_shape: tuple[int, ...]) -> int:
    """How many rows to step at a time on CPU, so that they stay in cache between the read and the write."""
    return max(8, min(1024, 2**14 // max(1, math.prod(row_shape))))


def update_rows(
    change: Callable[[T, jax.Array, Any], T],
    tables: T,
    ids: jax.Array,
    count: jax.Array,
    inputs: Any,
    chunk: int,
) -> T:
    """Replace rows `ids` of every table by `change(rows, ids, inputs)`.

    The first `count` ids are distinct and the rest filler, and `inputs` has one row for each. Accelerators
    and meshes get one wide gather and scatter. A single CPU loops over chunks and stops at the filler, which
    needs `len(ids)` to be at most `chunk` or a multiple of it.
    """

    def at_once(tables: T, ids: jax.Array, inputs: Any) -> T:
        new = fenced(lambda: change(jax.tree.map(lambda table: take_rows(table, ids), tables), ids, inputs))
        return jax.tree.map(lambda table, rows: at(table, ids, "set", rows), tables, new)

    def in_chunks(tables: T, ids: jax.Array, inputs: Any) -> T:
        def one(index: jax.Array, tables: T) -> T:
            cut = functools.partial(lax.dynamic_slice_in_dim, start_index=index * chunk, slice_size=chunk)
            return at_once(tables, cut(ids), jax.tree.map(cut, inputs))

        return _repeat(one, tables, (count + chunk - 1) // chunk, len(ids) // chunk)

    if len(ids) <= chunk or mesh_of((tables, ids)):
        return at_once(tables, ids, inputs)
    return lax.platform_dependent(tables, ids, inputs, cpu=in_chunks, default=at_once)


def _repeat(body: Callable[[jax.Array, T], T], start: T, needed: jax.Array, limit: int) -> T:
    """A loop whose iterations from `needed` to `limit` change nothing, and are left out.

    JAX cannot differentiate in reverse through a traced bound, so a derivative runs to the limit.
    """
    traced = jax.make_jaxpr(body)(needed, start)
    structure = jax.tree.structure(start)

    def run(stop: Any, constants: list[Any], start: T) -> T:
        def one(index: jax.Array, carry: T) -> T:
            index = lax.convert_element_type(index, needed.dtype)
            return structure.unflatten(jax.core.eval_jaxpr(traced.jaxpr, constants, index, *jax.tree.leaves(carry)))

        return lax.fori_loop(0, stop, one, start)

    loop = jax.custom_jvp(run)
    loop.defjvp(lambda primals, tangents: jax.jvp(functools.partial(run, limit), primals[1:], tangents[1:]))
    return loop(needed, list(traced.consts), start)
