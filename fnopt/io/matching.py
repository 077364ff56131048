"""Fitting what a file holds to the tree that the caller expects."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.io import leaves
from fnopt.io.contents import Contents, FormatError
from fnopt.params import paths
from fnopt.params.packed import open_packed

_SHOWN = 20


def expected_leaves(nodes: dict[str, Any]) -> dict[str, Any]:
    """The leaves of a flattened tree that are not code, with those in a `Packed` described under their paths."""
    expected = {}
    for path, node in nodes.items():
        if leaves.is_packed_arrays(node):
            parts = paths.arrays(described(node))
            expected |= {paths.join(path, name): part for name, part in parts.items()}
        elif not leaves.is_code(node):
            expected[path] = node
    return expected


def never_saved(like: Any, contents: Contents) -> list[str]:
    """The paths of the subclasses of `dict` of which the file has nothing. Until version 2, `save` left them out."""
    if (contents.version or 1) > 1:
        return []
    nodes = paths.flatten(like, stop=lambda node: isinstance(node, dict) and jax.tree_util.all_leaves([node]))[0]
    stored = [*contents.arrays, *contents.scalars, *contents.unreadable]
    subclasses = [path for path, node in nodes.items() if path and isinstance(node, dict) and node]
    return [path for path in subclasses if not any(name.startswith(path + "/") for name in stored)]


def described(packed: Any) -> Any:
    """A `Packed` opened into the shapes and dtypes of its arrays."""
    return open_packed(jax.tree.map(lambda buffer: jax.ShapeDtypeStruct(buffer.shape, buffer.dtype), packed))


def fitted(contents: Contents, expected: dict[str, Any]) -> dict[str, np.ndarray]:
    """The stored array for each expected leaf, in its dtype. Every mismatch is reported at once."""
    # A step count often starts as a Python number and is an array after the first step.
    stored = {path: np.asarray(x) for path, x in contents.numbers.items() if paths.is_array(expected.get(path))}
    stored |= _with_dtypes_of_like(contents, expected) | contents.arrays
    faults = {
        "missing from the file": [repr(p) for p, x in expected.items() if paths.is_array(x) and p not in stored],
        "extra in the file": [repr(path) for path in stored if not _takes_array(expected.get(path))],
        "misshapen": [],
        "of a dtype that does not convert exactly": [],
    }
    arrays = {}
    for path in (path for path in expected if path in stored and _takes_array(expected[path])):
        array, like, impl = stored[path], expected[path], contents.key_impls.get(path)
        shape = () if leaves.is_number(like) else _stored_form(like).shape
        if array.shape != shape and impl == _impl_name(like):
            faults["misshapen"].append(f"{path!r} is {array.shape} in the file and {shape} in `like`")
        elif (converted := _converted(array, impl, like, from_number=path in contents.scalars)) is None:
            found = f"key<{impl}>" if impl else array.dtype
            wanted = getattr(like, "dtype", type(like).__name__)
            faults["of a dtype that does not convert exactly"].append(
                f"{path!r} is {found} in the file and {wanted} in `like`"
            )
        else:
            arrays[path] = converted
    if any(faults.values()):
        raise FormatError(_report(faults))
    return arrays


def not_restored(contents: Contents, expected: dict[str, Any], static: dict[str, str]) -> str | None:
    """A report of the leaves, other than arrays, in which `like` and the file differ. `static` is that of `like`."""
    stored = contents.arrays.keys() | contents.scalars.keys()
    faults = {
        "missing from the file, which keep the values of `like`": [
            repr(path)
            for path, like in expected.items()
            if path not in stored and not paths.is_array(like) and not (contents.version == 1 and type(like) is str)
        ],
        "extra in the file, which are left out": [
            repr(path) for path in contents.scalars if not _takes_scalar(expected.get(path))
        ],
        "that are static, and keep the values of `like`": [
            f"{path!r} is {saved:.80} in the file and {static[path]:.80} in `like`"
            for path, saved in contents.static.items()
            if static.get(path, saved) != saved
        ],
    }
    return _report(faults) if any(faults.values()) else None


def _takes_array(like: Any) -> bool:
    return paths.is_array(like) or leaves.is_number(like)


def _takes_scalar(like: Any) -> bool:
    return paths.is_array(like) or leaves.is_scalar(like)


def _with_dtypes_of_like(contents: Contents, expected: dict[str, Any]) -> dict[str, np.ndarray]:
    """The wanted entries that lack a dtype. `like` must name one of their size that NumPy saves without its name."""
    arrays = {}
    for path, entry in contents.unreadable.items():
        like: Any = expected.get(path)
        if not paths.is_array(like):
            continue
        if entry.raw is None or leaves.is_key(like) or np.dtype(like.dtype).str[1:] != entry.raw.dtype.str[1:]:
            raise FormatError(f"{path!r} is {like.dtype} in `like`, but in the file it holds {entry.holds}")
        arrays[path] = entry.raw.view(like.dtype)
    return arrays


def _report(faults: dict[str, list[str]]) -> str:
    return "it does not match `like`. " + ". ".join(_sentence(*fault) for fault in faults.items() if fault[1])


def _sentence(kind: str, faults: list[str]) -> str:
    more = f" and {len(faults) - _SHOWN:,} more" if len(faults) > _SHOWN else ""
    return f"Paths {kind}: {', '.join(faults[:_SHOWN])}{more}"


def _wants_key(like: Any) -> bool:
    return paths.is_array(like) and leaves.is_key(like)


def _stored_form(like: Any) -> Any:
    """A leaf as a file holds it: keys as their raw words."""
    if not leaves.is_key(like):
        return like
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))


def _converted(array: np.ndarray, impl: str | None, like: Any, from_number: bool) -> np.ndarray | None:
    """The array in `like`'s dtype, or `None` if that would change a value."""
    if impl is not None or _wants_key(like):
        return array if array.dtype == np.uint32 and impl == _impl_name(like) else None
    if leaves.is_number(like) or array.dtype == like.dtype:
        return array
    if from_number and array.dtype == np.float64 and jnp.issubdtype(like.dtype, jnp.floating):
        with np.errstate(over="ignore"):
            return array.astype(like.dtype)
    if not jnp.issubdtype(like.dtype, jnp.inexact) and jnp.issubdtype(array.dtype, jnp.inexact):
        return None
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            converted = array.astype(like.dtype)
            same = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
        except (TypeError, OverflowError):
            return None
        return converted if (same | ((converted != converted) & (array != array))).all() else None


def _impl_name(like: Any) -> str | None:
    if not _wants_key(like):
        return None
    words = _stored_form(jax.ShapeDtypeStruct((), like.dtype))
    return leaves.key_impl(jax.random.wrap_key_data(jnp.zeros(words.shape, words.dtype), dtype=like.dtype))
