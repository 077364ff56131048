"""What a file holds, in the one form that every format is read into and written from."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from fnopt.params import paths
from fnopt.params.paths import AnyArray

Advance = Callable[[int], object]
"""A progress callback, called with the number of bytes that were just read or written."""

T = TypeVar("T")
Scalar = bool | int | float | str

MAX_RANK = 32
LARGE = 1 << 20  # An array of this many bytes is worth mapping rather than copying.
_BLOCK = 1 << 22

CHECKSUM_ADVICE = (
    "Use another copy of the file. A program that rewrites a checkpoint must leave out the metadata "
    "'fnopt.checksums' and 'fnopt.version'"
)


class FormatError(ValueError):
    """A file is not what its format demands, or a format cannot hold what is to be saved."""


class Unreadable(NamedTuple):
    """An entry that is not a JAX array. `holds` describes it, and `raw` has its bytes if only a dtype is missing."""

    holds: str
    raw: np.ndarray | None = None


@dataclasses.dataclass
class Contents:
    """The arrays of a file in its own order, and everything that it says about them.

    Attributes:
        key_impls: The random generator of each array that holds raw PRNG keys.
        scalars: The leaves that are Python numbers or strings.
        static: The `repr` of each dataclass field that is part of the tree's structure.
        unreadable: The entries that were skipped.
        checksums: The saved checksum of each array that has not been verified yet.
        warnings: Messages for the user about a file that could still be read.
        version: The format version, if it is a checkpoint.
    """

    arrays: dict[str, Any]
    tables: list[str] = dataclasses.field(default_factory=list)
    words: list[str] | None = None
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    key_impls: dict[str, str] = dataclasses.field(default_factory=dict)
    scalars: dict[str, Scalar] = dataclasses.field(default_factory=dict)
    static: dict[str, str] = dataclasses.field(default_factory=dict)
    unreadable: dict[str, Unreadable] = dataclasses.field(default_factory=dict)
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    version: int | None = None

    @property
    def numbers(self) -> dict[str, bool | int | float]:
        return {path: value for path, value in self.scalars.items() if not isinstance(value, str)}

    @property
    def strings(self) -> dict[str, str]:
        return {path: value for path, value in self.scalars.items() if isinstance(value, str)}

    def add(self, path: str, array: np.ndarray) -> None:
        if path in self.arrays:
            raise FormatError(f"it holds {path!r} twice. Each array needs a name of its own")
        self.arrays[path] = array

    def verify(self, chosen: Callable[[str], bool] = lambda path: True) -> None:
        """Raise if one of the chosen arrays differs from what was saved."""
        for path in list(filter(chosen, self.checksums)):
            if xxhash.xxh3_64_hexdigest(self.arrays[path].reshape(-1).view(np.uint8).data) != self.checksums.pop(path):
                raise FormatError(f"it is corrupt: {path!r} does not match its checksum. {CHECKSUM_ADVICE}")

    def renamed(self, rename: Callable[[str], str | None]) -> "Contents":
        """The same under other paths. What `rename` gives `None` for is left out."""

        def moved(entries: dict[str, T]) -> dict[str, T]:
            return {new: value for path, value in entries.items() if (new := rename(path)) is not None}

        tables = list(moved(dict.fromkeys(self.tables)))
        return dataclasses.replace(
            self,
            arrays=moved(self.arrays),
            tables=tables,
            words=self.words if tables or not self.tables else None,
            checksums=moved(self.checksums),
            key_impls=moved(self.key_impls),
            scalars=moved(self.scalars),
            static=moved(self.static),
            unreadable=moved(self.unreadable),
        )

    def under(self, prefix: str) -> "Contents":
        """What lies under `prefix`, named without it. A leaf named `prefix` itself keeps its last part.

        The parts of a path end at a slash or, if nothing is found that way, at a dot, as PyTorch's do.
        """
        prefix, known = prefix.strip("/"), [*self.arrays, *self.scalars, *self.unreadable]
        if not prefix:
            return self
        if prefix in known and not any(path.startswith(prefix + "/") for path in known):
            return self.renamed({prefix: prefix.rpartition("/")[2]}.get)
        for start in (prefix + "/", prefix.removesuffix(".") + "."):
            if any(path.startswith(start) for path in known):
                return self.renamed(lambda path, start=start: path[len(start) :] if path.startswith(start) else None)
        raise FormatError(f"nothing lies under {prefix!r}. The nearest paths are {paths.nearest(prefix, known)}")

    def matrices(self) -> dict[str, AnyArray]:
        """The arrays for a format that holds only tables: those marked as tables, or else all."""
        chosen = {path: self.arrays[path] for path in self.tables or self.arrays}
        if not chosen:
            raise FormatError("there is no table to write")
        for path, array in chosen.items():
            if array.ndim != 2 or not array.size:
                raise FormatError(
                    f"this format holds only tables with rows and columns, but {path!r} has shape "
                    f"{array.shape}. Choose the tables with `tables`"
                )
        return chosen

    def one_table(self) -> tuple[str, AnyArray]:
        """The table that words can belong to, and its path."""
        if len(matrices := self.matrices()) > 1:
            raise FormatError(f"words belong to one table, not to {paths.listing(matrices)}. Choose one with `tables`")
        return next(iter(matrices.items()))

    def word_table(self) -> tuple[list[str], Any]:
        """The words and the rows that they name. The table of a vocabulary that is not full has further rows."""
        if self.words is None:
            raise FormatError("the table has no words. Save it with `words`, one for each row")
        path, table = self.one_table()
        if len(self.words) > len(table):
            raise FormatError(f"there are {len(self.words):,} words for the {len(table):,} rows of {path!r}")
        return self.words, table if len(self.words) == len(table) else to_host(table)[: len(self.words)]


def checked_shape(path: str, shape: Any) -> tuple[int, ...]:
    """A shape from a header, if an array can have it."""
    valid = isinstance(shape, list | tuple) and all(type(n) is int and n >= 0 for n in shape)
    if not valid or len(shape) > MAX_RANK or math.prod(max(n, 1) for n in shape) >= 1 << 58:
        raise FormatError(f"{path!r} has the impossible shape {shape!s:.80}. The header is corrupt")
    return tuple(shape)


def encoded(name: str, forbidden: bytes = b"", errors: str = "strict") -> bytes:
    """A name as UTF-8, unless it has a character that the format gives a meaning to."""
    try:
        text = name.encode(errors=errors)
    except UnicodeEncodeError:
        raise FormatError(f"{name!r} is not valid Unicode. Rename it") from None
    if len(text.translate(None, forbidden)) < len(text):
        found = next(chr(byte) for byte in text if byte in forbidden)
        raise FormatError(f"this format cannot hold the {found!r} in the name {name!r}. Rename it")
    return text


def decoded(text: bytes, what: str) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise FormatError(f"{what} is not UTF-8: {text[:40]!r}. Save the file as UTF-8") from None


def to_host(array: AnyArray) -> np.ndarray:
    """An array's values, without a copy where they are in the host's memory already."""
    if isinstance(array, jax.Array):
        # JAX keeps a host copy for as long as the array lives, so convert a temporary array that shares its buffers.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    array = np.asarray(array)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def blocks(array: AnyArray, advance: Advance, size: int = _BLOCK) -> Iterator[np.ndarray]:
    """An array's values in row-major order, `size` at a time."""
    flat = to_host(array).reshape(-1)
    for start in range(0, flat.size, size):
        block = np.ascontiguousarray(flat[start : start + size])
        yield block
        advance(block.nbytes)


def float32_blocks(path: str, array: AnyArray, advance: Advance, size: int = _BLOCK) -> Iterator[np.ndarray]:
    """`blocks` for a format that holds only float32."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise FormatError(
            f"this format holds only floating-point numbers, but {path!r} is {array.dtype}. Cast it or leave it out"
        )
    for block in blocks(array, advance, size):
        yield to_float32(block, repr(path))


def to_float32(values: np.ndarray, where: str) -> np.ndarray:
    """Round to float32, but never to infinity."""
    with np.errstate(all="ignore", over="raise"):
        try:
            return values.astype(np.float32, copy=False)
        except FloatingPointError:
            raise FormatError(f"{where} has a number too large for float32") from None
