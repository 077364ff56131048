"""What a step does to one leaf. `step_rows` is its row program, and also steps a whole array."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.engine import backend
from fnopt.engine.indexing import along_rows, in_range
from fnopt.engine.mesh import ShardAxes
from fnopt.engine.program import RowGradient
from fnopt.optim import ledger as ledgers
from fnopt.optim.gradients import DenseGradient, LeafGradient, MaskedGradient
from fnopt.optim.plan import Leaf, Use
from fnopt.optim.rounding import noise, round_stochastically
from fnopt.optim.state import Block, LeafState
from fnopt.params.paths import Arrays, is_trainable, wide_dtype

T = TypeVar("T")
Contexts = Mapping[str, Any]
"""What each stage prepared for this step, by its label."""


def upcast(block: Block) -> Block:
    return jax.tree.map(lambda x: x.astype(wide_dtype(x.dtype)) if is_trainable(x) else x, block)


def _downcast(block: Block, stored: Block, state: LeafState, step: jax.Array, ids: jax.Array | None) -> Block:
    """Give a block the types of the `stored` one."""

    def fit(new: jax.Array, old: jax.Array, seed: jax.Array | None) -> jax.Array:
        if seed is None:
            return new.astype(old.dtype)
        return round_stochastically(new.astype(jnp.float32), noise(seed, step, ids, new.shape), old.dtype)

    return jax.tree.map(lambda old, new, seed: fit(new, old, seed), stored, block, state.seeds)


def catch_up(leaf: Leaf, block: Block, state: LeafState) -> Block:
    """Apply the zero-gradient steps that these rows missed. Expects upcast rows."""
    param, stamp = block.param, block.stamp
    slots = {
        use.label: use.stage.catch_up(param, block.slots[use.label], state.scalars[use.label]) for use in leaf.uses
    }
    if state.ledger is not None and stamp is not None:
        param, slots = ledgers.catch_up(leaf, state.ledger, stamp, param, slots)
        stamp = jnp.where(stamp == ledgers.RESTING, stamp, state.ledger["clock"])
    return Block(param, slots, stamp)


def choose(flags: jax.Array | None, new: T, old: T) -> T:
    """`new` where the flag of the row, or the only flag, is set, else `old`. Without flags, `new`."""
    if flags is None:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(along_rows(flags, b.ndim), a, b), new, old)


def _prepare(
    leaf: Leaf, uses: tuple[Use, ...], contexts: Contexts, state: LeafState
) -> tuple[Contexts, dict[str, Arrays]]:
    """Each stage's context for this leaf, and the leaf's new scalars."""
    prepared = {
        use.label: use.stage.prepare_leaf(leaf.path, contexts[use.label], state.scalars[use.label]) for use in uses
    }
    return {label: both[0] for label, both in prepared.items()}, {label: both[1] for label, both in prepared.items()}


class _Rows(NamedTuple):
    """Some rows with their gradient. For a whole array there are no `ids`, and `touched` may be None."""

    stored: Block
    ids: jax.Array | None
    grad: jax.Array
    touched: jax.Array | None

    def total(self, array: jax.Array) -> jax.Array:
        """Sum over each row, for the backend to add up. A whole array is summed at once."""
        return array.sum(tuple(range(self.ids is not None, array.ndim)), array.dtype)


def _apply_stages(
    uses: tuple[Use, ...], contexts: Contexts, block: Block, grad: jax.Array, touched: jax.Array | None
) -> tuple[jax.Array, jax.Array, dict[str, Arrays]]:
    """The parameter, gradient and slots after some stages. Lazy ones leave alone the rows that are not `touched`."""
    param, slots = block.param, dict(block.slots)
    for label, stage, exact, _ in uses:
        old = param, grad, slots[label]
        param, grad, slots[label] = choose(None if exact else touched, stage.apply(*old, contexts[label]), old)
    return param, grad, slots


def step_rows(leaf: Leaf, contexts: Contexts, state: LeafState, step: jax.Array, rows: _Rows) -> Block:
    """The stored rows after one step: upcast, catch up, apply every stage, and round."""
    block = catch_up(leaf, upcast(rows.stored), state)
    param, _, slots = _apply_stages(leaf.uses, contexts, block, rows.grad, rows.touched if leaf.idles else None)
    stamp = block.stamp
    if state.ledger is not None and stamp is not None:
        stamp += 1
    new = _downcast(Block(param, slots, stamp), rows.stored, state, step, rows.ids)
    if rows.ids is not None:  # A backend runs the program only on rows that are to change.
        return new
    new = new if leaf.idles else choose(rows.touched, new, rows.stored)
    return new if leaf.frozen_rows is None else choose(jnp.asarray(~leaf.frozen_rows), new, rows.stored)


def _whole(stored: Block, grad: DenseGradient | MaskedGradient) -> _Rows:
    return _Rows(stored, None, grad.values, grad.touched if isinstance(grad, MaskedGradient) else None)


def _as_program(function: Callable[[_Rows], Any], stored: Block | None) -> Callable[..., list[jax.Array]]:
    structure = jax.tree.structure(stored)
    return lambda *arrays: jax.tree.leaves(function(_Rows(structure.unflatten(arrays[:-3]), *arrays[-3:])))


def _reduce(
    function: Callable[[_Rows], tuple[jax.Array, ...]], stored: Any, grad: LeafGradient
) -> tuple[jax.Array, ...]:
    if isinstance(grad, RowGradient):
        return tuple(backend.reduce_rows(_as_program(function, stored), jax.tree.leaves(stored), grad))
    return function(_whole(stored, grad))


def _transformed(leaf: Leaf, contexts: Contexts, state: LeafState, rows: _Rows) -> jax.Array:
    """The gradient of some rows after the stages that have been prepared so far."""
    uses = tuple(use for use in leaf.uses if use.label in contexts)
    contexts = _prepare(leaf, uses, contexts, state)[0]
    if not _reads_rows(leaf, contexts):  # The gradient stands in for the parameter, which nothing uses.
        return _apply_stages(uses, contexts, Block(rows.grad, {x: {} for x in contexts}, None), rows.grad, None)[1]
    grad = _apply_stages(uses, contexts, catch_up(leaf, upcast(rows.stored), state), rows.grad, rows.touched)[1]
    if rows.ids is None and leaf.frozen_rows is not None:
        return choose(jnp.asarray(~leaf.frozen_rows), grad, rows.grad)
    return grad


def _reads_rows(leaf: Leaf, contexts: Contexts) -> bool:
    return any(use.stage.reads_rows for use in leaf.uses if use.label in contexts)


def transformed_gradient(
    leaf: Leaf, contexts: Contexts, stored: Block, state: LeafState, grad: DenseGradient
) -> jax.Array:
    """A dense gradient after the stages that have been prepared so far."""
    return _transformed(leaf, contexts, state, _whole(stored, grad))


def square_sum(leaf: Leaf, contexts: Contexts, stored: Block, state: LeafState, grad: LeafGradient) -> jax.Array:
    """The squared norm of the gradient after the stages that have been prepared so far, with repeated ids summed."""

    def squares(rows: _Rows) -> tuple[jax.Array]:
        return (rows.total(jnp.square(_transformed(leaf, contexts, state, rows))),)

    return _reduce(squares, stored if _reads_rows(leaf, contexts) else None, grad)[0]


def size(leaf: Leaf, grad: LeafGradient) -> jax.Array:
    """The squared norm of the gradient as it was given, for a guard that does not rehearse."""
    return _reduce(lambda rows: (rows.total(jnp.square(rows.grad)),), None, grad)[0]


def rehearse(
    leaf: Leaf, contexts: Contexts, stored: Block, state: LeafState, grad: LeafGradient, step: jax.Array
) -> jax.Array:
    """Step without writing. The result is finite if the gradient's norm is, and no stored entry ceases to be."""
    contexts = _prepare(leaf, leaf.uses, contexts, state)[0]
    state = state if isinstance(grad, RowGradient) else state._replace(ledger=None)

    def check(rows: _Rows) -> tuple[jax.Array]:
        pairs = zip(jax.tree.leaves(step_rows(leaf, contexts, state, step, rows)), jax.tree.leaves(rows.stored))
        spoiled = [jnp.isfinite(old) & ~jnp.isfinite(new) for new, old in pairs if is_trainable(old)]
        entries = jnp.square(rows.grad)
        for flags in (flags for flags in spoiled if flags.shape == entries.shape):
            entries = jnp.where(flags, jnp.nan, entries)
        others = (
            jnp.where(flags, jnp.nan, 0).astype(entries.dtype) for flags in spoiled if flags.shape != entries.shape
        )
        return (sum(map(rows.total, others), rows.total(entries)),)

    return _reduce(check, stored, grad)[0]


class Stepped(NamedTuple):
    """A leaf after a step, with how many rows its gradient named and, if asked for, the gradient's squared norm."""

    stored: Block
    state: LeafState
    rows: jax.Array
    square_sum: jax.Array | None


def step_leaf(
    leaf: Leaf,
    contexts: Contexts,
    stored: Block,
    state: LeafState,
    grad: LeafGradient,
    step: jax.Array,
    should_step: jax.Array | None,
) -> Stepped:
    """If `should_step` is given, nothing changes unless it is true."""
    contexts, scalars = _prepare(leaf, leaf.uses, contexts, state)
    measured = leaf.is_watched and should_step is None

    def squares(rows: _Rows) -> list[jax.Array]:
        return [rows.total(jnp.square(rows.grad))] if measured else []

    match grad:
        case DenseGradient() | MaskedGradient():  # No row falls behind, so the ledger's clock stands still.
            with backend.xla_because("its gradient is dense"):
                stored, ledger = settle(leaf, stored, state, step, should_step)
                rows = _whole(stored, grad)
                new, totals = step_rows(leaf, contexts, state._replace(ledger=None), step, rows), squares(rows)
                count = grad.count if isinstance(grad, DenseGradient) else grad.touched.sum()
                new, count = choose(should_step, (new, jnp.int32(count)), (stored, jnp.int32(0)))
        case RowGradient():

            def program(rows: _Rows) -> tuple[Any, ...]:
                return step_rows(leaf, contexts, state, step, rows), jnp.int32(rows.touched), squares(rows)

            tables, structure = jax.tree.flatten(stored)
            results = backend.update_rows(_as_program(program, stored), tables, grad, should_step, leaf.is_linear)
            new, (count, *totals) = structure.unflatten(results[: len(tables)]), results[len(tables) :]
            if leaf.is_linear:  # Not every backend merges its ids, so each one counts.
                count = sum(in_range(term.ids, grad.num_rows).sum(dtype=jnp.int32) for term in grad.terms)
                count = choose(should_step, jnp.asarray(count), jnp.int32(0))
            ledger = state.ledger and choose(should_step, ledgers.advance(leaf, state.ledger, contexts), state.ledger)
    state = state._replace(scalars=choose(should_step, scalars, state.scalars), ledger=ledger)
    return Stepped(new, state, count, totals[0] if measured else None)


def caught_up(leaf: Leaf, stored: Block, state: LeafState, step: jax.Array) -> Block:
    """All the rows after their pending idle steps, as they are to be stored."""
    return _downcast(catch_up(leaf, upcast(stored), state), stored, state, ~step, None)


def settle(
    leaf: Leaf, stored: Block, state: LeafState, step: jax.Array, wanted: jax.Array | None = None
) -> tuple[Block, Arrays | None]:
    """Apply every pending idle step, and return the rows and the ledger. It costs nothing when none is pending."""
    if state.ledger is None:
        return stored, None
    behind = ledgers.is_behind(state.ledger) & (True if wanted is None else wanted)
    settled = jnp.where(behind, state.ledger["clock"], state.ledger["settled"])

    def write_averages(old: Block, new: Block) -> Block:
        return old._replace(slots=old.slots | {label: new.slots[label] for label in leaf.followers})

    def write_param(old: Block, new: Block) -> Block:
        return old._replace(param=new.param)

    def write_rest(old: Block, new: Block) -> Block:
        return write_averages(new, old)._replace(param=old.param)

    def run(write: Callable[[Block, Block], Block], old: Block) -> tuple[Block, bool]:
        return write(old, caught_up(leaf, old, state, step)), True

    # Each part reads the old values of those after it, which would be copied if all were written at once. Handing
    # the flag from one branch to the next fixes their order.
    for write in [write_averages] * bool(leaf.followers) + [write_param, write_rest]:
        stored, behind = lax.cond(behind, functools.partial(run, write), lambda old: (old, False), stored)
    return stored, {**state.ledger, "settled": settled}


def _current(leaf: Leaf, stored: Block, state: LeafState) -> jax.Array:
    return catch_up(leaf, upcast(stored), state).param.astype(leaf.dtype)


def current_rows(
    leaf: Leaf, axes: ShardAxes, widen: bool, share: tuple[Block, LeafState], ids: jax.Array, weights: jax.Array | None
) -> jax.Array:
    """`backend.read_rows` for a table whose stored rows are behind."""
    state, (tables, structure) = share[1], jax.tree.flatten(share[0])

    def program(*rows: jax.Array) -> list[jax.Array]:
        return [
            _current(leaf, structure.unflatten(rows), state).astype(wide_dtype(leaf.dtype) if widen else leaf.dtype)
        ]

    return backend.read_rows(program, tables, ids, weights, axes)


def current_table(leaf: Leaf, stored: Block, state: LeafState) -> jax.Array:
    behind = state.ledger is not None and ledgers.is_behind(state.ledger)
    return lax.cond(behind, lambda: _current(leaf, stored, state), lambda: stored.param)
