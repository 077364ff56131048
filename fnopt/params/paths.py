"""The path of every leaf in a pytree, and patterns over those paths."""

import abc
import difflib
import fnmatch
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey
from jax.typing import DTypeLike

from fnopt.params.objects import hides_arrays

PyTree = Any
PyTreeDef = Any  # Type checkers do not accept `jax.tree_util.PyTreeDef` as a type.
AnyArray = jax.Array | np.ndarray
Arrays = dict[str, Any]
Pattern = str | Sequence[str]


class SparseArray(abc.ABC):
    """A pytree that stands for one array, and so has one path."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The type of its entries."""

    @abc.abstractmethod
    def entries(self) -> jax.Array:
        """Every nonzero entry once, among zeros, in at least float32."""

    @abc.abstractmethod
    def to_dense(self) -> jax.Array:
        """The array that it stands for."""


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array, a tracer or a `ShapeDtypeStruct`. Any other leaf is static."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_deleted(leaf: object) -> bool:
    """Whether a leaf is an array that was donated or deleted."""
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted()


def is_sparse(leaf: object) -> bool:
    return isinstance(leaf, SparseArray)


def is_key(leaf: Any) -> bool:
    """Whether a leaf is an array of typed random keys."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_trainable(leaf: Any) -> bool:
    """Whether a leaf is a floating-point array. Integer arrays and PRNG keys are never updated."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that `dtype` is upcast to for arithmetic: at least float32."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return np.dtype(np.float32) if dtype.itemsize < 4 else np.dtype(dtype)


def join(*parts: str) -> str:
    """Join the parts of a path, leaving out empty ones."""
    return "/".join(part for part in parts if part)


def _loaded_class(module: str, name: str) -> tuple[Any, ...]:
    """A class of an optional package. If the package is not imported, no instance can exist."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def linen_box() -> tuple[Any, ...]:
    """The base class of `nn.Partitioned`, if Flax is imported."""
    return _loaded_class("flax.core.meta", "AxisMetadata")


def _key_name(key: Any) -> str:
    if isinstance(key, GetAttrKey):
        return key.name
    if isinstance(key, SequenceKey):
        return str(key.idx)
    return str(key.key if isinstance(key, DictKey) else getattr(key, "key", key))


def flatten(tree: PyTree, stop: Callable[[Any], bool] = is_sparse) -> tuple[dict[str, Any], PyTreeDef]:
    """Every leaf by its path, in the tree's order, and the structure that `unflatten` needs.

    Nodes for which `stop` holds count as leaves. Flax's wrappers, such as `nnx.Param`, add nothing to a path. A
    subclass of `dict` that JAX takes for a leaf is refused, since its items would be passed over.

    >>> flatten({"encoder": [1, {"w": 2}]})[0]
    {'encoder/0': 1, 'encoder/1/w': 2}
    """
    boxes = _loaded_class("flax.nnx", "Variable") + linen_box()
    modules = _loaded_class("flax.nnx", "Module")
    found: dict[str, Any] = {}

    def visit(node: PyTree, prefix: list[str]) -> None:
        in_box = isinstance(node, boxes) and not isinstance(node, tuple)  # A `State` may pose as one.

        def is_leaf(child: object) -> bool:
            return stop(child) or isinstance(child, modules) or (child is not node and isinstance(child, boxes))

        for keys, leaf in jax.tree_util.tree_leaves_with_path(node, is_leaf=is_leaf):
            parts = prefix + [_key_name(key) for key in (keys[1:] if in_box else keys)]
            path = "/".join(parts)
            if isinstance(leaf, modules):
                raise TypeError(_live_module_message(path, leaf))
            if isinstance(leaf, dict) and not stop(leaf):
                raise not_a_pytree(_leaf_name(path), leaf)
            if isinstance(leaf, boxes) and leaf is not node:
                visit(leaf, parts)
            elif path in found:
                raise ValueError(f"Two leaves have the path {path!r}. Rename one of their keys.")
            else:
                found[path] = leaf

    visit(tree, [])
    leaves = dict(found)
    found.clear()  # `visit` refers to itself, so it would keep the arrays alive until the next garbage collection.
    return leaves, jax.tree.structure(tree, is_leaf=stop)


def unflatten(structure: PyTreeDef, leaves: Mapping[str, Any]) -> PyTree:
    """The inverse of `flatten`. `leaves` must keep the order that `flatten` gave."""
    return jax.tree.unflatten(structure, list(leaves.values()))


def arrays(tree: PyTree) -> dict[str, Any]:
    """The array leaves by path, sparse ones included."""
    return {path: leaf for path, leaf in flatten(tree)[0].items() if is_array(leaf) or is_sparse(leaf)}


def refuse_hidden_arrays(params: PyTree) -> None:
    """Raise for arrays that could not be trained because they lie in an object that is not a pytree."""
    for path, leaf in flatten(params)[0].items():
        if not (is_array(leaf) or is_sparse(leaf)) and hides_arrays(leaf):
            raise not_a_pytree(_leaf_name(path), leaf)


def not_a_pytree(where: str, leaf: object) -> TypeError:
    """The error for a leaf that should have been a container."""
    name = type(leaf).__name__
    if isinstance(leaf, dict):
        return TypeError(
            f"{where} is a {name}, a subclass of dict that is not a pytree, so JAX cannot see its items. Convert it "
            "with dict(...), or register the class with jax.tree_util.register_pytree_with_keys."
        )
    cure = "use jax.tree_util.Partial" if callable(leaf) else "hold them in a dict or a NamedTuple"
    return TypeError(
        f"{where} is a {name} that holds arrays but is not a pytree, so they can be neither traced nor trained. "
        f"Register the class that holds them, as with jax.tree_util.register_dataclass, or {cure}. If they are "
        "constants, let the loss close over them."
    )


def _leaf_name(path: str) -> str:
    return f"The leaf {path!r}" if path else "The tree"


def _live_module_message(path: str, module: Any) -> str:
    return (
        f"Found a live NNX module ({type(module).__name__}) at {repr(path) if path else 'the root'}. "
        "Trained whole, it would repeat its dropout mask and decay its batch statistics. Train it with "
        "fnopt.interop.NNXOptimizer. Or split it with `graphdef, params, rest = nnx.split(model, nnx.Param, ...)`, "
        "pass `params`, and call `nnx.merge(graphdef, params, rest, copy=True)` inside the loss. Other calls take "
        "`nnx.state(model)`, and `nnx.update` puts their result back."
    )


def nearest(name: str, paths: Iterable[str], limit: int = 5) -> str:
    """The paths most like `name`, as text for an error message."""
    close = difflib.get_close_matches(name.replace("*", ""), list(paths), n=limit, cutoff=0)
    return ", ".join(map(repr, close)) or "(none)"


def listing(paths: Iterable[str], limit: int = 8) -> str:
    """Some paths as text for an error message."""
    paths = list(paths)
    more = f" and {len(paths) - limit} more" if len(paths) > limit else ""
    return ", ".join(map(repr, paths[:limit])) + more


def globs(pattern: Pattern | None) -> tuple[str, ...]:
    """A pattern as a tuple of globs."""
    found = () if pattern is None else (pattern,) if isinstance(pattern, str) else pattern
    if not isinstance(found, list | tuple | set | frozenset) or not all(isinstance(g, str) for g in found):
        raise TypeError(f"A pattern is a glob such as '*embedding', or a list of them, but got {pattern!r}.")
    return tuple(found)


def match(pattern: Pattern | None, paths: Iterable[str]) -> list[str]:
    """The paths that a pattern matches, in their order. A glob that matches nothing raises.

    >>> match("*/w", ["a/b/w", "a/bias"])
    ['a/b/w']
    """
    paths = list(paths)
    matched: set[str] = set()
    for glob in globs(pattern):
        hits = [path for path in paths if path == glob or fnmatch.fnmatchcase(path, glob)]
        if not hits:
            raise ValueError(
                f"The pattern {glob!r} matches no path. The nearest paths are {nearest(glob, paths)}. "
                "A pattern must match the whole path; '*' stands for any text, '/' included."
            )
        matched.update(hits)
    return [path for path in paths if path in matched]
