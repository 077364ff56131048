"""Choosing leaves by other means than a pattern: a predicate, or a tree such as Optax's masks and labels."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.core
import numpy as np

from fnopt.optim.stage import Mask
from fnopt.params import paths
from fnopt.params.packed import Packed, packed_paths
from fnopt.params.paths import Arrays, Pattern, PyTree

Predicate = Callable[[str, jax.ShapeDtypeStruct], object]
Selector = tuple[str, ...] | Predicate
"""Globs, or a function of a leaf's path and of its shape and dtype."""


def selector(pattern: Pattern | Predicate) -> Selector:
    return pattern if callable(pattern) else paths.globs(pattern)


def describe(pattern: Selector) -> str:
    if callable(pattern):
        return f"<{getattr(pattern, '__name__', type(pattern).__name__).strip('<>')}>"
    return repr(pattern[0] if len(pattern) == 1 else pattern)


def satisfying(
    predicate: Predicate, leaves: Mapping[str, jax.ShapeDtypeStruct], packed_nodes: Mapping[str, Packed]
) -> list[str]:
    """The paths for which the predicate holds. A packed buffer is judged by the arrays in it."""
    members: dict[str, Arrays] = {path: {path: leaf} for path, leaf in leaves.items()}
    for prefix, packed in packed_nodes.items():
        for name, slots in packed._layout.by_buffer.items():
            members[paths.join(prefix, name)] = {paths.join(prefix, slot.path): slot for slot in slots}

    def holds(path: str) -> bool:
        answers = {
            _flag(
                predicate(member, jax.ShapeDtypeStruct(x.shape, x.dtype)),
                f"The predicate {describe(predicate)}",
                member,
            )
            for member, x in members[path].items()
        }
        if len(answers) > 1:
            raise ValueError(
                f"The predicate {describe(predicate)} holds for only some arrays in the packed buffer {path!r}. A "
                "buffer is trained as one array: pack only the subtree whose arrays are all treated alike."
            )
        return any(answers)

    if not (found := list(filter(holds, leaves))):
        raise ValueError(
            f"The predicate {describe(predicate)} holds for none of {paths.listing(leaves)}. It is called as "
            "`predicate(path, leaf)`, and the leaf has a shape and a dtype."
        )
    return found


def for_each_leaf(
    tree: PyTree, params: PyTree, scope: Collection[str], what: str, is_leaf: Callable[[Any], bool] = lambda x: False
) -> dict[str, Any]:
    """What a tree gives each path in `scope`. As in Optax it may be a prefix of `params`, or a function of them."""
    if callable(tree) and jax.tree_util.all_leaves([tree]):  # An Equinox model full of flags is callable too.
        if buffers := sorted(packed_paths(params).intersection(scope)):
            raise ValueError(
                f"{what} would see the packed buffer {buffers[0]!r} as one vector. Pack only arrays that "
                "are treated alike, and give each buffer its rule with by_path and a pattern."
            )
        tree = tree(params)
    given = paths.flatten(tree, is_leaf)[0]
    known = {prefix for path in paths.flatten(params)[0] for prefix in _prefixes(path)}
    advice = "Give it the structure of the parameters, as `jax.tree.map(lambda x: x.ndim > 1, params)` has."
    if unknown := [path for path, value in given.items() if path not in known and value is not None]:
        raise ValueError(f"{what} has {paths.listing(unknown)}, which is no parameter. {advice}")

    def value_for(path: str) -> Any:
        if (prefix := next((prefix for prefix in _prefixes(path) if prefix in given), None)) is None:
            raise ValueError(f"{what} has no entry for {path!r}. {advice}")
        return given[prefix]

    return {path: value_for(path) for path in scope}


def masked_out(mask: Mask, params: PyTree, scope: Collection[str], owner: str) -> list[str]:
    """The paths in `scope` that are False in a mask."""
    what = f"The mask of {owner}"
    return [path for path, flag in for_each_leaf(mask, params, scope, what).items() if not _flag(flag, what, path)]


def _prefixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _flag(value: PyTree, source: str, path: str) -> bool:
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or np.asarray(value).dtype.kind not in "biu":
        raise TypeError(
            f"{source} must give True or False for {path!r}, but gave {type(value).__name__}. It chooses whole "
            "leaves, by their path, shape or dtype; to keep rows fixed, use freeze(..., rows=)."
        )
    return bool(value)
