"""The kernels that move whole rows between the card and an array in pinned host memory, which they address directly."""

import math
from collections.abc import Callable

import jax

from fnopt.engine.backends.codegen.builder import I64, Pointer, Value
from fnopt.engine.backends.cuda import kernel
from fnopt.engine.backends.cuda.row import Team, team_size


def fetch(array: jax.Array, ids: jax.Array) -> jax.Array:
    """`array[ids]`. An id out of range gives zeros, and reads nothing."""

    def emit(thread: Value, given: tuple[Pointer, Pointer], rows: Pointer, _: object) -> None:
        def copy(team: Team, row: Value, is_real: Value, column: Value) -> None:
            value = team.zeros(rows)
            with team.builder.if_(is_real):
                value.value = team.load(given[0] + row * team.width, column)
            team.store(rows + team.index * team.width, column, value.value)

        _for_columns(thread, array, given[1], copy)

    rows = jax.ShapeDtypeStruct((len(ids), *array.shape[1:]), array.dtype)
    return kernel.launch("fetch", _threads(array, ids), emit, (array, ids), rows)[0]


def store(array: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`array.at[ids].set(rows)` in place, for distinct ids. One out of range writes nothing."""

    def emit(thread: Value, given: tuple[Pointer, Pointer], _: object, target: Pointer) -> None:
        def copy(team: Team, row: Value, is_real: Value, column: Value) -> None:
            with team.builder.if_(is_real):
                team.store(target + row * team.width, column, team.load(given[1] + team.index * team.width, column))

        _for_columns(thread, array, given[0], copy)

    return kernel.launch("store", _threads(array, ids), emit, (ids, rows), (), array)[1]


def _threads(array: jax.Array, ids: jax.Array) -> int:
    return len(ids) * team_size(math.prod(array.shape[1:]))


def _for_columns(
    thread: Value, array: jax.Array, ids: Pointer, copy: Callable[[Team, Value, Value, Value], None]
) -> None:
    team = Team(thread, math.prod(array.shape[1:]))
    row = ids[team.index].astype(I64)
    with team.columns() as column:
        copy(team, row, (row >= 0) & (row < len(array)), column)
