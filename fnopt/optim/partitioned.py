"""Showing Flax Linen how a state is partitioned, where its parameters are in boxes such as `nn.Partitioned`.

Boxes around the slots would change the stored tree. So the state as a whole answers `nn.get_partition_spec`, and its
class holds the specs, since that is all of a named tuple that outlives a transformation.
"""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fnopt.optim.sharding import laid_out, of_rows
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import PyTree

Specs = tuple[tuple[str, PartitionSpec], ...]


def partitioned(params: PyTree, layout: State, state: State) -> State:
    """`state`, as a `PartitionedState` if any parameter is in a box. `layout` has the shapes of its arrays."""
    if not (box := paths.linen_box()):
        return state
    leaves = paths.flatten(params, lambda node: isinstance(node, box))[0]
    boxes = {path: x for path, x in leaves.items() if isinstance(x, box) and hasattr(x, "get_partition_spec")}
    specs = {path: x.get_partition_spec() for path, x in boxes.items()}
    if not specs:
        return state
    by_path = paths.flatten(laid_out(paths.arrays(params), layout, specs, of_rows, None))[0]
    return _rebuilt(tuple(by_path.items()), state)


class PartitionedState(State):
    """A `State` with the methods of a box."""

    __slots__ = ()
    specs: ClassVar[Specs]
    """By path in the state, for the arrays that follow a parameter in a box."""

    def get_partition_spec(self) -> State:
        (leaves, structure), specs = paths.flatten(self), dict(self.specs)
        return structure.unflatten(specs.get(path, PartitionSpec()) for path in leaves)

    def get_sharding(self, mesh: Mesh) -> State:
        return jax.tree.map(functools.partial(NamedSharding, mesh), self.get_partition_spec())

    def unbox(self) -> "_Unboxed":
        return _Unboxed(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.specs, tuple(self))


@jax.tree_util.register_pytree_node_class
class _Unboxed:
    """`nn.unbox` maps over this, which gives back the state in its class, so that its shardings still fit it."""

    def __init__(self, state: State) -> None:
        self._state = state

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], type[State]]:
        return tuple(self._state), type(self._state)

    @staticmethod
    def tree_unflatten(kind: type[State], fields: Iterable[PyTree]) -> State:
        return kind(*fields)


@functools.cache
def _class_with(specs: Specs) -> type[State]:
    return type("State", (PartitionedState,), {"__slots__": (), "specs": specs})


def _rebuilt(specs: Specs, fields: Iterable[PyTree]) -> State:
    for box in paths.linen_box():
        box.register(PartitionedState)
    return _class_with(specs)(*fields)
