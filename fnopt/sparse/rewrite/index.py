"""Which rows of a value are wanted, and the array operations on such rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fnopt.engine.mesh import mesh_of


class Index(NamedTuple):
    """Ids for some axes of a value. Its rows have `rank` batch axes, and then the value's other axes.

    All ids are in range. They and `mask` have `rank` axes and broadcast against each other, and the rows too
    may keep a batch axis of length 1 along which they do not vary. Where `mask` is false no gradient flows
    and no row is touched. A real row is still read there: zeros could turn a norm's gradient into NaN.
    Only an array that is at hand can be given a `fill`, to return where `found` is false.
    """

    ids: Mapping[int, Any]
    mask: Any
    rank: int
    fill: Any = None
    found: Any = None

    @property
    def batch(self) -> tuple[int, ...]:
        arrays = [*self.ids.values(), *(flags for flags in (self.mask, self.found) if flags is not None)]
        return np.broadcast_shapes((1,) * self.rank, *map(np.shape, arrays))

    @property
    def zeros(self) -> np.ndarray:
        return np.zeros((1,) * self.rank, np.int32)

    def at(self, ids: Mapping[int, Any], where: Any = None) -> "Index":
        """The same batch in another value, which counts only `where` that is true."""
        return Index(ids, both(self.mask, where), self.rank)


def both(a: Any, b: Any) -> Any:
    """The conjunction of two masks, of which None is all true."""
    return b if a is None else a if b is None else a & b


def others(ndim: int, axes: Any) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def extended(index: Index, lengths: Mapping[int, int]) -> Index:
    """The index with one more batch axis for each axis in `lengths`, which runs over all of it."""

    def padded(array: Any) -> Any:
        return array.reshape(array.shape + (1,) * len(lengths))

    if not lengths:
        return index
    rank, ids = index.rank + len(lengths), {axis: padded(own) for axis, own in index.ids.items()}
    for place, (axis, length) in enumerate(lengths.items(), index.rank):
        ids[axis] = np.arange(length, dtype=np.int32).reshape([-1 if i == place else 1 for i in range(rank)])
    mask, found = jax.tree.map(padded, (index.mask, index.found))
    return Index(ids, mask, rank, index.fill, found)


def restored(rows: jax.Array, index: Index, lengths: Mapping[int, int]) -> jax.Array:
    """The rows for `index`, from those for `extended(index, lengths)`."""
    first, last = index.rank, index.rank + len(lengths)
    rest = others(rows.ndim - first + len(index.ids), index.ids)
    rows = jnp.broadcast_to(rows, (*rows.shape[:first], *lengths.values(), *rows.shape[last:]))
    return jnp.moveaxis(rows, range(first, last), [first + rest.index(axis) for axis in lengths])


def take(array: Any, index: Index, is_perturbed: bool = False) -> jax.Array:
    """The rows of an array that is at hand. The mask matters only if it `is_perturbed`."""
    axes = sorted(index.ids)
    mask = index.mask if is_perturbed else None
    if axes and (mask is not None or index.found is not None):
        first, *rest = (jnp.broadcast_to(index.ids[axis], index.batch) for axis in axes)
        first = first if index.found is None else jnp.where(index.found, first, -1)
        if mask is None:
            return _gather(axes, array, [first, *rest], index.fill)
        return _masked_gather(tuple(axes), index.fill, array, [first, *rest], jnp.where(mask, first, -1))
    if axes == list(range(len(axes))) and _are_all(index, array.shape):
        return array.reshape(Index(index.ids, None, index.rank).batch + array.shape[len(axes) :])
    return _gather(axes, jnp.asarray(array), [index.ids[axis] for axis in axes])


def _are_all(index: Index, shape: tuple[int, ...]) -> bool:
    """Whether the ids are known to name every row once, in order."""
    place = -1
    for axis, ids in sorted(index.ids.items()):
        if not isinstance(ids, np.ndarray) or not np.array_equal(ids.ravel(), np.arange(shape[axis])):
            return False
        if ids.size > 1:
            if ids.size not in ids.shape[place + 1 :]:
                return False
            place = ids.shape.index(ids.size)
    return True


def _gather(axes: Sequence[int], array: Any, ids: Sequence[Any], fill: float | None = None) -> jax.Array:
    options: dict[str, Any] = {"mode": "promise_in_bounds"} if fill is None else {"mode": "fill", "fill_value": fill}
    mesh, chosen = mesh_of((array, ids)), dict(zip(axes, ids))
    if mesh and mesh.explicit_axes:
        options["out_sharding"] = NamedSharding(mesh, PartitionSpec())
    key = tuple(chosen.get(axis, slice(None)) for axis in range(axes[-1] + 1))
    rows = array.at[key].get(wrap_negative_indices=False, **options)
    first, rank = axes[0] if axes[-1] - axes[0] < len(axes) else 0, np.ndim(ids[0])  # Where NumPy puts the batch.
    return jnp.moveaxis(rows, range(first, first + rank), range(rank))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _masked_gather(axes: tuple[int, ...], fill: float | None, array: Any, ids: list[Any], touched: Any) -> jax.Array:
    return _gather(axes, array, ids, fill)


@_masked_gather.defjvp
def _masked_gather_jvp(axes: tuple[int, ...], fill: float | None, primals: Any, tangents: Any) -> tuple[Any, Any]:
    array, ids, touched = primals
    return _gather(axes, array, ids, fill), _gather(axes, tangents[0], [touched, *ids[1:]], 0)


def select(mask: Any, rows: Any, otherwise: Any) -> jax.Array:
    """`rows` where the mask over their batch axes is true."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (np.ndim(rows) - mask.ndim)), rows, otherwise)


def masked(rows: jax.Array, mask: Any) -> jax.Array:
    """The same rows, with no gradient where the mask is false."""
    return rows if mask is None else select(mask, rows, lax.stop_gradient(rows))


def for_each_row(function: Callable[..., jax.Array], rank: int, *operands: Any) -> jax.Array:
    """`vmap` over `rank` leading axes, along which the operands broadcast."""
    batch = np.broadcast_shapes(*(operand.shape[:rank] for operand in operands))
    varying = [axis for axis in range(rank) if batch[axis] != 1]
    for axis in reversed(varying):
        function = jax.vmap(function, [None if operand.shape[axis] == 1 else 0 for operand in operands])
    result = function(*(x.reshape([n for n in x.shape[:rank] if n != 1] + [*x.shape[rank:]]) for x in operands))
    return result.reshape(batch + result.shape[len(varying) :])


def cut(rows: jax.Array, rank: int, starts: Mapping[int, Any], sizes: Mapping[int, int]) -> jax.Array:
    """A window of each row. Both mappings go by the axes of one row, and each row may have its own `starts`."""

    def window(row: jax.Array, *own: jax.Array) -> jax.Array:
        corner = dict.fromkeys(range(row.ndim), np.int32(0)) | dict(zip(starts, own))
        shape = [sizes.get(axis, length) for axis, length in enumerate(row.shape)]
        return lax.dynamic_slice(row, list(corner.values()), shape, allow_negative_indices=False)

    for axis, own in starts.items():
        if sizes[axis] == 1 and (sliced := _as_slice(rows, rank + axis, own)) is not None:
            return cut(sliced, rank, {other: x for other, x in starts.items() if other != axis}, sizes)
    return for_each_row(window, rank, rows, *starts.values()) if starts else rows


def _as_slice(rows: jax.Array, axis: int, starts: Any) -> jax.Array | None:
    """The entries at `starts`, if all rows take the same evenly spaced ones, as in `table[ids, ::2]`."""
    if not isinstance(starts, np.ndarray) or starts.size not in (1, *starts.shape):
        return None
    first, *later = starts.ravel().tolist()
    if not later:
        return lax.slice_in_dim(rows, first, first + 1, axis=axis)
    place, stride = starts.shape.index(starts.size), later[0] - first
    if rows.shape[place] != 1 or stride < 1 or [first, *later] != list(range(first, later[-1] + 1, stride)):
        return None
    return lax.slice_in_dim(rows, first, later[-1] + 1, stride, axis).swapaxes(place, axis)


def pick(rows: jax.Array, index: Index, done: Sequence[int]) -> jax.Array:
    """The rows for `index`, from those for its axes in `done`."""
    rest = others(rows.ndim - index.rank + len(done), done)
    starts = {rest.index(axis): ids for axis, ids in index.ids.items() if axis not in done}
    return lax.squeeze(cut(rows, index.rank, starts, dict.fromkeys(starts, 1)), [index.rank + i for i in starts])
