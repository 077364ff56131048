"""Checkpoints: plain safetensors, laid out so that JAX can use a mapped file without a copy.

The safetensors library aligns arrays to 8 bytes where JAX needs 64, and knows only some of JAX's dtypes,
so the container is read and written here.
"""

import json
import math
import re
import struct
from collections.abc import Callable
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
import xxhash

from fnopt.formats.binary import Cursor
from fnopt.formats.contents import (
    CHECKSUM_ADVICE,
    LARGE,
    Advance,
    Contents,
    FormatError,
    Unreadable,
    blocks,
    checked_shape,
    encoded,
)
from fnopt.formats.files import Data
from fnopt.params.paths import AnyArray

VERSION = 3
ALIGNMENT = 64

_MAX_HEADER = 100_000_000  # The limit of the safetensors library.
_METADATA, _PREFIX, _PADDING, _SPILLED = "__metadata__", "fnopt.", "__padding__/", "__text__/"
_CHECKSUMS, _DIGITS = _PREFIX + "checksums", 16
_FIRST_DIGIT = 8 + len(f'{{"{_METADATA}":{{"{_CHECKSUMS}":"')  # They come first, so their place in the file is fixed.
_METADATA_ORDER = ("dtypes", "keys", "numbers", "strings", "static", "tables", "words", "padding")
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
_CODES = {name: code for code, name in _DTYPES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def recognizes(head: bytes) -> bool:
    """A length and then JSON. A length of 1 is left to Marian, whose version 1 can also be followed by `{`."""
    return head[8:].lstrip()[:1] == b"{" and b"\0" in head[:8] and int.from_bytes(head[:8], "little") > 1


def read(data: Data, advance: Advance) -> Contents:
    cursor = Cursor(data)
    header = _read_header(cursor)
    metadata = _checked(header.pop(_METADATA, None) or {}, dict, (str,), "the metadata")
    version = _checked_version(metadata.get(_PREFIX + "version", "1"))
    sums = _read_checksums(data[: cursor.position], metadata.get(_CHECKSUMS), list(header), version)
    arrays, unreadable = _read_arrays(cursor, header)
    sums = {path: value for path, value in sums.items() if path in arrays}

    def taken(path: str) -> np.ndarray:
        Contents(arrays, checksums=sums).verify(path.__eq__)
        return arrays.pop(path)

    def field(name: str, container: type, *kinds: type) -> Any:
        text, what = metadata.get(_PREFIX + name), f"the entry {_PREFIX + name!r}"
        value = container() if text is None else _parse(text, what)
        if isinstance(value, str) and value in arrays:
            value = _parse(taken(value).tobytes(), what)
        return _checked(value, container, kinds, what)

    words, static = field("words", list, str), field("static", dict, str)
    scalars = field("numbers", dict, bool, int, float) | field("strings", dict, str)
    for path in field("padding", list, str):
        if path in arrays:
            taken(path)
    for path, name in field("dtypes", dict, str).items():
        if path in arrays:
            arrays[path] = _retyped(path, arrays[path], name)
    return Contents(
        arrays,
        tables=[path for path in field("tables", list, str) if path in arrays],
        words=words or None,
        metadata={name: text for name, text in metadata.items() if not name.startswith(_PREFIX)},
        key_impls={path: impl for path, impl in field("keys", dict, str).items() if path in arrays},
        scalars=scalars,
        static=static,
        unreadable=unreadable,
        checksums=sums,
        version=version if _PREFIX + "version" in metadata else None,
    )


def write(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    _check_names(contents)
    texts, spilled = _texts(contents)
    stored = _in_stored_order(contents.arrays | spilled)
    entries, start = {}, 0
    for path, array in stored.items():
        entries[path] = _entry(path, array) | {"data_offsets": [start, start + array.nbytes]}
        start += array.nbytes
    entries = dict.fromkeys(contents.arrays) | entries
    blank = {_CHECKSUMS: "0" * _DIGITS * (1 + len(entries))}
    header = {_METADATA: blank | _metadata(contents, stored, texts), **entries}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > _MAX_HEADER:
        raise FormatError(f"its paths and metadata take {len(text):,} bytes, and safetensors allows {_MAX_HEADER:,}")
    head = struct.pack("<Q", len(text)) + text
    if file.seekable():
        file.write(head)
        sums = _write_arrays(stored, file.write, advance)
        file.seek(0)
        file.write(_with_checksums(head, [sums[path] for path in entries]))
    else:  # A compressor cannot go back, so it takes a pass to find the checksums.
        sums = _write_arrays(stored, len, lambda count: None)
        file.write(_with_checksums(head, [sums[path] for path in entries]))
        _write_arrays(stored, file.write, advance)


def _write_arrays(arrays: dict[str, AnyArray], write: Callable[[Any], object], advance: Advance) -> dict[str, str]:
    """Write each array's bytes, and return their checksums."""
    sums = {}
    for path, array in arrays.items():
        checksum = xxhash.xxh3_64()
        for block in blocks(array, advance, LARGE // array.dtype.itemsize):  # It is still in the cache when written.
            checksum.update(data := block.view(np.uint8).data)
            write(data)
            del block, data  # They would keep a gathered array alive beside the next.
        sums[path] = checksum.hexdigest()
    return sums


def _with_checksums(head: bytes, sums: list[str]) -> bytearray:
    """Fill in the header's own checksum, which covers every other byte of it, and then those of the tensors."""
    filled, second = bytearray(head), _FIRST_DIGIT + _DIGITS
    filled[second : second + _DIGITS * len(sums)] = "".join(sums).encode()
    filled[_FIRST_DIGIT:second] = _header_checksum(filled).encode()
    return filled


def _header_checksum(head: bytes | bytearray) -> str:
    return xxhash.xxh3_64_hexdigest(head[:_FIRST_DIGIT] + head[_FIRST_DIGIT + _DIGITS :])


def _read_checksums(head: bytes, digits: str | None, names: list[str], version: int) -> dict[str, str]:
    """The checksum of each tensor, if the header matches its own."""
    if digits is None and version < 3:
        return {}
    sums = re.findall("." * _DIGITS, digits or "")
    if len(sums) != 1 + len(names) or sums[0] != _header_checksum(head):
        raise FormatError(f"it is corrupt: its header does not match its checksum. {CHECKSUM_ADVICE}")
    return dict(zip(names, sums[1:]))


def _check_names(contents: Contents) -> None:
    for path in contents.arrays:
        encoded(path)
        if path == _METADATA or path.startswith(_PADDING):
            raise FormatError(f"the path {path!r} is reserved. Rename it")
    for name, text in contents.metadata.items():
        encoded(name + text)
        if name.startswith(_PREFIX):
            raise FormatError(f"the metadata name {name!r} is reserved, as all that start with {_PREFIX!r} are")


def _in_stored_order(arrays: dict[str, AnyArray]) -> dict[str, AnyArray]:
    """An order in which every large array is aligned. Safetensors allows no gaps, so padding is an array."""

    def rank(path: str) -> tuple[bool, bool, int]:
        array = arrays[path]
        return array.nbytes % ALIGNMENT > 0, array.nbytes < LARGE, -array.dtype.itemsize

    stored, end = {}, 0
    for path in sorted(arrays, key=rank):
        array = arrays[path]
        if gap := -end % (ALIGNMENT if array.nbytes >= LARGE else array.dtype.alignment):
            stored[f"{_PADDING}{len(stored)}"] = np.zeros(gap, np.uint8)
        stored[path] = array
        end += gap + array.nbytes
    return stored


def _entry(path: str, array: AnyArray) -> dict[str, Any]:
    """An array's header entry. A dtype that safetensors lacks is stored as bytes, or as pairs if it is complex."""
    dtype, shape = array.dtype, list(array.shape)
    if dtype.name in _CODES:
        return {"dtype": _CODES[dtype.name], "shape": shape}
    if dtype.name == "complex128":
        return {"dtype": "F64", "shape": [*shape, 2]}
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.number):
        return {"dtype": "U8", "shape": shape}
    raise FormatError(f"{path!r} has the dtype {dtype}, which is not one of JAX's. Cast it or leave it out")


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _texts(contents: Contents) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The metadata whose size depends on the tree, as JSON. A long text moves to a byte array, which it names."""
    fields = {
        "numbers": contents.numbers,
        "strings": contents.strings,
        "static": contents.static,
        "words": contents.words,
    }
    texts, spilled = {name: _json(value) for name, value in fields.items() if value}, {}
    for name, text in texts.items():
        if len(text) >= LARGE and contents.version != 1:
            path = _SPILLED + name
            while path in contents.arrays:
                path += "_"
            texts[name], spilled[path] = _json(path), np.frombuffer(text.encode(), np.uint8)
    return texts, spilled


def _metadata(contents: Contents, stored: dict[str, AnyArray], texts: dict[str, str]) -> dict[str, str]:
    fields = {
        "dtypes": {path: x.dtype.name for path, x in stored.items() if x.dtype.name not in _CODES},
        "keys": contents.key_impls,
        "tables": contents.tables,
        "padding": [path for path in stored if path.startswith(_PADDING)],
    }
    texts = texts | {name: _json(value) for name, value in fields.items() if value}
    reserved = {_PREFIX + name: texts[name] for name in _METADATA_ORDER if name in texts}
    # A converted file stays at version 1, since later ones promise that no string was left out.
    return {_PREFIX + "version": str(1 if contents.version == 1 else VERSION), **reserved, **contents.metadata}


def _read_header(cursor: Cursor) -> dict[str, Any]:
    [length] = cursor.unpack("Q", "the header's length")
    start = cursor.skip(length, "the header")
    if length > _MAX_HEADER:
        raise FormatError(f"its header takes {length:,} bytes, and safetensors allows {_MAX_HEADER:,}")
    header = _parse(cursor.data[start : cursor.position], "the header")
    return _checked(header, dict, (dict, type(None)), "the header")


def _parse(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise FormatError(f"it is corrupt: {what} is nested past the three levels of safetensors") from None
    except ValueError as error:
        raise FormatError(f"it is corrupt: {what} is not valid JSON ({error})") from None


def _checked(value: Any, container: type, kinds: tuple[type, ...], what: str) -> Any:
    """A list or dict from JSON, if all its values are of the given kinds."""
    if type(value) is not container or not all(
        type(item) in kinds for item in (value.values() if container is dict else value)
    ):
        raise FormatError(f"it is corrupt: {what} has values of the wrong kind")
    return value


def _checked_version(version: str) -> int:
    if version not in map(str, range(1, VERSION + 1)):
        raise FormatError(
            f"it has the format version {version!r:.20}, and this release reads 1 to {VERSION}. "
            "If a newer fnopt wrote it, upgrade"
        )
    return int(version)


def _read_arrays(cursor: Cursor, header: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Unreadable]]:
    """The arrays in the header's order. They must fill the rest of the file, without gaps or overlaps."""
    offsets = {
        path: _checked((entry or {}).get("data_offsets"), list, (int,), f"the entry for {path!r}")
        for path, entry in header.items()
    }
    arrays, unreadable, base = {}, {}, cursor.position
    for path in sorted(header, key=offsets.__getitem__):
        code, start = str(header[path].get("dtype")), cursor.position
        shape = checked_shape(path, header[path].get("shape"))
        if code in _DTYPES:
            arrays[path] = cursor.array(_DTYPES[code], shape, repr(path))
        elif code in _PACKED_BITS:
            cursor.skip(math.prod(shape) * _PACKED_BITS[code] // 8, repr(path))
            unreadable[path] = Unreadable(f"the packed dtype {code}")
        else:
            raise FormatError(f"{path!r} has the dtype {code!r:.20}, which this release does not read")
        if offsets[path] != [start - base, cursor.position - base]:
            raise FormatError(f"it is corrupt: the offsets of {path!r} do not fit its shape and its neighbours")
    cursor.finish()
    return {path: arrays[path] for path in header if path in arrays}, unreadable


def _retyped(path: str, array: np.ndarray, name: str) -> np.ndarray:
    if name == "complex128" and array.dtype == np.float64 and array.shape[-1:] == (2,):
        return array.view(np.complex128)[..., 0]
    dtype = getattr(getattr(jnp, name, None), "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.itemsize != 1 or array.dtype != np.uint8:
        raise FormatError(f"{path!r} has the dtype {name!r:.40}, which this version of JAX does not have")
    return array.view(dtype)
