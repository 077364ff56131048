"""Comparing any Python object by value, and separating it from the arrays in it.

This lets an object that is not a pytree be an argument of a jitted function: its arrays are traced, and the rest is
part of the cache key. `pickle` walks the object, since it knows attributes, slots, containers and cycles. The pickled
bytes never leave the process.
"""

import contextlib
import dataclasses
import io
import pickle
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

_COMMON = frozenset({str, int, bool, bytes, type(None), types.FunctionType})


def is_atom(value: object) -> bool:
    """Whether a value is compared whole: a function, a class, a module, or an object that defines `__hash__`."""
    kind = type(value)
    if kind in _COMMON or isinstance(value, type | types.ModuleType):
        return True
    # The hash of these is made of their parts', which may be mutable.
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # pyright: ignore
    if is_frozen or isinstance(value, tuple | frozenset | types.MethodType):
        return False
    if _hash(value) is None:
        return False
    return kind.__hash__ is not object.__hash__ or kind is object or (callable(value) and hasattr(value, "__name__"))


def _hash(value: object) -> int | None:
    try:
        return hash(value)
    except TypeError:
        return None


class Atom:
    """A value that is compared by its type and its own equality."""

    __slots__ = ("_key", "value")

    def __init__(self, value: object) -> None:
        self.value: Any = value
        if isinstance(value, float | complex | np.inexact):  # NaN is to equal itself, and -0.0 is not 0.0.
            self._key = type(value), repr(value)
        else:  # The hash is kept because the value may be changed in place.
            self._key = type(value), _hash(value), value

    def __hash__(self) -> int:
        return hash(self._key[:2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self._key == other._key


class Shell(NamedTuple):
    """An object with its arrays taken out. Two are equal if the objects were, when `take_apart` saw them."""

    pickled: bytes
    atoms: tuple[Atom, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        """A copy of the object with these arrays in it."""
        return _Unpickler(self, arrays).load()


def take_apart(value: object) -> tuple[Shell, list[Any]]:
    """An object's shell, and the numeric arrays in it."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return Shell(file.getvalue(), tuple(pickler.atoms)), pickler.arrays


def arrays_in(value: object) -> list[Any]:
    return [] if is_atom(value) else take_apart(value)[1]


def key_of(value: object) -> Hashable:
    """A hashable snapshot of a value, its arrays' entries included. Equal values give equal snapshots."""
    if is_atom(value):
        return Atom(value)
    shell, arrays = take_apart(value)
    return shell, *map(_entries, arrays)


def _entries(array: jax.Array | np.ndarray) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return object()
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return array.dtype, array.shape, np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _is_numeric_array(value: Any) -> bool:
    if type(value) in (np.ndarray, np.memmap):
        return value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)
    return isinstance(value, jax.Array)


def _placeholder(is_array: bool, index: int) -> Any:
    """A call to this is pickled in place of each array or atom. `_Unpickler` swaps in a function that returns it."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.arrays: list[Any] = []
        self.atoms: list[Atom] = []

    def reducer_override(self, obj: Any) -> Any:
        if obj is _placeholder:
            return NotImplemented
        if _is_numeric_array(obj):
            self.arrays.append(obj)
            return _placeholder, (True, len(self.arrays) - 1)
        with contextlib.suppress(Exception):  # Locks, files and devices refuse to be pickled, each in its own way.
            if not is_atom(obj) and isinstance(recipe := obj.__reduce_ex__(4), tuple):
                return recipe
        self.atoms.append(Atom(obj))
        return _placeholder, (False, len(self.atoms) - 1)


class _Unpickler(pickle.Unpickler):
    def __init__(self, shell: Shell, arrays: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(shell.pickled))
        self._atoms, self._arrays = shell.atoms, arrays

    def find_class(self, module: str, name: str, /) -> Any:
        atoms, arrays = self._atoms, self._arrays  # Were `self` captured, a cycle would keep the arrays alive.
        return lambda is_array, index: arrays[index] if is_array else atoms[index].value
