"""Choosing leaves by other means than a pattern: a predicate, or one of Optax's masks."""

from collections.abc import Callable, Iterable, Mapping

import jax
import jax.core
import numpy as np

from fnopt.optim.stage import Mask
from fnopt.params import paths
from fnopt.params.packed import Packed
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


def masked_out(mask: Mask, params: PyTree, scope: Iterable[str], packed: set[str], owner: str) -> set[str]:
    """The paths in `scope` that are False in a mask: a tree of flags, a prefix of one, or a function that makes one."""
    if callable(mask) and jax.tree_util.all_leaves([mask]):  # An Equinox model full of flags is callable too.
        if buffers := sorted(packed.intersection(scope)):
            raise ValueError(
                f"The mask of {owner} would see the packed buffer {buffers[0]!r} as one vector. Pack only arrays that "
                "are treated alike, and give each buffer its rule with by_path."
            )
        mask = mask(params)
    flags = paths.flatten(mask)[0]
    known = {prefix for path in paths.flatten(params)[0] for prefix in _prefixes(path)}
    advice = "Give it the structure of the parameters, as `jax.tree.map(lambda x: x.ndim > 1, params)` has."
    if unknown := [path for path in flags if path not in known]:
        raise ValueError(f"The mask of {owner} has {paths.listing(unknown)}, which is no parameter. {advice}")

    def is_kept(path: str) -> bool:
        if (prefix := next((prefix for prefix in _prefixes(path) if prefix in flags), None)) is None:
            raise ValueError(f"The mask of {owner} has no flag for {path!r}. {advice}")
        return _flag(flags[prefix], f"The mask of {owner}", path)

    return {path for path in scope if not is_kept(path)}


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
