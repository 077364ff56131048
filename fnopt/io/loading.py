"""`load`: a file of any format to `Params`, or to the structure of a given tree."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from fnopt.engine import pieces
from fnopt.formats.checkpoint import ALIGNMENT
from fnopt.formats.contents import LARGE, Contents, FormatError, Scalar
from fnopt.formats.files import FilePath, Maps, naming, release, stop_reading_ahead, unmapping, warn
from fnopt.io import leaves, matching, origins, placing, registry, vocabularies
from fnopt.io.progress import progress_bar
from fnopt.params import paths
from fnopt.params.packed import close_packed
from fnopt.params.paths import AnyArray, PyTree
from fnopt.params.tree import Params
from fnopt.params.vocabulary import Vocabulary

Place = Callable[[str, np.ndarray, Sharding | None], AnyArray]
"""Hands an array from the file to JAX, given its path and the sharding that it should have."""


def load(
    path: FilePath,
    like: PyTree = None,
    prefix: str = "",
    mmap: bool = False,
    *,
    format: str | None = None,
    progress: bool = False,
) -> Any:
    """Read a file's arrays as `Params`, or into the structure of `like`.

    Arrays that JAX would cut from 64 to 32 bits stay NumPy arrays, with all their bits.

    Args:
        path: The file. Its content tells the format.
        like: A pytree of arrays or `jax.ShapeDtypeStruct`s. The file must have exactly its paths and shapes.
            Arrays are put on its shardings, and take its dtypes where that changes no value. Its Python numbers
            and strings take the saved values, and must be there on both sides too.
            A `Vocabulary` in it needs the saved capacity, and stays as it is: the result has a new one.
        prefix: Read only what lies under this path, named without it. Its last part ends at a slash or a dot.
        mmap: Point into the file instead of reading it. Nothing ever writes to the file. The arrays of 1 MiB or more
            are then not read, so their checksums are not verified.
        format: The format, for a file whose content could be taken for another.
        progress: Show a bar if reading takes more than a second.

    Raises:
        FormatError: The file is damaged, or does not match `like`.
    """
    with naming("load", path), unmapping() as maps:
        return _load(path, like, prefix, mmap, format, progress, maps)


def load_vectors(path: FilePath, mmap: bool = False, *, format: str | None = None) -> tuple[list[str], Any]:
    """Read the words and their table from a word2vec, GloVe or `.vec` file, or a checkpoint saved with `words`."""
    with naming("load", path), unmapping() as maps:
        return _load_vectors(path, mmap, format, maps)


def load_pretrained(path: FilePath, vocabulary: Vocabulary, *, format: str | None = None) -> tuple[np.ndarray, Any]:
    """Read the vectors that a file has for a vocabulary's keys: `(ids, vectors)`, as `Optimizer.reset_rows` takes them.

    The file is one that `load_vectors` reads. Its other words are left out, and the vocabulary does not change.
    """
    with naming("load", path), unmapping() as maps:
        return _load_pretrained(path, vocabulary, format, maps)


@dataclasses.dataclass(frozen=True)
class Description:
    """A file's format, shapes and metadata, without its arrays' values.

    Attributes:
        format: The name of its format.
        shapes: The shape of each array by its path, in the file's order.
        tables: The paths that it marks as lookup tables.
        words: The word of each row of its table, if it has words.
        metadata: Its texts by name, such as Marian's `special:model.yml`.
        numbers: The Python numbers of the tree that was saved, by path.
        strings: Its strings, by path.
    """

    format: str
    shapes: dict[str, tuple[int, ...]]
    tables: list[str]
    words: list[str] | None = dataclasses.field(repr=False)
    metadata: dict[str, str]
    numbers: dict[str, bool | int | float]
    strings: dict[str, str] = dataclasses.field(default_factory=dict)


def describe(path: FilePath, *, format: str | None = None) -> Description:
    """Read a file's format, shapes, tables, words and metadata."""
    with naming("load", path), unmapping():
        return _describe(path, format)


def as_params(contents: Contents, place: Place = lambda name, array, sharding: array) -> Params:
    """Move the arrays out of `contents`, one at a time so that only one is ever held twice."""
    arrays = {name: place(name, contents.arrays.pop(name), None) for name in list(contents.arrays)}
    for name, impl in contents.key_impls.items():
        with contextlib.suppress(TypeError, ValueError):  # Only `like` can supply a generator that JAX lacks.
            data: Any = np.array(arrays[name])  # A copy, so that the key does not keep the file mapped.
            arrays[name] = jax.random.wrap_key_data(data, impl=impl)
    return Params(arrays)


def report_unreadable(path: FilePath, contents: Contents) -> None:
    """For a listing of a file: warn of the entries that it lacks, or raise if there is nothing else."""
    if contents.unreadable and not contents.arrays:
        raise FormatError(_unreadable(contents))
    if contents.unreadable:
        warn("Loading", path, _unreadable(contents))


def _unreadable(contents: Contents) -> str:
    entries = [f"{name!r} holds {entry.holds}" for name, entry in contents.unreadable.items()]
    listing = "; ".join(entries[:8]) + (f"; and {len(entries) - 8:,} more" if len(entries) > 8 else "")
    return f"{'not all of it is arrays' if contents.arrays else 'it has no array'} of plain numbers: {listing}"


def _load(
    path: FilePath, like: PyTree, prefix: str, mmap: bool, format: str | None, progress: bool, maps: Maps
) -> PyTree:
    source, contents, place = _open(path, format, mmap, maps, progress, prefix)
    total = sum(array.nbytes for array in contents.arrays.values())
    with progress_bar(progress, "loading", total) as advance:

        def place_and_count(name: str, array: np.ndarray, sharding: Sharding | None) -> AnyArray:
            advance(array.nbytes)
            return place(name, array, sharding)

        if like is not None:
            return _restored(path, like, contents, place_and_count, nameless=source.only_tables)
        if contents.unreadable:
            raise FormatError(f"{_unreadable(contents)}. Choose the arrays to read with `like` or `prefix`")
        origin = origins.Origin.of(path, source.name, contents)
        return origins.remembered(as_params(contents, place_and_count), origin)


def _load_vectors(path: FilePath, mmap: bool, format: str | None, maps: Maps) -> tuple[list[str], AnyArray]:
    _, contents, place = _open(path, format, mmap, maps)
    words, table = contents.word_table()
    return words, place("table", table, None)


def _load_pretrained(
    path: FilePath, vocabulary: Vocabulary, format: str | None, maps: Maps
) -> tuple[np.ndarray, AnyArray]:
    if not isinstance(vocabulary, Vocabulary):
        raise TypeError(f"load_pretrained needs a Vocabulary, but got a {type(vocabulary).__name__}.")
    _, contents, place = _open(path, format, False, maps)
    words, table = contents.word_table()
    ids, indices = vocabularies.rows_of_words(vocabulary, words)
    if not len(ids):
        warn("Loading", path, f"none of its words, such as {paths.listing(words[:3])}, is a key. Assign the keys first")
    return ids, place("table", table[indices], None)


def _describe(path: FilePath, format: str | None) -> Description:
    source, found = registry.read_file(path, format)
    report_unreadable(path, found)
    order, arrays = list(found.arrays), as_params(found)
    shapes = {name: arrays[name].shape for name in order}
    return Description(source.name, shapes, found.tables, found.words, found.metadata, found.numbers, found.strings)


def _open(
    path: FilePath, format: str | None, mmap: bool, maps: Maps, progress: bool = False, prefix: str = ""
) -> tuple[registry.Format, Contents, Place]:
    """A file's format and contents, and the function that hands each of its arrays to JAX."""
    data = registry.open_file(path, format)
    if not mmap and not isinstance(data, bytes):
        maps.add(data)
    source, contents = registry.read(data, format, progress, path)
    contents = contents.under(prefix)
    is_lazy = mmap and not isinstance(data, bytes)
    contents.verify(lambda name: not is_lazy or contents.arrays[name].nbytes < LARGE)
    if is_lazy:
        stop_reading_ahead(data)
    if mmap and not source.mappable:
        raise FormatError(f"{source.name} files cannot be mapped. Convert it to safetensors, or drop mmap=True")
    if mmap and isinstance(data, bytes):
        warn("Loading", path, "it is read into memory instead of mapped, because it is compressed or no plain file")

    def copied(name: str, array: np.ndarray, sharding: Sharding | None) -> AnyArray:
        if sharding and sharding.memory_kind == "pinned_host" and sharding.num_devices == 1:
            release(data, array)  # Verifying it made all its pages resident.
            return pieces.copied(array, next(iter(sharding.device_set)), functools.partial(release, data))
        placed = placing.copied(array, sharding)
        release(data, array)
        return placed

    def mapped(name: str, array: np.ndarray, sharding: Sharding | None) -> AnyArray:
        if placing.is_misaligned(array):
            reason = f"it does not start at a multiple of {ALIGNMENT} bytes. Run `fnopt convert --to safetensors` on it"
            warn("Loading", path, f"{name!r} is copied instead of mapped, because {reason}")
        return placing.mapped(array, sharding)

    return source, contents, mapped if is_lazy else copied


def _restored(file: FilePath, like: PyTree, contents: Contents, place: Place, nameless: bool) -> PyTree:
    like = matching.with_stored_logs(like, contents)
    nodes, structure = leaves.flatten(like)
    leaves.refuse_hidden(like, structure, (Vocabulary,))
    asked = {path: node for path, node in nodes.items() if isinstance(node, Vocabulary)}
    saved = {path: vocabularies.take(contents, path, node) for path, node in asked.items()}
    expected = matching.expected_leaves({path: node for path, node in nodes.items() if path not in saved})
    wanted = [""] if "" in expected else [path for path, leaf in expected.items() if paths.is_array(leaf)]
    stored = list(contents.arrays or contents.unreadable or contents.scalars)
    if len(wanted) == len(stored) == 1 and (nameless or "" in expected):
        contents = contents.renamed(lambda path: wanted[0] if path == stored[0] else path)
    arrays = matching.matched_arrays(contents, expected, leaves.static_fields(like) if contents.static else {})
    if changed := [text for path in saved for text in vocabularies.changed_settings(path, saved[path], asked[path])]:
        warn("Loading", file, f"a vocabulary keeps the settings that it was saved with: {', '.join(changed)}")
    contents.arrays.clear()
    restore = functools.partial(_restored_leaf, arrays, contents.scalars, place)
    return paths.unflatten(structure, {path: restore(path, node) for path, node in (nodes | saved).items()})


def _restored_leaf(
    arrays: dict[str, np.ndarray], scalars: dict[str, Scalar], place: Place, path: str, like: Any
) -> Any:
    if leaves.is_packed_arrays(like):
        parts, layout = paths.flatten(matching.packed_shapes(like))
        parts = {name: _restored_leaf(arrays, scalars, place, paths.join(path, name), x) for name, x in parts.items()}
        packed = close_packed(paths.unflatten(layout, parts))
        return jax.tree.map(lambda new, old: jax.device_put(new, placing.sharding_of(old)), packed, like)
    if path not in arrays:
        return scalars.get(path, like) if leaves.is_scalar(like) else like
    return _placed_like(path, arrays.pop(path), like, place)


def _placed_like(path: str, array: np.ndarray, like: Any, place: Place) -> Any:
    if isinstance(like, np.generic):
        return array[()]
    sharding = placing.sharding_of(like)
    if paths.is_key(like):
        keys = jax.random.wrap_key_data(placing.copied(array, None), dtype=like.dtype)
        return keys if sharding is None else jax.device_put(keys, sharding)
    return place(path, array, sharding)
