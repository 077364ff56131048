"""Tables in pinned host memory, which is a part of an array's type.

A CPU's kernels use them as they use any array. On a GPU the bus is the limit, so a step `fetch`es its distinct rows
once, runs every row program on those as on a small table, and stores them once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnopt import jax_internals
from fnopt.engine import grouping
from fnopt.engine.backends import choice
from fnopt.engine.indexing import along_rows, at, take_entries
from fnopt.engine.mesh import take_rows
from fnopt.engine.placement.device import OneDevice
from fnopt.engine.program import (
    Fetched,
    Lookup,
    LookupGradient,
    Results,
    RowGradient,
    RowProgram,
    Table,
    UnsupportedError,
)
from fnopt.params.paths import PyTree, wide_dtype
from fnopt.params.placement import is_on_host

traffic_p = jax_internals.define_identity("fnopt_traffic")
"""Tells `report` the most bytes that an operation has `fetched` from host memory and `stored` there."""


def require_kernels(path: str | None = None) -> ModuleType:
    """The backend that addresses host memory here. XLA cannot."""
    try:
        return choice.host_kernels()
    except UnsupportedError as error:
        raise ValueError(
            f"{'A table' if path is None else repr(path)} cannot be used in host memory, because {error}. That takes "
            "fnopt's kernels for a CPU or an NVIDIA GPU: unset FNOPT_BACKEND=xla if it is set, or leave the table on "
            "the device, sharded over several if need be."
        ) from None


def _has_bus() -> bool:
    return require_kernels().NAME == "cuda"


def _typed(array: jax.Array, on_host: bool) -> jax.Array:
    """The same buffer under the other type. Only a kernel may be given host memory that is typed as the device's."""
    if is_on_host(array) == on_host:
        return array
    return jax_internals.in_memory_space(array, on_host, "cuda" if _has_bus() else "cpu")


def as_on_device(tree: PyTree) -> PyTree:
    """Stand-ins with which JAX traces any operation. Their values must not be used."""
    return jax.tree.map(lambda array: _typed(array, False), tree)


def take(array: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of an array, wherever it lies. The caller discards those of padding."""
    if is_on_host(array) and _has_bus():
        return require_kernels().fetch(_typed(array, False), ids)
    return take_rows(_typed(array, False), ids)


def put(array: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """The array with other rows at some distinct ids, wherever it lies."""
    if not is_on_host(array):
        return at(array, ids, "set", rows)
    if _has_bus():
        return _typed(require_kernels().store(_typed(array, False), ids, rows), True)
    if array.dtype != jnp.bfloat16 or not jax_internals.widens_bfloat16():
        return _typed(at(_typed(array, False), ids, "set", rows), True)
    program = RowProgram(lambda own, old, ids, new, touched: [new.astype(old.dtype)])
    grad = RowGradient((LookupGradient(ids[:, None], rows.astype(wide_dtype(rows.dtype))),), None, len(array))
    return _typed(OneDevice().update(program, [[_typed(array, False)]], [grad], None).arrays[0][0], True)


def read(
    program: RowProgram,
    tables: Sequence[Table],
    lookups: Sequence[Sequence[Lookup]],
    known: Sequence[Sequence[Fetched]],
) -> tuple[list[list[jax.Array]], list[Fetched]]:
    """As `read_rows`, and what was fetched of each table. Rows that are `known` are not fetched again."""
    sizes = [sum(lookup.ids.size for lookup in own) for own in lookups]
    moved = sum(min(size, len(table[0])) * _row_bytes(table, 1) for size, table in zip(sizes, tables))
    if _has_bus():
        ids = [[_clamped(x, len(table[0])) for x in own] for table, own in zip(tables, lookups)]
        fetched, places = zip(*map(_fetch, tables, ids, known))
        lookups = [[dataclasses.replace(x, ids=i) for x, i in zip(*pair)] for pair in zip(lookups, places)]
        tables = [own.rows for own in fetched]
    else:
        fetched = [Fetched(None, [], size, len(table)) for size, table in zip(sizes, tables)]
    return _noted(OneDevice().read(program, as_on_device(tables), lookups).arrays, moved, 0), list(fetched)


def _clamped(lookup: Lookup, num_rows: int) -> jax.Array:
    return lookup.ids.clip(0, num_rows - 1) if lookup.fill is None else lookup.ids


def _fetch(table: Table, ids: Sequence[jax.Array], known: Sequence[Fetched]) -> tuple[Fetched, list[jax.Array]]:
    """The distinct rows that some arrays of ids name, and where among them each id's row is."""
    sizes, flat = [own.size for own in ids], jnp.concatenate([own.reshape(-1) for own in ids])
    rows, places = grouping.distinct(flat if flat.size else jnp.full(1, -1, flat.dtype), len(table[0]))
    among = [grouping.search(earlier.ids, rows) for earlier in known]

    def block(position: int, array: jax.Array) -> jax.Array:
        usable = [(x, own) for x, own in zip(known, among) if position < x.arrays and is_on_host(array)]
        hits = [take_entries(x.ids, own) == rows for x, own in usable]
        found = take(array, functools.reduce(lambda missing, hit: jnp.where(hit, -1, missing), hits, rows))
        for (x, own), hit in zip(usable, hits):
            found = jnp.where(along_rows(hit, found.ndim), take_rows(x.rows[position], own), found)
        return found

    # A narrow slot on the card would be copied if its gather were fused into the write.
    blocks = lax.optimization_barrier([block(*pair) for pair in enumerate(table)])
    places = [x.reshape(own.shape) for x, own in zip(lax.split(places[: flat.size], sizes), ids)]
    return Fetched(rows, blocks, len(rows), len(table)), places


def staged(table: Table, grad: RowGradient) -> RowGradient:
    """The gradient with all the rows that a step on it needs, so that several passes over them fetch nothing more."""
    if grad.staged is not None:
        return grad
    leading, size = grad.leading_axes(table), min(grad.size, grad.num_rows)
    moved = 0
    for position, array in enumerate(table):
        is_known = sum(x.size for x in grad.fetched if position < x.arrays)
        moved += min(size, max(grad.size - is_known, 0)) * _row_bytes([array], leading)
    terms, places, rows = _noted(grad.terms, moved, 0), None, None
    if _has_bus():
        ids = jax.tree.leaves(([term.ids for term in terms], grad.idle))
        rows, places = _fetch([_by_row(array, leading) for array in table], ids, grad.fetched)
    return dataclasses.replace(grad, terms=terms, fetched=(), staged=(rows, places))


def update(
    program: RowProgram, tables: Sequence[Table], grads: Sequence[RowGradient], should_step: jax.Array | None
) -> Results:
    """As `update_rows`."""
    grads = list(map(staged, tables, grads))
    if _has_bus():
        results = _update_staged(program, tables, grads, should_step)
    else:
        plain = [dataclasses.replace(grad, staged=None) for grad in grads]
        results = OneDevice().update(program, as_on_device(tables), plain, should_step)
    if not program.writes:
        return results
    arrays = jax.tree.map(lambda new, old: _typed(new, is_on_host(old)), results.arrays, list(map(list, tables)))
    moved = sum(min(x.size, x.num_rows) * _row_bytes(own, x.leading_axes(own)) for own, x in zip(tables, grads))
    return Results(_noted(arrays, 0, moved), results.totals)


def _update_staged(
    program: RowProgram, tables: Sequence[Table], grads: Sequence[RowGradient], should_step: jax.Array | None
) -> Results:
    """Step the fetched rows as a table of their own. A last array tells the program which rows they are."""
    count, small_tables, small_grads, ids = len(tables[0]), [], [], []
    for grad in grads:
        assert grad.staged
        rows, places = grad.staged
        terms = tuple(term._replace(ids=own) for term, own in zip(grad.terms, places))
        small_tables.append(rows.rows if program.is_linear else [*rows.rows, rows.ids])
        small_grads.append(RowGradient(terms, None if grad.idle is None else places[-1], rows.size))
        ids.append(rows.ids if should_step is None else jnp.where(should_step, rows.ids, -1))

    def with_real_ids(own: Sequence[jax.Array], *blocks: jax.Array) -> list[jax.Array]:
        results = program.function(own, *blocks[: count + 1], *blocks[-2:])
        return [*results[:count], blocks[count], *results[count:]] if program.writes else list(results)

    small = program if program.is_linear else dataclasses.replace(program, function=with_real_ids)
    results = OneDevice().update(small, small_tables, small_grads, should_step)
    arrays = [
        [put(_by_row(x, grad.leading_axes(table)), own, rows).reshape(x.shape) for x, rows in zip(table, new)]
        for table, grad, own, new in zip(tables, grads, ids, results.arrays)
    ]
    return Results(arrays, results.totals)


def _by_row(array: jax.Array, leading_axes: int) -> jax.Array:
    return array.reshape(-1, *array.shape[leading_axes:])


def _row_bytes(table: Table, leading_axes: int) -> int:
    return sum(math.prod(x.shape[leading_axes:]) * x.dtype.itemsize for x in table if is_on_host(x))


def _noted(results: Any, fetched: int, stored: int) -> Any:
    (first, *others), structure = jax.tree.flatten(results)
    return structure.unflatten([traffic_p.bind(first, fetched=fetched, stored=stored), *others])
