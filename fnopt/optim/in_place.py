"""Calling a program on `(params, state)`: both keep their shardings, and only what must be consumed is donated."""

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from fnopt import jax_internals
from fnopt.engine.mesh import record_shardings
from fnopt.optim import pending
from fnopt.optim.behind import Behind, with_old_steps
from fnopt.optim.handover import Handover
from fnopt.optim.plan import Plan
from fnopt.optim.sharding import placement
from fnopt.optim.state import State
from fnopt.params import casting, donation, interrupts, paths
from fnopt.params.flat_jit import FlatJitted, Outcome, Split, SplitTooSmall
from fnopt.params.paths import PyTree, PyTreeDef, is_array
from fnopt.params.placement import is_on_host
from fnopt.params.static import Jitted, check_integers
from fnopt.sparse.offload import offload

AnyMesh = Mesh | AbstractMesh | None


@dataclasses.dataclass(frozen=True)
class Writes:
    """What a function for `InPlace` says of itself, as its last result.

    Attributes:
        plan: The plan that it followed.
        changed: The paths whose parameter or state it may have changed.
        by_rows: Those of which it wrote only some rows, so that a copy would cost more than the work.
        is_step: Whether that left the other rows behind.
    """

    plan: Plan
    changed: frozenset[str]
    by_rows: frozenset[str]
    is_step: bool


@dataclasses.dataclass
class _Route:
    """How parameters and a state with a certain structure and certain shardings are stepped."""

    jitted: FlatJitted
    mesh: AnyMesh
    is_traced: bool
    tables: dict[int, pending.Table]
    """By the position of its parameter, each table that the program expects to be up to date."""
    shapes: tuple[Split, donation.Shapes] | None = None


class _Results:
    """The leaves that a step returned. They are in place and share no buffer, which spares the next call its checks.

    A weak reference to each would slow a step on many leaves by a tenth. So only one new array of the parameters and
    one of the state are held weakly, and the others are let go as soon as the caller drops either.
    """

    def __init__(self, route: _Route, leaves: list[Any], new: tuple[int, ...]) -> None:
        self.route, self._held = route, {"leaves": leaves.copy()}
        let_go = functools.partial(self._held.pop, "leaves")  # In a Python function, Ctrl-C could get lost.
        self._weak = {i: weakref.ref(leaves[i], let_go) for i in new[:1] + new[-1:]}
        for i in self._weak:
            self._held["leaves"][i] = None

    def compare(self, tree: PyTree) -> tuple[list[Any], list[Any]] | None:
        """The leaves of `tree`, and those that are not these results. None if it differs in more than some leaves."""
        if not (known := self._held.get("leaves", []).copy()):
            return None
        for i, ref in self._weak.items():
            known[i] = ref()
        try:
            leaves = self.route.jitted.structure.flatten_up_to(tree)
        except ValueError:
            return None
        changed = list(itertools.compress(leaves, map(operator.is_not, leaves, known)))
        return (leaves, changed) if jax.tree_util.all_leaves(changed) else None


class InPlace:
    """A jitted `function(settled_first, params, state, *args)` that returns `params` and `state`, sharded as before.

    The first argument is for `Leaf.settled_first`, and callers do not pass it.

    Args:
        function: What to jit. If its last result is `Writes`, that is not returned.
        donate: Which leaves of the parameters and the state to donate: all that change, none, or by default the tables
            that are written by rows, with their state. Unless it is False, the leaves that stay are not copied.
        handover: Is given the parameters and the state before and after each call.
        is_step: For the handover.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        donate: bool | None = False,
        handover: Handover | None = None,
        is_step: bool = False,
    ) -> None:
        self._function, self._donate, self._handover, self._is_step = function, donate, handover, is_step
        self._owner = handover.owner if handover else pending.Owner()
        self._routes: dict[Hashable, _Route] = {}
        self._last: _Results | None = None
        self._is_new = True

    def __call__(self, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        state = self._handover.accept(params, state, self._is_step) if self._handover else state
        batch, is_traced, owner = jax.tree.leaves((args, kwargs)), jax_internals.is_tracing(), self._owner
        with owner.lock:
            route, given, changed = self._route(
                params, state, None if _has_tracer(batch) else _mesh_of(state), is_traced
            )
            with donation.Use(given, owner.lock) as use:
                results, outcome, others = self._run(
                    route, use.unpinned(), changed, batch, (params, state, *args), kwargs
                )
                if (behind := outcome.note) and is_traced:
                    results = behind.settled(results)
                elif behind:
                    results = behind.wrapped(owner, results, given, outcome.split.returned)
                use.results = results
        new = route.jitted.split.returned
        self._is_new, self._last = False, None if is_traced or not new else _Results(route, results, new)
        params, state = outcome.structure.unflatten(results)
        if self._handover:
            self._handover.release(state)
        return params, state, *others

    def trace(self, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced:
        """As the method of a function that `jax.jit` returns. The program donates all or nothing, and never lags."""
        return self.traced(params, state, args, kwargs, settles=True)

    def lower(self, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        """As the method of a function that `jax.jit` returns: `.lower(...).compile().memory_analysis()`."""
        return self.trace(params, state, *args, **kwargs).lower()

    def traced(self, params: PyTree, state: State, args: PyTree, kwargs: PyTree, settles: bool) -> jax.stages.Traced:
        mesh = None if _has_tracer(jax.tree.leaves((args, kwargs))) else _mesh_of(state)
        shapes = {path: x for path, x in paths.flatten((params,))[0].items() if isinstance(x, jax.ShapeDtypeStruct)}
        if on_host := [path for path, x in shapes.items() if is_on_host(x)]:
            params, state = offload((params, state), on_host)  # `eval_shape` forgets where the slots lie.
        leaves, structure = jax.tree.flatten((params, state))
        route, leaves = self._placed(leaves, structure, mesh, is_traced=settles)

        def run(params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
            results, outcome, others = route.jitted.inline(jax.tree.leaves((params, state)), args, kwargs)
            results = outcome.note.settled(results) if settles and outcome.note else results
            return *outcome.structure.unflatten(results), *others

        run.__name__ = self._function.__name__
        options: dict[str, Any] = {"donate_argnums": () if self._donate is False else (0, 1)}
        if route.jitted.shardings:
            options["out_shardings"] = *structure.unflatten(route.jitted.shardings), *[None] * self._is_step
        return Jitted(run, models=2, **options).trace(
            *structure.unflatten(map(pending.as_stored, leaves)), *args, **kwargs
        )

    def _route(
        self, params: PyTree, state: State, mesh: AnyMesh, is_traced: bool
    ) -> tuple[_Route, list[Any], list[Any]]:
        """The route for the parameters and the state, their leaves, and those that the last call did not return."""
        last = None if is_traced else self._last
        if last and last.route.mesh == mesh and (compared := last.compare((params, state))):
            (leaves, changed), structure = compared, last.route.jitted.structure
            if not changed:
                return last.route, leaves, changed
        else:
            leaves, structure = jax.tree.flatten((params, state))
            changed = leaves
        if donation.on_devices(changed) is not changed:
            if any(map(casting.would_wrap, filter(is_array, changed))):
                check_integers((params, state), {})
            if self._donate is not False and mesh is None:  # One that is handed back must be immutable too.
                leaves = [jnp.array(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        route, leaves = self._placed(leaves, structure, mesh, is_traced)
        route.shapes = None
        return route, leaves, changed

    def _placed(
        self, leaves: list[Any], structure: PyTreeDef, mesh: AnyMesh, is_traced: bool
    ) -> tuple[_Route, list[Any]]:
        """The route for the shardings of these leaves, and the leaves to call it with."""
        mesh, shardings = None if _has_tracer(leaves) else mesh, None
        if mesh is not None:
            everywhere = NamedSharding(mesh, PartitionSpec())
            # A leaf that was never placed would come back on the mesh, and the next call would recompile.
            leaves = [x if not is_array(x) or placement(x) else jax.device_put(x, everywhere) for x in leaves]
            shardings = tuple(leaf.sharding if is_array(leaf) else None for leaf in leaves)
        if (key := (structure, shardings, is_traced)) not in self._routes:
            jitted = FlatJitted(functools.partial(self._flat, key), self._function, structure, shardings)
            self._routes[key] = _Route(jitted, mesh, is_traced, {})
        return self._routes[key], leaves

    def _flat(
        self, key: Hashable, leaves: list[Any], /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[list[Any], Outcome, list[PyTree]]:
        """The function, under a trace, with what it returns and may consume."""
        route = self._routes[key]
        shardings, first = route.jitted.shardings, None if route.is_traced else set[str]()
        function = self._function if shardings is None else record_shardings(zip(leaves, shardings))(self._function)
        params, state, *others = function(first, *route.jitted.structure.unflatten(leaves), *args, **kwargs)
        writes = others.pop() if others and isinstance(others[-1], Writes) else None
        results, structure = jax.tree.flatten((params, state))
        returned = donated = [i for i, leaf in enumerate(results) if is_array(leaf)]
        if self._donate is False:
            donated = []
        elif writes:
            owners = _owners(writes.plan, state)
            is_new = [
                results[i] is not leaves[i] and (owners[i] is False or owners[i] in writes.changed)
                for i in range(len(leaves))
            ]
            returned = [i for i in returned if is_new[i] or owners[i] in writes.by_rows]
            donated = [i for i in returned if self._donate or owners[i] in writes.by_rows]
        note = None
        if writes and (tables := pending.tables(writes.plan, state)):
            behind = writes.by_rows if writes.is_step else ()
            note = Behind([x for x in tables if x.path in behind], [x for x in tables if x.path not in behind])
            route.tables |= {table.lagging[0]: table for table in tables if table.path in (first or ())}
        return results, Outcome(structure, Split(tuple(donated), tuple(returned), tuple(route.tables)), note), others

    def _run(
        self, route: _Route, given: list[Any], changed: list[Any], batch: list[Any], args: PyTree, kwargs: PyTree
    ) -> tuple[list[Any], Outcome, list[PyTree]]:
        """Call the program, and again if its trace shows that it needs more than was known."""
        while True:
            split = route.jitted.split
            leaves = self._owner.stored(given, split.prepared)
            if changed and route.tables and self._handover and not self._handover.returned(args[1]):
                leaves = with_old_steps(route.tables.values(), leaves, changed)
            self._owner.borrowers += 1
            try:
                if split.donated:
                    if changed:
                        leaves = donation.unshared(leaves, changed, route.mesh is not None, self._is_new)
                    leaves = self._apart_from(batch, leaves, route)
                    interrupts.once_consumed(leaves[split.donated[0]])
                return route.jitted.call(leaves, args, kwargs)
            except SplitTooSmall:
                given = changed = leaves if route.jitted.split.prepared == split.prepared else given
            except (RuntimeError, ValueError):
                _refuse_donated(*args[:2])
                raise
            finally:
                self._owner.borrowers -= 1

    def _apart_from(self, batch: list[Any], leaves: list[Any], route: _Route) -> list[Any]:
        """The leaves, with a copy of each donated one that the batch holds too."""
        if not (kept := donation.on_devices(batch)):
            return leaves
        split = route.jitted.split
        donated = [leaves[i] for i in split.donated]
        if not route.shapes or route.shapes[0] is not split:
            route.shapes = split, donation.by_shape(donated, route.mesh is not None)
        if (apart := donation.apart_from(kept, donated, route.shapes[1], self._is_new)) is donated:
            return leaves
        copies = dict(zip(split.donated, apart))
        return [copies.get(i, leaf) for i, leaf in enumerate(leaves)]


def _owners(plan: Plan, state: State) -> list[str | bool]:
    """For each leaf of `(params, state)` the path that it belongs to, or False if it belongs to all."""

    def owned(by_path: dict[str, PyTree]) -> dict[str, PyTree]:
        return {path: [path] * len(jax.tree.leaves(own)) for path, own in by_path.items()}

    slots = {label: owned(by_path) for label, by_path in state.slots.items()}
    shared = jax.tree.map(lambda _: False, state)
    return [*plan.order, *jax.tree.leaves(shared._replace(slots=slots, ledgers=owned(state.ledgers)))]


def _refuse_donated(params: PyTree, state: State) -> None:
    for path, leaf in paths.arrays({"params": params, "state": state}).items():
        if paths.is_deleted(leaf):
            raise RuntimeError(
                f"{path!r} has been deleted: it was donated to an earlier step, which updated it in place. Use what "
                "that step returned. To keep a table as it is, copy it first, or use train_step(..., donate=False)."
            ) from None


def _mesh_of(state: object) -> AnyMesh:
    """The mesh that `init` put the state on. Looking at one array keeps a step on one device quick."""
    sharding = placement(getattr(state, "step", None))
    return sharding.mesh if isinstance(sharding, NamedSharding) else None


def _has_tracer(leaves: list[Any]) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves)))
