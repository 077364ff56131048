"""Teaching `flax.serialization` about `Params` and `Packed`, whichever of Flax and fnopt is imported first."""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from fnopt.params import paths
from fnopt.params.packed import Opened, Packed, close_packed
from fnopt.params.tree import Params

_MODULE = "flax.serialization"


def _restore(like: Params, stored: Mapping[str, Any]) -> Params:
    if odd := sorted(like.keys() ^ stored.keys()):
        raise ValueError(f"Only one of the target and the checkpoint has {paths.listing(odd)}.")
    leaves, structure = paths.flatten(like)
    return paths.unflatten(structure, {path: stored[path] for path in leaves})


def _unpack(packed: Packed) -> dict[str, Any]:
    """The arrays by path. Bare buffers could be restored into another layout of the same length."""
    return paths.arrays(packed.unpack())


def _repack(like: Packed, stored: Mapping[str, Any]) -> Packed:
    slots = like._layout.by_path
    if odd := sorted(slots.keys() ^ stored.keys()):
        raise ValueError(f"Only one of the target and the checkpoint has {paths.listing(odd)}.")
    for path, slot in slots.items():
        if stored[path].shape != slot.shape:
            raise ValueError(
                f"{path!r} has shape {slot.shape} in the target, but {stored[path].shape} in the checkpoint."
            )
    return close_packed(Opened(like._layout, {path: stored[path].astype(slot.dtype) for path, slot in slots.items()}))


def _register(module: Any) -> None:
    module.register_serialization_state(Packed, _unpack, _repack, override=True)
    module.register_serialization_state(Params, dict, _restore, override=True)


class _AfterImport:
    """An import hook. Flax has a registry but no protocol, and is too slow to import just in case."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            if module.__name__ == _MODULE:
                _register(module)

        loader.exec_module = execute_and_register
        return spec


def register_params() -> None:
    if _MODULE in sys.modules:
        _register(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport())
