"""NumPy archives, which are also Marian's usual models. Nothing in them is unpickled."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from fnopt.io.contents import Advance, Contents, FormatError, blocks, checked_shape, encoded, to_host
from fnopt.io.files import Data
from fnopt.io.formats import marian

_SUFFIX = ".npy"
_END = b"PK\x05\x06"
_PLAIN_KINDS = "biufc"
_PIECE = 1 << 22
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}

# What `zipfile` and NumPy's header parser raise for damaged input.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


class _Reader(io.RawIOBase):
    """Bytes as a file, without the copy that `io.BytesIO` makes of a map."""

    def __init__(self, data: Data) -> None:
        self.data, self.position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, len(self.data))[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        piece = self.data[self.position : self.position + size if size >= 0 else None]
        self.position += len(piece)
        return piece


def recognizes(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", _END))


def read(data: Data, advance: Advance) -> Contents:
    contents = Contents({})
    try:
        with zipfile.ZipFile(_Reader(data)) as archive:
            _check_members(archive.infolist(), data)
            for member in archive.infolist():
                path = member.filename.removesuffix(_SUFFIX)
                with archive.open(member) as stream:
                    contents.add(path, _read_array(stream, path, member.file_size))
                advance(member.compress_size)
    except FormatError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"it is a truncated or corrupt archive ({error!s:.200})") from None
    return marian.split_special(contents)


def write(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for path, leaf in (contents.arrays | marian.special_items(contents)).items():
            encoded(path, b"\0\\")
            array = to_host(leaf)
            if array.dtype.kind not in _PLAIN_KINDS or array.dtype.type.__module__ != "numpy":
                raise FormatError(f"NumPy archives have no {array.dtype}, the dtype of {path!r}. Cast it")
            member = zipfile.ZipInfo(path + _SUFFIX)
            member.file_size = array.nbytes  # Marian does not read zip64, so use it only where it is needed.
            with archive.open(member, "w") as stream:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                npy.write_array_header_1_0(stream, header)
                stream.writelines(block.view(np.uint8).data for block in blocks(array, advance))


def _check_members(members: list[zipfile.ZipInfo], data: Data) -> None:
    # After a damaged entry `zipfile` drops the rest in silence. The last record has the count, in 16 bits.
    end = data.rfind(_END, 0)
    if int.from_bytes(data[end + 10 : end + 12], "little") not in (len(members) & 0xFFFF, 0xFFFF):
        raise FormatError("it is corrupt: its directory lacks some of its members")
    for member in members:
        if not member.filename.endswith(_SUFFIX):
            raise FormatError(
                f"it is a zip archive with the member {member.filename!r}, which is not a NumPy array. "
                "Pickles, such as PyTorch's files, are never opened: export them as safetensors"
            )
        if member.file_size > member.compress_size * _MAX_EXPANSION.get(member.compress_type, 0):
            raise FormatError(
                f"{member.filename!r} claims {member.file_size:,} bytes, more than the file holds, "
                "or is compressed in a way that NumPy does not use"
            )
    if sum(member.compress_size for member in members) > len(data):
        raise FormatError("it is truncated or corrupt: its members claim more bytes than the file holds")


def _read_array(stream: IO[bytes], path: str, member_size: int) -> np.ndarray:
    if (version := npy.read_magic(stream)) not in _HEADER_READERS:
        raise FormatError(f"{path!r} has version {version} of NumPy's format, which is not for plain arrays")
    with warnings.catch_warnings(action="ignore"):  # NumPy remarks on headers from Python 2.
        shape, fortran_order, dtype = _HEADER_READERS[version](stream)
    if dtype.kind not in _PLAIN_KINDS or dtype.char in "gG":
        raise FormatError(f"{path!r} holds {dtype}, not plain numbers. Objects are never unpickled")
    size, stored = math.prod(checked_shape(path, shape)) * dtype.itemsize, member_size - stream.tell()
    if size != stored:
        raise FormatError(f"it is truncated or corrupt: {path!r} needs {size:,} bytes and has {stored:,}")
    raw = bytearray()
    while piece := stream.read(_PIECE):
        raw += piece
    return to_host(np.frombuffer(raw, dtype).reshape(shape, order="F" if fortran_order else "C"))
