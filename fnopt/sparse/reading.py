"""Reading the lookups of a loss from wherever its tables are kept, a group of tables at a time."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from fnopt.engine.mesh import by_example, mesh_of, on_auto_axes, replicate, shard_axes, spec_of
from fnopt.engine.operations import read_rows
from fnopt.engine.placement import host
from fnopt.engine.program import Fetched, Lookup, RowProgram, Table
from fnopt.params.paths import PyTree
from fnopt.params.placement import is_on_host

Known = dict[int, tuple[Fetched, ...]]
"""By its number, what has been fetched of each table in host memory."""


class Source(Protocol):
    """How to read one parameter. Under `exact` its stored rows may be out of date, and a source catches them up."""

    @property
    def array(self) -> jax.Array:
        """The parameter as it is stored."""
        ...

    @property
    def kind(self) -> Hashable:
        """Equal for the sources whose rows one program can read."""
        ...

    def whole(self) -> jax.Array:
        """All of the parameter, up to date."""
        ...

    @property
    def operands(self) -> PyTree:
        """All the arrays that reading its rows takes."""
        ...

    def rows(self, group: Sequence[PyTree]) -> tuple[RowProgram, list[Table]]:
        """From the `operands` of some sources of this kind: the program that gives their rows, and its tables."""
        ...


class Stored(NamedTuple):
    """A parameter that is up to date in memory."""

    array: jax.Array
    kind: Hashable = None

    def whole(self) -> jax.Array:
        return self.array

    @property
    def operands(self) -> PyTree:
        return self.array

    def rows(self, group: Sequence[PyTree]) -> tuple[RowProgram, list[Table]]:
        return RowProgram(lambda own, rows: [rows]), [[array] for array in group]


class Request(NamedTuple):
    """A lookup in the loss's input number `table`. Its ids have any shape. If it `pools`, their last axis is a bag."""

    table: int
    lookup: Lookup
    pools: bool
    dtype: np.dtype


class Reader:
    """Reads from `sources`, each of which has so many `leading_axes` that count rows."""

    def __init__(self, sources: Sequence[Source], leading_axes: Sequence[int]) -> None:
        self._sources, self._leading_axes = sources, leading_axes

    def __call__(self, requests: Sequence[Request], known: Known) -> list[jax.Array]:
        """The rows for each request. What is fetched for them is added to `known`."""
        groups: dict[Hashable, dict[int, list[int]]] = {}
        for index, (table, _, _, dtype) in enumerate(requests):
            source, row = self._sources[table], self._sources[table].array.shape[self._leading_axes[table] :]
            key = source.kind, row, source.array.dtype, dtype, spec_of(source.array), is_on_host(source.array)
            groups.setdefault(key, {}).setdefault(table, []).append(index)
        found: dict[int, jax.Array] = {}
        for group in groups.values():
            rows = self._read_group({table: [requests[i] for i in own] for table, own in group.items()}, known)
            found |= zip((i for own in group.values() for i in own), jax.tree.leaves(rows), strict=True)
        return [found[index] for index in range(len(requests))]

    def _read_group(self, group: Mapping[int, Sequence[Request]], known: Known) -> list[list[jax.Array]]:
        sources, dtype = [self._sources[table] for table in group], next(iter(group.values()))[0].dtype
        operands, first = [source.operands for source in sources], sources[0].array
        axes, mesh = shard_axes(first), mesh_of((first, [[x.lookup for x in own] for own in group.values()]))
        is_by_columns = mesh and not mesh.explicit_axes and spec_of(first) is not None and axes is None

        def read(operands: list[PyTree], lookups: list[list[Lookup]]) -> list[list[jax.Array]]:
            program, tables = sources[0].rows(operands)
            merged = [[_merged(x, self._leading_axes[index]) for x in table] for index, table in zip(group, tables)]
            bags = [[_in_bags(x, request.pools) for x, request in zip(*pair)] for pair in zip(lookups, group.values())]
            cast = RowProgram(lambda *rows: [program.function(*rows)[0].astype(dtype)], program.own)
            if is_on_host(first):
                rows, fetched = host.read(cast, merged, bags, [known.get(table, ()) for table in group])
                known.update({table: (*known.get(table, ()), new) for table, new in zip(group, fetched)})
            elif mesh and is_by_columns:  # Keep the table's sharding from spreading into the model.
                rows = read_rows(cast, merged, jax.tree.map(functools.partial(replicate, mesh=mesh), bags), axes)
                rows = jax.tree.map(functools.partial(by_example, mesh=mesh), rows)
            else:
                rows = read_rows(cast, merged, bags, axes)
            return [list(map(_shaped, *pair)) for pair in zip(rows, group.values())]

        lookups = [[request.lookup for request in own] for own in group.values()]
        if not (mesh and mesh.explicit_axes):
            return read(operands, lookups)
        specs = [[jax.typeof(lookup.ids).sharding.spec for lookup in own] for own in lookups]
        return on_auto_axes(read, mesh, specs)(operands, lookups)


def _merged(array: jax.Array, leading_axes: int) -> jax.Array:
    return array if leading_axes == 1 else array.reshape(-1, *array.shape[leading_axes:])


def _in_bags(lookup: Lookup, pools: bool) -> Lookup:
    shape = (-1, lookup.ids.shape[-1] if pools else 1)
    return dataclasses.replace(
        lookup, ids=lookup.ids.reshape(shape), weights=jax.tree.map(lambda x: x.reshape(shape), lookup.weights)
    )


def _shaped(rows: jax.Array, request: Request) -> jax.Array:
    batch = request.lookup.ids.shape[: request.lookup.ids.ndim - request.pools]
    return rows if batch == (math.prod(batch),) else rows.reshape(batch + rows.shape[1:])
