"""Gathering rows of some tables, changing them, and writing them back in place."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from fnopt.engine.fence import apart, as_vectors, fenced, is_copied_slowly
from fnopt.engine.indexing import at
from fnopt.engine.mesh import mesh_of, take_rows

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
    reused: bool = False,
) -> T:
    """Replace rows `ids` of every table by `change(rows, ids, inputs)`.

    The first `count` ids are distinct and the rest filler, and `inputs` has one row for each. Accelerators
    and meshes get one wide gather and scatter. A single CPU loops over chunks and stops at the filler, which
    needs `len(ids)` to be at most `chunk` or a multiple of it. `reused` says that `change` uses each row in
    several places, so that the compiler cannot fuse the gather into it.
    """

    def take(table: jax.Array, ids: jax.Array) -> jax.Array:
        if reused and is_copied_slowly(table.shape[1:]) and not mesh_of((table, ids)):
            return apart(lambda: as_vectors(take_rows(table, ids)), lambda: take_rows(table, ids))
        return take_rows(table, ids)

    def at_once(tables: T, ids: jax.Array, inputs: Any, cut: Callable[[jax.Array], jax.Array] = lambda x: x) -> T:
        def read() -> tuple[jax.Array, T]:
            own = cut(ids)
            return own, change(jax.tree.map(lambda table: take(table, own), tables), own, jax.tree.map(cut, inputs))

        own, new = fenced(read)
        return jax.tree.map(lambda table, rows: at(table, own, "set", rows), tables, new)

    def in_chunks(tables: T, ids: jax.Array, inputs: Any) -> T:
        def one(start: jax.Array, tables: T) -> T:
            options = {"slice_size": chunk, "allow_negative_indices": False}
            return at_once(tables, ids, inputs, lambda array: lax.dynamic_slice_in_dim(array, start, **options))

        return _repeat(one, tables, count, len(ids), chunk)

    if len(ids) <= chunk or mesh_of((tables, ids)):
        return at_once(tables, ids, inputs)
    return lax.platform_dependent(tables, ids, inputs, cpu=in_chunks, default=at_once)


def _repeat(body: Callable[[jax.Array, T], T], start: T, needed: jax.Array, limit: int, stride: int) -> T:
    """A loop over `range(0, limit, stride)` whose turns from `needed` on change nothing, and are left out.

    JAX cannot differentiate in reverse through a traced bound, so a derivative runs to the limit.
    """
    traced = jax.make_jaxpr(body)(needed, start)
    arguments = list(traced.consts), needed, *jax.tree.leaves(start)
    # The derivative's rule outlives this trace, so what the body captured must become its arguments.
    pure = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))(*arguments)
    structure = jax.tree.structure(start)

    def turn(constants: list[Any], index: jax.Array, carry: T) -> T:
        return structure.unflatten(jaxpr_as_fun(pure)(*constants, index, *jax.tree.leaves(carry)))

    @jax.custom_jvp
    def loop(needed: jax.Array, constants: list[Any], start: T) -> T:
        def one(pair: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            return pair[0] + stride, turn(constants, *pair)

        return lax.while_loop(lambda pair: pair[0] < needed, one, (jnp.zeros_like(needed), start))[1]

    def to_the_limit(constants: list[Any], start: T) -> T:
        indices = jnp.arange(0, limit, stride, jnp.int32)
        return lax.scan(lambda carry, index: (turn(constants, index, carry), None), start, indices)[0]

    loop.defjvp(lambda primals, tangents: jax.jvp(to_the_limit, primals[1:], tangents[1:]))
    return loop(needed, list(traced.consts), start)
