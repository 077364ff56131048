"""What the interpreter knows about a value, beside the value itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fnopt.compat import JaxprEqn
from fnopt.sparse.rows import Rows


class Table(NamedTuple):
    """The value is a parameter, and `read(ids)` gives its rows.

    If `stored`, the value already lies in memory and lookups may read it directly. Otherwise they must go
    through `read`, so that the whole value is never computed. `pool(ids, weights)` gives the sums of bags of rows,
    in at least float32, where a backend can add them up as it reads them.
    """

    read: Callable[[jax.Array], jax.Array]
    stored: bool = False
    pool: Callable[[jax.Array, jax.Array | None], jax.Array] | None = None


class Sparse(NamedTuple):
    """The value is the sum of `parts`; with none it is zero.

    Inside a scan, `carry` is the position of the carried value that the parts are added to.
    """

    parts: tuple[Rows, ...] = ()
    carry: object | None = None


class Cause(NamedTuple):
    """The value is dense because of this equation. `zero` marks zeros that no lookup could add to."""

    eqn: JaxprEqn
    zero: bool = False


class Gathered(NamedTuple):
    """The value is whole rows `ids` of a table, each times its weight. Padding stands for a row of `fill`."""

    table: Table
    ids: jax.Array
    fill: float
    weights: jax.Array | None = None


class BroadcastProduct(NamedTuple):
    """The value is the product of `factors`, broadcast. Each has as many axes as the value."""

    factors: tuple[jax.Array, ...]


class Noted(NamedTuple):
    """A value as JAX would compute it. If only its note is used, the compiler removes the computation."""

    value: Any
    note: Table | Sparse | Gathered | BroadcastProduct | Cause | None = None


def parts_of(item: Noted) -> tuple[Rows, ...] | None:
    """The row gradients that add up to the value, if it is nothing more than those."""
    note = item.note
    return note.parts if isinstance(note, Sparse) and note.carry is None else None
