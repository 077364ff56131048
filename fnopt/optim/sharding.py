"""Sharding the state like the parameters."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.core
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from fnopt.engine.mesh import on_auto_axes
from fnopt.optim.optax_stage import owner_of
from fnopt.optim.stage import SCALARS
from fnopt.optim.state import State
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.placement import is_on_host

T = TypeVar("T")


def created_on(shardings: PyTree | None, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A jitted function whose results are created in their shards, never whole on one device."""
    first = next(iter(jax.tree.leaves(shardings)), None)
    if isinstance(first, NamedSharding) and first.mesh.explicit_axes:
        specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
        function = on_auto_axes(function, first.mesh.abstract_mesh, specs)
        if isinstance(first.mesh, AbstractMesh):
            return function
    return jax.jit(function, out_shardings=shardings, keep_unused=True)


def placement(array: object) -> Sharding | None:
    """The sharding of an array that is committed to its devices. Inside `jit` that is known for explicit axes only."""
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if sharding.mesh.explicit_axes else None
    return getattr(array, "sharding", None) if getattr(array, "committed", True) else None


def state_shardings(params: Arrays, state: State, given: Mapping[str, Sharding] | None = None) -> State | None:
    """Where each array of a state belongs: rows with their parameter's rows, and the rest on every device."""
    placed = given or {
        path: sharding for path, array in params.items() if not is_on_host(array) and (sharding := placement(array))
    }
    if not placed:
        return None
    mesh = next((sharding.mesh for sharding in placed.values() if isinstance(sharding, NamedSharding)), None)
    everywhere = next(iter(placed.values())) if mesh is None else NamedSharding(mesh, PartitionSpec())

    def rows(sharding: Any) -> Sharding:
        return NamedSharding(sharding.mesh, of_rows(sharding.spec))

    named = {path: sharding for path, sharding in placed.items() if isinstance(sharding, NamedSharding)}
    return laid_out(params, state, named, rows, everywhere)


def laid_out(params: Arrays, state: State, places: Mapping[str, T], rows: Callable[[T], T], everywhere: T) -> State:
    """The state with a place for each array: its parameter's, `rows` of that if it shares only those, or the last."""

    def like(path: str | None, array: jax.Array) -> Any:
        if path is None or path not in places or array.shape[:1] != params[path].shape[:1]:
            return everywhere
        return places[path] if array.shape == params[path].shape else rows(places[path])

    result = jax.tree.map(lambda _: everywhere, state)
    for label, by_path in state.slots.items():
        for path, slots in by_path.items():
            result.slots[label][path] |= {name: like(path, x) for name, x in slots.items() if name != SCALARS}
        for key, array in state.stages[label].get("optax", {}).items():
            result.stages[label]["optax"][key] = like(owner_of(key, by_path), array)
    for path, ledger in state.ledgers.items():
        result.ledgers[path]["stamp"] = like(path, ledger["stamp"])
    return result


def of_rows(spec: Iterable[Any]) -> PartitionSpec:
    """The part of a spec for the first axis."""
    return PartitionSpec(*tuple(spec)[:1])
