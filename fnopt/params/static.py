"""`jax.jit` for trees that also hold things other than arrays, as Equinox models do.

The rule: arrays and a batch's Python numbers are traced, and every other leaf is static and must be hashable.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fnopt import jax_internals
from fnopt.params import casting, objects
from fnopt.params.paths import PyTree, is_array, not_a_pytree

Args = Sequence[PyTree]
Kwargs = Mapping[str, PyTree]

_NUMBERS = frozenset({int, float})
_array_types: set[type] = set()  # Checking a type once is quicker than checking every leaf.


class Static:
    """A setting that is compared by value, though it may be a tree, a slice or an array, as a mask is."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _key(self) -> Hashable:
        def key(leaf: Any) -> Hashable:
            if isinstance(leaf, np.ndarray | jax.Array):
                return leaf.dtype, leaf.shape, leaf.tobytes()
            return (slice, leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else leaf

        leaves, structure = jax.tree.flatten(self.value)
        return structure, *map(key, leaves)

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self.value))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Static) and self._key() == other._key())


@jax.tree_util.register_static
class _Hidden:
    """A pytree with no leaves, which carries a hashable value through `jit` and control flow."""

    def __init__(self, value: Any) -> None:
        self.value, self._attributes = value, objects.attributes(value)  # Held, so that their ids are not reused.
        self._key = objects.key_of(value), *map(id, self._attributes)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hidden) and self._key == other._key

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hidden, (self.value,)


def hide(tree: PyTree) -> PyTree:
    """A function's result with no leaves but its arrays, so that it can leave `jit` or control flow."""
    leaves, structure = jax.tree.flatten(tree)
    if _array_types.issuperset(map(type, leaves)):
        return tree
    _check_static(_named_leaves("The result", tree))
    return structure.unflatten(hidden(leaves))


def reveal(tree: PyTree) -> PyTree:
    """The inverse of `hide`."""
    leaves, structure = jax.tree.flatten(tree, _is_hidden)
    return structure.unflatten(leaf.value if type(leaf) is _Hidden else leaf for leaf in leaves)


def hidden(leaves: list[Any], traced: frozenset[type] = frozenset()) -> list[Any]:
    """The leaves, with those hidden that are neither arrays nor of a type in `traced`: the same list if none is."""
    others = set(map(type, leaves)) - _array_types - traced
    if not others:
        return leaves
    _array_types.update(type(leaf) for leaf in leaves if type(leaf) in others and is_array(leaf))
    others -= _array_types
    return [_Hidden(leaf) if type(leaf) in others else leaf for leaf in leaves]


def has_hidden(tree: PyTree) -> bool:
    return any(map(_is_hidden, jax.tree.leaves(tree, _is_hidden)))


def _is_hidden(node: object) -> bool:
    return type(node) is _Hidden


class Jitted:
    """A jitted function whose arguments and results may have static leaves.

    Args:
        function: What to jit.
        models: How many leading arguments are not the batch. Their Python numbers are static.
        **options: For `jax.jit`.
    """

    def __init__(self, function: Callable[..., Any], models: int, **options: Any) -> None:
        def traceable(*args: Any, **kwargs: Any) -> PyTree:
            args, kwargs = reveal((args, kwargs))
            _check_static(named_arguments(args, kwargs))
            return hide(function(*args, **kwargs))

        traceable.__name__ = traceable.__qualname__ = getattr(function, "__name__", "function")
        self._models, self._traceable, self._jit = models, traceable, jax.jit(traceable, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return reveal(self._run(self._jit, args, kwargs))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As the method of a function that `jax.jit` returns."""
        return self._run(self._jit.trace, args, kwargs)

    def _run(self, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        try:
            args_hidden, kwargs_hidden = self._prepared(args, kwargs, 0)
            return method(*args_hidden, **kwargs_hidden)
        except (TypeError, IndexError) as error:
            self._explain(error, args, kwargs)
            raise

    def _prepared(self, args: Args, kwargs: Kwargs, start: int) -> tuple[Args, Kwargs]:
        """The arguments from `start` on, checked and with their static leaves hidden."""
        batch, structure = jax.tree.flatten(rest := (args[self._models :], kwargs))
        if casting.any_would_wrap(batch):
            self._check_integers(args, kwargs)
        if (with_hidden := hidden(batch, _NUMBERS)) is not batch:
            rest = structure.unflatten(with_hidden)
        if start >= self._models:
            return rest
        models, structure = jax.tree.flatten(args[start : self._models])
        if any(map(casting.would_wrap, filter(is_array, models))):
            self._check_integers(args, kwargs)
        return (*structure.unflatten(hidden(models)), *rest[0]), rest[1]

    def _check_integers(self, args: Args, kwargs: Kwargs) -> None:
        """Raise for an integer that JAX would cut to 32 bits, unless the function never reads it."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        count = len(jax.tree.leaves(args[: self._models]))
        leaves = hidden(leaves[:count]) + hidden(leaves[count:], _NUMBERS)
        fitting = structure.unflatten(0 if type(leaf) is int else leaf for leaf in leaves)
        traced = [named for named, leaf in zip(named_arguments(args, kwargs), leaves) if not _is_hidden(leaf)]
        is_read = jax_internals.used_arguments(self._jit.trace(*fitting[0], **fitting[1]).jaxpr)[-len(traced) :]
        for (where, leaf), read in zip(traced, is_read):
            if read:
                casting.check_no_wrap(where, leaf)

    def _explain(self, error: Exception, args: Args, kwargs: Kwargs) -> None:
        """Say how the rule for arguments may have caused an error, which JAX or `hash` raised without a path."""
        _check_static(named_arguments(args, kwargs))
        batch = named_arguments((None,) * self._models + tuple(args[self._models :]), kwargs)
        numbers = [f"{where} ({leaf!r})" for where, leaf in batch if type(leaf) in _NUMBERS]
        if numbers and len(error.args) == 1:
            error.args = (
                f"{error}\n\nPython numbers in a batch are traced, as under jax.jit: here {', '.join(numbers[:8])}. If "
                "the loss needs the value of one, for a shape, a slice or an `if`, close over it or bind it with "
                "functools.partial before making the step.",
            )


def check_integers(args: Args, kwargs: Kwargs) -> None:
    """Raise for a NumPy integer among a call's arguments that JAX would cut to 32 bits."""
    for where, leaf in named_arguments(args, kwargs):
        if is_array(leaf):
            casting.check_no_wrap(where, leaf)


def _named_leaves(name: str, tree: PyTree) -> Iterator[tuple[str, Any]]:
    return ((name + jax.tree_util.keystr(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree))


def named_arguments(args: Args, kwargs: Kwargs) -> Iterator[tuple[str, Any]]:
    """Each leaf of a call's arguments, in JAX's order, under a name such as `Argument 3['ids']`."""
    for name, tree in [*enumerate(args, 1), *((key, kwargs[key]) for key in sorted(kwargs))]:
        yield from _named_leaves(f"Argument {name}", tree)


def _check_static(leaves: Iterator[tuple[str, Any]]) -> None:
    """Raise for a leaf that is neither an array nor fit to be static."""
    for where, leaf in leaves:
        if is_array(leaf):
            continue
        if isinstance(leaf, dict) or objects.hides_arrays(leaf):
            raise not_a_pytree(where, leaf) from None
        try:
            hash(leaf)
        except TypeError as error:
            raise TypeError(
                f"{where} is a {type(leaf).__name__}. A leaf that is not an array is static and must be hashable, but "
                f"this one is not ({error}). Use a tuple, a frozenset or a frozen dataclass, register its class as a "
                "pytree, or let the loss close over it."
            ) from None
