"""Many small arrays held in one contiguous buffer per dtype, as in Marian's parameter store."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.tree_util import DictKey

from fnopt.params import paths
from fnopt.params.casting import check_fits
from fnopt.params.displayable import Displayable
from fnopt.params.paths import AnyArray, PyTree, PyTreeDef
from fnopt.params.placement import is_on_host
from fnopt.params.serializable import FlaxSerializable


class Slot(NamedTuple):
    """Where one array lies in its buffer. `offset` and `padding` count elements."""

    path: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    padding: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """Everything about a packed tree except its arrays' values.

    Attributes:
        slots: Where each array lies, sorted by path.
        structure: The structure of the tree that was packed.
        order: The paths of all its leaves, in the tree's order.
        statics: The leaves that are not arrays, with their paths.
    """

    slots: tuple[Slot, ...]
    structure: PyTreeDef
    order: tuple[str, ...]
    statics: tuple[tuple[str, Any], ...]

    @functools.cached_property
    def by_path(self) -> dict[str, Slot]:
        return {slot.path: slot for slot in self.slots}

    @functools.cached_property
    def by_buffer(self) -> dict[str, list[Slot]]:
        names = sorted({slot.dtype.name for slot in self.slots})
        return {name: [slot for slot in self.slots if slot.dtype.name == name] for name in names}

    def __repr__(self) -> str:
        return f"Layout({paths.listing(self.by_path, limit=3)})"


class _PackedBase(abc.ABC):
    """What `Packed` and `Opened` share: reading arrays by path, from flat buffers or from separate arrays."""

    _layout: Layout
    _children: dict[str, Any]

    def __init__(self, layout: Layout, children: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_layout", layout)
        object.__setattr__(self, "_children", dict(sorted(children.items())))

    @abc.abstractmethod
    def _read(self, slot: Slot) -> Any:
        """One array."""

    @abc.abstractmethod
    def _read_all(self) -> dict[str, Any]:
        """Every array by its path."""

    @property
    @abc.abstractmethod
    def buffers(self) -> dict[str, Any]:
        """The flat buffers, padding included, by the name of their dtype."""

    @property
    def offsets(self) -> dict[str, int]:
        """Where each array starts in its buffer, in elements."""
        return {slot.path: slot.offset for slot in self._layout.slots}

    def unpack(self) -> PyTree:
        """The tree that was packed, with the present values."""
        leaves = self._read_all() | dict(self._layout.statics)
        return paths.unflatten(self._layout.structure, {path: leaves[path] for path in self._layout.order})

    def __getitem__(self, path: str) -> Any:
        if path not in self:
            raise KeyError(
                f"No packed array {path!r}. The nearest paths are {paths.nearest(str(path), self)}. "
                "Give an array's whole path, or call .unpack() for the tree."
            )
        return self._read(self._layout.by_path[path])

    def __contains__(self, path: object) -> bool:
        return path in self._layout.by_path

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.by_path)

    def __len__(self) -> int:
        return len(self._layout.slots)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Packed is immutable. Unpack it, change the tree, and pack it again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layout, self._children)

    def __repr__(self) -> str:
        buffers = self._layout.by_buffer.items()
        lengths = ", ".join(f"{name}[{_length(slots)}]" for name, slots in buffers)
        return f"Packed({len(self)} arrays in {lengths or 'no buffer'})"

    def tree_flatten(self) -> tuple[Iterable[Any], Layout]:
        return self._children.values(), self._layout

    def tree_flatten_with_keys(self) -> tuple[Iterable[Any], Layout]:
        return [(DictKey(name), child) for name, child in self._children.items()], self._layout


@jax.tree_util.register_pytree_with_keys_class
class Packed(_PackedBase, Displayable, metaclass=FlaxSerializable):
    """What `pack` returns: a pytree whose only leaves are its buffers, one per dtype.

    `packed[path]` reads one array and `packed.unpack()` all of them. Iterating gives the paths.
    """

    @property
    def buffers(self) -> dict[str, Any]:
        """The flat buffers, padding included, by the name of their dtype."""
        return dict(self._children)

    def _read(self, slot: Slot) -> Any:
        buffer = self._children[slot.dtype.name]
        return None if buffer is None else _shaped(buffer[..., slot.offset : slot.offset + slot.size], slot)

    def _read_all(self) -> dict[str, Any]:
        found = {}
        for name, slots in self._layout.by_buffer.items():
            found |= _split(self._children[name], slots)
        return found

    def _to_state_dict(self) -> dict[str, Any]:
        """The arrays by path. Bare buffers could be restored into another layout of the same length."""
        return paths.arrays(self.unpack())

    def _from_state_dict(self, stored: Mapping[str, AnyArray]) -> "Packed":
        slots = self._layout.by_path
        if unmatched := sorted(slots.keys() ^ stored.keys()):
            raise ValueError(f"Only one of the target and the checkpoint has {paths.listing(unmatched)}.")
        for path, slot in slots.items():
            if stored[path].shape != slot.shape:
                raise ValueError(
                    f"{path!r} has shape {slot.shape} in the target, but {stored[path].shape} in the checkpoint."
                )
        arrays = {path: stored[path].astype(slot.dtype) for path, slot in slots.items()}
        return close_packed(Opened(self._layout, arrays))

    @classmethod
    def tree_unflatten(cls, layout: Layout, buffers: Iterable[Any]) -> "Packed":
        return cls(layout, dict(zip(layout.by_buffer, buffers)))


@jax.tree_util.register_pytree_with_keys_class
class Opened(_PackedBase):
    """A `Packed` whose leaves are the separate arrays. A loss sees this while it is differentiated."""

    @property
    def buffers(self) -> dict[str, Any]:
        return _join_all(self._children, self._layout)

    def _read(self, slot: Slot) -> Any:
        return self._children[slot.path]

    def _read_all(self) -> dict[str, Any]:
        return dict(self._children)

    @classmethod
    def tree_unflatten(cls, layout: Layout, arrays: Iterable[Any]) -> "Opened":
        return cls(layout, dict(zip(layout.by_path, arrays)))


def pack(params: PyTree, align: int = 1) -> Packed:
    """Join a tree's arrays into one buffer per dtype, in the order of their paths.

    An optimizer then updates them all in one operation. Each array is padded with zeros to a multiple
    of `align` bytes; 256 gives Marian's offsets.

    >>> packed = pack({"w": jnp.ones((2, 2)), "b": jnp.zeros(3)}, align=16)
    >>> packed, packed.offsets, packed["w"].shape
    (Packed(2 arrays in float32[8]), {'b': 0, 'w': 4}, (2, 2))
    """
    if not isinstance(align, int | np.integer) or align < 1:
        raise ValueError(f"`align` is a positive number of bytes, such as 1 or 256, but got {align!r}.")
    leaves, structure = paths.flatten(params)
    for path, leaf in leaves.items():
        _check_packable(path, leaf)
    arrays = {path: leaf for path, leaf in leaves.items() if paths.is_array(leaf)}
    statics = tuple((path, leaf) for path, leaf in leaves.items() if path not in arrays)
    layout = Layout(_assign_slots(arrays, int(align)), structure, tuple(leaves), statics)
    return Packed(layout, _join_all(arrays, layout))


def is_packed(node: object) -> bool:
    return isinstance(node, Packed)


def is_store(node: object) -> bool:
    """Whether a node is a `Packed` or an `Opened`."""
    return isinstance(node, _PackedBase)


def packed_paths(params: PyTree) -> set[str]:
    """The paths of the buffers of every `Packed` in a tree."""
    nodes = paths.flatten(params, lambda node: is_packed(node) or paths.is_sparse(node))[0]
    return {paths.join(path, name) for path, node in nodes.items() if is_packed(node) for name in node.buffers}


def open_packed(tree: PyTree) -> PyTree:
    """Split every `Packed` in a tree into an `Opened`, to be differentiated.

    Without the barrier XLA fuses each slice into its readers, which is slower than not packing.
    """

    def split(node: PyTree) -> PyTree:
        return Opened(node._layout, _barrier(node._read_all())) if is_packed(node) else node

    return _map_nodes(split, tree, Packed)


def close_packed(tree: PyTree) -> PyTree:
    """The inverse of `open_packed`. It also joins a gradient, where a missing part counts as zeros."""

    def join(node: PyTree) -> PyTree:
        if not isinstance(node, Opened):
            return node
        arrays = {slot.path: _dense(node._read(slot), slot) for slot in node._layout.slots}
        return Packed(node._layout, _barrier(_join_all(_barrier(arrays), node._layout)))

    return _map_nodes(join, tree, Opened)


def _map_nodes(function: Callable[[PyTree], PyTree], tree: PyTree, kind: type) -> PyTree:
    nodes, structure = jax.tree.flatten(tree, lambda x: isinstance(x, kind) or paths.is_sparse(x))
    if not any(isinstance(node, kind) for node in nodes):
        return tree
    return jax.tree.unflatten(structure, map(function, nodes))


def _barrier(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    traced = {name: x for name, x in arrays.items() if isinstance(x, Tracer)}
    return arrays | lax.optimization_barrier(traced) if traced else arrays


def _check_packable(path: str, leaf: Any) -> None:
    if paths.is_sparse(leaf):
        raise TypeError(f"Cannot pack {path!r}: it is sparse, and buffers are dense. Call to_dense first.")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"Cannot pack {path!r}: it has no values. Use jax.eval_shape(pack, tree).")
    if is_on_host(leaf):
        raise ValueError(f"Cannot pack {path!r}: it lies in host memory. Pack only the other arrays.")
    if paths.is_array(leaf):
        check_fits(path, leaf, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))
        return
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"Cannot pack {path!r}: a leaf that is not an array must be hashable, but it is a "
            f"{type(leaf).__name__}. Make it an array, or leave it outside the packed subtree."
        ) from None


def _assign_slots(arrays: Mapping[str, AnyArray], align: int) -> tuple[Slot, ...]:
    slots, ends = [], {}
    for path in sorted(arrays):  # Code points sort as their UTF-8 bytes do, which is Marian's order.
        shape = arrays[path].shape
        dtype: Any = jax.dtypes.canonicalize_dtype(arrays[path].dtype, allow_extended_dtype=True)
        unit = align // math.gcd(align, dtype.itemsize)
        slot = Slot(path, dtype, shape, offset=ends.get(dtype, 0), padding=-math.prod(shape) % unit)
        ends[dtype] = slot.offset + slot.size + slot.padding
        slots.append(slot)
    return tuple(slots)


def _length(slots: list[Slot]) -> int:
    return sum(slot.size + slot.padding for slot in slots)


def _shaped(flat: AnyArray, slot: Slot) -> Any:
    """Give a slice its shape. Leading axes, such as those that `vmap` adds, stay in front."""
    return flat.reshape(flat.shape[:-1] + slot.shape)


def _split(buffer: AnyArray | jax.ShapeDtypeStruct | None, slots: list[Slot]) -> dict[str, Any]:
    if buffer is None:  # The gradient of a buffer that is not trained.
        return dict.fromkeys(slot.path for slot in slots)
    if isinstance(buffer, jax.ShapeDtypeStruct):
        return {s.path: jax.ShapeDtypeStruct(buffer.shape[:-1] + s.shape, buffer.dtype) for s in slots}
    if isinstance(buffer, np.ndarray):
        return {s.path: _shaped(buffer[..., s.offset : s.offset + s.size], s) for s in slots}
    return _split_on_device(buffer, tuple(slots))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _split_on_device(buffer: jax.Array, slots: tuple[Slot, ...]) -> dict[str, jax.Array]:
    # The transpose of one `split` is one `concatenate`; that of many slices is many padded buffers.
    sizes = [size for slot in slots for size in (slot.size, slot.padding)]
    pieces = lax.split(buffer, sizes, axis=buffer.ndim - 1)
    return {slot.path: _shaped(piece, slot) for slot, piece in zip(slots, pieces[::2])}


def _dense(leaf: Any, slot: Slot) -> jax.Array:
    if leaf is None or leaf.dtype == jax.dtypes.float0:
        return jnp.zeros(slot.shape, slot.dtype)
    return leaf.to_dense() if paths.is_sparse(leaf) else leaf


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _join_all(arrays: Mapping[str, AnyArray], layout: Layout) -> dict[str, jax.Array]:
    buffers = {}
    for name, slots in layout.by_buffer.items():
        pieces = []
        for slot in slots:
            pieces.append(arrays[slot.path].reshape(-1))
            if slot.padding:
                pieces.append(jnp.zeros(slot.padding, pieces[-1].dtype))
        buffers[name] = lax.concatenate(pieces, 0)
    return buffers
