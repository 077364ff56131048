"""`save`: any pytree to a file."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from fnopt import jax_internals
from fnopt.formats import vectors
from fnopt.formats.compression import inner_suffix
from fnopt.formats.contents import Contents, FormatError, Unreadable, to_float32, to_host
from fnopt.formats.files import FilePath, naming
from fnopt.io import leaves, origins, registry, vocabularies
from fnopt.params import donation, paths
from fnopt.params.paths import AnyArray, Pattern, PyTree
from fnopt.params.tree import Params
from fnopt.params.vocabulary import Vocabulary
from fnopt.toolkits.formats import dynet

_SHOWN = 20


def save(
    path: FilePath,
    tree: PyTree,
    format: str | None = None,
    tables: Pattern | None = None,
    *,
    words: Iterable[str] | Vocabulary | None = None,
    metadata: Mapping[str, str] | None = None,
    like: FilePath | None = None,
    sync: bool = True,
    progress: bool = False,
) -> None:
    """Write a pytree's arrays, numbers, strings and vocabularies to a file, each under its path.

    The file keeps every leaf exactly, other than functions, classes and dtypes, or nothing is written. It is
    replaced in one step, so a kill, a full disk or a loss of power leaves the previous one whole.

    Args:
        path: The file. Its suffix chooses the format, and any unknown suffix means safetensors. A further
            `.gz`, `.bz2` or `.xz` compresses it.
        tree: Parameters, optimizer state or any other pytree. For word2vec and GloVe it may also be a
            mapping from word to vector.
        format: `safetensors`, `dynet`, `marian`, `npz`, `cslm`, `word2vec`, `word2vec-binary` or `glove`.
        tables: A pattern for the lookup tables. DyNet marks them as such. CSLM, word2vec and GloVe hold
            nothing else, so there it chooses what is written.
        words: The word for each row of the one table, or its `Vocabulary`.
        metadata: Text to keep with the arrays, such as Marian's `special:model.yml`.
        like: A file with the same paths and shapes, whose order, tables, words and texts to keep. `Params` straight
            from `load` need none, and nor does saving over another tool's file that has the same arrays.
        sync: Wait until the disk has the file before it takes its name. Turn this off only for scratch files.
        progress: Show a bar if writing takes more than a second.

    Raises:
        FormatError: The format cannot hold some of the tree.

    >>> import tempfile, fnopt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fnopt.save(f"{folder}/run.safetensors", {"layer": {"w": np.ones(2, np.float32)}})
    ...     fnopt.load(f"{folder}/run.safetensors")["layer/w"].tolist()
    [1.0, 1.0]
    """
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise TypeError(f"save takes the file's name and then the tree, but got a {type(path).__name__} first.")
    with donation.pinned(tree) as tree, naming("save", path):
        target = registry.for_saving(path, format, has_words=words is not None)
        if target.only_tables and "words" in target.holds and words is None and _is_word_mapping(tree):
            words, tree = list(tree), {vectors.PATH: _stacked(tree)}
        contents = contents_of(tree, tables)
        origin = origins.find(path, format, tree, contents, like, has_words=words is not None)
        if origin and format is None:
            source, has_words = registry.named(origin.format), words is not None or bool(origin.contents.words)
            keeps_format = origin.suffix == inner_suffix(path) and (words is None or "words" in source.holds)
            target = source if keeps_format else registry.for_saving(path, None, has_words)
        contents = annotated(tree, contents, origin, target, tables_chosen=tables is not None)
        if metadata is not None:
            contents.metadata = _checked_metadata(metadata, target)
        if words is not None:
            contents = with_words(contents, words, target)
        refuse(losses(contents, target, tables_chosen=bool(tables)))
        if origin and isinstance(tree, Params) and like is None:  # They have no place for numbers and strings.
            source, taken = origin.contents, contents.arrays.keys()
            contents.scalars = {name: x for name, x in source.scalars.items() if name not in taken} | contents.scalars
            contents.static = source.static
        registry.write(path, target, contents, progress, sync)


def annotated(
    tree: PyTree, contents: Contents, origin: origins.Origin | None, target: registry.Format, tables_chosen: bool
) -> Contents:
    """A tree's contents with what their origin said of them, and in the order that DyNet loads by.

    That is the order of a flat dict, or the origin's if JAX may have sorted the dict. Otherwise `_2` precedes `_10`.
    """
    if origin:
        contents = origins.with_annotations(contents, origin, target, tables_chosen)
    if target.name != "dynet":
        return contents
    is_flat = isinstance(tree, dict) and set(tree) == set(contents.arrays)
    if origin and not (is_flat and list(tree) != sorted(tree)):
        return contents
    if isinstance(tree, Params) and not tables_chosen and any(x.ndim > 1 for x in contents.arrays.values()):
        raise FormatError(
            "DyNet needs to know which arrays are lookup tables. Pass the model that they came from as `like`, "
            "or name them with `tables`, which may be []"
        )
    order = tree if is_flat else dynet.creation_order(contents.arrays)
    return dataclasses.replace(contents, arrays={path: contents.arrays[path] for path in order})


def losses(contents: Contents, target: registry.Format, tables_chosen: bool) -> list[str]:
    """The values that a file would not keep, each with its cure. Choosing tables for a file of tables is no loss."""
    found = []
    if not (target.only_tables and tables_chosen):
        for path, entry in list(contents.unreadable.items())[:_SHOWN]:
            found.append(f"{path!r} holds {entry.holds}")
        if contents.scalars and "scalars" not in target.holds:
            found.append(
                f"{target.name} files hold no Python numbers or strings, such as "
                f"{paths.listing(contents.scalars, _SHOWN)} (leave them out, or save as safetensors)"
            )
        if left := contents.arrays.keys() - target.written(contents).keys():
            found.append(f"{target.name} files have no place for {paths.listing(sorted(left))} (choose with `tables`)")
    if rounded := target.rounded_paths(contents):
        found.append(
            f"{target.name} files would round {paths.listing(rounded, _SHOWN)} to float32 (cast them first, or save "
            "as safetensors)"
        )
    return found


def refuse(lost: list[str]) -> None:
    if lost:
        raise FormatError(f"the file would not keep everything: {'; '.join(lost)}")


def contents_of(tree: PyTree, tables: Pattern | None) -> Contents:
    """A tree's arrays, numbers and strings. Its other leaves, unless they are code, are listed as unreadable."""
    contents = Contents({}, static=leaves.static_fields(tree))
    nodes, structure = leaves.flatten(tree)
    leaves.refuse_hidden(tree, structure, (Vocabulary, jax.Array, np.ndarray))
    for path, leaf in nodes.items():
        if leaves.is_packed_arrays(leaf):
            on_host = jax.tree.map(lambda buffer, path=path: _readable(path, buffer), leaf)
            on_host = jax.tree.map(lambda x: x if paths.is_key(x) else to_host(x), on_host)
            for name in on_host:
                _add_array(contents, paths.join(path, name), on_host[name])
        elif isinstance(leaf, Vocabulary):
            vocabularies.add(contents, path, leaf)
        elif paths.is_array(leaf):
            _add_array(contents, path, _readable(path, leaf))
        elif leaves.is_number(leaf) or (leaves.is_scalar(leaf) and leaf is not tree):
            contents.scalars[path] = leaf
        elif (hasattr(leaf, "__array__") and not leaves.is_code(leaf)) or (not path and leaf is tree):
            raise FormatError(
                f"{repr(path) if path else 'the tree'} is a {type(leaf).__name__}, not a pytree of JAX or "
                "NumPy arrays. Convert it first"
            )
        elif not leaves.is_code(leaf):
            contents.unreadable[path] = Unreadable(
                f"a {type(leaf).__name__} (use dicts, lists, arrays, numbers and strings, or register the class as a "
                "pytree, as with jax.tree_util.register_dataclass)"
            )
    contents.tables = paths.match(tables, contents.arrays)
    return contents


def with_words(contents: Contents, words: Iterable[str] | Vocabulary, target: registry.Format) -> Contents:
    if "words" not in target.holds:
        raise FormatError(f"{target.name} files cannot hold words. Use word2vec, glove or safetensors")
    if isinstance(words, str | bytes | set | frozenset):
        raise FormatError(f"`words` lists the word of each row in order, but is a {type(words).__name__}")
    if isinstance(words, Mapping):
        if sorted(words.values()) != list(range(len(words))):
            raise FormatError("`words` is a mapping, but not from each word to a row of its own")
        words = sorted(words, key=words.__getitem__)
    path, table = contents.one_table()
    spelled = [str(word) for word in words]
    if isinstance(words, Vocabulary):
        vocabularies.check_table(words, table, path)
        if not spelled:
            raise FormatError("the vocabulary has no keys yet, so no row has a word")
    elif len(spelled) != len(table):
        raise FormatError(f"there are {len(spelled):,} words for the {len(table):,} rows of {path!r}")
    return dataclasses.replace(contents, words=spelled)


def _add_array(contents: Contents, path: str, array: Any) -> None:
    if paths.is_key(array):
        contents.key_impls[path] = jax_internals.key_impl_name(array)
        array = jax.random.key_data(array)
    contents.add(path, array)


def _readable(path: str, array: AnyArray | jax.ShapeDtypeStruct) -> AnyArray:
    if np.ma.is_masked(array):
        raise FormatError(f"{path!r} is a masked array, and no file holds its mask. Save its data and mask apart")
    if isinstance(array, Tracer | jax.ShapeDtypeStruct):
        raise FormatError(f"{path!r} has a shape but no values. Save real arrays, outside jax.jit")
    if paths.is_deleted(array):
        raise FormatError(f"{path!r} was donated to a step or deleted. Save what the step returned")
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        raise FormatError(
            f"{path!r} is sharded over several processes, so this one cannot address all of it. "
            "Use Orbax (orbax.checkpoint), with which each process writes its own shards"
        )
    return array


def _checked_metadata(metadata: Mapping[str, str], target: registry.Format) -> dict[str, str]:
    for name, value in metadata.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise FormatError(f"`metadata` maps names to text, but has {name!r}: {value!r:.40}")
        if not target.keeps_metadata(name):
            raise FormatError(f"{target.name} files cannot hold the metadata {name!r}. Leave it out")
    return dict(metadata)


def _is_word_mapping(tree: PyTree) -> bool:
    def is_vector(value: Any) -> bool:
        return value.ndim == 1 if paths.is_array(value) else isinstance(value, list) and np.ndim(value) == 1

    return isinstance(tree, Mapping) and len(tree) > 0 and all(map(is_vector, tree.values()))


def _stacked(by_word: Mapping[str, Any]) -> np.ndarray:
    if len(widths := {len(vector) for vector in by_word.values()}) > 1:
        raise FormatError(f"the vectors must have one length, but have the lengths {sorted(widths)}")
    table = np.stack([np.asarray(vector) for vector in by_word.values()])
    only_lists = all(isinstance(vector, list) for vector in by_word.values())  # Python has no float32.
    return to_float32(table, "a vector") if only_lists and table.dtype.kind == "f" else table
