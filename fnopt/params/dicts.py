"""Treating every subclass of `dict` as a pytree node. JAX takes one for a leaf unless its class is registered.

Registering the caller's class would change what `jax.tree` does with it everywhere. So `registered` replaces each such
dict with a `StandIn`, whose class is registered and which can rebuild the original.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from fnopt.params.objects import key_of

IsLeaf = Callable[[Any], bool] | None


@dataclasses.dataclass(frozen=True)
class _Blank:
    """All of a dict but its values. `fill` bypasses the subclass's methods, which may differ from dict's or raise."""

    kind: type
    keys: tuple[Hashable, ...]
    is_own_namespace: bool
    """Whether it was made with `self.__dict__ = self`."""
    mirrored: tuple[str, ...]
    """The items that are attributes too."""
    attributes: dict[str, Any] = dataclasses.field(compare=False)
    attributes_key: Hashable

    @classmethod
    def of(cls, node: dict[Any, Any]) -> "_Blank":
        state: Any = object.__getstate__(node)
        namespace, slots = state if isinstance(state, tuple) else (state, {})
        is_own_namespace = bool(type(node).__dictoffset__) and vars(node) is node
        found = {} if is_own_namespace else {**(namespace or {}), **slots}
        if isinstance(node, defaultdict):
            found["default_factory"] = node.default_factory
        mirrored = tuple(name for name in found if name in node and dict.__getitem__(node, name) is found[name])
        attributes = {name: value for name, value in found.items() if name not in mirrored}
        keys = tuple(_base(type(node)).keys(node))
        return cls(type(node), keys, is_own_namespace, mirrored, attributes, key_of(attributes or None))

    def fill(self, values: Iterable[Any]) -> dict[Any, Any]:
        base, items = _base(self.kind), dict(zip(self.keys, values))
        node = base.__new__(self.kind)
        for key, value in items.items():
            base.__setitem__(node, key, value)
        if self.is_own_namespace:
            object.__setattr__(node, "__dict__", node)
        for name, value in (self.attributes | {name: items[name] for name in self.mirrored}).items():
            object.__setattr__(node, name, value)
        return node


def _base(kind: type) -> Any:
    return OrderedDict if issubclass(kind, OrderedDict) else dict


@jax.tree_util.register_pytree_with_keys_class
class StandIn(dict[Any, Any]):
    """A registered dict with the items of an unregistered one."""

    def __init__(self, blank: _Blank, values: Iterable[Any]) -> None:
        super().__init__(zip(blank.keys, values))
        self._blank = blank

    def original(self, change: Callable[[Any], Any]) -> dict[Any, Any]:
        """A dict of the class that this stands for, with `change` applied to its values."""
        return self._blank.fill(map(change, self.values()))

    def tree_flatten_with_keys(self) -> tuple[Iterable[Any], _Blank]:
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], self._blank

    @classmethod
    def tree_unflatten(cls, blank: _Blank, values: Iterable[Any]) -> dict[Any, Any]:
        return cls(blank, values)


@jax.tree_util.register_pytree_with_keys_class
class _OneWay(StandIn):
    """A stand-in whose structure unflattens to the original class."""

    @classmethod
    def tree_unflatten(cls, blank: _Blank, values: Iterable[Any]) -> dict[Any, Any]:
        return blank.fill(values)


def stand_in(node: dict[Any, Any], change: Callable[[Any], Any], kind: type[StandIn] = StandIn) -> StandIn:
    """A stand-in for one dict, with `change` applied to its values."""
    blank = _Blank.of(node)
    return kind(blank, (change(dict.__getitem__(node, key)) for key in blank.keys))


def registered(tree: Any, stop: IsLeaf = None, *, one_way: bool = False) -> Any:
    """`tree` with a stand-in for each dict that JAX takes for a leaf, other than those for which `stop` holds.

    With `one_way`, whatever JAX rebuilds from the result has the original classes again.
    """

    def is_unregistered(leaf: object) -> bool:
        return isinstance(leaf, dict) and not (stop and stop(leaf))

    def replaced(node: dict[Any, Any]) -> StandIn:
        return stand_in(node, lambda value: registered(value, stop, one_way=one_way), _OneWay if one_way else StandIn)

    leaves, structure = jax.tree.flatten(tree, stop)
    if not any(map(is_unregistered, leaves)):
        return tree
    return structure.unflatten([replaced(leaf) if is_unregistered(leaf) else leaf for leaf in leaves])


def flatten(tree: Any, stop: IsLeaf = None) -> tuple[list[Any], Any]:
    """As `jax.tree.flatten`, but it enters every subclass of `dict`."""
    return jax.tree.flatten(registered(tree, stop, one_way=True), stop)
