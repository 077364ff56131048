"""Registering `Params` and `Packed` with `flax.serialization`, whichever of Flax and fnopt is imported first.

If fnopt comes first this takes an import hook, since fnopt must not import Flax. Flax looks up an object's exact type
in a registry and calls none of its methods, so for a `Params` made before `import flax`, no other code of fnopt's would
run between that import and `to_bytes` or `from_bytes`.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from fnopt.params import paths
from fnopt.params.packed import Opened, Packed, close_packed
from fnopt.params.paths import AnyArray, Arrays
from fnopt.params.tree import Params

_MODULE = "flax.serialization"


def _restore(target: Params, stored: Mapping[str, AnyArray]) -> Params:
    if unmatched := sorted(target.keys() ^ stored.keys()):
        raise ValueError(f"Only one of the target and the checkpoint has {paths.listing(unmatched)}.")
    leaves, structure = paths.flatten(target)
    return paths.unflatten(structure, {path: stored[path] for path in leaves})


def _unpack(packed: Packed) -> Arrays:
    """The arrays by path. Bare buffers could be restored into another layout of the same length."""
    return paths.arrays(packed.unpack())


def _repack(target: Packed, stored: Mapping[str, AnyArray]) -> Packed:
    slots = target._layout.by_path
    if unmatched := sorted(slots.keys() ^ stored.keys()):
        raise ValueError(f"Only one of the target and the checkpoint has {paths.listing(unmatched)}.")
    for path, slot in slots.items():
        if stored[path].shape != slot.shape:
            raise ValueError(
                f"{path!r} has shape {slot.shape} in the target, but {stored[path].shape} in the checkpoint."
            )
    return close_packed(Opened(target._layout, {path: stored[path].astype(slot.dtype) for path, slot in slots.items()}))


def _register(module: ModuleType) -> None:
    module.register_serialization_state(Packed, _unpack, _repack, override=True)
    module.register_serialization_state(Params, dict, _restore, override=True)


class _RegisterOnImport:
    """An import hook that calls `_register` once `flax.serialization` has loaded. It ignores all other modules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODULE or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _MODULE:
                _register(module)

        loader.exec_module = execute_and_register
        return spec


def register_params() -> None:
    """Register now if Flax is loaded, and otherwise when it is."""
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
