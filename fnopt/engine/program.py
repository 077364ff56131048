"""Row programs, and the lookups and gradients that they run on.

A row program is a pure function on a block of rows that treats each row independently. It holds all that a step does to
a group of tables, and knows nothing of how rows are gathered, deduplicated or written. There are two kinds:

    to read:    function(own, *stored) -> [row]
    to update:  function(own, *stored, ids, grad, touched) -> [*new_stored, *totals]

The rows of a block are all from one table, and `own` has the scalars in which that table differs from the others of its
group. `stored` has the rows of the table and of its slots, such as Adam's moments. `grad` is the row's gradient, summed
over all occurrences of its id in the batch, and `touched` is false if there were none. Each total is one number for
each row, such as a squared norm, which the backend sums over the rows of each table.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.engine.indexing import along_rows
from fnopt.engine.mesh import ShardAxes
from fnopt.jax_internals import Jaxpr
from fnopt.params.paths import AnyArray, PyTree

Table = Sequence[jax.Array]
"""A parameter and its slots. The tables of a group differ only in their number of rows."""


class UnsupportedError(Exception):
    """A backend cannot take an operation. The message says why."""


class Results(NamedTuple):
    """For each table the rows of its lookups, or its new arrays; and each total, with an entry for each table."""

    arrays: list[list[jax.Array]]
    totals: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """What to do to the rows of a group of tables."""

    function: Callable[..., Sequence[jax.Array]]
    own: Sequence[AnyArray] = ()
    """Vectors with an entry for each table."""
    writes: bool = True
    """If not, an update returns only its totals."""
    is_linear: bool = False
    """Whether it adds a multiple of the gradient to one array, so that equal ids need not be found."""
    paths: tuple[str, ...] = ()
    """What `report` calls the tables."""

    @classmethod
    def over(cls, function: Callable[..., Sequence[jax.Array]], settings: Sequence[PyTree]) -> "RowProgram":
        """The program `function(settings[i], *rows)` for table `i`. What the settings do not share must be scalars."""
        structure, columns = jax.tree.structure(settings[0]), list(zip(*map(jax.tree.leaves, settings)))
        differing = [i for i, column in enumerate(columns) if any(leaf is not column[0] for leaf in column)]

        def with_own(own: Sequence[jax.Array], *rows: jax.Array) -> Sequence[jax.Array]:
            leaves = dict(enumerate(column[0] for column in columns)) | dict(zip(differing, own))
            return function(structure.unflatten(leaves.values()), *rows)

        return cls(with_own, [_stacked(columns[i]) for i in differing])

    def own_of(self, table: int) -> list[AnyArray]:
        return [vector[table] for vector in self.own]

    def part(self, tables: slice) -> "RowProgram":
        return dataclasses.replace(self, own=[vector[tables] for vector in self.own], paths=self.paths[tables])

    def argument_types(self, table: Table, grad: "RowGradient | None" = None) -> list[PyTree]:
        """The shapes and dtypes of the function's arguments, for a block of one row."""
        leading = 1 if grad is None else grad.leading_axes(table)
        types = [((1, *array.shape[leading:]), array.dtype) for array in table]
        types += [] if grad is None else [((1,), np.int32), ((1, *grad.row_shape), grad.dtype), ((1,), bool)]
        own = [jax.ShapeDtypeStruct((), vector.dtype) for vector in self.own]
        return [own, *(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types)]

    def row_type(self, table: Table) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one row that a read gives."""
        (block,) = jax.eval_shape(lambda *arguments: self.function(*arguments), *self.argument_types(table))
        return jax.ShapeDtypeStruct(block.shape[1:], block.dtype)

    def trace(self, table: Table, grad: "RowGradient | None" = None) -> "Traced":
        with jax_internals.known_primitives():
            traced = jax.make_jaxpr(self.function)(*self.argument_types(table, grad))
        return Traced(*jax_internals.with_constants_as_arguments(traced))


def _stacked(scalars: Sequence[AnyArray]) -> AnyArray:
    return (jnp if any(isinstance(scalar, jax.Array) for scalar in scalars) else np).stack(scalars)


class Traced(NamedTuple):
    """A row program's function as traced on one row. The jaxpr takes `constants`, all that it captured, first."""

    jaxpr: Jaxpr
    constants: Sequence[jax.Array]

    def __call__(self, own: Sequence[jax.Array], *blocks: jax.Array) -> list[jax.Array]:
        def one(*rows: jax.Array) -> list[jax.Array]:
            results = jax_internals.eval_jaxpr(self.jaxpr, (), *self.constants, *own, *(row[None] for row in rows))
            return [result[0] for result in results]

        return jax.vmap(one)(*blocks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """Bags of rows to read: result `b` is the sum over `i` of `table[ids[b, i]] * weights[b, i]`.

    A plain lookup has bags of one id. An id out of range reads a row of `fill`, or with None the nearest row.
    """

    ids: jax.Array
    weights: jax.Array | None = None
    fill: float | None = dataclasses.field(default=0.0, metadata={"static": True})

    def weights_as(self, dtype: np.dtype) -> jax.Array | None:
        return None if self.weights is None else self.weights.astype(dtype)


class View(NamedTuple):
    """Entries of an array, as a matrix with strides. `wraps_at` is added to those that are negative as int32."""

    offset: Any
    rows: Any
    row_stride: Any
    columns: Any
    column_stride: Any
    wraps_at: Any = 0


class LookupGradient(NamedTuple):
    """The gradient from one lookup: `values[b] * weights[b, i]` is added to row `ids[b, i]`.

    So a pooled lookup keeps one gradient row for each bag, not for each id.
    """

    ids: jax.Array
    values: jax.Array
    weights: jax.Array | None = None

    def for_each_id(self) -> jax.Array:
        """One gradient row for each entry of `ids`, flattened."""
        values = jnp.broadcast_to(self.values[:, None], self.ids.shape + self.values.shape[1:])
        values = values if self.weights is None else values * along_rows(self.weights, values.ndim)
        return values.reshape(self.ids.size, *self.values.shape[1:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fetched:
    """The `rows` at up to `size` distinct sorted `ids` of a table in host memory, for the first `arrays` of it.

    A CPU fetches nothing, and keeps only the numbers.
    """

    ids: Any
    rows: list[jax.Array]
    size: int = dataclasses.field(metadata={"static": True})
    arrays: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradient:
    """A table's sparse gradient: the sum of those from its lookups, in at least float32.

    Ids may repeat, and those out of range are padding. `idle` lists more rows, without repeats, that take a step with
    a zero gradient if the batch does not touch them.
    """

    terms: tuple[LookupGradient, ...]
    idle: jax.Array | None
    num_rows: int = dataclasses.field(metadata={"static": True})
    shard_axes: ShardAxes = dataclasses.field(default=None, metadata={"static": True})
    fetched: tuple[Fetched, ...] = ()
    """For a table in host memory, what the loss's lookups brought over the bus."""
    staged: tuple[Any, ...] | None = None
    """From `host.staged`: all its rows as a `Fetched`, and where in those each term's ids and the idle ones are."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.terms[0].values.shape[1:]

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def size(self) -> int:
        """How many ids there are, the idle ones included."""
        return sum(term.ids.size for term in self.terms) + (0 if self.idle is None else len(self.idle))

    @property
    def dtype(self) -> np.dtype:
        return self.terms[0].values.dtype

    def leading_axes(self, table: Table) -> int:
        """How many leading axes index rows. Stacked tables have several, since XLA would copy them to reshape."""
        return table[0].ndim - len(self.row_shape) if table else 1

    def ids(self) -> jax.Array:
        return jnp.concatenate([term.ids.reshape(-1) for term in self.terms])

    def values(self) -> jax.Array:
        return jnp.concatenate([term.for_each_id() for term in self.terms])

    def all_ids(self) -> jax.Array:
        return self.ids() if self.idle is None else jnp.concatenate([self.ids(), self.idle])
