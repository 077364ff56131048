"""The leaves of a tree as a file names them: a `Packed` by its arrays' paths, `Rows` by its parts."""

from typing import Any

import jax
import jax.numpy as jnp

from fnopt.params import paths
from fnopt.params.packed import is_packed
from fnopt.params.paths import PyTree


def flatten(tree: PyTree) -> tuple[dict[str, Any], Any]:
    """Every leaf by its path. A `Packed` of parameters stays whole, for the caller to open."""
    return paths.flatten(tree, stop=is_packed_arrays)


def is_packed_arrays(node: Any) -> bool:
    """Whether a node is a `Packed` with flat buffers, and not, say, a stack of them from `vmap`."""
    return is_packed(node) and all(paths.is_array(x) and x.ndim == 1 for x in node.buffers.values())


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_impl(keys: jax.Array) -> str:
    """The name of the keys' generator. For one that JAX did not define, only the `repr` has it."""
    return repr(jax.random.key_impl(keys)).removeprefix("PRNGSpec(").strip("')")


def is_number(leaf: Any) -> bool:
    """Whether a leaf is a Python number, such as a step count. These are saved beside the arrays."""
    return type(leaf) in (bool, int, float)
