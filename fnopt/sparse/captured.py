"""A snapshot of the Python values that a function can see, to tell when its trace is out of date."""

import functools
import itertools
import os
import sysconfig
import types
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.core
import numpy as np

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(os.path.dirname(__file__)), *map(sysconfig.get_path, ("purelib", "stdlib")))
)
_BY_VALUE = (bool, int, float, complex, str, bytes, type(None))
_MOST_ITEMS = 256  # Of one container, so that a captured data set does not slow every call.
_MOST_BYTES = 2**20  # Of one NumPy array, likewise.
_MOST_OBJECTS = 10_000


class Snapshot:
    """Everything within reach of `roots`: closures, globals, attributes, items, and small arrays' contents.

    Two snapshots are equal if nothing was rebound or changed in place between them. The globals of
    installed libraries are not followed. Of modules and classes, only the names that the code uses are.
    """

    def __init__(self, *roots: Any) -> None:
        self._marks: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # Keeps the objects alive, so that no other takes their id.
        self._names: dict[str, None] = {}
        self._namespaces: list[Any] = []
        self._visit(roots)
        names = None
        while names != self._names:  # A method may use names that lead to further methods.
            names = dict(self._names)
            for namespace in self._namespaces:
                self._visit(namespace[name] for name in names if name in namespace)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._marks == other._marks

    def _visit(self, roots: Iterable[Any]) -> None:
        queue = list(roots)
        for item in queue:
            if type(item) in _BY_VALUE:
                self._marks.append((type(item), item))
                continue
            if id(item) in self._seen:
                self._marks.append(self._seen[id(item)][0])
                continue
            self._seen[id(item)] = len(self._seen), item
            if len(self._seen) < _MOST_OBJECTS:
                self._marks.append((_identity(item),))
                queue += self._inside(item)
            else:
                self._marks.append((id(item),))

    def _inside(self, item: Any) -> list[Any]:
        if isinstance(item, jax.Array | jax.core.Tracer):
            return []
        if isinstance(item, np.ndarray):
            return [zlib.crc32(item.tobytes())] if item.nbytes <= _MOST_BYTES else []
        if isinstance(item, dict):
            return [len(item), *itertools.chain(*itertools.islice(item.items(), _MOST_ITEMS))]
        if isinstance(item, list | tuple | set | frozenset):
            return [len(item), *itertools.islice(item, _MOST_ITEMS)]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, types.MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, property | staticmethod | classmethod):
            return [item.fget if isinstance(item, property) else item.__func__]
        if isinstance(item, types.FunctionType):
            return self._inside_function(item)
        if isinstance(item, types.ModuleType):
            if not (getattr(item, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES):
                self._namespaces.append(vars(item))
            return []
        if isinstance(item, type):
            self._namespaces += [vars(base) for base in item.__mro__[:-1]]
            self._names["__call__"] = None
            return []
        slots = [getattr(item, name, None) for name in getattr(type(item), "__slots__", ()) if name[:2] != "__"]
        return [type(item), *slots, *getattr(item, "__dict__", {}).values()]

    def _inside_function(self, function: types.FunctionType) -> list[Any]:
        found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        found += map(_contents, function.__closure__ or ())
        if not function.__code__.co_filename.startswith(_LIBRARIES):
            names = _names(function.__code__)
            self._names |= dict.fromkeys(names)
            found += [function.__globals__[name] for name in names if name in function.__globals__]
        return found


def _identity(item: Any) -> Any:
    """A function or a container that is made afresh for each call is known by its contents alone."""
    if isinstance(item, types.FunctionType):
        return id(item.__code__)
    if isinstance(item, types.MethodType | functools.partial):
        return type(item)
    return type(item) if type(item) in (tuple, list, dict) and len(item) <= _MOST_ITEMS else id(item)


def _names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return [*code.co_names, *inner]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The name is not bound yet.
        return None
