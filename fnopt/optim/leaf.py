"""What a step does to a block of one leaf's rows, be that the whole array or the rows that a batch touched."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from fnopt import jax_internals
from fnopt.engine import pieces
from fnopt.engine.indexing import along_rows
from fnopt.jax_internals import Atom, Literal, Var
from fnopt.optim import ledger as ledgers
from fnopt.optim.counts import ticked
from fnopt.optim.followers import proposed
from fnopt.optim.ledger import Ledger, Missed
from fnopt.optim.plan import Leaf
from fnopt.optim.roles import LeafStage
from fnopt.optim.rounding import noise, round_stochastically
from fnopt.optim.stage import Context, Slots
from fnopt.optim.state import Block, LeafState
from fnopt.params.paths import is_trainable, wide_dtype

T = TypeVar("T")
Totals = list[jax.Array]
Contexts = Mapping[str, Context]
"""What each stage prepared for this step, by its label."""


class Settings(NamedTuple):
    """What a row program needs of a `LeafState`. The tables of a group differ only in scalars."""

    scalars: dict[str, Slots]
    missed: Missed | None
    seeds: Block


def settings_of(states: Sequence[LeafState]) -> list[Settings]:
    """The settings of each table of a group."""
    kept = [state.ledger for state in states if state.ledger is not None]
    missed: Sequence[Missed | None] = ledgers.missed(kept) if kept else [None] * len(states)
    return [Settings(state.scalars, own, state.seeds) for state, own in zip(states, missed)]


def alone(state: LeafState) -> Settings:
    """The settings of a leaf that is in no group."""
    return settings_of([state])[0]


class GradientRows(NamedTuple):
    """Some rows with their gradient. A whole array has no `ids`, and no `touched` mask unless it is a stack."""

    stored: Block
    ids: jax.Array | None
    grad: jax.Array
    touched: jax.Array | None

    def total(self, array: jax.Array) -> jax.Array:
        """Sum over each row, for the backend to add up. A whole array is summed at once."""
        return array.sum(tuple(range(self.ids is not None, array.ndim)), array.dtype)


def upcast(block: Block) -> Block:
    """The block with its 16-bit arrays in float32."""
    return jax.tree.map(lambda x: x.astype(wide_dtype(x.dtype)) if is_trainable(x) else x, block)


def _downcast(block: Block, stored: Block, settings: Settings, step: jax.Array, ids: jax.Array | None) -> Block:
    """Round a block to the dtypes of the `stored` one."""

    def rounded(old: jax.Array, new: jax.Array, seed: jax.Array | None) -> jax.Array:
        if seed is None:
            return new.astype(old.dtype)
        return round_stochastically(new.astype(jnp.float32), noise(seed, step, ids, new.shape), old.dtype)

    return jax.tree.map(rounded, stored, block, settings.seeds)


def catch_up(leaf: Leaf, block: Block, settings: Settings) -> Block:
    """Apply the zero-gradient steps that these rows missed. Expects upcast rows."""
    param, stamp, (scalars, missed, _) = block.param, block.stamp, settings
    slots = {label: stage.catch_up(param, block.slots[label], scalars[label]) for label, stage, *_ in leaf.stages}
    if missed is not None and stamp is not None:
        param, slots = ledgers.catch_up(leaf, missed, stamp, param, slots)
        stamp = jnp.where(stamp == ledgers.FROZEN, stamp, missed.clock)
    return Block(param, slots, stamp)


def select(flags: jax.Array | None, new: T, old: T) -> T:
    """`new` where the flag of the row, or the only flag, is set, else `old`. Without flags, `new`."""
    if flags is None:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(along_rows(flags, b.ndim), a, b), new, old)


def computed_if(flag: jax.Array | None, compute: Callable[[], T], old: T) -> T:
    """`select(flag, compute(), old)`, but each result is selected before another is computed from it.

    A parameter then reads its new slots. If it read the old ones, XLA would copy those before writing over them.
    """
    if flag is None:
        return compute()
    jaxpr, constants = jax_internals.opened(jax.make_jaxpr(compute)())
    before, structure = jax.tree.flatten(old)
    env: dict[Var, Any] = dict(zip(jaxpr.constvars, constants))
    early = {atom: array for atom, array in zip(jaxpr.outvars, before) if isinstance(atom, Var)}
    early = {var: array for var, array in early.items() if var not in env and jaxpr.outvars.count(var) == 1}

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        with jax_internals.context_of(eqn):
            results = jax_internals.bind(eqn, *map(read, eqn.invars))
        env |= {var: select(flag, x, early[var]) if var in early else x for var, x in zip(eqn.outvars, results)}
    return structure.unflatten(
        env[atom] if isinstance(atom, Var) and atom in early else select(flag, read(atom), array)
        for atom, array in zip(jaxpr.outvars, before, strict=True)
    )


def prepare(leaf: Leaf, contexts: Contexts, scalars: dict[str, Slots]) -> tuple[Contexts, dict[str, Slots]]:
    """For each stage that has been prepared so far, its context for this leaf, and the leaf's new scalars."""
    leaf_contexts, new = {}, {}
    for label, stage, *_ in _prepared(leaf, contexts):
        context = contexts[label]
        if label == leaf.rule.label:
            context = functools.reduce(stage.at_rate, leaf.lr_factors, context)
        leaf_contexts[label], new[label] = stage.prepare_leaf(leaf.path, context, scalars[label])
    return leaf_contexts, new


def _prepared(leaf: Leaf, contexts: Contexts) -> list[LeafStage]:
    return [entry for entry in leaf.stages if entry.label in contexts]


def _apply_stages(
    leaf: Leaf, contexts: Contexts, settings: Settings, block: Block, grad: jax.Array, touched: jax.Array | None
) -> tuple[jax.Array, jax.Array, dict[str, Slots]]:
    """The parameter, gradient and slots after the prepared stages. Lazy ones skip the rows that are not `touched`."""
    param, slots, contexts = block.param, dict(block.slots), prepare(leaf, contexts, settings.scalars)[0]
    for label, stage, exact in _prepared(leaf, contexts):
        old = param, grad, slots[label]
        if leaf.followers and label == leaf.rule.label:
            new, old = proposed(stage, *old, contexts[label]), (param, jnp.zeros_like(grad), slots[label])
        else:
            new = stage.apply(*old, contexts[label])
        param, grad, slots[label] = select(None if exact else touched, new, old)
        if leaf.followers and label == leaf.followers[-1].label:
            param += grad.astype(param.dtype)
    return param, grad, slots


def step_rows(leaf: Leaf, contexts: Contexts, step: jax.Array, settings: Settings, rows: GradientRows) -> Block:
    """The stored rows after one step: upcast, catch up, apply every stage, and round."""
    if rows.ids is None:  # A whole array has been settled, and no row falls behind, so the ledger's clock stands still.
        settings = settings._replace(missed=None)
    block = catch_up(leaf, upcast(rows.stored), settings)
    param, _, slots = _apply_stages(leaf, contexts, settings, block, rows.grad, rows.touched if leaf.idles else None)
    stamp = block.stamp if settings.missed is None or block.stamp is None else ticked(block.stamp)
    new = _downcast(Block(param, slots, stamp), rows.stored, settings, step, rows.ids)
    if rows.ids is not None:  # A backend runs the program only on rows that are to change.
        return new
    new = new if leaf.idles else select(rows.touched, new, rows.stored)
    return new if leaf.frozen_rows is None else select(jnp.asarray(~leaf.frozen_rows), new, rows.stored)


def reads_rows(leaf: Leaf, contexts: Contexts) -> bool:
    """Whether `transformed` needs the stored rows."""
    has_update = bool(leaf.followers) and leaf.rule.label in contexts
    return has_update or any(entry.stage.reads_rows for entry in _prepared(leaf, contexts))


def transformed(leaf: Leaf, contexts: Contexts, settings: Settings, rows: GradientRows) -> jax.Array:
    """The gradient of some rows after the stages that have been prepared so far."""
    if not reads_rows(leaf, contexts):
        unused = Block(rows.grad, {label: {} for label in contexts}, None)
        return _apply_stages(leaf, contexts, settings, unused, rows.grad, None)[1]
    block = catch_up(leaf, upcast(rows.stored), settings)
    grad = _apply_stages(leaf, contexts, settings, block, rows.grad, rows.touched)[1]
    if rows.ids is None and leaf.frozen_rows is not None:
        return select(jnp.asarray(~leaf.frozen_rows), grad, rows.grad)
    return grad


@functools.cache
def square_sums(*scales: float) -> Callable[..., Totals]:
    """The function for the squared norm of each scale times the gradient, after the stages prepared so far."""

    def total(leaf: Leaf, contexts: Contexts, step: jax.Array, settings: Settings, rows: GradientRows) -> Totals:
        grad = transformed(leaf, contexts, settings, rows)
        return [rows.total(jnp.square(grad if scale == 1 else scale * grad)) for scale in scales]

    return total


def dry_run(leaf: Leaf, contexts: Contexts, step: jax.Array, settings: Settings, rows: GradientRows) -> Totals:
    """Step without writing. Returns 0, or NaN if the gradient is not finite or a stored entry would cease to be."""
    pairs = zip(jax.tree.leaves(step_rows(leaf, contexts, step, settings, rows)), jax.tree.leaves(rows.stored))
    overflowed = [jnp.isfinite(old) & ~jnp.isfinite(new) for new, old in pairs if is_trainable(old)]
    squares = 0 * rows.grad
    for flags in (flags for flags in overflowed if flags.shape == squares.shape):
        squares = jnp.where(flags, jnp.nan, squares)
    others = (
        jnp.where(flags, jnp.nan, 0).astype(squares.dtype) for flags in overflowed if flags.shape != squares.shape
    )
    return [sum(map(rows.total, others), rows.total(squares))]


def caught_up(leaf: Leaf, stored: Block, state: LeafState, step: jax.Array, ids: jax.Array | None = None) -> Block:
    """The rows at `ids`, or all, after their pending idle steps, as they are to be stored."""
    settings = alone(state)
    return _downcast(catch_up(leaf, upcast(stored), settings), stored, settings, ~step, ids)


def settle(
    leaf: Leaf, stored: Block, state: LeafState, step: jax.Array, should_step: jax.Array | None = None
) -> tuple[Block, Ledger | None]:
    """Apply every pending idle step, and return the rows and the ledger. It costs nothing when none is pending."""
    if state.ledger is None:
        return stored, None
    behind = ledgers.is_behind(state.ledger) & (True if should_step is None else should_step)
    settled = jnp.where(behind, state.ledger["clock"], state.ledger["settled"])
    if leaf.is_on_host:
        stored = pieces.updated(lambda ids, rows: caught_up(leaf, rows, state, step, ids), stored, behind)
        return stored, {**state.ledger, "settled": settled}

    def write_averages(old: Block, new: Block) -> Block:
        return old._replace(slots=old.slots | {label: new.slots[label] for label in leaf.average_slots})

    def write_param(old: Block, new: Block) -> Block:
        return old._replace(param=new.param)

    def write_rest(old: Block, new: Block) -> Block:
        return write_averages(new, old)._replace(param=old.param)

    def run(write: Callable[[Block, Block], Block], old: Block) -> tuple[Block, bool]:
        return write(old, caught_up(leaf, old, state, step)), True

    # Each part reads the old values of those after it, which would be copied if all were written at once. Handing
    # the flag from one branch to the next fixes their order.
    for write in [write_averages] * bool(leaf.average_slots) + [write_param, write_rest]:
        stored, behind = lax.cond(behind, functools.partial(run, write), lambda old: (old, False), stored)
    return stored, {**state.ledger, "settled": settled}


def from_all_rows(leaf: Leaf, function: Callable[[jax.Array | None, Block], jax.Array], stored: Block) -> jax.Array:
    """A new table, `function(None, stored)`. For one in host memory the function gets a piece's ids and rows."""
    if not leaf.is_on_host:
        return function(None, stored)
    return pieces.created(lambda ids: function(ids, pieces.rows_of(stored, ids)), leaf.shape[0], leaf.shape[1:])


def current(leaf: Leaf, settings: Settings, stored: Block) -> jax.Array:
    """Some rows of the parameter, up to date."""
    return catch_up(leaf, upcast(stored), settings).param.astype(leaf.dtype)


def current_table(leaf: Leaf, stored: Block, state: LeafState) -> jax.Array:
    """The whole parameter up to date, for a loss that uses all of it."""
    behind = state.ledger is not None and ledgers.is_behind(state.ledger)
    return lax.cond(behind, lambda: current(leaf, alone(state), stored), lambda: stored.param)
