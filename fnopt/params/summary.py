"""Parameter counts, norms and a table of statistics for any pytree."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from fnopt.params import norms, paths, statistics
from fnopt.params.displayable import Displayable
from fnopt.params.packed import is_packed, open_packed
from fnopt.params.paths import Pattern, PyTree
from fnopt.params.placement import is_on_host


def size(tree: PyTree, frozen: Pattern | None = None) -> int:
    """The number of values in a tree's arrays, leaving out the paths that match `frozen`.

    `Rows` count as the table that they stand for. The padding in a `Packed` does not count.

    >>> size({"table": jnp.ones((5, 2)), "bias": jnp.ones(3)}, frozen="table")
    3
    """
    arrays = _named_arrays(tree, values=False)
    left_out = set(paths.match(frozen, arrays))
    return sum(math.prod(leaf.shape) for path, leaf in arrays.items() if path not in left_out)


def global_norm(tree: PyTree) -> jax.Array:
    """The L2 norm of all floating-point arrays together, computed in at least float32.

    Repeated ids in `Rows` are summed first, so the result is that of the dense gradient.

    >>> float(global_norm([jnp.float16(300), jnp.float16(400)]))
    500.0
    """
    leaves = {path: leaf for path, leaf in paths.arrays(tree).items() if jnp.issubdtype(leaf.dtype, jnp.inexact)}
    if on_host := [path for path, leaf in leaves.items() if is_on_host(leaf)]:
        raise ValueError(
            f"{on_host[0]!r} lies in host memory, and its norm needs all of it. Leave it out, or read its norm from "
            "fnopt.summary."
        )
    return _global_norm(list(leaves.values()))


@jax.jit
def _global_norm(leaves: list[paths.AnyArray | paths.SparseArray]) -> jax.Array:
    entries = [statistics.real_entries(leaf) for leaf in leaves]

    def square_sum(scale: float | jax.Array) -> jax.Array:
        return sum((jnp.sum((x * scale) ** 2) for x in entries), jnp.float32(0))

    total = square_sum(1.0)
    scale = norms.safe_scale(jnp.sqrt(jax.lax.stop_gradient(total)))
    return jnp.sqrt(jax.lax.cond(scale == 1, lambda: total, lambda: square_sum(scale))) / scale


@dataclasses.dataclass(frozen=True)
class ArraySummary:
    """The shape, size and statistics of one array.

    The statistics cover the finite entries, or their magnitudes if they are complex; `nonfinite` counts
    the others. They are `None` where there is nothing to measure, and `note` then says why.
    """

    shape: tuple[int, ...]
    dtype: str
    bytes: int
    norm: float | None = None
    min: float | None = None
    max: float | None = None
    nonfinite: int = 0
    note: str = ""

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def rms(self) -> float | None:
        """The root mean square: the L2 norm of a typical entry."""
        return None if self.norm is None else self.norm / math.sqrt(max(self.size - self.nonfinite, 1))


class Summary(Mapping[str, ArraySummary], Displayable):
    """What `summary` returns: an immutable mapping from path to `ArraySummary` that prints as a table."""

    __slots__ = ("_arrays",)
    columns = ("path", "shape", "dtype", "bytes", "norm", "rms", "min", "max", "note")

    def __init__(self, arrays: Mapping[str, ArraySummary]) -> None:
        self._arrays = dict(arrays)

    @property
    def size(self) -> int:
        """The number of values in all arrays."""
        return sum(array.size for array in self.values())

    @property
    def bytes(self) -> int:
        """The memory that all arrays take."""
        return sum(array.bytes for array in self.values())

    def cells(self) -> list[tuple[str, ...]]:
        """The table as text: one tuple for each path, in the order of `columns`."""
        return [_cells(path, array) for path, array in self.items()]

    def totals(self) -> str:
        """The line under the table."""
        return f"{counted(len(self), 'array')}, {counted(self.size, 'value')}, {format_bytes(self.bytes)}"

    def __getitem__(self, path: str) -> ArraySummary:
        return self._arrays[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        rows = [self.columns, *self.cells()]
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows)]
        pads = [str.ljust] * 3 + [str.rjust] * 5 + [str.ljust]
        lines = ["  ".join(pad(cell, n) for pad, cell, n in zip(pads, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, self.totals()])


def summary(tree: PyTree) -> Summary:
    """Each array's shape, dtype, bytes, norms and range, by path.

    Arrays are measured on their devices, and only the results reach the host.

    >>> summary({"layer": {"w": jnp.array([[3.0, -4.0]])}, "seen": jnp.arange(3)})
    path     shape   dtype    bytes   norm    rms  min  max
    layer/w  (1, 2)  float32    8 B      5  3.536   -4    3
    seen     (3,)    int32     12 B  2.236  1.291    0    2
    2 arrays, 5 values, 20 B
    """
    return Summary({path: _summarize(leaf) for path, leaf in _named_arrays(tree).items()})


def format_bytes(count: float) -> str:
    """A number of bytes in decimal units.

    >>> format_bytes(256_000_000)
    '256 MB'
    """
    units = ["B", "kB", "MB", "GB", "TB", "PB"]
    while count >= 999.5 and len(units) > 1:
        count, units = count / 1000, units[1:]
    return f"{count:.3g} {units[0]}"


def _named_arrays(tree: PyTree, values: bool = True) -> dict[str, Any]:
    """A tree's arrays, with those inside a `Packed` under their own paths."""

    def readable(buffer: Any) -> Any:
        deleted = paths.is_deleted(buffer)
        return jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) if deleted or not values else buffer

    nodes = paths.flatten(tree, stop=lambda node: is_packed(node) or paths.is_sparse(node))[0]
    opened = [open_packed(jax.tree.map(readable, x)) if is_packed(x) else x for x in nodes.values()]
    return {
        paths.join(prefix, path): leaf
        for prefix, node in zip(nodes, opened)
        for path, leaf in paths.arrays(node).items()
    }


def _why_unmeasured(leaf: Any) -> str:
    """Why an array has no statistics, or an empty string if it has some."""
    for part in jax.tree.leaves(leaf):
        if isinstance(part, Tracer):
            return "traced"
        if isinstance(part, jax.ShapeDtypeStruct):
            return "shape only"
        if isinstance(part, jax.Array) and part.is_deleted():
            return "donated or deleted"
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return "random key"
    if not any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.number, jnp.bool_)):
        return "not numbers"
    return "" if math.prod(leaf.shape) else "empty"


def _summarize(leaf: Any) -> ArraySummary:
    stored = sum(math.prod(part.shape) * part.dtype.itemsize for part in jax.tree.leaves(leaf))
    result = ArraySummary(tuple(leaf.shape), str(leaf.dtype), stored, note=_why_unmeasured(leaf))
    if result.note:
        return result
    low, high, norm, nonfinite = statistics.measure(leaf)
    notes = ["rows"] * paths.is_sparse(leaf) + [f"{nonfinite:,} not finite"] * (nonfinite > 0)
    result = dataclasses.replace(result, nonfinite=nonfinite, note=", ".join(notes))
    return dataclasses.replace(result, norm=norm, min=low, max=high) if low <= high else result


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as `1 row` or `2,000 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cells(path: str, array: ArraySummary) -> tuple[str, ...]:
    numbers = ["-" if x is None else f"{x:.4g}" for x in (array.norm, array.rms, array.min, array.max)]
    name = path if path.isprintable() and path else repr(path)
    return (name, str(array.shape), array.dtype, format_bytes(array.bytes), *numbers, array.note)
