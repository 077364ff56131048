"""What rows need to know about device meshes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from fnopt import compat

ShardAxes = tuple[str, ...] | None
"""The mesh axes that split a table's rows, with none for a replicated one. None if that is not all, or not known."""

_known = contextvars.ContextVar[dict[int, PartitionSpec] | None]("known", default=None)


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh that a tree's arrays lie on, if any. Inside `jit` only its shape is known."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not (mesh := jax.typeof(leaf).sharding.mesh).empty:
            return mesh
    return None


@contextlib.contextmanager
def knowing(placed: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Make the shardings of some tracers known to `shard_axes`. Under Auto axes a tracer's type does not have it."""
    token = _known.set({id(x): sharding.spec for x, sharding in placed if isinstance(sharding, NamedSharding)})
    try:
        yield
    finally:
        _known.reset(token)


def is_outermost() -> bool:
    """Whether the step being traced was called with arrays, so that nothing can differentiate it."""
    return _known.get() is not None


def spec_of(table: jax.Array) -> PartitionSpec | None:
    """How a table is sharded, if it lies on a mesh and that is known."""
    mesh = mesh_of(table)
    if mesh is None or mesh.manual_axes:
        return None
    return (_known.get() or {}).get(id(table)) if mesh.auto_axes else jax.typeof(table).sharding.spec


def shard_axes(table: jax.Array) -> ShardAxes:
    mesh, spec = mesh_of(table), spec_of(table)
    if mesh is None or spec is None:
        return None
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in (*spec, None))
    rows, *others = (tuple(name for name in names if name and mesh.shape[name] > 1) for names in entries)
    return None if any(others) else rows


def replicate(array: jax.Array, mesh: AbstractMesh | None = None) -> jax.Array:
    """Give every device all of a batch-sized array, so that no table-sized one has to travel."""
    mesh = mesh or mesh_of(array)
    array = untyped(array, mesh)
    if mesh is None or not mesh.auto_axes or not isinstance(array, jax.core.Tracer):
        return array
    # Left to itself the constraint would spread back through the model, and every device would compute all of it.
    return jax.lax.with_sharding_constraint(compat.propagation_barrier(array), NamedSharding(mesh, PartitionSpec()))


def by_example(array: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """Share a batch out among all devices, whatever made it."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.auto_axes))
    return jax.lax.with_sharding_constraint(compat.propagation_barrier(array), sharding)


def untyped(array: jax.Array, mesh: AbstractMesh | None = None) -> jax.Array:
    """The array with no sharding in its type, so that any operation takes it. Only explicit axes put one there."""
    mesh = mesh or mesh_of(array)
    if mesh is not None and not isinstance(array, jax.core.Tracer):
        placed = array.sharding
        whole = NamedSharding(placed.mesh, PartitionSpec()) if isinstance(placed, NamedSharding) else placed
        return jax.device_put(array, whole)
    return retype(array, mesh) if mesh and mesh.explicit_axes else array


def retype(array: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """The array, replicated, on a mesh with the same devices and other axis types."""
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))


def typed_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """Give `array` the sharding of `model`, where explicit axes make that a part of its type."""
    sharding = jax.typeof(model).sharding
    return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes else array


def automatic(function: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """Let the partitioner handle explicit axes too, for a function whose results are laid out as `like`.

    Under explicit axes JAX refuses to sort or scatter without being told every intermediate sharding.
    """
    mesh = mesh_of(like)
    if mesh is None or not mesh.explicit_axes:
        return function
    return on_auto_axes(function, mesh, jax.tree.map(lambda array: jax.typeof(array).sharding.spec, like))


def on_auto_axes(function: Callable[..., Any], mesh: AbstractMesh, specs: Any) -> Callable[..., Any]:
    def wrapped(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)

    return wrapped


def zeros_of(model: jax.ShapeDtypeStruct) -> jax.Array:
    """Zeros of exactly this type. Inside `shard_map`, `zeros_like` forgets that a key varies between devices."""
    zeros = jnp.zeros_like(model)
    lost = model.manual_axis_type and model.manual_axis_type.varying - jax.typeof(zeros).manual_axis_type.varying
    return jax.lax.pcast(zeros, tuple(lost), to="varying") if lost else zeros


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]` under any sharding, laid out as the ids are. Filler reads some row, which the caller discards."""
    mesh = mesh_of((table, ids))
    sharding = (
        NamedSharding(mesh, PartitionSpec(*jax.typeof(ids).sharding.spec)) if mesh and mesh.explicit_axes else None
    )
    return table.at[ids].get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)
