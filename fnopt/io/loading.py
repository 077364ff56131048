"""`load`: a file of any format to `Params`, or to the structure of a given tree."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnopt.io import formats, leaves, matching, placing
from fnopt.io.contents import Contents, FormatError
from fnopt.io.files import Data, FilePath, map_file, naming, release, stop_reading_ahead
from fnopt.io.progress import progress_bar
from fnopt.params import paths
from fnopt.params.packed import close_packed
from fnopt.params.paths import PyTree
from fnopt.params.tree import Params

Place = Callable[[str, np.ndarray, Any], Any]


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
            Arrays are put on its shardings, and take its dtypes where that changes no value.
        prefix: Read only what lies under this path, named without it.
        mmap: Point into the file instead of reading it. Nothing ever writes to the file.
        format: The format, for a file whose content could be taken for another.
        progress: Show a bar if reading takes more than a second.

    Raises:
        FormatError: The file is damaged, or does not match `like`.
    """
    with naming("load", path):
        data, source, contents = _read(path, format, mmap, progress)
        contents = contents.under(prefix)
        total = sum(array.nbytes for array in contents.arrays.values())
        with progress_bar(progress, "loading", total) as advance:

            def place(name: str, array: np.ndarray, sharding: Any) -> Any:
                placed = placing.mapped(name, array, sharding) if mmap else placing.copied(array, sharding)
                if not mmap:
                    release(data)
                advance(array.nbytes)
                return placed

            if like is None:
                return as_params(contents, place)
            return _restored(like, contents, place, nameless=source.only_tables)


def load_vectors(path: FilePath, mmap: bool = False, *, format: str | None = None) -> tuple[list[str], Any]:
    """Read the words and their table from word2vec or GloVe text, or from a checkpoint saved with `words`."""
    with naming("load", path):
        words, table = _read(path, format, mmap)[2].word_table()
        return words, placing.mapped("table", table, None) if mmap else placing.copied(table, None)


@dataclasses.dataclass(frozen=True)
class Description:
    """What a file says beside its numbers.

    Attributes:
        format: The name of its format.
        shapes: The shape of each array by its path, in the file's order.
        tables: The paths that it marks as lookup tables.
        words: The word of each row of its table, if it has words.
        metadata: Its texts by name, such as Marian's `special:model.yml`.
        numbers: The Python numbers of the tree that was saved, by path.
    """

    format: str
    shapes: dict[str, tuple[int, ...]]
    tables: list[str]
    words: list[str] | None = dataclasses.field(repr=False)
    metadata: dict[str, str]
    numbers: dict[str, bool | int | float]


def describe(path: FilePath, *, format: str | None = None) -> Description:
    """Read a file's format, shapes, tables, words and metadata."""
    with naming("load", path):
        source, found = formats.read(map_file(path), format)
    order, arrays = list(found.arrays), as_params(found)
    shapes = {name: arrays[name].shape for name in order}
    return Description(source.name, shapes, found.tables, found.words, found.metadata, found.numbers)


def as_params(contents: Contents, place: Place = lambda name, array, sharding: array) -> Params:
    """Move the arrays out of `contents`, one at a time so that only one is ever held twice."""
    arrays = {name: place(name, contents.arrays.pop(name), None) for name in list(contents.arrays)}
    for name, impl in contents.key_impls.items():
        with contextlib.suppress(TypeError, ValueError):  # Only `like` can supply a generator that JAX lacks.
            arrays[name] = jax.random.wrap_key_data(arrays[name], impl=impl)
    return Params(arrays)


def _read(
    path: FilePath, format: str | None, mmap: bool, progress: bool = False
) -> tuple[Data, formats.Format, Contents]:
    data = map_file(path)
    if mmap:
        stop_reading_ahead(data)
    source, contents = formats.read(data, format, progress)
    if mmap and not source.mappable:
        raise FormatError(f"{source.name} files cannot be mapped. Convert it to safetensors, or drop mmap=True")
    return data, source, contents


def _restored(like: PyTree, contents: Contents, place: Place, nameless: bool) -> PyTree:
    nodes, structure = leaves.flatten(like)
    expected = matching.expected_leaves(nodes)
    if len(expected) == len(contents.arrays) == 1 and (nameless or "" in expected):
        contents = contents.renamed(dict(zip(contents.arrays, expected)).get)
    arrays = matching.fitted(contents, expected)
    contents.arrays.clear()

    def restore(path: str, node: Any) -> Any:
        if leaves.is_packed_arrays(node):
            parts, layout = paths.flatten(matching.described(node))
            parts = {name: restore(paths.join(path, name), part) for name, part in parts.items()}
            packed = close_packed(paths.unflatten(layout, parts))
            return jax.tree.map(lambda new, old: jax.device_put(new, placing.sharding_of(old)), packed, node)
        if path not in arrays:
            return contents.numbers.get(path, node) if leaves.is_number(node) else node
        return _placed_like(path, arrays.pop(path), node, place)

    return paths.unflatten(structure, {path: restore(path, node) for path, node in nodes.items()})


def _placed_like(path: str, array: np.ndarray, like: Any, place: Place) -> Any:
    if isinstance(like, np.generic):
        return array[()]
    sharding = placing.sharding_of(like)
    if paths.is_array(like) and leaves.is_key(like):
        keys = jax.random.wrap_key_data(placing.copied(array, None), dtype=like.dtype)
        return keys if sharding is None else jax.device_put(keys, sharding)
    return place(path, array, sharding)
