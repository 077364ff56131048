"""Finding the step that gives some rows of a value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.sparse.rewrite.graph import Value
from fnopt.sparse.rewrite.index import Index, both, cut, masked, others, pick, select, take
from fnopt.sparse.rewrite.moves import MOVES
from fnopt.sparse.rewrite.rowwise import ANNOTATIONS, row_wise
from fnopt.sparse.rewrite.step import Located, Source, Step, enumerating
from fnopt.sparse.rewrite.variation import Variation
from fnopt.sparse.rewrite.windows import Mode, Window, has_rows, window_of

_FEWEST_REMAPPED = 4096  # A gather of fewer ids is a batch, whose rows count as touched however they are used.


def step_for(value: Value, axes: tuple[int, ...], main: int) -> Step | None:
    """How to get rows of a value without computing all of it, or None if there is no way."""
    if not has_rows(value):
        return None
    if (step := _step(value, axes, main)) or len(axes) == 1:
        return step
    passing = tuple(axis for axis in axes if axis == main or _step(value, tuple(sorted((axis, main))), main))
    for done in (passing, (main,)):
        if step := _step(value, done, main):
            return _picking(step, done)
    return None


def _step(value: Value, axes: tuple[int, ...], main: int) -> Step | None:
    node = value.node
    assert node is not None
    if node.name in ANNOTATIONS or node.name == "optimization_barrier":
        return _same([node.inputs[value.position]], axes, main)
    if node.name == "call" or (node.name == "cond" and node.bodies and not node.eqn.effects):
        return _same([body.outputs[value.position] for body in node.bodies], axes, main)
    if window := window_of(value):
        if _is_within_rows(window, main):
            return row_wise(value, node, axes, main)
        row = _row_axis(window, main)
        return None if row is None else window_step(window, axes, row)
    step = row_wise(value, node, axes, main)
    return MOVES[node.name](value, node, axes, main) if step is None and node.name in MOVES else step


def _same(values: list[Value], axes: tuple[int, ...], main: int) -> Step:
    return Step([Source(value, axes, main) for value in values], lambda index: ([index], lambda rows: rows[0]))


def _picking(step: Step, done: tuple[int, ...]) -> Step:
    """A step that follows the axes in `done`, and indexes the others in the rows that it gets."""

    def locate(index: Index, *whole: Any) -> Located:
        indices, finish = step.locate(index.at({axis: index.ids[axis] for axis in done}), *whole)
        return indices, lambda rows: pick(finish(rows), index, done)

    return step._replace(locate=locate)


def _is_within_rows(window: Window, main: int) -> bool:
    """Whether a gather picks from each row of its operand, as `take_along_axis(table, order, 1)` does."""
    for span in window.spans:
        if span.is_mapped and isinstance(span.start, Variation) and main in [window.batch[i] for i in span.start.axes]:
            return window.main is None or span.length > window.spans[window.main].length
    return False


def _row_axis(window: Window, main: int) -> int | None:
    """The operand's axis that a lookup on axis `main` of the window goes on with.

    It is None where the window is the real lookup, and the later one only chooses among its rows or columns.
    """
    own = window.main
    if main in window.batch:
        is_table = own is not None and window.num_ids >= max(window.spans[own].length, _FEWEST_REMAPPED)
        return own if is_table else None
    row = next(axis for axis, span in enumerate(window.spans) if span.out == main)
    if own is None or own == row:
        return None if own == row and window.batch else row
    is_longer = window.spans[row].length + (own > row) > window.spans[own].length
    return row if is_longer or own == len(window.spans) - 1 else None


def window_step(window: Window, axes: tuple[int, ...], row: int) -> Step:
    """Rows of a window from rows of its operand's axis `row`. Without `axes` it gives the whole window."""
    spans, shape = window.spans, window.result.shape
    indexed = tuple(i for i, span in enumerate(spans) if i == row or span.out in axes or _tells_rows(window, i, row))
    needed = {*window.batch, *(out for axis in indexed if (out := spans[axis].out) is not None)}
    local = others(len(spans), indexed)

    def locate(index: Index, *whole: Any) -> Located:
        starts, found, fits = {}, None, None
        for axis, given in window.starts(*whole).items():
            span, varying = spans[axis], [i for i, length in enumerate(given.shape) if length > 1]
            batch = Index({place: index.ids[window.batch[i]] for place, i in enumerate(varying)}, None, index.rank)
            if span.is_mapped and varying:
                starts[axis] = batch.ids[0]
                continue
            given = take(given.reshape([given.shape[i] for i in varying]), batch)
            starts[axis] = given.clip(0, span.length - span.size)
            if window.mode == Mode.CLIP or (isinstance(given, np.ndarray) and np.all(starts[axis] == given)):
                continue
            if axis in local and span.is_cut:
                fits = both(fits, starts[axis] == given)
            else:
                found = both(found, starts[axis] == given)
        source = index.at({axis: _ids(window, axis, index, starts) for axis in indexed}, found)
        fills = window.mode == Mode.FILL_OR_DROP
        if fills and window.operand.node is None and index.mask is None:  # A bag is then still summed as it is read.
            source, found = source._replace(mask=None, fill=window.fill, found=found), None

        def finish(rows: list[jax.Array]) -> jax.Array:
            result = _columns(rows[0], index.rank, window, local, starts)
            if fills and (inside := both(found, fits)) is not None:
                return select(inside, result, jnp.asarray(window.fill, result.dtype))
            return masked(result, fits)  # Out of range, JAX reads the nearest entry and drops its gradient.

        return [source], finish

    step = Step([Source(window.operand, indexed, row)], locate, window.whole, shifts=spans[row].is_cut)
    return enumerating(step, {axis: shape[axis] for axis in sorted(needed) if axis not in axes})


def _tells_rows(window: Window, axis: int, row: int) -> bool:
    """Whether another axis is indexed along with `row`. If not, it is cut out of the rows once they are read."""
    span, own = window.spans[axis], window.spans[row].start
    if axis < row:
        return span.is_cut and span.size <= window.spans[row].length
    if not (span.is_cut and span.size == 1 and isinstance(span.start, Variation) and isinstance(own, Variation)):
        return False
    return span.start.axes <= own.axes and (span.is_data or bool(span.start.axes))


def _ids(window: Window, axis: int, index: Index, starts: dict[int, Any]) -> Any:
    span = window.spans[axis]
    if span.out is not None and not span.is_cut:
        return index.ids[span.out]
    start = starts.get(axis, span.start)
    if span.size == 1 and axis in starts:
        return start
    return start + (index.zeros if span.out is None else index.ids[span.out] * span.stride)


def _columns(rows: jax.Array, rank: int, window: Window, local: list[int], starts: dict[int, Any]) -> jax.Array:
    """Cut the window's `local` axes out of rows that have all of them."""
    moving = {}
    for place, axis in enumerate(local):
        span = window.spans[axis]
        if span.is_cut and isinstance(span.start, int):
            end = span.start + (span.size - 1) * span.stride + 1
            rows = lax.slice_in_dim(rows, span.start, end, span.stride, rank + place)
        elif span.is_cut:
            moving[place] = starts[axis]
    rows = cut(rows, rank, moving, {place: window.spans[local[place]].size for place in moving})
    return lax.squeeze(rows, [place for place, axis in enumerate(local, rank) if window.spans[axis].out is None])
