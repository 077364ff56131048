"""Giving rows the types that operations insist on under a mesh."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fnopt import compat


def varying_alike(arrays: Sequence[Any], *avals: Any) -> list[Any]:
    """Inside `shard_map`, make all arrays vary over each axis over which one of them, or of `avals`, does."""
    own = [compat.varying_axes(jax.typeof(array)) for array in arrays]
    wanted = frozenset().union(*own, *map(compat.varying_axes, avals))
    return [x if has == wanted else lax.pcast(x, tuple(wanted - has), to="varying") for x, has in zip(arrays, own)]


def mesh_context(aval: Any) -> contextlib.AbstractContextManager[Any]:
    """JAX 0.10 makes explicit axes automatic around some lookups, so a table and its ids may differ in their meshes."""
    mesh, current = aval.sharding.mesh, jax.sharding.get_abstract_mesh()
    is_other = not mesh.empty and not current.empty and mesh != current and not current.manual_axes
    return jax.sharding.use_abstract_mesh(mesh) if is_other else contextlib.nullcontext()


def replicated(array: Any, aval: Any) -> Any:
    """Where sharding is a part of types, the array replicated on the mesh of `aval`. Rows then always fit."""
    if not isinstance(array, jax.Array):
        return array
    own, mesh = jax.typeof(array).sharding, aval.sharding.mesh
    mesh = own.mesh if mesh.empty else mesh
    if not (mesh.explicit_axes or own.mesh.explicit_axes) or (own.mesh == mesh and not any(own.spec)):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))


def typed_as(array: jax.Array, aval: Any) -> jax.Array:
    """The array with the sharding of the value that it replaces."""
    (array,) = varying_alike([array], aval)
    return jax.sharding.reshard(array, aval.sharding) if aval.sharding.mesh.explicit_axes else array
