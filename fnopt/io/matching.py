"""Checking a file's contents against `like`, the tree that the caller expects, and casting them to its dtypes."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.formats.contents import Contents, FormatError
from fnopt.io import leaves
from fnopt.optim.ledger import empty_like
from fnopt.optim.log import Log, is_history, terms
from fnopt.params import paths
from fnopt.params.packed import Opened, Packed, open_packed

_SHOWN = 20


def with_stored_logs(like: Any, contents: Contents) -> Any:
    """`like`, with the keys that the file's run gave each state's log. `contents` gains what its release lacked."""
    arrays = paths.flatten(like, stop=leaves.is_packed_arrays)[0]
    for path in arrays:  # A state is known by its paths, since `nnx.state` drops its classes.
        root = path.removesuffix("log/made_by")
        if root != path and path not in contents.arrays and f"{root}log/rows_updated" in contents.arrays:
            contents.arrays.update(_completed(root, arrays, contents.arrays))
    nodes, structure = paths.flatten(like, stop=lambda node: isinstance(node, Log) or leaves.is_packed_arrays(node))
    logs = {path: node for path, node in nodes.items() if isinstance(node, Log)}
    for path, log in logs.items():
        if stored := _under(f"{path}/" if path else "", contents.arrays):
            history = dict.fromkeys(filter(is_history, stored), log["made_by"])
            nodes[path] = Log({key: x for key, x in log.items() if not is_history(key)} | history)
    return paths.unflatten(structure, nodes) if logs else like


def _under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {path.removeprefix(prefix): x for path, x in arrays.items() if path.startswith(prefix)}


def _completed(root: str, like: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """By path, the log and the missing ledgers of the state that a release stored under `root`."""
    log, ledgers = Log(_under(f"{root}log/", like)), _under(f"{root}ledgers/", like)
    found = {f"{root}log/{key}": x for key, x in log.completed(_under(f"{root}log/", stored)).items()}
    for table in (path.removesuffix("/stamp") for path in ledgers if path.endswith("/stamp")):
        if f"{root}ledgers/{table}/stamp" not in stored:
            ledger = empty_like(table, _under(f"{table}/", ledgers), "frozen_rows" in terms(log))
            found |= {f"{root}ledgers/{table}/{key}": x for key, x in ledger.items()}
    return found


def expected_leaves(nodes: dict[str, Any]) -> dict[str, Any]:
    """The leaves that a file should hold: all but functions and classes, with each `Packed` opened into shapes."""
    expected = {}
    for path, node in nodes.items():
        if leaves.is_packed_arrays(node):
            parts = paths.arrays(packed_shapes(node))
            expected |= {paths.join(path, name): part for name, part in parts.items()}
        elif not leaves.is_code(node):
            expected[path] = node
    return expected


def packed_shapes(packed: Packed) -> Opened:
    """A `Packed` opened into the shapes and dtypes of its arrays."""
    return open_packed(jax.tree.map(lambda buffer: jax.ShapeDtypeStruct(buffer.shape, buffer.dtype), packed))


def matched_arrays(contents: Contents, expected: dict[str, Any], static: dict[str, str]) -> dict[str, np.ndarray]:
    """The stored array for each expected leaf, in its dtype. Every mismatch is reported at once, in `static` too."""
    # A step count often starts as a Python number and is an array after the first step.
    stored = {path: np.asarray(x) for path, x in contents.numbers.items() if paths.is_array(expected.get(path))}
    stored |= _with_dtypes_of_like(contents, expected) | contents.arrays
    found = stored.keys() | {path for path in contents.scalars if leaves.is_scalar(expected.get(path))}
    if contents.version == 1:  # It has no strings.
        found |= {path for path, like in expected.items() if type(like) is str}
    mismatches = {
        "missing from the file": [repr(path) for path in expected if path not in found],
        "extra in the file": [repr(path) for path in stored if not _takes_array(expected.get(path))]
        + [repr(path) for path in contents.scalars if path not in found],
        "that are static, and differ": [
            f"{path!r} is {saved:.80} in the file and {static[path]:.80} in `like`"
            for path, saved in contents.static.items()
            if static.get(path, saved) != saved
        ],
        "misshapen": [],
        "of a dtype that does not convert exactly": [],
    }
    arrays = {}
    for path in (path for path in expected if path in stored and _takes_array(expected[path])):
        array, like, impl = stored[path], expected[path], contents.key_impls.get(path)
        shape = () if leaves.is_number(like) else _stored_form(like).shape
        if array.shape != shape and impl == _impl_name(like):
            mismatches["misshapen"].append(f"{path!r} is {array.shape} in the file and {shape} in `like`")
        elif (converted := _converted(array, impl, like, from_number=path in contents.scalars)) is None:
            dtype = f"key<{impl}>" if impl else array.dtype
            wanted = getattr(like, "dtype", type(like).__name__)
            mismatches["of a dtype that does not convert exactly"].append(
                f"{path!r} is {dtype} in the file and {wanted} in `like`"
            )
        else:
            arrays[path] = converted
    if any(mismatches.values()):
        raise FormatError(_report(mismatches))
    return arrays


def _takes_array(like: object) -> bool:
    return paths.is_array(like) or leaves.is_number(like)


def _with_dtypes_of_like(contents: Contents, expected: dict[str, Any]) -> dict[str, np.ndarray]:
    """View entries that were stored as raw bytes in `like`'s dtype. NumPy stores bfloat16 and its kin that way."""
    arrays = {}
    for path, entry in contents.unreadable.items():
        like: Any = expected.get(path)
        if not paths.is_array(like):
            continue
        if entry.raw is None or paths.is_key(like) or np.dtype(like.dtype).str[1:] != entry.raw.dtype.str[1:]:
            raise FormatError(f"{path!r} is {like.dtype} in `like`, but in the file it holds {entry.holds}")
        arrays[path] = entry.raw.view(like.dtype)
    return arrays


def _report(mismatches: dict[str, list[str]]) -> str:
    sentences = ". ".join(_sentence(kind, found) for kind, found in mismatches.items() if found)
    return f"it does not match `like`. {sentences}. fnopt.io.describe lists what it has, and `prefix` takes a part"


def _sentence(kind: str, mismatches: list[str]) -> str:
    more = f" and {len(mismatches) - _SHOWN:,} more" if len(mismatches) > _SHOWN else ""
    return f"Paths {kind}: {', '.join(mismatches[:_SHOWN])}{more}"


def _stored_form(like: Any) -> Any:
    """A leaf as a file holds it: PRNG keys as their uint32 data."""
    if not paths.is_key(like):
        return like
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))


def _converted(array: np.ndarray, impl: str | None, like: Any, from_number: bool) -> np.ndarray | None:
    """The array in `like`'s dtype, or `None` if that would change a value."""
    if impl is not None or paths.is_key(like):
        return array if array.dtype == np.uint32 and impl == _impl_name(like) else None
    if leaves.is_number(like) or array.dtype == like.dtype:
        return array
    if from_number and array.dtype == np.float64 and jnp.issubdtype(like.dtype, jnp.floating):
        with np.errstate(over="ignore"):
            converted = array.astype(like.dtype)
        return converted if np.isfinite(converted) == np.isfinite(array) else None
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
    if not paths.is_key(like):
        return None
    data = _stored_form(jax.ShapeDtypeStruct((), like.dtype))
    return jax_internals.key_impl_name(jax.random.wrap_key_data(jnp.zeros(data.shape, data.dtype), dtype=like.dtype))
