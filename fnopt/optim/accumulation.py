"""A call to an optimizer under `accumulate`: collect the gradients, and step if a step is due."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.engine.mesh import ShardAxes, untyped
from fnopt.engine.program import RowGradient
from fnopt.optim import bad_ids, gradients, health, step
from fnopt.optim.accumulator import Accumulator, Gradient
from fnopt.optim.gradients import DenseGradient
from fnopt.optim.groups import grouped
from fnopt.optim.leaf import select
from fnopt.optim.nodes import Guard
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.roles import LeafStage
from fnopt.optim.stage import ExtraArgs
from fnopt.optim.state import State
from fnopt.params.paths import Arrays
from fnopt.sparse.rows import Rows


def update(
    plan: Plan,
    params: Arrays,
    state: State,
    given: Mapping[str, DenseGradient | RowGradient],
    extra: ExtraArgs,
    shard_axes: Mapping[str, ShardAxes],
) -> tuple[Arrays, State]:
    """As `step.update`. The guards outside the accumulator check each call, and drop a bad one.

    A call with an id past the end is dropped too, and those collected before it are kept.
    """
    *guards, label = plan.outer
    accumulator, shared = plan.stages[label], state.stages[label]
    assert isinstance(accumulator, Accumulator)

    bad, extra = bad_ids.find(plan, given, extra, state)
    allowed = bad and bad.is_absent
    groups = grouped(plan, params, state, given) if guards else []
    square_sums = {group.paths: group.screened(state.step) for group in groups}
    verdicts, guard_states = health.judge(plan, guards, square_sums, state)
    guard_states = select(allowed, guard_states, {guard: state.stages[guard] for guard in guards})
    accepted = jnp.array([True if allowed is None else allowed, *verdicts.values()]).all()
    divisor = accumulator.divisor(shared, state.log["collected_every"])
    log = bad_ids.record(bad, select(allowed, health.record(plan, square_sums, {}, state), state.log))
    log = log | {"collected_every": jnp.where(accepted, divisor, log["collected_every"])}
    factor = divisor.astype(jnp.float32) / (shared["calls"] + 1).astype(jnp.float32)  # 1, unless `every` has changed.

    grads = {path: _expanded(plan.leaves[path], grad) for path, grad in given.items()}
    collected = dict(state.slots[label])
    for path, grad in grads.items():
        collected[path] = accumulator.collect(path, collected[path], grad, shared, accepted, divisor)
    due, loss, shared = accumulator.count(shared, extra.get("value", 0), accepted, divisor)
    stages = state.stages | guard_states | {label: shared}
    state = state._replace(stages=stages, slots=state.slots | {label: collected}, log=log)
    extra = {**extra, "value": loss * factor} if "value" in extra else extra
    return _step_if(due, plan, params, state, grads, factor, extra, shard_axes)


def flush(
    plan: Plan, params: Arrays, state: State, extra: ExtraArgs, shard_axes: Mapping[str, ShardAxes]
) -> tuple[Arrays, State]:
    """Step on the mean of the calls collected so far, if there are any."""
    accumulator, shared = plan.stages[label := plan.outer[-1]], state.stages[label]
    assert isinstance(accumulator, Accumulator)
    divisor = accumulator.divisor(shared, state.log["collected_every"])
    factor = divisor.astype(jnp.float32) / jnp.maximum(shared["calls"], 1).astype(jnp.float32)
    state = state._replace(stages=state.stages | {label: jax.tree.map(jnp.zeros_like, shared)})
    extra = {"value": shared["loss"] * factor, **extra}
    return _step_if(shared["calls"] > 0, plan, params, state, {}, factor, extra, shard_axes)


def _step_if(
    due: jax.Array,
    plan: Plan,
    params: Arrays,
    state: State,
    grads: Mapping[str, Gradient],
    factor: jax.Array,
    extra: ExtraArgs,
    shard_axes: Mapping[str, ShardAxes],
) -> tuple[Arrays, State]:
    """Step on what has been collected, times `factor`, and empty the slots. `grads` are those of this call."""
    accumulator = plan.stages[label := plan.outer[-1]]
    assert isinstance(accumulator, Accumulator)

    def take_step(params: Arrays, state: State) -> tuple[Arrays, State]:
        slots, means, emptied = state.slots[label], {}, {}
        for path, leaf in plan.leaves.items():
            mean, emptied[path] = accumulator.release(slots[path], leaf.shape, grads.get(path), factor)
            if path in grads or isinstance(mean, Rows):
                derived = gradients.as_derived(mean)
                means[path] = gradients.leaf_gradient(leaf, derived, params[path], state, shard_axes[path])
            else:
                means[path] = gradients.masked(leaf, mean, slots[path]["named"], params[path], state)
        has_gradient = {path: accumulator.holds_any(slots[path]) for path in plan.leaves if path not in grads}
        state = state._replace(slots=state.slots | {label: emptied})
        return step.take(_inner(plan), params, state, means, extra, has_gradient)

    if any(leaf.is_on_host for leaf in plan.leaves.values()):  # For a GPU, XLA copies host memory into a branch.
        return jax.lax.fori_loop(np.int32(0), due.astype(np.int32), lambda _, run: take_step(*run), (params, state))
    return jax.lax.cond(due, take_step, lambda *unchanged: unchanged, params, state)


def _inner(plan: Plan) -> Plan:
    """The plan of the step itself. A guard that checks a step's results does so from outside the accumulator too."""
    outer = {label: plan.stages[label] for label in plan.outer}
    guards = {label: stage for label, stage in outer.items() if isinstance(stage, Guard) and stage.dry_runs}
    entries = tuple(LeafStage(label, stage, exact=False) for label, stage in guards.items())
    leaves = {path: dataclasses.replace(leaf, stages=entries + leaf.stages) for path, leaf in plan.leaves.items()}
    stages = guards | {label: stage for label, stage in plan.stages.items() if label not in outer}
    return dataclasses.replace(plan, stages=stages, leaves=leaves, outer=())


def _expanded(leaf: Leaf, grad: DenseGradient | RowGradient) -> Gradient:
    """The gradient with one row for each id, also for a bag. Expanded this late, it goes straight into the slots."""
    if isinstance(grad, DenseGradient):
        return grad.values
    whole: RowGradient = jax.tree.map(untyped, grad)
    return Rows(whole.ids(), whole.values(), leaf.shape[: len(leaf.shape) - len(grad.row_shape)])
