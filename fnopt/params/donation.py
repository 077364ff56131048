"""Preparing arguments for buffer donation. XLA refuses a call in which a donated buffer appears twice."""

from typing import Any

import jax
import jax.core

from fnopt.params import dicts, objects
from fnopt.params.paths import PyTree, is_array


def unshared(donated: PyTree, kept: PyTree) -> PyTree:
    """`donated`, with a copy of each array that aliases an earlier one, or an array that is not donated."""
    leaves, structure = dicts.flatten(donated)
    others = [*jax.tree.leaves(kept), *(leaf for leaf in leaves if not is_array(leaf))]
    seen = {_address(array) for leaf in others for array in ([leaf] if is_array(leaf) else objects.arrays_in(leaf))}

    def copy_if_aliased(leaf: Any) -> Any:
        if (address := _address(leaf)) and address in seen:
            return leaf.copy()
        seen.add(address)
        return leaf

    new = list(map(copy_if_aliased, leaves))
    return donated if all(a is b for a, b in zip(new, leaves)) else structure.unflatten(new)


def _address(leaf: object) -> int | None:
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer) or leaf.is_deleted():
        return None
    return (leaf if leaf.sharding.num_devices == 1 else leaf.addressable_data(0)).unsafe_buffer_pointer()
