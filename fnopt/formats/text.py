"""Lines and numbers of UTF-8 files, with any line endings and spacing."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from fnopt.formats.contents import Advance, FormatError, float32_blocks, to_float32
from fnopt.formats.files import Data
from fnopt.params.paths import AnyArray

WHITESPACE = b" \t\n\r\v\f"
BLOCK = 1 << 13  # Numbers that are parsed or printed at a time, few enough to stay in the cache.

# A byte-order mark can start any line of files that were joined.
_INDENT = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\v\f]*")
_QUOTED = re.compile(rb'"(?:[^"]|"")*"')
_START_OF_NUMBER = re.compile(rb"[-+]?\.?\d")
_SPACE = re.compile(rb"\s")

# The lowest and the highest character at each place of a number printed as "%+.8e ".
_LOW, _HIGH = (np.frombuffer(text, np.uint8) for text in (b"+0.00000000e+00 ", b"-9.99999999e-99 "))
WIDTH = len(_LOW)


class Line(NamedTuple):
    """A line that is not blank, without the space round it. In the file it lies within `start` and `end`."""

    number: int
    text: memoryview
    start: int  # Before any indent.
    end: int

    @property
    def where(self) -> str:
        return f"line {self.number:,}"


def normalized(data: Data) -> Data:
    """Text with line feeds. Most files have them already, and are not copied."""
    head = data[: 1 << 20]
    if b"\r" in head and b"\n" not in head and b"\0" not in head:
        return data[:].replace(b"\r", b"\n")
    return data


def lines(data: Data) -> Iterator[Line]:
    """The lines of normalized text. They point into it, since one line can hold a whole table."""
    view, start, number = memoryview(data), 0, 0
    while start < len(data):
        newline = data.find(b"\n", start)
        end = newline = len(data) if newline < 0 else newline
        first = indent.end() if (indent := _INDENT.match(data, start, end)) else start
        while end > first and data[end - 1] in WHITESPACE:
            end -= 1
        number += 1
        if end > first:
            yield Line(number, view[first:end], start, end)
        start = newline + 1


def shown(text: bytes | memoryview) -> str:
    """The start of some text, for an error message."""
    return repr(bytes(text[:60]).decode(errors="replace") + "..." * (len(text) > 60))


def unquoted(field: bytes) -> bytes:
    """A field without the quotes that a writer of tables put round it."""
    return field[1:-1].replace(b'""', b'"') if _QUOTED.fullmatch(field) else field


def looks_numeric(field: bytes) -> bool:
    """Whether a field is a number, or is meant as one."""
    return bool(_START_OF_NUMBER.match(field)) or is_number(field)


def is_number(token: bytes) -> bool:
    try:
        float(token)
    except ValueError:
        return False
    return b"_" not in token


def parse_tokens(tokens: Sequence[bytes], where: str) -> np.ndarray:
    """Numbers as float32."""
    try:
        if b"_" in b"".join(tokens):  # Python alone reads 1_0 as ten.
            raise ValueError
        values = np.fromiter(map(float, tokens), np.float64, len(tokens))
    except ValueError:
        found = next(token for token in tokens if not is_number(token))
        form = "with a decimal point and no commas" if re.search(rb"\d,\d", found) else "plainly, as in -1.25"
        raise FormatError(f"{where} has {shown(found)} where a number belongs. Write numbers {form}") from None
    return to_float32(values, where)


def parse_values(text: memoryview, count: int, where: str, advance: Advance) -> np.ndarray:
    """Exactly `count` numbers from text of any length, a block at a time."""
    if 2 * count - 1 > len(text):
        raise _miscount(where, count, f"it has only {len(text):,} characters")
    values, filled, start = np.empty(count, np.float32), 0, 0
    while start < len(text):
        space = _SPACE.search(text, start + BLOCK * WIDTH - 1)
        piece = text[start : space.end() if space else len(text)]
        block = _parse_block(bytes(piece), where)
        if filled + len(block) > count:
            raise _miscount(where, count, "it has more")
        values[filled : filled + len(block)] = block
        filled, start = filled + len(block), start + len(piece)
        advance(len(piece))
    if filled < count:
        raise _miscount(where, count, f"it has {filled:,}")
    return values


def write_values(file: BinaryIO, path: str, array: AnyArray, advance: Advance) -> None:
    """Write an array in row-major order as DyNet does, each number in 16 bytes, and end the line."""
    for block in float32_blocks(path, array, advance, BLOCK):
        if not np.isfinite(block).all():
            raise FormatError(
                f"{path!r} has values that are not finite, which DyNet would read as zeros. "
                "Save it as safetensors instead"
            )
        file.write(b"%+.8e " * len(block) % tuple(block.tolist()))
    file.write(b"\n")


def _miscount(where: str, count: int, found: str) -> FormatError:
    return FormatError(f"it is truncated or corrupt: {where} should have {count:,} numbers, but {found}")


def _parse_block(text: bytes, where: str) -> np.ndarray:
    values = _parse_fixed_width(text if text.endswith(b" ") else text + b" ")
    return parse_tokens(text.split(), where) if values is None else to_float32(values, where)


@functools.cache
def _tables() -> tuple[np.ndarray, ...]:
    """The bounds of a block's characters, and the exact powers of ten for each exponent from -99."""
    exponents = range(-99 - 8, 100 - 8)
    up, down = (np.array([float(10 ** max(sign * n, 0)) for n in exponents]) for sign in (1, -1))
    return np.tile(_LOW, BLOCK), np.tile(_HIGH - _LOW, BLOCK), up, down


def _parse_fixed_width(text: bytes) -> np.ndarray | None:
    """Numbers printed as "%+.8e ", by arithmetic on their columns. Other text gives `None`."""
    low, span, up, down = _tables()
    if len(text) % WIDTH or len(text) > len(low):
        return None
    digits = np.frombuffer(text, np.uint8) - low[: len(text)]
    if (digits > span[: len(text)]).any():
        return None
    columns = np.ascontiguousarray(digits.reshape(-1, WIDTH).T)
    sign, exponent_sign = (1 - columns[place].astype(np.int32) for place in (0, 12))
    if not (sign.all() and exponent_sign.all()):  # A comma lies between "+" and "-".
        return None
    mantissa = columns[1].astype(np.int32)
    for column in columns[3:11]:
        mantissa = mantissa * 10 + column
    exponent = 99 + exponent_sign * (columns[13] * 10 + columns[14])
    return mantissa * up[exponent] / down[exponent] * sign
