"""The leaves of a tree as a file names them: a `Packed` by its arrays' paths, `Rows` by its parts."""

import dataclasses
import functools
import gc
import types
from typing import Any

import jax
import numpy as np

from fnopt.formats.contents import FormatError
from fnopt.params import paths
from fnopt.params.packed import is_packed
from fnopt.params.paths import PyTree, PyTreeDef


def flatten(tree: PyTree) -> tuple[dict[str, Any], PyTreeDef]:
    """Every leaf by its path. A `Packed` of parameters stays whole, for the caller to open."""
    return paths.flatten(tree, stop=is_packed_arrays)


def is_packed_arrays(node: Any) -> bool:
    """Whether a node is a `Packed` with flat buffers, and not, say, a stack of them from `vmap`."""
    return is_packed(node) and all(paths.is_array(x) and x.ndim == 1 for x in node.buffers.values())


def is_number(leaf: object) -> bool:
    """Whether a leaf is a Python number, such as a step count."""
    return type(leaf) in (bool, int, float)


def is_scalar(leaf: object) -> bool:
    """Whether a leaf is a Python number or string, which a checkpoint keeps beside the arrays."""
    return is_number(leaf) or type(leaf) is str


def is_code(leaf: object) -> bool:
    """Whether a leaf is a function, a class or a dtype. It belongs to the program, so no file keeps it."""
    if isinstance(leaf, functools.partial):
        return is_code(leaf.func) and not any(map(paths.is_array, jax.tree.leaves((leaf.args, leaf.keywords))))
    return isinstance(leaf, np.dtype) or (callable(leaf) and hasattr(leaf, "__name__"))


def static_fields(tree: PyTree, prefix: str = "") -> dict[str, str]:
    """The `repr` of each number, string or sequence of them that a dataclass holds as structure and not as a leaf."""
    found = {}
    for path, node in paths.flatten(tree, stop=lambda node: is_packed(node) or _is_dataclass(node))[0].items():
        if not _is_dataclass(node) or is_packed(node):
            continue
        pairs = jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda child, node=node: child is not node)
        children = {keys[0].name: child for keys, child in pairs if keys and hasattr(keys[0], "name")}
        if len(children) < len(pairs):  # It is a leaf itself, or its children are not its fields.
            continue
        for name in (field.name for field in dataclasses.fields(node)):
            if name in children:
                found |= static_fields(children[name], paths.join(prefix, path, name))
            elif _is_plain(value := getattr(node, name, None)):
                found[paths.join(prefix, path, name)] = repr(value)
    return found


def refuse_hidden(tree: PyTree, structure: PyTreeDef, kinds: tuple[type, ...]) -> None:
    """Raise if the tree's structure, such as a static field, holds one of these. A file keeps only the leaves."""
    if _reachable(gc.get_referents(structure), kinds) is None:  # Only the error needs the slower search for a path.
        return

    def hidden_in(node: Any) -> Any:
        if type(node) in (dict, list, tuple) or paths.is_array(node):
            return None
        data = jax.tree.structure(node, is_leaf=lambda child: child is not node).node_data()
        return _reachable(data[1], kinds) if data else None

    for path, node in paths.flatten(tree, stop=lambda node: is_packed(node) or hidden_in(node) is not None)[0].items():
        if not is_packed(node) and (found := hidden_in(node)) is not None:
            raise FormatError(
                f"the {type(node).__name__} at {repr(path) if path else 'the root'} has a static field that holds a "
                f"{type(found).__name__}, and files keep only leaves. Make it an ordinary field, or keep it beside "
                "the model"
            )


def _reachable(start: object, kinds: tuple[type, ...]) -> Any:
    """A value of one of these kinds that `start` refers to. Functions, optimizers and meshes may hold constants."""
    left, seen = [start], set()
    while left:
        if id(value := left.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            return value
        is_program = isinstance(value, types.ModuleType) or (callable(value) and not _is_dataclass(value))
        if not is_program and not str(type(value).__module__).startswith(("jax", "fnopt.optim", "fnopt.rules")):
            left += gc.get_referents(value)
    return None


def _is_dataclass(node: object) -> bool:
    """Flax's boxes do not count. They hold only how an array is sharded, which may well differ on loading."""
    return dataclasses.is_dataclass(type(node)) and not hasattr(node, "unbox")


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, list) else value is None or is_scalar(value)
