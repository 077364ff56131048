"""Placing a tree's arrays on a mesh of devices, by path."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from fnopt.params import paths
from fnopt.params.paths import Pattern, PyTree


def shard(params: PyTree, mesh: Mesh, specs: Mapping[Pattern, PartitionSpec]) -> PyTree:
    """Place each array on `mesh` by the first pattern that matches its path, and replicate the others.

    With several processes, each must call this with the same values; it copies only its own shards to
    its devices. A `jax.ShapeDtypeStruct` gains the sharding, which makes a target for restoring.

    >>> mesh = jax.make_mesh((2,), ("rows",))
    >>> params = shard({"table": jax.numpy.ones((6, 4))}, mesh, {"table": jax.P("rows")})
    >>> [part.data.shape for part in params["table"].addressable_shards]
    [(3, 4), (3, 4)]
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must come from jax.make_mesh, but it is a {type(mesh).__name__}.")
    if not isinstance(specs, Mapping):
        raise TypeError(f"`specs` maps patterns to specs, as in {{'*table': P('rows')}}, but got {specs!r}.")
    leaves, structure = paths.flatten(params)
    arrays = {path: leaf for path, leaf in leaves.items() if paths.is_array(leaf)}
    if on_host := [path for path, array in arrays.items() if is_on_host(array)]:
        raise ValueError(
            f"{on_host[0]!r} lies in host memory, which serves one device. Shard it instead of offloading it."
        )
    chosen: dict[str, PartitionSpec] = {}
    for pattern, spec in specs.items():
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"The pattern {pattern!r} needs a PartitionSpec such as P('rows'), not {spec!r}.")
        chosen = dict.fromkeys(paths.match(pattern, arrays), spec) | chosen
    for path, spec in chosen.items():
        check_spec(path, arrays[path].shape, mesh, spec)

    def placed(path: str, leaf: PyTree) -> PyTree:
        sharding = NamedSharding(mesh, chosen.get(path, PartitionSpec()))
        return jax.tree.map(lambda part: place(part, sharding) if paths.is_array(part) else part, leaf)

    return paths.unflatten(structure, {path: placed(path, leaf) for path, leaf in leaves.items()})


def check_spec(path: str, shape: tuple[int, ...], mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> None:
    """Raise unless `spec` divides an array of `shape` evenly over `mesh`."""
    axes = [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    if len(axes) > len(shape):
        raise ValueError(
            f"{path!r} has shape {shape}, too few axes for {spec}. Use a narrower pattern, or put one "
            "that gives it P() first."
        )
    names = [name for group in axes for name in group]
    if len(set(names)) < len(names) or not set(names) <= set(mesh.shape):
        raise ValueError(
            f"{path!r} cannot be placed by {spec}: the mesh has the axes {paths.listing(mesh.shape)}, "
            "and a spec may name each once."
        )
    for axis, (length, group) in enumerate(zip(shape, axes)):
        shards = math.prod(mesh.shape[name] for name in group)
        if length % shards:
            unit = "rows" if axis == 0 else f"entries along axis {axis}"
            raise ValueError(
                f"{path!r} has {length} {unit}, which {spec} cannot split into {shards} equal shards. "
                f"Pad it to {length + -length % shards} {unit}."
            )


def place(array: Any, sharding: Any) -> Any:
    """`array` with `sharding`. If it has to move it is copied, so donating the result spares the original."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    if isinstance(array, Tracer):
        # Under Auto axes a traced `device_put` does not constrain anything.
        constrain = jax.device_put if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
        return constrain(array, sharding)
    if isinstance(array, jax.Array):
        if array.sharding == sharding:
            return array
        if array.sharding.shard_shape(array.shape) == sharding.shard_shape(array.shape):
            array = array.copy()  # Shards that stay on their device are shared, despite `may_alias`.
    if sharding.is_fully_addressable or (isinstance(array, jax.Array) and not array.is_fully_addressable):
        return jax.device_put(array, sharding, may_alias=False)
    # Here `device_put` would gather every process's copy of the whole array, to compare them.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index].copy())


def is_on_host(leaf: object) -> bool:
    """Whether a leaf is an array in pinned host memory, or the shape of one."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return getattr(leaf.sharding, "memory_kind", None) == "pinned_host"
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def multi_device_sharding(array: object) -> Sharding | None:
    """The sharding of a concrete array that lies on several devices, and None for anything else."""
    if isinstance(array, Tracer) or not isinstance(array, jax.Array):
        return None
    return array.sharding if array.sharding.num_devices > 1 else None


def place_like(array: Any, like: object) -> Any:
    """`array` on the devices of `like`, which has the same shape, if that is a concrete JAX array."""
    if isinstance(like, Tracer) or isinstance(array, Tracer) or not isinstance(like, jax.Array):
        return array
    committed = like.committed or (isinstance(array, jax.Array) and array.committed)
    return place(array, like.sharding) if committed else array
