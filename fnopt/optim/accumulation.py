"""A call to an optimizer under `accumulate`: collect the gradients, and step if a step is due."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.engine.mesh import ShardAxes
from fnopt.engine.program import RowGradient
from fnopt.optim import gradients, health, step
from fnopt.optim import leaf as leaves
from fnopt.optim.accumulator import Accumulator, Gradient
from fnopt.optim.gradients import DenseGradient
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.state import State
from fnopt.params.paths import Arrays
from fnopt.sparse.rows import Rows


def update(
    plan: Plan,
    params: Arrays,
    state: State,
    given: Mapping[str, DenseGradient | RowGradient],
    extra: Mapping[str, Any],
    shard_axes: Mapping[str, ShardAxes],
) -> tuple[Arrays, State]:
    """As `step.update`. The guards round the accumulator judge each call, and drop a bad one."""
    *guards, label = plan.outer
    accumulator, shared = plan.stages[label], state.stages[label]
    assert isinstance(accumulator, Accumulator)

    sizes = {path: leaves.size(plan.leaves[path], grad) for path, grad in given.items() if guards}
    verdicts, judged = health.judge(plan, guards, sizes, state)
    admitted = jnp.array([True, *verdicts.values()]).all()
    log = health.record(plan, sizes, {}, state)

    kept, grads = state.slots[label], {path: _spelled_out(plan.leaves[path], grad) for path, grad in given.items()}
    kept = kept | {path: accumulator.collect(path, kept[path], grad, shared, admitted) for path, grad in grads.items()}
    due, loss, shared = accumulator.count(shared, extra.get("value", 0), admitted)
    inner = dataclasses.replace(plan, stages={k: v for k, v in plan.stages.items() if k not in plan.outer}, outer=())

    def take_step(params: Arrays, state: State) -> tuple[Arrays, State]:
        slots, means, emptied = state.slots[label], {}, {}
        for path, leaf in plan.leaves.items():
            mean, emptied[path] = accumulator.release(slots[path], leaf.shape, grads.get(path))
            means[path] = gradients.leaf_gradient(leaf, mean, params[path], state, shard_axes[path])
        wanted = {path: accumulator.holds_any(slots[path]) for path in plan.leaves if path not in grads}
        extras = {**extra, "value": loss} if "value" in extra else extra
        return step.update(inner, params, state._replace(slots=state.slots | {label: emptied}), means, extras, wanted)

    state = state._replace(stages=state.stages | judged | {label: shared}, slots=state.slots | {label: kept}, log=log)
    return jax.lax.cond(due, take_step, lambda *unchanged: unchanged, params, state)


def _spelled_out(leaf: Leaf, grad: DenseGradient | RowGradient) -> Gradient:
    """With a value for each id. They are computed here, past the fence, so that they go straight into the slots."""
    if isinstance(grad, DenseGradient):
        return grad.values
    return Rows(grad.ids(), grad.values(), leaf.shape[: len(leaf.shape) - len(grad.row_shape)])
