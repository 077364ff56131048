"""The work behind the methods of `Optimizer`, on all leaves. It runs under `jit`, on dicts of arrays by path."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from fnopt.engine import pieces
from fnopt.engine.indexing import take_entries
from fnopt.optim import bad_ids, health, tracking
from fnopt.optim import leaf as leaves
from fnopt.optim.counts import incremented
from fnopt.optim.gradients import LeafGradient
from fnopt.optim.groups import Group, SharedTraces, WholeLeaf, grouped
from fnopt.optim.log import joined_key
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import SCALARS, Averaging, Context, ExtraArgs, Stage, StepInputs
from fnopt.optim.state import Block, State, fresh, idle_under, merge_leaves, split_leaf
from fnopt.params import norms
from fnopt.params.paths import Arrays, PyTree, wide_dtype
from fnopt.params.placement import is_on_host

STEP_SCOPE = "fnopt_update"
"""The `jax.named_scope` around the writing of the parameters."""


def update(
    plan: Plan, params: Arrays, state: State, grads: Mapping[str, LeafGradient], extra: ExtraArgs
) -> tuple[Arrays, State]:
    """Take a step, unless it has an id past the end of a table. Then only the log changes, to say so."""
    bad, extra = bad_ids.find(plan, grads, extra, state)
    params, state = take(plan, params, state, grads, extra, {}, bad and bad.is_absent)
    return params, state._replace(log=bad_ids.record(bad, state.log))


def take(
    plan: Plan,
    params: Arrays,
    state: State,
    grads: Mapping[str, LeafGradient],
    extra: ExtraArgs,
    has_gradient: Mapping[str, jax.Array],
    allowed: jax.Array | None = None,
) -> tuple[Arrays, State]:
    """Prepare every stage, let the guards decide whether to step, then step each leaf that has a gradient.

    A leaf with a flag in `has_gradient` is stepped only if that is true. Nothing changes if `allowed` is false.
    """
    groups = grouped(plan, params, state, grads, apart=has_gradient)
    contexts: dict[str, Context] = {}

    def norm(members: list[Group]) -> tuple[jax.Array, jax.Array]:
        def square_sums(*scales: float) -> list[jax.Array]:
            each = [group.square_sums(contexts, state.step, *scales) for group in members]
            return [sum((own[i].sum() for own in each), jnp.zeros((), jnp.float32)) for i in range(len(scales))]

        dtypes = (wide_dtype(group.leaf.dtype) for group in members)
        return norms.without_overflow(square_sums, jnp.result_type(jnp.float32, *dtypes))

    def dense_gradients(members: list[Group]) -> Arrays:
        return {group.leaf.path: group.transformed(contexts) for group in members if isinstance(group, WholeLeaf)}

    prepared = {}
    for label, stage in plan.stages.items():
        members = [group for group in groups if any(entry.label == label for entry in group.leaf.stages)]
        incoming = functools.partial(norm, members), functools.partial(dense_gradients, members)
        prepared[label] = stage.prepare(
            state.stages[label], StepInputs(state.step, plan.scope(label, params), extra, *incoming)
        )
        contexts[label] = prepared[label].context

    square_sums = {
        group.paths: group.dry_run(contexts, state.step) if group.leaf.needs_dry_run else group.screened(state.step)
        for group in groups
        if group.leaf.guards
    }
    guards = [label for label, stage in plan.stages.items() if stage.phase == "guard"]
    verdicts, shared = health.judge(plan, guards, square_sums, state)
    shared = leaves.select(allowed, shared, {label: state.stages[label] for label in guards})
    for label in (label for label in plan.stages if label not in guards):
        should_step = health.should_step([plan.leaves[path] for path in plan.members[label]], verdicts, allowed)
        shared[label] = leaves.select(should_step, prepared[label].shared, state.stages[label])

    parts, tracked, rows_updated = {}, {}, jnp.zeros((), jnp.int32)
    for group in groups:
        should_step = health.should_step([group.leaf], verdicts, allowed)
        if (flag := has_gradient.get(group.leaf.path)) is not None:
            should_step = flag if should_step is None else flag & should_step
        with jax.named_scope(STEP_SCOPE):
            stepped = group.step(contexts, state.step, should_step)
        parts, rows_updated = parts | dict(zip(group.paths, stepped.parts)), rows_updated + stepped.rows
        square_sums |= {} if stepped.square_sums is None else {group.paths: stepped.square_sums}
        tracked[group.paths] = stepped.tracked
    shared |= tracking.recorded(plan, shared, tracked)

    log = health.record(plan, square_sums, {label: prepared[label].finite for label in prepared}, state)
    log = leaves.select(allowed, log, state.log)
    should_step = health.should_step(list(plan.leaves.values()), verdicts, allowed)
    stepped_log = log | {"rows_updated": rows_updated} | idle_under(plan)
    step, log = leaves.select(should_step, (incremented(state.step), stepped_log), (state.step, log))
    params, state = merge_leaves(params, state._replace(step=step, stages=state.stages | shared, log=log), parts)
    missed = (path for group in groups if _misses_samples(group) for path in group.paths)
    return params, _settle_averages(plan, {path: params[path] for path in missed}, state)


def _misses_samples(group: Group) -> bool:
    """Whether a step leaves out rows whose averages nothing would bring up to date before they are edited."""
    if isinstance(group, WholeLeaf):
        return group.grad.touched is not None and not group.leaf.idles
    return not group.leaf.idles and not all(leaf.falls_behind for leaf in group.members)


def settle(plan: Plan, params: Arrays, state: State) -> tuple[Arrays, State]:
    """Apply the pending idle steps of every table that has a ledger, and bring every average up to date."""
    state = _settle_averages(plan, {path: x for path, x in params.items() if path not in state.ledgers}, state)
    parts, traces = {}, SharedTraces()
    for path in state.ledgers:
        stored, leaf_state = split_leaf(plan.leaves[path], params, state)
        block, ledger = traces.call(leaves.settle, plan.leaves[path])(stored, leaf_state, state.step)
        parts[path] = block, leaf_state._replace(ledger=ledger)
    return merge_leaves(params, state, parts)


def _settle_averages(plan: Plan, params: Arrays, state: State) -> State:
    """Give the averages of these leaves, which have no ledger, the samples that their idle rows missed."""

    def caught_up(stage: Stage, param: jax.Array, own: PyTree) -> PyTree:
        def piece(ids: jax.Array | None, slots: PyTree) -> PyTree:
            rows = param if ids is None else pieces.rows_of(param, ids)
            return stage.catch_up(rows.astype(wide_dtype(param.dtype)), slots, own[SCALARS])

        slots = {name: slot for name, slot in own.items() if name != SCALARS}
        return own | (
            pieces.updated(piece, slots) if any(map(is_on_host, [param, *slots.values()])) else piece(None, slots)
        )

    averages = {
        label: {
            path: caught_up(stage, params[path], x) if path in params else x for path, x in state.slots[label].items()
        }
        for label, stage in plan.stages.items()
        if stage.average_slot
    }
    return state._replace(slots=state.slots | averages)


def settled(plan: Plan, params: Arrays, state: State) -> Arrays:
    """New arrays that hold what `settle` would store in `params`."""
    traces = SharedTraces()

    def current(leaf: Leaf) -> jax.Array:
        (stored, own), caught_up = split_leaf(leaf, params, state), traces.call(leaves.caught_up, leaf)
        return leaves.from_all_rows(leaf, lambda ids, rows: caught_up(rows, own, state.step, ids).param, stored)

    return {path: current(plan.leaves[path]) if path in state.ledgers else jnp.copy(x) for path, x in params.items()}


def restart(plan: Plan, params: Arrays, state: State) -> tuple[Arrays, State]:
    """Settle, then give every rule its initial state."""
    params, state = settle(plan, params, state)
    new, stages, slots = fresh(plan, params), dict(state.stages), dict(state.slots)
    for label in {leaf.rule.label for leaf in plan.leaves.values()}:
        stages[label] = plan.stages[label].restarted(stages[label], new.stages[label])
        slots[label] = new.slots[label]
    joined = (joined_key(leaf.rule.label, path) for path, leaf in plan.leaves.items())
    log = state.log | {key: jnp.zeros_like(state.log[key]) for key in joined if key in state.log}
    return params, state._replace(stages=stages, slots=slots, log=log)


def averaged(plan: Plan, params: Arrays, state: State, labels: tuple[str, ...], debias: bool) -> Arrays:
    """Each leaf's average from one of the stages in `labels`, or its present value if it has none."""

    def average(leaf: Leaf) -> jax.Array:
        stored, leaf_state = split_leaf(leaf, params, state)
        stages = {label: stage for label, stage, *_ in leaf.stages if label in labels and isinstance(stage, Averaging)}
        if len(stages) > 1:
            raise ValueError(f"{leaf.path!r} has the averages {list(stages)}. Choose one with stage=.")

        def piece(ids: jax.Array | None, rows: Block) -> jax.Array:
            current = leaves.catch_up(leaf, leaves.upcast(rows), leaves.alone(leaf_state))
            value = current.param
            for label, stage in stages.items():
                value = stage.read(value, current.slots[label], leaf_state.scalars[label], debias)
            if leaf.frozen_rows is not None:
                frozen = jnp.asarray(leaf.frozen_rows)
                value = leaves.select(frozen if ids is None else take_entries(frozen, ids), current.param, value)
            return value.astype(leaf.dtype)

        return leaves.from_all_rows(leaf, piece, stored)

    return {path: jnp.copy(average(plan.leaves[path]) if path in plan.leaves else x) for path, x in params.items()}
