"""Keys as users pass them and as files hold them. In between they are a flat array of uint64 bits or of `str`."""

import json
import operator
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.core import Tracer

Kind = Literal["any", "natural", "int64", "uint64", "str"]
"""The type of some keys: `any` if there are none, and `natural` for integers that fit both int64 and uint64."""

DESCRIPTIONS = {
    "any": "no keys",
    "natural": "integers",
    "int64": "negative integers",
    "uint64": "integers of 2**63 or more",
    "str": "strings",
}
_ONE_KIND = "Convert them to one kind: int64, uint64 or str."


class Batch(NamedTuple):
    keys: np.ndarray
    shape: tuple[int, ...]
    kind: Kind


def read(keys: Any) -> Batch:
    """Check and flatten an array, a column, nested lists or one key."""
    if isinstance(keys, Tracer):
        raise TypeError("A Vocabulary works on the host, but got traced keys. Call it outside jax.jit, and pass ids.")
    if isinstance(keys, np.ma.MaskedArray) and keys.mask.any():
        raise _missing(int(keys.mask.argmax()), "masked")
    if type(keys) is list and _are_strings(keys):
        return Batch(np.fromiter(keys, object, len(keys)), (len(keys),), "str")
    # Left to itself, NumPy turns [1, "a"] into strings and [-1, 2**63] into floats.
    array = np.asarray(keys, None if hasattr(keys, "__array__") else object)
    flat = array.reshape(-1)
    if not flat.size:
        return Batch(np.zeros(0, np.uint64), array.shape, "any")
    if flat.dtype.kind == "U":
        flat = flat.astype(object)
    elif flat.dtype.kind in "OT":
        flat = _of_one_type(flat.astype(object, copy=False))
    if flat.dtype == object:
        return Batch(flat, array.shape, "str")
    if flat.dtype.kind == "f" and np.isnan(flat).any():  # Columns of integers turn their gaps into NaN.
        raise _missing(int(np.isnan(flat).argmax()), "NaN")
    if flat.dtype.kind not in "iu":
        raise _wrong_type(flat.dtype.name)
    kind = "int64" if flat.dtype.kind == "i" else "uint64"
    bits = flat.astype(kind, copy=False).view(np.uint64)
    return Batch(bits, array.shape, kind if bits.max() >= 2**63 else "natural")


def _are_strings(items: list[object]) -> bool:
    return bool(items) and type(items[0]) is str and operator.countOf(map(type, items), str) == len(items)


def _of_one_type(objects: np.ndarray) -> np.ndarray:
    """Python objects as plain strings, or as an array of integers."""
    items = objects.tolist()
    if _are_strings(items):
        return objects
    types = set(map(type, items))
    if all(issubclass(kind, str) for kind in types):
        return np.fromiter(map(str.__str__, items), object, len(items))
    if all(map(_is_integer, types)):
        items = list(map(int, items))
        low, high = min(items), max(items)
        if low < -(2**63) or high >= (2**63 if low < 0 else 2**64):
            raise ValueError(f"The keys run from {low} to {high}, which fits neither int64 nor uint64. Use strings.")
        return np.array(items, np.int64 if low < 0 else np.uint64)
    for place, item in enumerate(items):
        if item is None or type(item).__name__ in ("NAType", "NaTType") or (isinstance(item, float) and item != item):
            raise _missing(place, repr(item))
    if others := sorted(kind.__name__ for kind in types if not issubclass(kind, str) and not _is_integer(kind)):
        raise _wrong_type(others[0])
    raise TypeError(f"The keys mix integers and strings. {_ONE_KIND}")


def _is_integer(kind: type) -> bool:
    return issubclass(kind, int | np.integer) and not issubclass(kind, bool | np.timedelta64)


def _missing(place: int, found: str) -> ValueError:
    return ValueError(f"Key {place} of the batch is missing ({found}). Drop it, or fill it with a key of its own.")


def _wrong_type(name: str) -> TypeError:
    advice = "Pass them in a list, in lists of equal length, in an array or in a column."
    if "float" in name:
        advice = "A float rounds large ids together, so read them as integers from the start."
    elif name.startswith("bytes"):
        advice = "Decode them first."
    return TypeError(f"Keys are integers or strings, but these include {name}. {advice}")


def common_kind(held: Kind, given: Kind) -> Kind:
    """The kind of a vocabulary's keys and a batch's together."""
    pairs: list[tuple[Kind, Kind]] = [(held, given), (given, held)]
    for narrow, wide in pairs:
        if narrow in ("any", wide) or (narrow == "natural" and wide in ("int64", "uint64")):
            return wide
    raise TypeError(
        f"The vocabulary has been given {DESCRIPTIONS[held]}, but these keys include {DESCRIPTIONS[given]}. {_ONE_KIND}"
    )


def typed(keys: np.ndarray, kind: Kind) -> np.ndarray:
    """A copy of some keys with the values that the user gave."""
    return keys.astype(object if kind == "str" else np.uint64 if kind == "uint64" else np.int64)


def encode(keys: np.ndarray) -> np.ndarray:
    """Keys as an array of numbers. Strings become the bytes of a JSON list."""
    if keys.dtype != object:
        return keys
    text = json.dumps(keys.tolist(), ensure_ascii=False, separators=(",", ":"))
    return np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)


def decode(stored: np.ndarray, kind: Kind) -> np.ndarray:
    """The inverse of `encode`, for a vocabulary of this kind."""
    batch = read(json.loads(stored.tobytes()) if stored.dtype == np.uint8 else stored)
    if len(batch.shape) != 1 or (batch.keys.size and (kind == "any" or (kind == "str") != (batch.kind == "str"))):
        raise ValueError("its keys are not a list of the kind that it names")
    return batch.keys
