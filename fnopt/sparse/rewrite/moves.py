"""Primitives that shift, join, regroup or overwrite rows. They change the ids on the way to their operands."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt import compat
from fnopt.sparse.rewrite.graph import Node, Value
from fnopt.sparse.rewrite.index import Index, both, extended, others, pick, select
from fnopt.sparse.rewrite.step import Located, Source, Step, enumerating
from fnopt.sparse.rows import as_ids

Axes = tuple[int, ...]
_MOST_UPDATES = 1024  # Each id is compared with each of them.


def _within(ids: Any, length: int) -> tuple[Any, Any]:
    """The nearest ids in range, and which were in range already."""
    nearest = ids.clip(0, length - 1)
    return nearest, nearest == ids


def _joined(index: Index, parts: Sequence[Value], ids: Sequence[Mapping[int, Any]], found: Sequence[Any]) -> Located:
    """For each id the row of the part that it was `found` in."""
    if all(ids) and all(part.node is None and part.perturbed for part in parts):
        # A table gives zeros for the others' ids as it is read. Unlike a select, a sum costs the gradient no pass.
        indices = [index.at(part_ids)._replace(fill=0, found=where) for part_ids, where in zip(ids, found)]
        return indices, functools.partial(functools.reduce, jnp.add)
    indices = [index.at(part_ids, where) for part_ids, where in zip(ids, found)]
    return indices, lambda rows: functools.reduce(lambda rest, x: select(*x, rest), zip(found[1:], rows[1:]), rows[0])


def _concatenate(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    axis = node.params["dimension"]
    parts = [part for part in node.inputs if part.size]
    offsets = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def locate(index: Index) -> Located:
        ids, found = zip(*(_within(index.ids[axis] - at, part.shape[axis]) for at, part in zip(offsets, parts)))
        return _joined(index, parts, [{**index.ids, axis: part_ids} for part_ids in ids], found)

    return Step([Source(part, axes, main) for part in parts], locate)


def _stack(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    new = node.params["axis"]
    kept = {axis - (axis > new): axis for axis in axes if axis != new}

    def locate(index: Index) -> Located:
        which, ids = index.ids[new], {own: index.ids[axis] for own, axis in kept.items()}
        is_range = isinstance(which, np.ndarray) and which.ravel().tolist() == list(range(len(node.inputs)))
        if is_range and which.size in which.shape:
            return _in_turn(index.at(ids), which)
        found = [which == i for i in range(len(node.inputs))]
        return _joined(index, node.inputs, [ids] * len(found), found)

    if main == new:
        return None
    return Step([Source(part, tuple(kept), main - (main > new)) for part in node.inputs], locate)


def _in_turn(index: Index, which: np.ndarray) -> Located:
    """One batch axis runs over the stacked tables, as under `vmap`, so each is asked only for its own ids."""
    place = int(np.argmax(which.shape))

    def share(i: int, array: Any) -> Any:
        return array if array.shape[place] == 1 else array[(slice(None),) * place + (slice(i, i + 1),)]

    shares = [jax.tree.map(functools.partial(share, i), (dict(index.ids), index.mask)) for i in range(which.size)]
    indices = [Index(ids, mask, index.rank) for ids, mask in shares]
    return indices, lambda rows: jnp.concatenate(jnp.broadcast_arrays(*rows), place)


def _pad(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    (operand, filler), config = node.inputs, node.params["padding_config"]

    def locate(index: Index) -> Located:
        ids, found = dict(index.ids), None
        for axis in axes:
            if any(config[axis]):
                low, _, interior = config[axis]
                ids[axis] = ((index.ids[axis] - low) // (interior + 1)).clip(0, operand.shape[axis] - 1)
                found = both(found, ids[axis] * (interior + 1) + low == index.ids[axis])

        def finish(rows: list[jax.Array]) -> jax.Array:
            rest = [(0, 0, 0)] * index.rank + [config[axis] for axis in others(len(config), axes)]
            padded = lax.pad(rows[0], rows[1].reshape(()), rest) if any(map(any, rest)) else rows[0]
            return select(found, padded, rows[1].reshape(()))

        return [index.at(ids, found), index.at({})], finish

    return Step([Source(operand, axes, main), Source(filler)], locate, shifts=True) if operand.size else None


def _renumbering(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    """`rev` and `tile`, which do the same to the ids of an indexed axis as to the entries of any other."""
    operand = node.inputs[0]
    rest = others(len(operand.shape), axes)

    def locate(index: Index) -> Located:
        if node.name == "tile":
            ids = {axis: own % operand.shape[axis] for axis, own in index.ids.items()}
            counts = [1] * index.rank + [node.params["reps"][axis] for axis in rest]
            return [index.at(ids)], lambda rows: jnp.tile(rows[0], counts)
        flipped = node.params["dimensions"]
        ids = {axis: operand.shape[axis] - 1 - own if axis in flipped else own for axis, own in index.ids.items()}
        places = [place for place, axis in enumerate(rest, index.rank) if axis in flipped]
        return [index.at(ids)], lambda rows: lax.rev(rows[0], places)

    return Step([Source(operand, axes, main)], locate, shifts=True)


def _iota(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    counted, rest = node.params["dimension"], others(len(value.shape), axes)

    def locate(index: Index) -> Located:
        shape, dtype = [value.shape[axis] for axis in rest], value.aval.dtype
        if counted in rest:
            rows = lax.broadcasted_iota(dtype, [1] * index.rank + shape, index.rank + rest.index(counted))
        else:
            ids = jnp.asarray(index.ids[counted], dtype)
            rows = lax.broadcast_in_dim(ids, [*ids.shape, *shape], range(index.rank))
        return [], lambda _: rows

    return Step([], locate)


def _random_bits(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    """Dropout on a table. JAX's default generator makes each entry from its position alone."""
    key, shape = node.inputs[0], value.shape
    if key.shape or node.params["bit_width"] > 32 or value.size >= 2**32 or not compat.is_counter_based(key.aval):
        return None

    def locate(index: Index, key: jax.Array) -> Located:
        place = jnp.zeros(index.batch, np.uint32)
        for axis, length in enumerate(shape):
            place = place * np.uint32(length) + jnp.asarray(index.ids[axis], np.uint32)
        return [], lambda _: compat.random_bits_at(key, place).astype(value.aval.dtype)

    return enumerating(Step([], locate, [key]), {axis: shape[axis] for axis in others(len(shape), axes)})


def _groups(before: Axes, after: Axes) -> list[tuple[list[int], list[int]]]:
    """The smallest groups of axes that a reshape turns into each other. Axes of length 1 are in none."""
    old, new = ([axis for axis, length in enumerate(shape) if length > 1] for shape in (before, after))
    groups = []
    while old:
        left, right = [old.pop(0)], [new.pop(0)]
        while (excess := math.prod(before[i] for i in left) - math.prod(after[i] for i in right)) != 0:
            (right if excess > 0 else left).append((new if excess > 0 else old).pop(0))
        groups.append((left, right))
    return groups


def longest_source_axis(node: Node, axis: int) -> int | None:
    """The longest of the axes that a reshape turns into this one."""
    before = node.inputs[0].shape
    found = [own for old, new in _groups(before, node.outputs[0].shape) if axis in new for own in old]
    return max(found, key=lambda own: before[own], default=None)


def _reshape(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    """An id into merged axes becomes one for each."""
    before, after = node.inputs[0].shape, value.shape
    groups = [(old, new) for old, new in _groups(before, after) if set(new) & set(axes)]
    if node.params["dimensions"] is not None or after[main] == 1:
        return None
    if any(new[-1] not in axes for _, new in groups):
        return _regrouping(value, node, axes, main)
    if any(math.prod(after[axis] for axis in new) >= 2**31 for _, new in groups):
        return None
    missing = {axis: after[axis] for _, new in groups for axis in new if axis not in axes}

    def locate(index: Index) -> Located:
        ids = {}
        for old, (first, *later) in groups:
            flat = functools.reduce(lambda flat, axis: flat * after[axis] + index.ids[axis], later, index.ids[first])
            for axis in reversed(old[1:]):
                flat, ids[axis] = flat // before[axis], flat % before[axis]
            ids[old[0]] = flat
        rest = [after[axis] for axis in others(len(after), index.ids)]
        return [index.at(ids)], lambda rows: rows[0].reshape([*rows[0].shape[: index.rank], *rest])

    source = Source(node.inputs[0], tuple(axis for old, _ in groups for axis in old), longest_source_axis(node, main))
    return enumerating(Step([source], locate), missing)


def _regrouping(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    """A reshape that makes one row of a few, or a few of one, as for work on groups of columns."""
    before, after, part = node.inputs[0].shape, value.shape, main + 1
    if axes != tuple(range(part)) or len(before) < part or before[:main] != after[:main]:
        return None
    fewer, more = sorted((before[main], after[main]))
    count, remainder = divmod(more, fewer)
    if remainder or count > fewer:  # Otherwise the short axis counts tables, and not rows.
        return None

    def joining(index: Index) -> Located:
        parts = extended(index, {part: count})
        ids = {axis: parts.ids[axis] for axis in axes} | {main: parts.ids[main] * count + parts.ids[part]}

        def finish(rows: list[jax.Array]) -> jax.Array:
            batch = rows[0].shape[: index.rank]
            return jnp.broadcast_to(rows[0], (*batch, count, *before[part:])).reshape(*batch, *after[part:])

        return [parts.at(ids)], finish

    def cutting(index: Index) -> Located:
        ids = {**index.ids, main: index.ids[main] // count}

        def finish(rows: list[jax.Array]) -> jax.Array:
            parts = rows[0].reshape(*rows[0].shape[: index.rank], count, *after[part:])
            return pick(parts, index.at({0: index.ids[main] % count}), ())

        return [index.at(ids)], finish

    return Step([Source(node.inputs[0], axes, main)], joining if after[main] == fewer else cutting)


_UPDATES: dict[str, Callable[[Any, Any], Any]] = {
    "dynamic_update_slice": lambda old, new: new,
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
}


def _update(value: Value, node: Node, axes: Axes, main: int) -> Step | None:
    """Some rows are changed, as by `table.at[0].set(0)`. A row that is overwritten is not touched."""
    shape, overwrites = value.shape, node.name in ("scatter", "dynamic_update_slice")
    if node.name == "dynamic_update_slice":
        operand, updates, *whole = node.inputs
        columns, windows, clips = list(range(len(shape))), {axis: axis for axis in range(len(shape))}, True
    else:
        (operand, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
        if numbers.operand_batching_dims or (node.name == "scatter" and node.params["update_jaxpr"] is not None):
            return None
        whole, columns = [indices], list(numbers.scatter_dims_to_operand_dims)
        windows = dict(zip(others(len(shape), numbers.inserted_window_dims), numbers.update_window_dims))
        clips = node.params["mode"] == lax.GatherScatterMode.CLIP
    sizes = [updates.shape[windows[axis]] if axis in windows else 1 for axis in range(len(shape))]
    listed = others(len(updates.shape), windows.values())  # The axes that count the updates.
    count = math.prod(updates.shape[axis] for axis in listed)
    if any(axis not in windows or sizes[axis] < shape[axis] for axis in others(len(shape), axes)):
        return None
    if not 0 < count <= _MOST_UPDATES or not (overwrites or count == 1 or node.params["unique_indices"]):
        return None

    def locate(index: Index, *given: jax.Array) -> Located:
        corners = jnp.stack([as_ids(own, "An update") for own in given], -1).reshape(count, len(columns))
        starts, hits = dict.fromkeys(range(len(shape)), jnp.zeros(count, np.int32)), jnp.ones(count, bool)
        for column, axis in enumerate(columns):
            starts[axis], fits = _within(corners[:, column], shape[axis] - sizes[axis] + 1)
            hits &= clips | fits
        each = (1,) * index.rank + (count,)
        hits = hits.reshape(each)
        for axis in axes:
            offsets = index.ids[axis][..., None] - starts[axis].reshape(each)
            hits = hits & _within(offsets, sizes[axis])[1]
        found, last = hits.any(-1), jnp.where(hits, jnp.arange(count, dtype=np.int32).reshape(each), 0).max(-1)
        ids = dict(zip(listed, jnp.unravel_index(last, [updates.shape[axis] for axis in listed])))
        for axis in windows.keys() & axes:
            ids[windows[axis]] = _within(index.ids[axis] - starts[axis][last], sizes[axis])[0]

        def finish(rows: list[jax.Array]) -> jax.Array:
            return select(found, _UPDATES[node.name](*rows), rows[0])

        return [index.at(index.ids, ~found if overwrites else None), index.at(ids, found)], finish

    indexed = tuple(sorted([*listed, *(windows[axis] for axis in windows.keys() & axes)]))
    own = windows.get(main, listed[0] if listed else None)
    return Step([Source(operand, axes, main), Source(updates, indexed, own)], locate, whole)


MOVES: dict[str, Callable[[Value, Node, Axes, int], Step | None]] = {
    "concatenate": _concatenate,
    "iota": _iota,
    "pad": _pad,
    "random_bits": _random_bits,
    "reshape": _reshape,
    "rev": _renumbering,
    "stack": _stack,
    "tile": _renumbering,
    **dict.fromkeys(_UPDATES, _update),
}
"""Each is asked only about axes for which the primitive is not row-wise."""
