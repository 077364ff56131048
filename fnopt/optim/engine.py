"""The operations of an optimizer, on arrays by path and under a trace."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.engine.mesh import take_rows
from fnopt.optim import block as blocks
from fnopt.optim import health, tables
from fnopt.optim import ledger as ledgers
from fnopt.optim.block import Block, Books
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.sharding import automatic
from fnopt.optim.stage import Now
from fnopt.optim.state import State, fresh, put, take
from fnopt.optim.tables import Gradient
from fnopt.params.paths import Arrays
from fnopt.sparse.derive import Lagging
from fnopt.sparse.notes import Noted, Table


def restrict(plan: Plan, params: Arrays, state: State, grads: Arrays) -> dict[str, Gradient]:
    """The first half of a step, which only reads: bring each gradient into the form that is cheapest to apply."""
    forms = {}
    for path, grad in grads.items():
        leaf = plan.leaves[path]
        form = tables.restrict(leaf, grad, params[path], take(leaf, params, state)[1])
        forms[path] = _as_step(plan, leaf, params, state, form) if form.is_raw else form
    return forms


def _as_step(plan: Plan, leaf: Leaf, params: Arrays, state: State, form: Gradient) -> Gradient:
    """Apply a linear rule here, where it fuses with the backward pass. Later it would be a pass of its own."""
    label, rule, _ = leaf.rule
    context = rule.prepare(state.stages[label], Now(state.step, plan.scope(label, params), {}, {}))[0]
    steps = [rule.apply(jnp.zeros_like(own.values), own.values, {}, context)[0] for own in form.values]
    return form._replace(values=[own._replace(values=step) for own, step in zip(form.values, steps)])


def update(
    plan: Plan, params: Arrays, state: State, forms: dict[str, Gradient], extra: Mapping[str, Any]
) -> tuple[Arrays, State]:
    """The second half: prepare every stage, then step each leaf that has a gradient."""
    shares = {path: take(plan.leaves[path], params, state) for path in forms}
    values = {path: form.values for path, form in forms.items()}
    verdicts, state = health.inspect(plan, values, state)

    contexts, shared = {}, {}
    for label, stage in plan.stages.items():
        members = plan.members[label]
        now = Now(state.step, plan.scope(label, params), {p: values[p] for p in members if p in values}, extra)
        contexts[label], advanced, transformed = stage.prepare(state.stages[label], now)
        values |= transformed
        go = health.go_ahead([plan.leaves[p] for p in members], verdicts)
        shared[label] = blocks.choose(go, advanced, state.stages[label])

    written = jnp.zeros((), jnp.int32)
    for path, (stored, books) in shares.items():
        leaf, own, scalars = plan.leaves[path], {}, {}
        go = health.go_ahead([leaf], verdicts)
        for label, stage, _ in leaf.uses:
            own[label], scalars[label] = stage.prepare_leaf(path, contexts[label], books.scalars[label])
        form = forms[path]._replace(values=values[path])
        block, ledger = tables.step_leaf(leaf, stored, books, form, own, state.step, go)
        shares[path] = block, Books(blocks.choose(go, scalars, books.scalars), ledger)
        if form.written is not None:
            written += form.written if go is None else jnp.where(go, form.written, 0)

    progress = (state.step + 1, state.log | {"rows_updated": written})
    go = health.go_ahead(list(plan.leaves.values()), verdicts)
    step, log = blocks.choose(go, progress, (state.step, state.log))
    return put(params, state._replace(step=step, stages=shared, log=log), shares)


def settle(plan: Plan, params: Arrays, state: State) -> tuple[Arrays, State]:
    shares = {}
    for path in state.ledgers:
        stored, books = take(plan.leaves[path], params, state)
        block, ledger = tables.settle_leaf(plan.leaves[path], stored, books, state.step)
        shares[path] = block, books._replace(ledger=ledger)
    return put(params, state, shares)


def restart(plan: Plan, params: Arrays, state: State) -> tuple[Arrays, State]:
    params, state = settle(plan, params, state)
    new, stages, slots = fresh(plan, params), dict(state.stages), dict(state.slots)
    for label in {leaf.rule.label for leaf in plan.leaves.values()}:
        stages[label] = new.stages[label] | {k: v for k, v in stages[label].items() if k.startswith("lr_")}
        slots[label] = new.slots[label]
    return params, state._replace(stages=stages, slots=slots)


def averaged(plan: Plan, params: Arrays, state: State, labels: list[str], debias: bool) -> Arrays:
    """Each leaf's average from one of the stages in `labels`, or its present value if it has none."""
    result = {path: jnp.copy(array) for path, array in params.items()}
    for path, leaf in plan.leaves.items():
        stored, books = take(leaf, params, state)
        current = blocks.catch_up(leaf, blocks.widen(stored), books)
        uses: list[Any] = [use for use in leaf.uses if use.label in labels]
        if len(uses) > 1:
            raise ValueError(f"{path!r} has the averages {[use.label for use in uses]}. Choose one with stage=.")
        value = current.param
        for label, stage, _ in uses:
            value = stage.read(value, current.slots[label], books.scalars[label], debias)
        if leaf.frozen_rows is not None:
            value = blocks.choose(jnp.asarray(leaf.frozen_rows), current.param, value)
        result[path] = jnp.copy(value.astype(leaf.dtype))
    return result


def lagging(plan: Plan, params: Arrays, state: State) -> Lagging:
    """For the gradient interpreter, the up-to-date values of the tables whose stored rows are behind."""
    leaves = [plan.leaves[path] for path in state.ledgers]
    return {leaf.path: functools.partial(_up_to_date, leaf, *take(leaf, params, state)) for leaf in leaves}


def _up_to_date(leaf: Leaf, stored: Block, books: Books) -> Noted:
    def current(block: Block, books: Books) -> jax.Array:
        return blocks.catch_up(leaf, blocks.widen(block), books).param.astype(leaf.dtype)

    def read(ids: jax.Array) -> jax.Array:
        return current(jax.tree.map(lambda table: take_rows(table, ids), stored), books)

    def whole(stored: Block, books: Any) -> jax.Array:
        return lax.cond(ledgers.is_behind(books.ledger), current, lambda block, _: block.param, stored, books)

    return Noted(automatic(whole, stored.param)(stored, books), Table(read))
