"""Pruning, reordering and cloning the rows of tables, with all that the state holds for them."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fnopt.engine import pieces
from fnopt.engine.indexing import along_rows, in_range, take_entries
from fnopt.optim import ledger as ledgers
from fnopt.optim.log import Log, terms
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.sharding import created_on, placement, state_shardings
from fnopt.optim.stage import Slots
from fnopt.optim.state import State, fresh
from fnopt.params import paths
from fnopt.params.packed import packed_paths
from fnopt.params.paths import AnyArray, Arrays, Pattern, PyTree
from fnopt.params.placement import is_on_host
from fnopt.sparse.rows import as_ids

_WITH_A_NEW_MASK = (
    "Move the state to the optimizer without `freeze` by `init(params, keep=state)`, call take_rows on that one, and "
    "move it on to one that freezes `mask[ids]`."
)


def take_rows(
    plan_of: Callable[[PyTree], Plan], params: PyTree, state: State, pattern: Pattern, ids: ArrayLike
) -> tuple[PyTree, State]:
    """`Optimizer.take_rows`, for a state in which those tables have no idle step pending once they are read."""
    old, (leaves, structure) = plan_of(params), paths.flatten(params)
    tables = _tables(params, leaves, pattern)
    rows = _checked_ids(ids, tables)
    shapes = leaves | _resized(tables, lambda _: len(rows))
    new = _new_plan(old, functools.partial(plan_of, paths.unflatten(structure, shapes)), tables, rows)
    axes = _row_axes(old, {path: leaves[path] for path in old.leaves}, tables, len(rows))

    leaves |= {path: _taken(rows, table, np.array([0])) for path, table in tables.items()}
    arrays, trained = {path: leaves[path] for path in new.leaves}, tables.keys() & new.leaves.keys()
    stages, slots = dict(state.stages), dict(state.slots)
    for label, own in axes.items():
        stages[label], slots[label] = jax.tree.map(functools.partial(_taken, rows), (stages[label], slots[label]), own)

    layout = jax.eval_shape(functools.partial(fresh, new), arrays)
    shardings = state_shardings(arrays, layout)
    for label in new.outer[-1:]:
        for path in trained:
            place = shardings and shardings.slots[label][path]
            collected = _collected(
                path, slots[label][path], stages[label]["calls"], layout.slots[label][path], rows, place
            )
            slots[label] = slots[label] | {path: collected}
    state = state._replace(stages=stages, slots=slots)
    if trained & (state.ledgers.keys() | layout.ledgers.keys()):
        state = _with_new_ledgers(new, trained, arrays, state, shardings)
    return paths.unflatten(structure, leaves), state


def _tables(params: PyTree, leaves: Arrays, pattern: Pattern) -> Arrays:
    tables, packed = {path: leaves[path] for path in paths.match(pattern, leaves)}, packed_paths(params)
    if not tables:
        raise TypeError(f"take_rows needs the path of a table, such as 'embedding', but got {pattern!r}.")
    for path, table in tables.items():
        if path in packed or not paths.is_array(table) or not table.ndim:
            found = "a packed buffer" if path in packed else f"{table!r:.60}"
            raise TypeError(f"take_rows needs arrays with rows, but {path!r} is {found}. Narrow the pattern.")
    return tables


def _checked_ids(ids: ArrayLike, tables: Arrays) -> AnyArray:
    """The ids as an int32 vector, on the host unless they are traced."""
    given = ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
    if given.ndim != 1:
        raise ValueError(f"take_rows needs a vector of ids, but got shape {given.shape}.")
    if isinstance(given, jax.core.Tracer):
        return as_ids(given, "take_rows")
    for path, table in tables.items():
        if given.dtype == bool and len(given) != len(table):
            raise ValueError(f"take_rows got a mask of {len(given):,} rows, but {path!r} has {len(table):,}.")
        if given.dtype.kind in "iu" and (bad := given[(given < 0) | (given >= len(table))]).size:
            raise ValueError(
                f"take_rows got the id {bad[0]:,}, but {path!r} has the rows 0 to {len(table) - 1:,}. Leave out "
                "padding. To add rows, repeat any id, and give the copies their values with reset_rows."
            )
    with jax.ensure_compile_time_eval():
        return np.asarray(as_ids(np.flatnonzero(given) if given.dtype == bool else ids, "take_rows"))


def _resized(tables: Arrays, count: Callable[[int], int]) -> dict[str, jax.ShapeDtypeStruct]:
    return {path: jax.ShapeDtypeStruct((count(len(x)), *x.shape[1:]), x.dtype) for path, x in tables.items()}


def _new_plan(old: Plan, make: Callable[[], Plan], tables: Arrays, ids: AnyArray) -> Plan:
    """The plan for the new shapes. Raises unless each new row is trained as the row that it is taken from."""
    masks = {path: x.frozen_rows for path, x in old.leaves.items() if path in tables and x.frozen_rows is not None}
    try:
        new = make()
    except ValueError as error:
        if masks:
            error.args = (f"{error}\n\ntake_rows does not change the optimizer's mask. {_WITH_A_NEW_MASK}",)
        raise

    def labels(leaf: Leaf | None) -> list[str]:
        return [entry.label for entry in leaf.stages] if leaf else []

    for path, table in tables.items():
        if labels(old.leaves.get(path)) != labels(new.leaves.get(path)):
            raise ValueError(f"With {len(ids):,} rows a predicate gives {path!r} other stages. Select it by its path.")
        if path in masks and not (
            isinstance(ids, np.ndarray) and np.all(masks[path][ids] == new.leaves[path].frozen_rows)
        ):
            raise ValueError(
                f"The optimizer freezes rows of {path!r} by their place, so the ids must be known outside `jit`, and "
                f"put frozen rows in the frozen places and nowhere else. {_WITH_A_NEW_MASK}"
            )
        try:
            if sharding := placement(table):
                sharding.shard_shape((len(ids), *table.shape[1:]))
        except ValueError:
            raise ValueError(
                f"{path!r} is sharded by rows, and {len(ids):,} rows do not divide among its shards. Repeat an id "
                "until they do."
            ) from None
    return new


def _row_axes(plan: Plan, arrays: Arrays, tables: Arrays, count: int) -> dict[str, PyTree]:
    """By label, for each array of a stage's shared state and slots, the axes that grow with the tables."""
    trained = {path: table for path, table in tables.items() if path in arrays}

    def axes_of(label: str) -> PyTree:
        def init(arrays: Arrays) -> PyTree:
            stage, scope = plan.stages[label], plan.scope(label, arrays)
            return stage.init_shared(scope), {path: stage.init(path, scope) for path in scope.params}

        def layout(count: Callable[[int], int]) -> PyTree:
            return jax.eval_shape(init, arrays | _resized(trained, count))

        before, longer = layout(lambda n: n), layout(lambda n: n + 1)
        # The neighbours show a layout that changes with the size, as Adafactor's does where a table is square.
        others = {n: layout(lambda _, n=n: n) for n in (count - 1, count, count + 1) if n > 0 or n == count}
        shorter = layout(lambda n: max(n - 1, 1))

        def axes(old: AnyArray, longer: AnyArray, shorter: AnyArray, *resized: AnyArray) -> np.ndarray | None:
            shape, grown = np.array(np.shape(old), int), np.array(np.shape(longer), int)
            if any(np.ndim(x) != len(shape) for x in (longer, shorter, *resized)):
                return None
            grows = grown == shape + 1
            expected = [shape + grows, np.where(grows, np.maximum(shape - 1, 1), shape)]
            expected += [np.where(grows, n, shape) for n in others]
            fits = all(tuple(want) == np.shape(x) for want, x in zip(expected, (longer, shorter, *resized)))
            return np.flatnonzero(grows) if fits else None

        layouts = before, longer, shorter, *others.values()
        is_alike = len(set(map(jax.tree.structure, layouts))) == 1
        if not is_alike or jax.tree.structure(found := jax.tree.map(axes, *layouts)) != jax.tree.structure(before):
            raise ValueError(
                f"{label!r} does not keep its state for {paths.listing(trained.keys() & plan.members[label])} row by "
                f"row at this size and at {count:,} rows. Index the parameters yourself, and start over with `init`."
            )
        return found

    return {x: axes_of(x) for x in plan.stages if x not in plan.outer and trained.keys() & plan.members[x]}


def _taken(ids: AnyArray, array: jax.Array, axes: np.ndarray) -> jax.Array:
    """The array at these ids along each of `axes`, sharded as it was."""
    if axes.size and is_on_host(array):
        return _host_rows(array, ids)
    return created_on(placement(array), _gather(tuple(axes.tolist())))(array, ids) if axes.size else array


@jax.jit
def _host_rows(array: jax.Array, ids: jax.Array) -> jax.Array:
    def piece(places: jax.Array) -> jax.Array:
        own = take_entries(ids, places)
        return jnp.where(along_rows(in_range(own, len(array)), array.ndim), pieces.rows_of(array, own), jnp.nan)

    return pieces.created(piece, len(ids), array.shape[1:])


@functools.cache
def _gather(axes: tuple[int, ...]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """One function for each choice of axes, so that alike arrays share a compilation."""

    def take_rows(array: jax.Array, ids: jax.Array) -> jax.Array:
        for axis in axes:
            array = array.at[(slice(None),) * axis + (ids,)].get(mode="fill", wrap_negative_indices=False)
        return array

    return take_rows


def _collected(path: str, old: Slots, calls: jax.Array, like: Slots, ids: AnyArray, shardings: PyTree | None) -> Slots:
    """What `accumulate` holds for a table, for its new rows and laid out as `like`."""
    if "sum" in old and "sum" in like:
        return {name: _taken(ids, array, np.array([0])) for name, array in old.items()}
    if any(isinstance(x, jax.core.Tracer) for x in (ids, *old.values())):
        raise ValueError(f"Under `jit` take_rows cannot tell whether {path!r} stays within max_ids. Call it outside.")
    stored, new = jax.device_get(old), {name: np.zeros(x.shape, x.dtype) for name, x in like.items()}
    if "sum" in stored:
        named = np.flatnonzero(stored["named"].reshape(len(stored["sum"]), -1).any(1))
        sums = stored["sum"][named]
    else:
        is_real = stored["ids"] >= 0
        named, places = np.unique(stored["ids"][is_real], return_inverse=True)
        sums = np.zeros((len(named), *stored["values"].shape[2:]), stored["values"].dtype)
        np.add.at(sums, places, stored["values"][is_real])
    rows = np.flatnonzero(np.isin(ids, named))
    values = sums[np.searchsorted(named, ids[rows])]
    if "sum" in new:
        new["sum"][rows], new["named"][rows] = values, True
    else:
        if len(rows) > (room := int(calls) * new["ids"].shape[1]):
            raise ValueError(
                f"With their copies, {len(rows):,} rows of {path!r} have a gradient that accumulate has collected, but "
                f"max_ids leaves room for {room:,}. Call `opt.flush` first."
            )
        new["ids"][:] = -1
        place = np.divmod(np.arange(len(rows)), new["ids"].shape[1])
        new["ids"][place], new["values"][place] = rows, values
    return jax.device_put(new, shardings)


def _with_new_ledgers(plan: Plan, tables: set[str], arrays: Arrays, state: State, shardings: State | None) -> State:
    """A ledger refreshes rows by their place, and its size follows the table's. So these tables get empty ones."""

    def described(log: Mapping[str, PyTree]) -> Arrays:
        return {key: x for key, x in log.items() if key == "idle_under" or "frozen_rows" in terms([key])}

    def part(state: State) -> PyTree:
        return {path: x for path, x in state.ledgers.items() if path in tables}, described(state.log)

    new, log = created_on(shardings and part(shardings), lambda arrays: part(fresh(plan, arrays)))(arrays)
    kept = {key: x for key, x in state.log.items() if key not in described(state.log)}
    others = {path: x for path, x in state.ledgers.items() if path not in tables}
    return state._replace(ledgers=ledgers.by_path(others | new), log=Log(kept | log))
