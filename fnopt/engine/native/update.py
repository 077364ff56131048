"""The kernel that runs a row program on each distinct row of a gradient.

The sorted ids are cut into tasks of a fixed length, and a task takes the ids whose runs start in it. So threads share
no row, and every sum has one order, however many threads there are. A row's gradient is summed just before it is used.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.engine.native import runtime
from fnopt.engine.native.block import LANES, LOOKAHEAD, Block, Sink, Source, block_rows
from fnopt.engine.native.builder import BOOL, I32, I64, U32, Pointer, Value, Variable
from fnopt.engine.native.runtime import Frame
from fnopt.engine.native.sort import sort_ids
from fnopt.engine.native.translate import Code, translate
from fnopt.engine.program import RowGradient, TracedProgram, UnsupportedError

_ENTRIES_PER_TASK, _ENTRIES_PER_WORKER = 2**14, 2**15
_WIDEST_IN_REGISTERS = 64
_ENTRIES_AHEAD = 512  # How much of the gradient is being fetched while a row of it is added.


def reduce(program: TracedProgram, tables: Sequence[jax.Array], grad: RowGradient) -> list[jax.Array]:
    """As `xla.reduce`."""
    return _run(program, tables, grad, True, writes=False)


def update(
    program: TracedProgram, tables: Sequence[jax.Array], grad: RowGradient, should_step: jax.Array | None
) -> list[jax.Array]:
    """As `xla.update`."""
    return _run(program, tables, grad, True if should_step is None else should_step, writes=True)


def _run(
    program: TracedProgram,
    tables: Sequence[jax.Array],
    grad: RowGradient,
    should_step: jax.typing.ArrayLike,
    writes: bool,
) -> list[jax.Array]:
    width, ids = math.prod(grad.row_shape), grad.all_ids()
    terms = [term for term in grad.terms if term.ids.size]
    if not (grad.num_rows and width and 0 < len(ids) < 2**31):
        raise UnsupportedError("the table or the batch is empty")
    code, operands = translate(program, width)
    bags = tuple((term.ids.shape[1], term.weights is not None) for term in terms)
    kernel = _Kernel(code, len(tables), writes, bags)

    workers = runtime.workers_for(len(ids) * (width + 8) * max(1, len(tables)) // _ENTRIES_PER_WORKER)
    totals = [jax.ShapeDtypeStruct((), code.instructions[position].dtype) for position in kernel.totals]
    scratch = [
        jax.ShapeDtypeStruct((workers, (block_rows(width) + 1) * width + LANES), grad.dtype),
        jax.ShapeDtypeStruct((-(-len(ids) // kernel.per_task), len(totals), 2), jnp.int32),
    ]
    values = [array for term in terms for array in (term.values, term.weights) if array is not None]
    controls = [sort_ids(ids, grad.num_rows), np.int32(grad.num_rows), jnp.asarray(should_step)]
    written = list(tables) * writes
    arguments, results = [*tables, *operands, *controls, *values], [*written, *totals, *scratch]
    return runtime.call(_register(kernel), arguments, results, len(written))[: -len(scratch)]


@functools.cache
def _register(kernel: "_Kernel") -> str:
    return runtime.register("update" if kernel.writes else "reduce", kernel.emit)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """`bags` has the length of each term's bags, and whether they have weights.

    The arguments are the tables, the operands, the sorted pairs, the row count, `should_step`, and each term's values
    and weights. The results are the tables if it writes them, the totals, each worker's sums and each task's totals.
    """

    code: Code
    tables: int
    writes: bool
    bags: tuple[tuple[int, bool], ...]

    @property
    def per_task(self) -> int:
        return max(32, _ENTRIES_PER_TASK // (self.code.width + 8))

    @property
    def written(self) -> int:
        return self.tables * self.writes

    @property
    def totals(self) -> tuple[int, ...]:
        return self.code.outputs[self.written :]

    @property
    def pairs_at(self) -> int:
        return self.tables + len(self.code.operands)

    @property
    def sums_at(self) -> int:
        return len(self.code.outputs)

    def _partial(self, frame: Frame, task: Value, index: int) -> Pointer:
        words = frame.result(self.sums_at + 1).data(I64) + (task * len(self.totals) + index)
        return words.view(self.code.instructions[self.totals[index]].dtype)

    def emit(self, frame: Frame) -> None:
        builder = frame.builder
        tasks = frame.argument(self.pairs_at + 2).data(BOOL).load().where(frame.result(self.sums_at + 1).length(), 0)
        frame.parallel(self._task, tasks, frame.result(self.sums_at).length())
        for index, position in enumerate(self.totals):
            dtype = self.code.instructions[position].dtype
            total = Variable(builder.constant(0, dtype))
            with builder.for_(0, tasks) as task:
                total.value += self._partial(frame, task, index).load()
            frame.result(self.written + index).data(dtype).store(total.value)

    def _task(self, frame: Frame, task: Value, worker: Value, _: Value) -> None:
        builder, code, rows = frame.builder, self.code, block_rows(self.code.width)
        types = [instruction.dtype for instruction in code.instructions]
        buffers = [(frame.result if self.writes else frame.argument)(i) for i in range(self.tables)]
        tables = [buffer.data(dtype) for buffer, dtype in zip(buffers, types)]
        num_rows = frame.argument(self.pairs_at + 1).data(I32).load().astype(I64)
        num_rows = functools.reduce(Value.minimum, (buffer.length() for buffer in buffers), num_rows)
        runs = _Runs(frame.argument(self.pairs_at), task, self.per_task, num_rows)
        scratch = frame.result(self.sums_at)
        sums = _Sums(frame, self, scratch.data(types[self.tables + 1]) + worker * scratch.length(1), runs)
        operands = [frame.argument(i) for i in range(self.tables, self.pairs_at)]
        totals = [Variable(builder.constant(0, types[position], rows)) for position in self.totals]

        with builder.for_(0, runs.count, rows) as first:
            size, ids = (runs.count - first).minimum(rows), runs.ids + first
            sums.fill(first, size)
            sources = [Source(table, True) for table in tables] + [
                Source(x, False) for x in (ids, sums.rows, sums.counts)
            ]

            def sink(index: int) -> Sink:
                width = code.width if code.instructions[index].wide else 1
                return lambda row, column, value: (tables[index] + (ids[row].astype(I64) * width + column)).store(value)

            sinks = [(position, sink(i)) for i, position in enumerate(code.outputs[: self.written]) if position != i]
            for total, value in zip(totals, Block(code, sources, operands, ids, size).run(sinks, self.totals)):
                total.value += value
        for index, total in enumerate(totals):
            self._partial(frame, task, index).store(total.value.reduce(operator.add))


class _Runs:
    """The `count` runs of equal, valid ids that start in a task. `starts` ends with the end of the last."""

    def __init__(self, pairs: runtime.Buffer, task: Value, per_task: int, num_rows: Value) -> None:
        builder, self._pairs, self.length = task.builder, pairs.data(U32), pairs.length()
        self.ids, self.starts = builder.stack(I32, per_task + LOOKAHEAD), builder.stack(I32, per_task + 1)
        start = task * per_task
        stop, count = Variable((start + per_task).minimum(self.length)), Variable(builder.constant(0))
        last = Variable(start.equals(0).where(-1, self.id((start - 1).maximum(0))))
        with builder.for_(start, stop.value) as i:
            id_ = self.id(i)
            self.ids[count.value], self.starts[count.value] = id_, i
            count.value += id_.differs(last.value).astype(I64)
            last.value = id_
        # Filler is sorted last, so only the last run can be invalid.
        with builder.if_((count.value > 0) & (last.value >= num_rows)):
            count.value -= 1
            stop.value, last.value = self.starts[count.value].astype(I64), builder.constant(-1)
        with (
            builder.if_(count.value > 0),
            builder.while_(
                lambda: (stop.value < self.length) & self.id(stop.value.minimum(self.length - 1)).equals(last.value)
            ),
        ):
            stop.value += 1
        self.count = count.value
        self.starts[self.count] = stop.value
        with builder.for_(0, LOOKAHEAD) as i:
            self.ids[self.count + i] = self.id((stop.value + i).minimum(self.length - 1)).minimum(num_rows - 1)

    def position(self, index: Value) -> Value:
        """Where the id stood before it was sorted."""
        return self._pairs[index * 2].astype(I64)

    def id(self, index: Value) -> Value:
        return self._pairs[index * 2 + 1].astype(I64)


class _Sums:
    """The summed gradient of a block's `rows`, and the `counts` of their ids."""

    def __init__(self, frame: Frame, kernel: _Kernel, scratch: Pointer, runs: _Runs) -> None:
        builder, self._runs, self._width = frame.builder, runs, kernel.code.width
        self.rows, self._zeros = scratch + self._width, scratch
        self.counts = builder.stack(I32, block_rows(self._width))
        self.counts.store(builder.constant(0, I32, block_rows(self._width)))
        builder.across(
            self._width, LANES, lambda j, lanes: (scratch + j).store(builder.constant(0, scratch.dtype, lanes))
        )
        self._terms: list[tuple[Value, Value, int, Pointer, Pointer | None]] = []
        self._end, index = builder.constant(0), kernel.pairs_at + 3
        for length, weighted in kernel.bags:
            values, size = frame.argument(index).data(scratch.dtype), frame.argument(index).length() * length
            weights = frame.argument(index + 1).data(scratch.dtype) if weighted else None
            self._terms.append((self._end, size, length, values, weights))
            self._end, index = self._end + size, index + 1 + weighted
        self._one = builder.stack(scratch.dtype, 1)
        self._one.store(1)

    def _term(self, index: Value) -> tuple[Pointer, Pointer]:
        """The values and the weight of a sorted id. One that is only refreshed has zeros."""
        position, values, weight = self._runs.position(index), self._zeros, self._one
        for start, size, length, data, weights in self._terms:
            offset = (position - start).astype(U32)
            inside = offset < size.astype(U32)
            values = values.unless(inside, data + (offset // length).astype(I64) * self._width)
            weight = weight.unless(inside, weights + offset) if weights else weight
        return values, weight

    def fill(self, first: Value, size: Value) -> None:
        builder, runs, width = first.builder, self._runs, self._width
        with builder.for_(0, size) as row:
            start, stop = (runs.starts[first + row + i].astype(I64) for i in range(2))
            self.counts[row] = stop - start - (runs.position(stop - 1) >= self._end).astype(I64)

        columns = range(0, width, LANES) if width <= _WIDEST_IN_REGISTERS else ()
        running = {j: Variable(builder.constant(0, self.rows.dtype, min(LANES, width - j))) for j in columns}
        row, last = Variable(builder.constant(-1)), Variable(builder.constant(-1))
        with builder.for_(*(runs.starts[i].astype(I64) for i in (first, first + size))) as index:
            is_first = runs.id(index).differs(last.value)
            row.value, last.value = row.value + is_first.astype(I64), runs.id(index)
            target, (values, weights) = self.rows + row.value * width, self._term(index)
            weight = weights.load()
            ahead = self._term((index + max(1, min(16, _ENTRIES_AHEAD // width))).minimum(runs.length - 1))[0]

            def add(column: Value | int, lanes: int, before: Value) -> Value:
                (ahead + column).prefetch()
                total = is_first.where(0, before) + (values + column).load(lanes) * weight
                (target + column).store(total)
                return total

            for column, total in running.items():
                total.value = add(column, min(LANES, width - column), total.value)
            if not running:
                builder.across(width, LANES, lambda column, lanes: add(column, lanes, (target + column).load(lanes)))
