"""Files on disk: mapped for reading, and replaced in one step for writing."""

import contextlib
import mmap
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fnopt.io.contents import FormatError

FilePath = str | os.PathLike[str]
Data = bytes | mmap.mmap


@contextlib.contextmanager
def naming(verb: str, path: FilePath) -> Iterator[None]:
    """Put the file's name into the errors that arise inside."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"Cannot {verb} {os.fspath(path)}: {error}.") from None
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def map_file(path: FilePath) -> Data:
    """A file's bytes, read-only. The map lasts as long as any array that points into it."""
    with open(path, "rb") as file:
        try:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # A pipe, an empty file, or a file system without maps.
            return file.read()


def release(data: Data) -> None:
    """Give back the resident pages of a map. They are read again if they are needed."""
    _advise(data, "MADV_DONTNEED")


def stop_reading_ahead(data: Data) -> None:
    """Fetch only the pages that are read, since a lookup has no use for its rows' neighbours."""
    _advise(data, "MADV_RANDOM")


def _advise(data: Data, advice: str) -> None:
    if isinstance(data, mmap.mmap) and hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # It is only advice, and locked memory refuses it.
            data.madvise(getattr(mmap, advice))


@contextlib.contextmanager
def replacing(path: FilePath, sync: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete, and never before."""
    target = Path(os.path.realpath(path))
    previous = target.stat() if target.exists() else None
    if previous and not stat.S_ISREG(previous.st_mode):
        raise FormatError("it is a directory or a device. Give the name of a file")
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if previous:
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    temporary.chmod(stat.S_IMODE(previous.st_mode))
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    if sync and os.name == "posix":
        _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
