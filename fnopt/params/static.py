"""`jax.jit` for trees that also hold things other than arrays, as Equinox models do.

The rule: arrays are traced wherever they are, and everything else is static and is compared by value.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from fnopt.params import casting, dicts, objects
from fnopt.params.paths import PyTree, is_array

# What code raises when it is given a tracer in place of a value.
_NEEDS_A_VALUE = (TypeError, ValueError, LookupError, AttributeError, AssertionError, OverflowError, RecursionError)
_OBJECTS = "fnopt objects"  # A keyword that no caller has.
_array_types: set[type] = set()  # Checking a type once is quicker than checking every leaf.
_plain_types: set[type] = set()
# The `Jitted` that skipped its search, and the arguments as its caller gave them.
_unsearched = contextvars.ContextVar[tuple[object, tuple, dict]]("unsearched", default=(None, (), {}))


class _MustSearchError(Exception):
    """Arguments that were not searched have static leaves.

    `jit` dispatches a signature through Python for ever once its trace has raised, so only raise this for one that
    will not come again.
    """


def holds_only_arrays(kind: type) -> None:
    """Spare trees of this type the search for static leaves, which is felt in a step on many small leaves."""
    _plain_types.add(kind)


@jax.tree_util.register_static
class Static:
    """A pytree with no leaves, which carries a Python value through `jit` and control flow."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, objects.key_of(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __getstate__(self) -> dict[str, Any]:
        return {"value": self.value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["value"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Opened:
    """An object that is no pytree, as a pytree whose leaves are its arrays."""

    shell: objects.Shell = dataclasses.field(metadata={"static": True})
    arrays: list[Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands for one of the objects that are passed beside the arguments."""

    index: int


def _replace(tree: PyTree, change: Callable[[Any, bool], Any], in_subclass: bool = False) -> PyTree:
    """Apply `change` to each leaf that is not an array, telling it whether that lies in a subclass of `dict`."""
    leaves, structure = jax.tree.flatten(tree)
    if _array_types.issuperset(map(type, leaves)):
        return tree

    def one(leaf: Any) -> Any:
        if is_array(leaf):
            _array_types.add(type(leaf))
            return leaf
        if isinstance(leaf, dict):
            return dicts.stand_in(leaf, lambda value: _replace(value, change, True))
        return change(leaf, in_subclass)

    new = [leaf if type(leaf) in _array_types else one(leaf) for leaf in leaves]
    return tree if all(a is b for a, b in zip(new, leaves)) else structure.unflatten(new)


def _hidden(value: Any) -> Static | _Opened:
    if not objects.is_atom(value) and (parts := objects.take_apart(value))[1]:
        return _Opened(*parts)
    return Static(value)


def hide(tree: PyTree, traced: tuple[type, ...] = ()) -> PyTree:
    """The tree with no leaves but its arrays, those inside objects included, and values of a type in `traced`."""
    return _replace(tree, lambda leaf, _: leaf if type(leaf) in traced else _hidden(leaf))


def reveal(tree: PyTree, beside: Sequence[Any] = ()) -> PyTree:
    """The inverse of `hide`."""

    def one(node: Any) -> Any:
        if isinstance(node, Static):
            return node.value
        if isinstance(node, _Place):
            return beside[node.index]
        if isinstance(node, _Opened):
            return node.shell.fill(node.arrays)
        return node.original(lambda value: reveal(value, beside)) if isinstance(node, dicts.StandIn) else node

    return jax.tree.map(one, tree, is_leaf=_is_hidden)


def _is_hidden(node: Any) -> bool:
    return type(node) in (Static, _Place, _Opened, dicts.StandIn)


class Jitted:
    """A jitted function whose arguments and results may hold any Python values.

    Python ints and floats after the first `models` arguments are traced too, as by `jax.jit`. If the function
    needs the value of one, or of an array inside an object, for a shape or an `if`, that one becomes static.
    Objects are never donated, and one that the function returns is the caller's own.
    """

    def __init__(self, function: Callable[..., Any], models: int, **options: Any) -> None:
        self._models = models
        self._needed: dict[Hashable, frozenset[int]] = {}  # Which of the values that could be traced are static.
        self._returns_statics = self._is_traced = self._must_search = False
        self._warned: set[str] = set()

        def traceable(*args: Any, **kwargs: Any) -> Any:
            caller, *given = _unsearched.get()
            if caller is not self:
                return call(*args, **kwargs)
            if not self._search(_Search(frozenset()), *given)[1]:
                with contextlib.suppress(*_NEEDS_A_VALUE):
                    return call(*args, **kwargs)
            raise _MustSearchError

        def call(*args: Any, **kwargs: Any) -> Any:
            self._must_search |= _has_python_values(args[:models]) or _has_python_values((args, kwargs), False)
            self._is_traced = True
            beside = reveal(kwargs.pop(_OBJECTS, ()))
            result = function(*reveal(args, beside), **reveal(kwargs, beside))

            def returned(leaf: Any, _: bool) -> Any:
                return next((_Place(i) for i, given in enumerate(beside) if given is leaf), None) or _hidden(leaf)

            hidden = _replace(result, returned)
            self._returns_statics |= hidden is not result
            return hidden

        traceable.__name__ = traceable.__qualname__ = getattr(function, "__name__", "function")
        self._traceable = traceable
        self._jit = jax.jit(traceable, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args[self._models :], kwargs))
        if self._is_traced and not self._must_search and not any(map(casting.would_wrap, leaves)):
            # While all calls hold only arrays, skip the search: it is a twentieth of a step on many small leaves.
            token = _unsearched.set((self, args, kwargs))
            try:
                result = self._jit(*args, **kwargs)
                return reveal(result) if self._returns_statics else result
            except (_MustSearchError, TypeError, OverflowError):  # These come before anything has run.
                pass
            finally:
                _unsearched.reset(token)
        result, beside = self._run(self._jit, structure, args, kwargs)
        return reveal(result, beside) if self._returns_statics else result

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._run(self._jit.trace, jax.tree.structure((args[self._models :], kwargs)), args, kwargs)[0]

    def _search(self, search: "_Search", args: Any, kwargs: Any) -> tuple[tuple[list, tuple, dict], bool]:
        """The models, the other arguments and the keywords with their static leaves hidden, and whether any were."""
        models = [x if type(x) in _plain_types else _replace(x, search.in_model) for x in args[: self._models]]
        batch = args[self._models :], kwargs
        hidden = _replace(batch, search.in_batch)
        return (models, *hidden), hidden is not batch or any(new is not old for new, old in zip(models, args))

    def _run(self, method: Callable[..., Any], key: Hashable, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """What `method` returns, and the objects that were passed beside the arguments."""
        traced: list[int] = []

        def call(method: Callable[..., Any], static: frozenset[int]) -> tuple[Any, list[Any]]:
            search = _Search(static)
            (models, rest, named), _ = self._search(search, args, kwargs)
            traced[:] = search.traced
            named = {**named, _OBJECTS: search.hidden} if search.beside else named
            if any(map(casting.would_wrap, jax.tree.leaves((rest, named)))):
                self._warn_of_wrapping(casting.wide_integers(args, kwargs), (*models, *rest), named)
            return method(*models, *rest, **named), search.beside

        known = self._needed.get(key, frozenset())
        try:
            return call(method, known)
        except _NEEDS_A_VALUE:
            if not (suspects := traced.copy()):
                raise
        attempt = functools.partial(call, jax.make_jaxpr(self._traceable))
        attempt(known.union(suspects))  # If this fails too, they are not at fault.
        self._needed[key] = _fewest(attempt, known, suspects)
        return call(method, self._needed[key])

    def _warn_of_wrapping(self, found: dict[str, Any], args: Any, kwargs: Any) -> None:
        """Once for each argument: trace with its true values, for which a checked lookup raises, and then warn."""
        for where in sorted(found.keys() - self._warned):
            with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError, jax.errors.JAXIndexError):
                trace_with(casting.would_wrap, self._traceable, args, kwargs)
            casting.warn_of_wrapping(where, found[where])
            self._warned.add(where)


class _Search:
    """Hides the leaves of one call that are not arrays, numbering those that could be traced."""

    def __init__(self, static: frozenset[int]) -> None:
        self._static, self._numbers = static, itertools.count()
        self.traced: list[int] = []
        self.beside: list[Any] = []
        self.hidden: list[Static | _Opened] = []

    def _may_trace(self) -> bool:
        if (number := next(self._numbers)) not in self._static:
            self.traced.append(number)
        return number not in self._static

    def in_model(self, leaf: Any, in_subclass: bool) -> Any:
        if objects.is_atom(leaf):
            return Static(leaf)
        hidden = _hidden(leaf)
        self.hidden.append(hidden if isinstance(hidden, Static) or self._may_trace() else Static(leaf))
        self.beside.append(leaf)
        return _Place(len(self.beside) - 1)

    def in_batch(self, leaf: Any, in_subclass: bool) -> Any:
        is_number = type(leaf) in (int, float) and not in_subclass
        return leaf if is_number and self._may_trace() else self.in_model(leaf, in_subclass)


def trace_with(is_known: Callable[[Any], bool], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The jaxpr and result types of a call, and its traced leaves: all but those for which `is_known` holds."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = {i: leaf for i, leaf in enumerate(leaves) if not is_known(leaf)}

    def call(tracers: dict[int, Any]) -> Any:
        args, kwargs = structure.unflatten(tracers.get(i, leaf) for i, leaf in enumerate(leaves))
        return function(*args, **kwargs)

    return *jax.make_jaxpr(call, return_shape=True)(traced), list(traced.values())


def _has_python_values(tree: PyTree, numbers: bool = True) -> bool:
    """Whether traced arguments hold something hidden, or a scalar that `jit` could not tell from a static number."""
    leaves = jax.tree.leaves(tree, is_leaf=_is_hidden)
    scalars = [jax.typeof(leaf) for leaf in leaves if not _is_hidden(leaf) and not np.ndim(leaf)]
    is_ambiguous = any(scalar.dtype == bool or (numbers and scalar.weak_type) for scalar in scalars)
    return is_ambiguous or any(map(_is_hidden, leaves))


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
