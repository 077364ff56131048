"""Giving some rows of a table new values and no history. It is a row program, with the values as its gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fnopt import jax_internals
from fnopt.engine import operations
from fnopt.engine.indexing import along_rows, at
from fnopt.engine.mesh import ShardAxes, auto_partitioned, mesh_of, replicate, shard_axes, take_rows
from fnopt.engine.program import LookupGradient, RowGradient, RowProgram
from fnopt.optim import ledger as ledgers
from fnopt.optim.accumulator import Accumulator
from fnopt.optim.handover import Handover
from fnopt.optim.in_place import InPlace, Writes
from fnopt.optim.plan import Plan
from fnopt.optim.roles import LeafStage
from fnopt.optim.stage import Shared, Slots
from fnopt.optim.state import Block, State, merge_leaves, path_code, split_leaf
from fnopt.params import paths
from fnopt.params.paths import AnyArray, Arrays, Pattern, PyTree
from fnopt.sparse.reuse import JaxprKey
from fnopt.sparse.rows import as_ids

NewValues = ArrayLike | Callable[..., jax.Array]
"""A number, one row, a row for each id, or an initializer `(key, shape, dtype) -> array`."""

_CHUNK = 256
_Source = Callable[[jax.Array, jax.Array], jax.Array]
"""The new rows for some ids, given those and their places among all the ids."""


class _Planned(Protocol):
    """Some parameters, flattened, with an optimizer's plan for them."""

    @property
    def plan(self) -> Plan: ...
    @property
    def leaves(self) -> Arrays: ...
    @property
    def arrays(self) -> Arrays: ...
    def tree(self, arrays: Arrays) -> PyTree: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Initializer:
    """An initializer's trace for one row. It is traced at every call, and the step is compiled for each new trace."""

    trace: JaxprKey = dataclasses.field(metadata={"static": True})
    captured: Sequence[jax.Array]

    @classmethod
    def of(cls, function: Callable[..., jax.Array], table: jax.Array, key: jax.Array) -> "_Initializer":
        shape, dtype = (1, *table.shape[1:]), paths.wide_dtype(table.dtype)
        key_type = jax.ShapeDtypeStruct(np.shape(key), jax.typeof(key).dtype)
        trace = jax.make_jaxpr(lambda key: function(key, shape, dtype)[0])(key_type)
        jaxpr, captured = jax_internals.with_constants_as_arguments(trace)
        return cls(JaxprKey(jaxpr, with_rules=False), captured)

    def row(self, key: jax.Array) -> jax.Array:
        return jax_internals.eval_jaxpr(self.trace.jaxpr, [], *self.captured, key)[0]


class ResetRows:
    """`Optimizer.reset_rows`: the checks that need values, and then one jitted function that donates."""

    def __init__(self, plan_for_state: Callable[[PyTree, State, str], _Planned], handover: Handover) -> None:
        def reset_rows(
            _: object, params: PyTree, state: State, ids: jax.Array, sources: Arrays, key: PyTree
        ) -> tuple[PyTree, State, Writes]:
            planned = plan_for_state(params, state, "reset_rows")
            arrays = planned.arrays | (tables := {path: planned.leaves[path] for path in sources})
            for path, table in tables.items():
                run = auto_partitioned(
                    functools.partial(_reset, planned.plan, path, shard_axes(table)), (arrays, state)
                )
                arrays, state = run(arrays, state, ids, sources[path], key)
            return planned.tree(arrays), state, Writes(planned.plan, frozenset(tables), frozenset(tables), False)

        self._jitted = InPlace(reset_rows, donate=None, handover=handover)

    def __call__(
        self, params: PyTree, state: State, pattern: Pattern, ids: ArrayLike, values: NewValues, key: jax.Array | None
    ) -> tuple[PyTree, State]:
        if callable(values) == (key is None):
            raise TypeError(
                f"reset_rows needs key= for an initializer and not otherwise, but for {pattern!r} got "
                f"{'an initializer and no key' if key is None else 'a key and no initializer'}."
            )
        rows, tables = as_ids(ids, "reset_rows"), _tables(paths.flatten(params)[0], pattern)
        if not isinstance(ids, jax.core.Tracer) and rows.size and getattr(ids, "is_fully_addressable", True):
            _check_range(tables, int(np.asarray(ids).max()))
        if callable(values) and key is not None:
            initializer = cast(Callable[..., jax.Array], values)
            sources = {path: _Initializer.of(initializer, table, key) for path, table in tables.items()}
        else:
            sources = dict.fromkeys(tables, _as_array(values))
        return self._jitted(params, state, rows, sources, key)


def _tables(leaves: Arrays, pattern: Pattern) -> Arrays:
    tables = {path: leaves[path] for path in paths.match(pattern, leaves)}
    if not tables:
        raise TypeError(f"reset_rows needs the path of a table, such as 'embedding', but got {pattern!r}.")
    for path, table in tables.items():
        if not paths.is_trainable(table) or not table.ndim:
            raise TypeError(f"reset_rows needs a floating-point array with rows, but {path!r} is {table!r:.60}.")
    return tables


def _check_range(tables: Arrays, highest: int) -> None:
    for path, table in tables.items():
        if highest >= table.shape[0]:
            raise ValueError(
                f"reset_rows got the id {highest:,}, but {path!r} has {table.shape[0]:,} rows. If the ids come from a "
                "Vocabulary, give the table as many rows as its capacity."
            )


def _as_array(values: object) -> AnyArray:
    """Numbers all get one type, so that `0` and `0.5` share a compilation."""
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"reset_rows needs a number, a real array or an initializer as values, but got {values!r:.60}.")
    return array if paths.is_trainable(array) else array.astype(float)


def _source(
    path: str, table: jax.Array, shape: tuple[int, ...], values: AnyArray | _Initializer, key: jax.Array
) -> _Source:
    row = table.shape[1:]
    if isinstance(values, _Initializer):
        key = jax.random.fold_in(key, path_code(path))
        return jax.vmap(lambda id, _: values.row(jax.random.fold_in(key, id)))
    shared = values.ndim <= len(row)
    try:
        given = jnp.broadcast_to(values, row if shared else shape + row).reshape(
            1 if shared else math.prod(shape), *row
        )
    except ValueError:
        raise ValueError(
            f"The values for {path!r} have shape {values.shape}. Give a number, one row of shape {row}, or a row for "
            f"each id, padding included: {shape + row}."
        ) from None
    return lambda _, places: take_rows(given, places)


def _last_of_each(ids: jax.Array) -> jax.Array:
    """The ids, with -1 for each that comes again later."""
    return jnp.where(jnp.triu(ids[:, None] == ids[None], 1).any(axis=1), -1, ids)


def _reset(
    plan: Plan,
    path: str,
    axes: ShardAxes,
    params: Arrays,
    state: State,
    ids: jax.Array,
    values: AnyArray | _Initializer,
    key: jax.Array,
) -> tuple[Arrays, State]:
    """Reset some rows of the table at `path`."""
    table = jnp.asarray(params[path])
    source = _source(path, table, ids.shape, values, key)
    if not ids.size:
        return params, state
    ids = replicate(ids, mesh_of(table)).reshape(-1)
    leaf = plan.leaves.get(path)  # A frozen table has none.
    stored, leaf_state = split_leaf(leaf, params, state) if leaf else (Block(table, {}, None), None)
    entries = leaf.stages if leaf else ()
    coupled = [
        entry for entry in entries if entry.stage.span(table.ndim) == "leaf" or not entry.stage.has_rowwise_slots(table)
    ]
    scopes = {entry.label: plan.scope(entry.label, params) for entry in entries if entry not in coupled}
    arrays, structure = jax.tree.flatten(stored._replace(slots={label: stored.slots[label] for label in scopes}))

    def function(own: PyTree, *blocks: jax.Array) -> list[jax.Array]:
        old, rows, slots = structure.unflatten(blocks[:-3]), blocks[-2].astype(table.dtype), {}
        for label, scope in scopes.items():
            fresh = plan.stages[label].init(path, scope._replace(params={path: rows.astype(blocks[-2].dtype)}))
            slots[label] = {name: fresh[name] for name in old.slots[label]}
        if leaf_state is None or leaf_state.ledger is None:
            return jax.tree.leaves(Block(rows, slots, None))
        stamp = jnp.where(old.stamp == ledgers.FROZEN, old.stamp, leaf_state.ledger["clock"])
        return jax.tree.leaves(Block(rows, slots, stamp))

    new = structure.unflatten(_in_chunks(RowProgram(function), arrays, axes, ids, source))
    if leaf_state is None:
        return params | {path: new.param}, state
    params, state = merge_leaves(params, state, {path: (new._replace(slots=stored.slots | new.slots), leaf_state)})
    for entry in coupled:
        state = _reset_coupled(plan, entry, path, params, state, at(jnp.zeros(len(table), bool), ids, "set", True))
    for label, stage in plan.stages.items():
        if isinstance(stage, Accumulator):  # The gradients collected so far belong to the rows' old contents.
            kept = state.slots[label] | {path: stage.forget(state.slots[label][path], ids)}
            state = state._replace(slots=state.slots | {label: kept})
    return params, state


def _in_chunks(
    program: RowProgram, arrays: list[jax.Array], axes: ShardAxes, ids: jax.Array, source: _Source
) -> list[jax.Array]:
    """Run the program on a few ids at a time, and stop where only padding is left, which is most of `fresh`."""
    size, dtype = min(len(ids), _CHUNK), paths.wide_dtype(arrays[0].dtype)

    def write(chunk: int | jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        places = jnp.minimum(chunk * size + jnp.arange(size, dtype=jnp.int32), len(ids) - 1)
        chunk_ids = take_rows(ids, places)
        terms = LookupGradient(
            _last_of_each(chunk_ids)[:, None], replicate(source(chunk_ids, places).astype(dtype), mesh_of(arrays))
        )
        return operations.update_rows(program, [arrays], [RowGradient((terms,), None, len(arrays[0]), axes)]).arrays[0]

    last = jnp.max(jnp.where(ids >= 0, jnp.arange(len(ids), dtype=jnp.int32), -1))
    return write(0, arrays) if size == len(ids) else jax.lax.fori_loop(0, last // size + 1, write, arrays)


def _reset_coupled(plan: Plan, entry: LeafStage, path: str, params: Arrays, state: State, chosen: jax.Array) -> State:
    """For a stage whose `init` must see the whole table: renew the arrays that would grow with the table."""

    def fresh(table: jax.Array) -> tuple[Shared, Slots]:
        scope = plan.scope(entry.label, params | {path: table})
        return entry.stage.init_shared(scope), entry.stage.init(path, scope)

    def renew(old: jax.Array, new: jax.Array, longer: jax.ShapeDtypeStruct) -> jax.Array:
        has_rows = old.shape[:1] == chosen.shape and longer.shape == (len(old) + 1, *old.shape[1:])
        return jnp.where(along_rows(chosen, old.ndim), new, old) if has_rows else old

    table = params[path]
    longer = jax.eval_shape(fresh, jax.ShapeDtypeStruct((len(table) + 1, *table.shape[1:]), table.dtype))
    shared, slots = jax.tree.map(
        renew, (state.stages[entry.label], state.slots[entry.label][path]), fresh(table), longer
    )
    slots = state.slots | {entry.label: state.slots[entry.label] | {path: slots}}
    return state._replace(stages=state.stages | {entry.label: shared}, slots=slots)
