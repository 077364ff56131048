"""`jax.jit` for trees that also hold things other than arrays, as Equinox models do."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnopt.params.paths import PyTree

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_array_types: set[type] = set()  # Checking a type once is quicker than checking every leaf.


@jax.tree_util.register_static
class Static:
    """A pytree with no leaves, which carries a Python value through `jit` and control flow."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = (type(value), value)
        except TypeError:
            self._key = (None, id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def hide(tree: PyTree, traced: tuple[type, ...] = ()) -> PyTree:
    """Wrap in `Static` every leaf that is neither an array nor of a type in `traced`."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = set(map(type, leaves))
    if kinds <= _array_types:
        return tree
    _array_types.update(type(leaf) for leaf in leaves if isinstance(leaf, _ARRAYS))
    if kinds <= _array_types.union(traced):
        return tree
    keep = _array_types.union(traced)
    return structure.unflatten([leaf if type(leaf) in keep else Static(leaf) for leaf in leaves])


def reveal(tree: PyTree) -> PyTree:
    """The inverse of `hide`."""

    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda leaf: leaf.value if is_static(leaf) else leaf, tree, is_leaf=is_static)


class Jitted:
    """A jitted function whose arguments and results may hold any Python values.

    In the first `models` arguments only arrays are traced. In the others Python numbers are traced too, so
    that a changing number does not recompile; if the function needs their values, for a shape or an `if`,
    they become static, integers first.
    """

    _NUMBERS = ((int, float), (float,), ())

    def __init__(self, function: Callable[..., Any], models: int, **options: Any) -> None:
        self._models = models
        self._level = 0
        self._returns_statics = False

        def traceable(*args: Any, **kwargs: Any) -> Any:
            result = function(*reveal(args), **reveal(kwargs))
            hidden = hide(result)
            self._returns_statics |= hidden is not result
            return hidden

        traceable.__name__ = traceable.__qualname__ = getattr(function, "__name__", "function")
        self._jit = jax.jit(traceable, **options)

    def _run(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        models = hide(args[: self._models])
        for level in range(self._level, len(self._NUMBERS)):
            rest, named = hide((args[self._models :], kwargs), self._NUMBERS[level])
            try:
                result = method(*models, *rest, **named)
            except (TypeError, jax.errors.JAXIndexError, ValueError):
                if not any(type(leaf) in self._NUMBERS[level] for leaf in jax.tree.leaves((rest, named))):
                    raise
            else:
                self._level = level
                return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._run(self._jit, args, kwargs)
        return reveal(result) if self._returns_statics else result

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._run(self._jit.trace, args, kwargs)
