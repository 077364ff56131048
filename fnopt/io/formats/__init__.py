"""The table of file formats: how each is recognized, and what it can hold."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, BinaryIO

from fnopt.io import checkpoint
from fnopt.io.contents import Advance, Contents, FormatError
from fnopt.io.files import Data, FilePath, replacing
from fnopt.io.formats import cslm, dynet, dynet_trainer, marian, npz, text, vectors
from fnopt.io.progress import progress_bar
from fnopt.params import paths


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
    holds: tuple[str, ...] = ()
    metadata_prefix: str | None = None  # The metadata that it keeps has names that start with this.

    def keeps_metadata(self, name: str) -> bool:
        return self.metadata_prefix is not None and name.startswith(self.metadata_prefix)


def _of(module: object, name: str, *suffixes: str, **traits: Any) -> Format:
    recognizes, read, write = (getattr(module, function) for function in ("recognizes", "read", "write"))
    return Format(name, recognizes, read, write, suffixes, **traits)


_VECTORS: dict[str, Any] = {"is_text": True, "only_tables": True, "holds": ("words",)}

# In the order in which they are tried on a file.
FORMATS = {
    format.name: format
    for format in (
        _of(npz, "npz", ".npz", metadata_prefix=marian.SPECIAL),
        _of(cslm, "cslm", ".mach", mappable=True, only_tables=True),
        _of(checkpoint, "safetensors", mappable=True, holds=("words", "keys", "numbers"), metadata_prefix=""),
        _of(marian, "marian", ".bin", mappable=True, metadata_prefix=marian.SPECIAL),
        _of(dynet, "dynet", ".model", ".dynet", is_text=True),
        _of(dynet_trainer, "dynet-trainer", is_text=True, metadata_prefix=dynet_trainer.SETTINGS),
        Format(
            "word2vec",
            vectors.recognizes_word2vec,
            vectors.read_word2vec,
            vectors.write_word2vec,
            (".vec", ".word2vec", ".txt"),
            **_VECTORS,
        ),
        Format(
            "glove",
            vectors.recognizes_glove,
            vectors.read_glove,
            vectors.write_glove,
            (".glove",),
            **_VECTORS,
        ),
    )
}

_REFUSED = {
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first",
    b"\x93NUMPY": "it is a single NumPy array, which has no name. Read it with numpy.load",
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the real file with `git lfs pull`",
    **{b"\x80%c" % protocol: "it is a pickle, and nothing is ever unpickled" for protocol in range(2, 6)},
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise FormatError(f"the format {name!r} is not one of {', '.join(sorted(FORMATS))}")
    return FORMATS[name]


def for_saving(path: FilePath, name: str | None) -> Format:
    """The format of that name, or else the one that the suffix stands for, or else safetensors."""
    suffix = os.path.splitext(path)[1].lower()
    by_suffix = (format.name for format in FORMATS.values() if suffix in format.suffixes)
    return named(next(by_suffix, "safetensors") if name is None else name)


def read(data: Data, name: str | None = None, progress: bool = False) -> tuple[Format, Contents]:
    """Parse a file's bytes as the format of that name, or else as the one that they look like."""
    if not len(data):
        raise FormatError("it is empty")
    format = _recognized(data) if name is None else named(name)
    data = text.normalized(data) if format.is_text else data
    with progress_bar(progress, "reading", len(data)) as advance:
        return format, format.read(data, advance)


def write(path: FilePath, format: Format, contents: Contents, progress: bool, sync: bool) -> None:
    if contents.key_impls and "keys" not in format.holds and not (format.only_tables and contents.tables):
        raise FormatError(
            f"{format.name} files cannot hold the keys {paths.listing(contents.key_impls)}. Leave them out"
        )
    arrays = contents.matrices() if format.only_tables else contents.arrays
    total = sum(array.nbytes for array in arrays.values())
    with progress_bar(progress, "writing", total) as advance, replacing(path, sync) as file:
        format.write(file, contents, advance)


def _recognized(data: Data) -> Format:
    head = data[:4096]
    for format in FORMATS.values():
        if not format.is_text and format.recognizes(head):
            return format
    for magic, reason in _REFUSED.items():
        if head.startswith(magic):
            raise FormatError(reason)
    first = next(text.lines(text.normalized(data)), None)
    head = bytes(first.text[:4096]) if first else b""
    for format in FORMATS.values():
        if format.is_text and format.recognizes(head):
            return format
    raise FormatError(
        f"it is truncated, corrupt, or in none of the formats {', '.join(sorted(FORMATS))}. "
        f"It starts with {text.shown(head)}"
    )
