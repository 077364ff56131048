"""One step on one leaf: by its rows where that is cheaper, else on the whole array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.optim import block as blocks
from fnopt.optim import ledger as ledgers
from fnopt.optim.block import Block, Books
from fnopt.optim.plan import Leaf
from fnopt.optim.rowloop import chunk_rows, update_rows
from fnopt.params.paths import wide_dtype
from fnopt.sparse.distinct import at, distinct, in_range, sum_by
from fnopt.sparse.mesh import mesh_of, replicate, take_rows
from fnopt.sparse.rows import Rows, along_rows


class Gradient(NamedTuple):
    """A leaf's gradient, in at least float32 and zero on frozen rows, in one of three forms.

    Whole: `ids` is None. Merged: the first `used` ids are distinct, and the rest are filler with zero
    values. Raw: `used` is None, ids may repeat, and the values become the step itself. `touched` marks the
    rows that the batch named, where there are others.
    """

    values: jax.Array
    ids: jax.Array | None = None
    used: Any = None
    touched: jax.Array | None = None
    written: Any = None
    """How many rows `info` reports."""

    @property
    def is_raw(self) -> bool:
        return self.ids is not None and self.used is None


def restrict(leaf: Leaf, grad: Any, param: jax.Array, books: Books) -> Gradient:
    """Bring a gradient into the form in which the leaf is stepped most cheaply."""
    dtype, frozen = wide_dtype(leaf.dtype), leaf.frozen_rows
    if not isinstance(grad, Rows):
        values = jnp.asarray(grad, dtype)
        return Gradient(
            values if frozen is None else jnp.where(along_rows(jnp.asarray(frozen), values.ndim), 0, values)
        )

    rows, mesh = leaf.shape[0], mesh_of((param, grad))
    ids, values = replicate(grad.ids, mesh), replicate(grad.values.astype(dtype), mesh)
    size = len(ids)
    if books.ledger is not None and rows > 2 * size:
        ids = jnp.concatenate([ids, ledgers.due_rows(leaf, books.ledger)])
    if frozen is not None:
        ids = jnp.where(take_rows(jnp.asarray(frozen), ids), -1, ids)

    if _is_one_scatter(leaf):
        real = in_range(ids, rows)
        return Gradient(jnp.where(along_rows(real, values.ndim), values, 0), ids, written=real.sum(dtype=jnp.int32))
    if leaf.couples_rows:
        return Gradient(sum_by(ids, values, rows), written=rows)
    if rows <= 2 * size or (leaf.idles and not leaf.has_ledger):
        touched = at(jnp.zeros(rows, bool), ids, "set", True)
        return Gradient(sum_by(ids, values, rows), touched=touched, written=touched.sum(dtype=jnp.int32))

    chunk = chunk_rows(leaf.shape[1:])
    padding = -len(ids) % chunk if len(ids) > chunk else int(not len(ids))
    found = distinct(jnp.pad(ids, (0, padding), constant_values=-1), rows)
    place = found.place[:size]
    merged = Gradient(sum_by(place, values, len(found.ids)), found.ids, found.used, written=found.used)
    if books.ledger is None:
        return merged
    touched = at(jnp.zeros(len(found.ids), bool), place, "set", True)
    return merged._replace(touched=touched, written=touched.sum(dtype=jnp.int32))


def _is_one_scatter(leaf: Leaf) -> bool:
    others = [use for use in leaf.uses if use.stage.phase != "guard" and use is not leaf.rule]
    return leaf.rule.stage.is_linear and not others and leaf.dtype == wide_dtype(leaf.dtype)


def step_leaf(
    leaf: Leaf,
    stored: Block,
    books: Books,
    grad: Gradient,
    contexts: dict[str, Any],
    step: jax.Array,
    go: Any,
) -> tuple[Block, Any]:
    """The leaf's new rows and ledger. If `go` is not None, nothing changes unless it is true."""
    if grad.ids is None:
        return _step_whole(leaf, stored, books, grad, contexts, step, go)
    ids = grad.ids if go is None else jnp.where(go, grad.ids, -1)
    if grad.is_raw:
        return stored._replace(param=at(stored.param, ids, "add", grad.values)), None

    def change(rows: Block, ids: jax.Array, inputs: Any) -> Block:
        new = blocks.run_stages(leaf, blocks.catch_up(leaf, blocks.widen(rows), books), inputs[0], contexts, inputs[1])
        new = new if new.stamp is None else new._replace(stamp=new.stamp + 1)
        return blocks.narrow(leaf, new, rows, step, ids)

    new = update_rows(change, stored, ids, grad.used, (grad.values, grad.touched), chunk_rows(leaf.shape[1:]))
    if books.ledger is None:
        return new, None
    return new, blocks.choose(go, ledgers.advance(leaf, books.ledger, contexts), books.ledger)


def _step_whole(
    leaf: Leaf,
    stored: Block,
    books: Books,
    grad: Gradient,
    contexts: dict[str, Any],
    step: jax.Array,
    go: Any,
) -> tuple[Block, Any]:
    """Every row is written, so no row falls behind and the ledger's clock stands still."""
    stored, ledger = settle_leaf(leaf, stored, books, step, go)
    start = blocks.catch_up(leaf, blocks.widen(stored), books._replace(ledger=None))
    new = blocks.narrow(leaf, blocks.run_stages(leaf, start, grad.values, contexts, grad.touched), stored, step, None)
    if leaf.frozen_rows is not None:
        new = blocks.choose(jnp.asarray(~leaf.frozen_rows), new, stored)
    if grad.touched is not None and not leaf.idles and any(use.stage.is_average for use in leaf.uses):
        # An average could catch up here, but lazy slots keep their bits.
        new = blocks.choose(grad.touched, new, stored)
    return blocks.choose(go, new, stored), ledger


def settle_leaf(leaf: Leaf, stored: Block, books: Books, step: jax.Array, go: Any = None) -> tuple[Block, Any]:
    """Apply every pending idle step. It costs nothing when none is pending."""
    if books.ledger is None:
        return stored, None

    def all_rows(stored: Block) -> Block:
        return blocks.narrow(leaf, blocks.catch_up(leaf, blocks.widen(stored), books), stored, ~step, None)

    behind = ledgers.is_behind(books.ledger) & (True if go is None else go)
    settled = jnp.where(behind, books.ledger["clock"], books.ledger["settled"])
    return lax.cond(behind, all_rows, lambda stored: stored, stored), {**books.ledger, "settled": settled}
