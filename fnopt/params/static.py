"""`jax.jit` for trees that also hold things other than arrays, as Equinox models do."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from fnopt.params.paths import PyTree

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
# What code raises when it is given a tracer in place of a Python number.
_NEEDS_A_VALUE = (TypeError, ValueError, LookupError, AttributeError, AssertionError, OverflowError)
_array_types: set[type] = set()  # Checking a type once is quicker than checking every leaf.
_plain_types: set[type] = set()
_unsearched = contextvars.ContextVar[object]("unsearched", default=None)  # The `Jitted` that skipped its search.


class _NotCompiledError(Exception):
    """Arguments that were not searched for static leaves are unlike any before."""


def holds_only_arrays(kind: type) -> None:
    """Spare trees of this type the search for static leaves, which is felt in a step on many small leaves."""
    _plain_types.add(kind)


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
    that a changing number does not recompile. Those whose values the function needs, for a shape or an `if`,
    become static.
    """

    def __init__(self, function: Callable[..., Any], models: int, **options: Any) -> None:
        self._models, self._options = models, options
        self._needed: dict[Hashable, frozenset[int]] = {}  # The positions of static numbers among the leaves.
        self._returns_statics = self._is_traced = self._must_search = False

        def traceable(*args: Any, **kwargs: Any) -> Any:
            if _unsearched.get() is self:
                raise _NotCompiledError
            self._must_search |= _has_python_values(args[:models]) or _has_python_values((args, kwargs), False)
            self._is_traced = True
            result = function(*reveal(args), **reveal(kwargs))
            hidden = hide(result)
            self._returns_statics |= hidden is not result
            return hidden

        traceable.__name__ = traceable.__qualname__ = getattr(function, "__name__", "function")
        self._traceable = traceable
        self._jit = self._compile(traceable)

    def _compile(self, function: Callable[..., Any]) -> Any:
        return jax.jit(function, **self._options)

    def _run(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        models = [model if type(model) in _plain_types else hide(model) for model in args[: self._models]]
        leaves, structure = jax.tree.flatten((args[self._models :], kwargs))
        numbers = {i for i, leaf in enumerate(leaves) if type(leaf) in (int, float)}
        if not numbers:
            rest, named = hide((args[self._models :], kwargs))
            return method(*models, *rest, **named)

        def call(method: Callable[..., Any], static: frozenset[int]) -> Any:
            chosen = [Static(x) if i in static and i in numbers else x for i, x in enumerate(leaves)]
            rest, named = hide(structure.unflatten(chosen), (int, float))
            return method(*models, *rest, **named)

        known = self._needed.get(structure, frozenset())
        try:
            return call(method, known)
        except _NEEDS_A_VALUE:
            if not (traced := sorted(numbers - known)):
                raise
        attempt = functools.partial(call, jax.make_jaxpr(self._traceable))
        attempt(known.union(traced))  # If this fails too, the numbers are not at fault.
        self._needed[structure] = _fewest(attempt, known, traced)
        return call(method, self._needed[structure])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._call(args, kwargs)
        return reveal(result) if self._returns_statics else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """While all calls hold only arrays, skip the search: it is a twentieth of a step on many small leaves."""
        if self._is_traced and not self._must_search:
            token = _unsearched.set(self)
            try:
                return self._jit(*args, **kwargs)
            except (_NotCompiledError, TypeError, OverflowError):  # These come before anything has run.
                pass
            finally:
                _unsearched.reset(token)
        return self._run(self._jit, args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._run(self._jit.trace, args, kwargs)


def _has_python_values(tree: PyTree, numbers: bool = True) -> bool:
    """Whether traced arguments hold a `Static`, or a scalar that `jit` could not tell from a static number."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Static))
    scalars = [jax.typeof(leaf) for leaf in leaves if not isinstance(leaf, Static) and not np.ndim(leaf)]
    is_ambiguous = any(scalar.dtype == bool or (numbers and scalar.weak_type) for scalar in scalars)
    return is_ambiguous or any(isinstance(leaf, Static) for leaf in leaves)


def _fewest(attempt: Callable[[frozenset[int]], Any], known: frozenset[int], suspects: list[int]) -> frozenset[int]:
    """`known` and those of `suspects` that `attempt` needs, by halving. It fails with none and works with all."""
    if len(suspects) == 1:
        return known.union(suspects)

    def narrow(fixed: frozenset[int], half: list[int]) -> frozenset[int]:
        try:
            attempt(fixed)
        except _NEEDS_A_VALUE:
            return _fewest(attempt, fixed, half)
        return fixed

    left, right = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    return narrow(narrow(known.union(right), left).difference(right), right)
