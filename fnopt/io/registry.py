"""The table of formats: how each is recognized, and what it holds."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from fnopt.formats import checkpoint, compression, npz, text, unsupported, vectors, vectors_binary
from fnopt.formats.contents import Advance, Contents, FormatError, blocks
from fnopt.formats.files import Data, FilePath, map_file, replacing, warn
from fnopt.formats.special import SPECIAL
from fnopt.io.progress import progress_bar
from fnopt.params import paths
from fnopt.toolkits.formats import cslm, dynet, dynet_trainer, marian

_HEAD = 1 << 20  # A format is recognized by this many bytes.


@dataclasses.dataclass(frozen=True)
class Format:
    """One file format. `holds` names what it keeps beside the arrays."""

    name: str
    recognizes: Callable[[bytes], bool]
    read: Callable[[Data, Advance], Contents]
    write: Callable[[BinaryIO, Contents, Advance], None]
    suffixes: tuple[str, ...] = ()
    is_text: bool = False
    mappable: bool = False
    only_tables: bool = False
    only_float32: bool = False
    holds: tuple[str, ...] = ()
    metadata_prefix: str | None = None  # The metadata that it keeps has names that start with this.

    def keeps_metadata(self, name: str) -> bool:
        return self.metadata_prefix is not None and name.startswith(self.metadata_prefix)

    def kept_metadata(self, metadata: dict[str, str], tables_chosen: bool) -> dict[str, str]:
        """What it keeps of another file's texts. Tables that are chosen from a model leave that model's behind."""
        kept = {name: text for name, text in metadata.items() if self.keeps_metadata(name)}
        return {} if self.only_tables and tables_chosen else kept

    def written(self, contents: Contents) -> dict[str, paths.AnyArray]:
        """The arrays that go into a file of this format."""
        return contents.matrices() if self.only_tables and cslm.RECORDS not in contents.metadata else contents.arrays

    def rounded_paths(self, contents: Contents) -> list[str]:
        """The paths of the arrays in which writing changes a value."""
        arrays = self.written(contents) if self.only_float32 else {}
        return [path for path, array in arrays.items() if array.dtype.kind == "f" and not _fits_float32(array)]


def _from_module(module: ModuleType, name: str, *suffixes: str, **traits: Any) -> Format:
    recognizes, read, write = (getattr(module, function) for function in ("recognizes", "read", "write"))
    return Format(name, recognizes, read, write, suffixes, **traits)


_VECTORS: dict[str, Any] = {"only_tables": True, "only_float32": True, "holds": ("words",)}

# In the order in which they are tried on a file.
FORMATS = {
    format.name: format
    for format in (
        _from_module(npz, "npz", ".npz", metadata_prefix=SPECIAL),
        _from_module(
            cslm, "cslm", ".mach", mappable=True, only_tables=True, only_float32=True, metadata_prefix=cslm.PREFIX
        ),
        _from_module(checkpoint, "safetensors", mappable=True, holds=("words", "keys", "scalars"), metadata_prefix=""),
        _from_module(marian, "marian", ".bin", mappable=True, metadata_prefix=SPECIAL),
        _from_module(vectors_binary, "word2vec-binary", **_VECTORS),
        _from_module(dynet, "dynet", ".model", ".dynet", is_text=True, only_float32=True),
        _from_module(
            dynet_trainer, "dynet-trainer", is_text=True, only_float32=True, metadata_prefix=dynet_trainer.SETTINGS
        ),
        Format(
            "word2vec",
            vectors.recognizes_word2vec,
            vectors.read_word2vec,
            vectors.write_word2vec,
            (".vec", ".word2vec", ".txt"),
            is_text=True,
            **_VECTORS,
        ),
        Format(
            "glove",
            vectors.recognizes_glove,
            vectors.read_glove,
            vectors.write_glove,
            (".glove",),
            is_text=True,
            **_VECTORS,
        ),
    )
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise FormatError(f"the format {name!r} is not one of {', '.join(sorted(FORMATS))}")
    return FORMATS[name]


def for_saving(path: FilePath, name: str | None, has_words: bool = False) -> Format:
    """The format of that name, or else the one that the suffix stands for, or else safetensors."""
    if name is not None:
        return named(name)
    suffix = compression.inner_suffix(path)
    if suffix == ".bin" and has_words:  # Marian and word2vec share the suffix, and Marian has no words.
        return FORMATS["word2vec-binary"]
    return next((format for format in FORMATS.values() if suffix in format.suffixes), FORMATS["safetensors"])


def open_file(path: FilePath, name: str | None) -> Data:
    """A file's bytes: mapped, or in memory if it is compressed. `name` is its format, if that is known."""
    data = map_file(path)
    if (codec := _codec(data[:_HEAD])) is None:
        return data
    _identified(compression.decompressed(data, codec, _HEAD), name)  # An unknown file is not worth unpacking.
    return compression.decompressed(data, codec)


def format_of(path: FilePath) -> Format:
    """A file's format, from its first bytes."""
    data = map_file(path)
    codec = _codec(head := data[:_HEAD])
    return _identified(compression.decompressed(data, codec, _HEAD) if codec else head, None)


def read(data: Data, name: str | None = None, progress: bool = False, path: FilePath = "") -> tuple[Format, Contents]:
    """Parse the bytes of the file at `path` as the format of that name, or else as the one that they look like."""
    format = _identified(data[:_HEAD], name)
    data = text.normalized(data) if format.is_text else data
    with progress_bar(progress, "reading", len(data)) as advance:
        contents = format.read(data, advance)
    if name is None and format.name == "glove" and compression.inner_suffix(path) not in format.suffixes:
        vectors.check_guess(contents)
    for message in contents.warnings:
        warn("Loading", path, message)
    return format, contents


def read_file(path: FilePath, name: str | None) -> tuple[Format, Contents]:
    return read(open_file(path, name), name, path=path)


def write(path: FilePath, format: Format, contents: Contents, progress: bool, sync: bool) -> None:
    if contents.key_impls and "keys" not in format.holds and not (format.only_tables and contents.tables):
        raise FormatError(
            f"{format.name} files cannot hold the keys {paths.listing(contents.key_impls)}. Leave them out"
        )
    total = sum(array.nbytes for array in format.written(contents).values())
    with (
        progress_bar(progress, "writing", total) as advance,
        replacing(path, sync) as file,
        compression.compressing(file, path) as stream,
    ):
        format.write(stream, contents, advance)


def _codec(head: bytes) -> compression.Codec | None:
    return None if checkpoint.recognizes(head) else compression.codec_of(head)


def _identified(head: bytes, name: str | None) -> Format:
    """The format of a file that starts with these bytes. `word2vec` names both its text and its binary form."""
    if not head:
        raise FormatError("it is empty")
    binary = next((format for format in FORMATS.values() if not format.is_text and format.recognizes(head)), None)
    if binary is None:
        unsupported.refuse(head)
    elif name is None or (name, binary.name) == ("word2vec", "word2vec-binary"):
        return binary
    if name is not None:
        return named(name)
    start = text.normalized(head)
    head = start[first.end - len(first.text) :] if (first := next(text.lines(start), None)) else b""
    for format in FORMATS.values():
        if format.is_text and format.recognizes(head):
            return format
    raise FormatError(
        f"it is truncated, corrupt, or in none of the formats {', '.join(sorted(FORMATS))}. "
        f"It starts with {text.shown(head)}"
    )


def _fits_float32(array: paths.AnyArray) -> bool:
    if array.dtype.itemsize <= 4:
        return True
    pieces = blocks(array, lambda count: None)
    with np.errstate(all="ignore"):
        return all(np.array_equal(piece.astype(np.float32), piece, equal_nan=True) for piece in pieces)
