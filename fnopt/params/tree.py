"""`Params`: an immutable mapping from path to array."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.params import paths
from fnopt.params.paths import Pattern, PyTree


@jax.tree_util.register_pytree_with_keys_class
class Params(Mapping[str, Any]):
    """An immutable, name-sorted mapping from path to array, and a pytree.

    >>> params = Params({"encoder/w": jnp.ones(2), "bias": jnp.zeros(1)})
    >>> list(params), list(params.sub("encoder"))
    (['bias', 'encoder/w'], ['w'])
    """

    __slots__ = ("_leaves",)
    _leaves: dict[str, Any]

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        leaves = paths.flatten(dict(mapping))[0]
        object.__setattr__(self, "_leaves", dict(sorted(leaves.items())))

    @classmethod
    def from_tree(cls, tree: PyTree) -> "Params":
        """The array leaves of any pytree, by path."""
        return cls(paths.arrays(tree))

    def sub(self, prefix: str) -> "Params":
        """The parameters under `prefix`, named without it."""
        start = prefix.strip("/") + "/"
        found = {path.removeprefix(start): leaf for path, leaf in self.items() if path.startswith(start)}
        if not found:
            raise KeyError(
                f"Nothing lies under {prefix!r}. The nearest paths are {paths.nearest(prefix, self)}."
            )
        return Params(found)

    def select(self, pattern: Pattern) -> "Params":
        """The parameters that match `pattern`, under their full paths."""
        return Params({path: self[path] for path in paths.match(pattern, self)})

    def set(self, path: str, value: Any) -> "Params":
        """A copy in which `path` holds `value`."""
        return Params({**self, path: jnp.asarray(value)})

    def __getitem__(self, path: str) -> Any:
        if path not in self._leaves:
            raise KeyError(f"No parameter {path!r}. The nearest paths are {paths.nearest(str(path), self)}.")
        return self._leaves[path]

    def __contains__(self, path: object) -> bool:
        return path in self._leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Params is immutable. Use .set(path, value), which returns a new Params.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Params, (self._leaves,)

    def tree_flatten(self) -> tuple[Iterable[Any], tuple[str, ...]]:
        return tuple(self._leaves.values()), tuple(self._leaves)

    def tree_flatten_with_keys(self) -> tuple[Iterable[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(path), leaf) for path, leaf in self._leaves.items()], tuple(
            self._leaves
        )

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], leaves: Iterable[Any]) -> "Params":
        params = object.__new__(cls)
        object.__setattr__(params, "_leaves", dict(zip(names, leaves)))
        return params
