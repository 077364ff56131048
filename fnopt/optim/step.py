"""The operations of an optimizer on all its leaves, by path and under a trace."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import jax
import jax.numpy as jnp

from fnopt.engine.mesh import ShardAxes, automatic
from fnopt.optim import health
from fnopt.optim import leaf as leaves
from fnopt.optim.gradients import DenseGradient, LeafGradient
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import Averaging, Incoming, StepInputs
from fnopt.optim.state import Block, LeafState, State, fresh, put, take
from fnopt.params.paths import Arrays
from fnopt.sparse.derive import Lagging
from fnopt.sparse.notes import Noted
from fnopt.sparse.pooling import table_note

T = TypeVar("T")

LEAF_SCOPE = "step of "
"""Starts the name of the scope round a leaf's step. The path follows, quoted as in a URL."""


class _SharedTraces:
    """Calls a function of a leaf under `jit`, so that leaves of one kind share a trace and a lowering."""

    def __init__(self) -> None:
        self._jitted: dict[Hashable, Callable[..., Any]] = {}

    def call(self, function: Callable[..., T], leaf: Leaf, *fixed: Any, key: Hashable = None) -> Callable[..., T]:
        """`function` with its first arguments given. Those in `fixed` must be the same wherever `key` is."""
        key = (function, leaf.kind, key)
        if key not in self._jitted:
            self._jitted[key] = jax.jit(functools.partial(function, leaf, *fixed))
        return self._jitted[key]


def update(
    plan: Plan,
    params: Arrays,
    state: State,
    grads: Mapping[str, LeafGradient],
    extra: Mapping[str, Any],
    wanted: Arrays | None = None,
) -> tuple[Arrays, State]:
    """Prepare every stage, let the guards judge, then step each leaf that has a gradient.

    A leaf with a flag in `wanted` is paused unless that is set.
    """
    shares, traces = {path: take(plan.leaves[path], params, state) for path in grads}, _SharedTraces()
    contexts: dict[str, Any] = {}

    def incoming(path: str) -> Incoming:
        leaf, grad = plan.leaves[path], grads[path]

        def array() -> jax.Array:
            assert isinstance(grad, DenseGradient)  # A stage that asks has the span of a leaf.
            return leaves.transformed_gradient(leaf, contexts, *shares[path], grad)

        def square_sum() -> jax.Array:
            return traces.call(leaves.square_sum, leaf, contexts, key=len(contexts))(*shares[path], grad)

        return Incoming(square_sum, array)

    prepared = {}
    for label, stage in plan.stages.items():
        own = {path: incoming(path) for path in plan.members[label] if path in grads}
        prepared[label] = stage.prepare(
            state.stages[label], StepInputs(state.step, plan.scope(label, params), own, extra)
        )
        contexts[label] = prepared[label].context

    def run(function: Callable[..., T], path: str, *rest: Any) -> T:
        return traces.call(function, plan.leaves[path], contexts)(*shares[path], grads[path], state.step, *rest)

    sizes = {
        path: run(leaves.rehearse, path) if leaf.is_rehearsed else traces.call(leaves.size, leaf)(grads[path])
        for path, leaf in plan.leaves.items()
        if leaf.guards and path in grads
    }
    guards = [label for label, stage in plan.stages.items() if stage.phase == "guard"]
    verdicts, shared = health.judge(plan, guards, sizes, state)
    for label in plan.stages.keys() - shared.keys():
        should_step = health.should_step([plan.leaves[path] for path in plan.members[label]], verdicts)
        shared[label] = leaves.choose(should_step, prepared[label].shared, state.stages[label])

    written = jnp.zeros((), jnp.int32)
    for path in grads:
        should_step = health.should_step([plan.leaves[path]], verdicts)
        if wanted and path in wanted:
            should_step = wanted[path] if should_step is None else wanted[path] & should_step
        with jax.named_scope(LEAF_SCOPE + quote(path, safe="")):
            stepped = run(leaves.step_leaf, path, should_step)
        shares[path], written = (stepped.stored, stepped.state), written + stepped.rows
        sizes |= {} if stepped.square_sum is None else {path: stepped.square_sum}

    log = health.record(plan, sizes, {label: own.finite for label, own in prepared.items()}, state)
    should_step = health.should_step(list(plan.leaves.values()), verdicts)
    step, log = leaves.choose(should_step, (state.step + 1, log | {"rows_updated": written}), (state.step, log))
    return put(params, state._replace(step=step, stages=state.stages | shared, log=log), shares)


def settle(plan: Plan, params: Arrays, state: State) -> tuple[Arrays, State]:
    shares, traces = {}, _SharedTraces()
    for path in state.ledgers:
        stored, own = take(plan.leaves[path], params, state)
        block, ledger = traces.call(leaves.settle, plan.leaves[path])(stored, own, state.step)
        shares[path] = block, own._replace(ledger=ledger)
    return put(params, state, shares)


def settled(plan: Plan, params: Arrays, state: State) -> Arrays:
    """New arrays that hold what `settle` would store in `params`."""
    traces = _SharedTraces()

    def current(leaf: Leaf) -> jax.Array:
        return traces.call(leaves.caught_up, leaf)(*take(leaf, params, state), state.step).param

    return {path: current(plan.leaves[path]) if path in state.ledgers else jnp.copy(x) for path, x in params.items()}


def restart(plan: Plan, params: Arrays, state: State) -> tuple[Arrays, State]:
    params, state = settle(plan, params, state)
    new, stages, slots = fresh(plan, params), dict(state.stages), dict(state.slots)
    for label in {leaf.rule.label for leaf in plan.leaves.values()}:
        stages[label] = plan.stages[label].restarted(stages[label], new.stages[label])
        slots[label] = new.slots[label]
    return params, state._replace(stages=stages, slots=slots)


def averaged(plan: Plan, params: Arrays, state: State, labels: list[str], debias: bool) -> Arrays:
    """Each leaf's average from one of the stages in `labels`, or its present value if it has none."""
    result = {path: jnp.copy(array) for path, array in params.items()}
    for path, leaf in plan.leaves.items():
        stored, own = take(leaf, params, state)
        current = leaves.catch_up(leaf, leaves.upcast(stored), own)
        stages = {label: stage for label, stage, *_ in leaf.uses if label in labels and isinstance(stage, Averaging)}
        if len(stages) > 1:
            raise ValueError(f"{path!r} has the averages {list(stages)}. Choose one with stage=.")
        value = current.param
        for label, stage in stages.items():
            value = stage.read(value, current.slots[label], own.scalars[label], debias)
        if leaf.frozen_rows is not None:
            value = leaves.choose(jnp.asarray(leaf.frozen_rows), current.param, value)
        result[path] = jnp.copy(value.astype(leaf.dtype))
    return result


def lagging(plan: Plan, params: Arrays, state: State) -> Lagging:
    """For the gradient interpreter, the up-to-date values of the tables whose stored rows are behind."""
    traces = _SharedTraces()

    def up_to_date(leaf: Leaf, stored: Block, own: LeafState) -> Noted:
        def read(axes: ShardAxes, widen: bool, *operands: Any) -> jax.Array:
            return traces.call(leaves.current_rows, leaf, axes, widen, key=(axes, widen))(*operands)

        whole = automatic(traces.call(leaves.current_table, leaf), stored.param)
        return Noted(whole(stored, own), table_note(read, (stored, own), params[leaf.path]))

    tables = [plan.leaves[path] for path in state.ledgers]
    return {leaf.path: functools.partial(up_to_date, leaf, *take(leaf, params, state)) for leaf in tables}
