"""Short descriptions of leaves. They cope with tracers, donated arrays and leaves that are not arrays at all."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.params.summary import counted
from fnopt.sparse.rows import Rows

_MAX_MEASURED = 2**28  # Values. A larger array may be a mapped file, which measuring would read from the disk.


def name(text: str) -> str:
    """A user's name as it is, or quoted if it is empty or holds control characters."""
    return text if text and text.isprintable() else repr(text)


def has_shape(leaf: object) -> bool:
    """Whether a leaf stands for an array. After `jax.tree.map`, even `Rows` may hold anything."""
    return all(map(paths.is_array, parts(leaf))) if isinstance(leaf, Rows) else paths.is_array(leaf)


def parts(rows: Rows) -> list[Any]:
    """What `Rows` stores, with no computation."""
    return [leaf for _, leaf in rows.tree_flatten_with_keys()[0]]


def is_readable(leaf: object) -> bool:
    """Whether this process alone can compute with an array's values."""
    if isinstance(leaf, jax.Array):
        return not isinstance(leaf, Tracer) and not leaf.is_deleted() and leaf.is_fully_addressable
    return isinstance(leaf, np.ndarray | np.generic)


def brief(leaf: Any) -> str:
    """A leaf's type, such as `float32 of shape (3, 4)`."""
    if not paths.is_array(leaf):
        return repr(leaf) if isinstance(leaf, Rows) else reprlib.repr(leaf)
    note = " (traced)" if isinstance(leaf, Tracer) else " (donated)" if paths.is_deleted(leaf) else ""
    return f"{leaf.dtype} of shape {tuple(leaf.shape)}{note}"


def scalar(leaf: Any) -> str:
    """The value of a single number that is at hand, or else the leaf's type."""
    if not is_readable(leaf) or leaf.shape or getattr(leaf.dtype, "kind", "key") not in "iuf":
        return brief(leaf)
    return f"{leaf.item():.4g}" if leaf.dtype.kind == "f" else f"{leaf.item():,}"


def stored_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree) if paths.is_array(x))


def measurable(tree: PyTree) -> PyTree:
    """The tree with only the shapes of those arrays whose statistics would be slow or need other processes."""

    def shape_if_costly(part: paths.AnyArray) -> paths.AnyArray | jax.ShapeDtypeStruct:
        remote = isinstance(part, jax.Array) and not isinstance(part, Tracer) and not part.is_fully_addressable
        costly = remote or math.prod(part.shape) > _MAX_MEASURED
        return jax.ShapeDtypeStruct(part.shape, part.dtype) if costly else part

    return jax.tree.map(shape_if_costly, tree)


@jax.jit
def distinct_rows(rows: Rows) -> jax.Array:
    """The number of distinct ids, not counting padding."""
    ids = rows.coalesce().ids
    return ((ids >= 0) & (ids < rows.num_rows)).sum()


def placement(leaf: object) -> str:
    """How an array is sharded, if it lies on several devices."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, Tracer) or leaf.sharding.num_devices == 1:
        return ""
    if leaf.sharding.is_fully_replicated:
        return f"on each of {leaf.sharding.num_devices} devices"
    return f"shards of {leaf.sharding.shard_shape(leaf.shape)}"


def id_counts(rows: Rows) -> str:
    """How many ids point into how many rows."""
    count = counted(math.prod(rows.batch_shape) * rows.num_ids, "id") if has_shape(rows) else brief(parts(rows)[0])
    return f"{count} into {counted(rows.num_rows, 'row')}"


def stages_by_path(state: State) -> dict[str, tuple[str, ...]]:
    """The labels of the stages that apply to each path, its rule first. A state does not keep their order."""
    found: dict[str, tuple[str, ...]] = {}
    for label in sorted(state.slots, key=lambda label: ("lr_scale" not in state.stages[label], label)):
        for path in state.slots[label]:
            found[path] = (*found.get(path, ()), label)
    return dict(sorted(found.items()))


def has_state_layout(state: State) -> bool:
    """Whether a state has the dicts that `init` makes. As a prefix for `vmap` or `jit`, it need not."""
    return all(isinstance(field, Mapping) for field in state[1:])
