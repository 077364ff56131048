"""One step on one leaf: by its rows where that is cheaper, else on the whole array."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.engine.distinct import distinct
from fnopt.engine.indexing import along_rows, at, in_range
from fnopt.engine.mesh import mesh_of, replicate, take_rows
from fnopt.engine.terms import add_terms, with_ids
from fnopt.optim import block as blocks
from fnopt.optim import ledger as ledgers
from fnopt.optim.block import Block, Books
from fnopt.optim.masking import change_where
from fnopt.optim.plan import Leaf
from fnopt.optim.rowloop import chunk_rows, update_rows
from fnopt.params.paths import wide_dtype
from fnopt.sparse.rows import Rows, terms_of


class Gradient(NamedTuple):
    """A leaf's gradient, in at least float32 and zero on frozen rows, in one of three forms.

    Whole: `ids` is None. Merged: the first `used` ids are distinct, and the rest are filler with zero
    values. Raw: the values are a list of `Terms`, whose ids may repeat, and they become the step itself.
    `touched` marks the rows that the batch named, where there are others.
    """

    values: Any
    ids: jax.Array | None = None
    used: Any = None
    touched: jax.Array | None = None
    written: Any = None
    """How many rows `info` reports."""

    @property
    def is_raw(self) -> bool:
        return isinstance(self.values, list)


def restrict(leaf: Leaf, grad: Any, param: jax.Array, books: Books) -> Gradient:
    """Bring a gradient into the form in which the leaf is stepped most cheaply."""
    dtype, frozen = wide_dtype(leaf.dtype), leaf.frozen_rows
    if not isinstance(grad, Rows):
        values = jnp.asarray(grad, dtype)
        return Gradient(
            values if frozen is None else jnp.where(along_rows(jnp.asarray(frozen), values.ndim), 0, values)
        )

    rows, mesh = leaf.shape[0], mesh_of((param, grad))
    ids = replicate(grad.ids, mesh)
    terms = [own._replace(values=replicate(own.values.astype(dtype), mesh)) for own in terms_of(grad)]
    size, is_small = len(ids), _is_small(leaf, len(ids))
    if books.ledger is not None and not is_small:
        ids = jnp.concatenate([ids, ledgers.due_rows(leaf, books.ledger)])
    if frozen is not None:
        ids = jnp.where(take_rows(jnp.asarray(frozen), ids), -1, ids)

    def summed(places: jax.Array, count: int) -> jax.Array:
        return add_terms(jnp.zeros((count, *leaf.shape[1:]), dtype), with_ids(terms, places))

    if _is_one_scatter(leaf):
        steps = [own.only(in_range(own.ids, rows)) for own in with_ids(terms, ids)]
        return Gradient(steps, written=in_range(ids, rows).sum(dtype=jnp.int32))
    if leaf.couples_rows:
        return Gradient(summed(ids, rows), written=rows)
    if is_small or (leaf.idles and not leaf.has_ledger):
        return _marked(Gradient(summed(ids, rows)), ids)

    chunk = chunk_rows(leaf.shape[1:])
    padding = -len(ids) % chunk if len(ids) > chunk else int(not len(ids))
    found = distinct(jnp.pad(ids, (0, padding), constant_values=-1), rows)
    place = found.place[:size]
    merged = Gradient(summed(place, len(found.ids)), found.ids, found.used, written=found.used)
    return merged if books.ledger is None else _marked(merged, place)


def _marked(grad: Gradient, places: jax.Array) -> Gradient:
    touched = at(jnp.zeros(len(grad.values), bool), places, "set", True)
    return grad._replace(touched=touched, written=touched.sum(dtype=jnp.int32))


def _is_small(leaf: Leaf, ids: int) -> bool:
    """Whether a pass over the whole table is quicker. Merging an id costs about as much as stepping 16 entries."""
    width = math.prod(leaf.shape[1:])
    return leaf.shape[0] * width <= ids * (width + 16)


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
    if grad.is_raw:
        steps = [own if go is None else own._replace(ids=jnp.where(go, own.ids, -1)) for own in grad.values]
        return stored._replace(param=add_terms(stored.param, steps)), None
    if grad.ids is None:
        return _step_whole(leaf, stored, books, grad, contexts, step, go)
    ids = grad.ids if go is None else jnp.where(go, grad.ids, -1)

    def change(rows: Block, ids: jax.Array, inputs: Any) -> Block:
        new = blocks.run_stages(leaf, blocks.catch_up(leaf, blocks.widen(rows), books), inputs[0], contexts, inputs[1])
        new = new if new.stamp is None else new._replace(stamp=new.stamp + 1)
        return blocks.narrow(leaf, new, rows, step, ids)

    inputs, chunk = (grad.values, grad.touched), chunk_rows(leaf.shape[1:])
    new = update_rows(change, stored, ids, grad.used, inputs, chunk, reused=books.ledger is not None)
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

    def change(stored: Block, touched: jax.Array | None = None) -> Block:
        start = blocks.catch_up(leaf, blocks.widen(stored), books._replace(ledger=None))
        return blocks.narrow(leaf, blocks.run_stages(leaf, start, grad.values, contexts, touched), stored, step, None)

    if grad.touched is not None and not leaf.idles:  # Every stage is lazy, and no frozen row is touched.
        return change_where(grad.touched if go is None else grad.touched & go, change, stored), ledger
    new = change(stored, grad.touched)
    if leaf.frozen_rows is not None:
        new = blocks.choose(jnp.asarray(~leaf.frozen_rows), new, stored)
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
