"""The little that row gradients need to know about device meshes."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh that a tree's arrays lie on, if any. Inside `jit` only its shape is known."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not (mesh := jax.typeof(leaf).sharding.mesh).empty:
            return mesh
    return None


def replicate(array: jax.Array, mesh: AbstractMesh | None = None) -> jax.Array:
    """Give every device all of a batch-sized array, so that no table-sized one has to travel."""
    mesh = mesh or mesh_of(array)
    if mesh is None:
        return array
    if not isinstance(array, jax.core.Tracer):
        placed = array.sharding
        whole = NamedSharding(placed.mesh, PartitionSpec()) if isinstance(placed, NamedSharding) else placed
        return jax.device_put(array, whole)
    if mesh.explicit_axes:
        array = retype(array, mesh)
    if mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
    return array


def retype(array: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """The array, replicated, on a mesh with the same devices and other axis types."""
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))


def typed_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """Give `array` the sharding of `model`, where explicit axes make that a part of its type."""
    sharding = jax.typeof(model).sharding
    return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array


def zeros_of(model: jax.ShapeDtypeStruct) -> jax.Array:
    """Zeros of exactly this type. Inside `shard_map`, `zeros_like` forgets that a key varies between devices."""
    zeros = jnp.zeros_like(model)
    lost = model.manual_axis_type and model.manual_axis_type.varying - jax.typeof(zeros).manual_axis_type.varying
    return jax.lax.pcast(zeros, tuple(lost), to="varying") if lost else zeros


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]` under any sharding. Filler ids read some row, which the caller discards."""
    mesh = mesh_of((table, ids))
    whole = NamedSharding(mesh, PartitionSpec()) if mesh and mesh.explicit_axes else None
    return table.at[replicate(ids, mesh)].get(mode="clip", wrap_negative_indices=False, out_sharding=whole)
