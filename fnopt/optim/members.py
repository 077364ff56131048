"""The state of an Optax member in the form that Optax gives it. `State` stores it flat, by path."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from fnopt.optim.leaf import select
from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.plan import Plan
from fnopt.optim.stage import SCALARS
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree


def layout(plan: Plan, label: str, params: Arrays) -> PyTree:
    """The member's state, with shapes in place of arrays."""
    stage = plan.stages[label]
    assert isinstance(stage, OptaxStage)

    def init(params: Arrays) -> PyTree:
        scope = plan.scope(label, params)
        return stage._joined.init(scope.as_tree(scope.params))

    return jax.eval_shape(init, params)


def stored(flat: Arrays, shared: Arrays, slots: Arrays) -> tuple[Arrays, Arrays]:
    """A flat state as the member's part of `State.stages` and of `State.slots`, which are laid out as those given."""
    own = {key: x for key, x in shared.items() if key == "optax"}, slots
    return jax.tree.map_with_path(lambda keys, _: flat[keys[-1].key], own)


def shared_of(state: State, label: str) -> Arrays:
    """A stage's shared state. A row-wise member has its scalars with each leaf, so one leaf's stand for them."""
    own, first = state.stages[label], next(iter(state.slots[label].values()), {})
    return {"optax": first[SCALARS]} | own if "lr_scale" in own and SCALARS in first else own


def _flat(state: State, label: str) -> Arrays:
    flat = dict(state.stages[label].get("optax", {}))
    for own in state.slots[label].values():
        flat |= {key: x for key, x in own.items() if key != SCALARS} | own.get(SCALARS, {})
    return flat


def read(plan: Plan, label: str, params: Arrays, state: State) -> PyTree:
    """The member's state, as its own `update` would have returned it."""
    (keys, structure), flat = paths.flatten(layout(plan, label, params)), _flat(state, label)
    return paths.unflatten(structure, {key: flat[key] for key in keys})


def is_schedule_free(state: State, label: str) -> bool:
    """Whether the member's state has the fields of Optax's `ScheduleFreeState`."""
    return {"b1", "weight_sum", "max_lr"} <= {key.rpartition("/")[2] for key in _flat(state, label)}


def evaluation_weights(plan: Plan, params: Arrays, state: State, labels: Collection[str]) -> Arrays:
    """The implicit averages of the schedule-free members in `labels`, for the leaves that have no other there."""
    if not (own_labels := [label for label in labels if is_schedule_free(state, label)]):
        return {}
    from optax import contrib

    def is_found(node: object) -> bool:
        return isinstance(node, contrib.ScheduleFreeState)

    found, trained = {}, {path: params[path] for path in plan.leaves}
    for own in filter(is_found, jax.tree.leaves([read(plan, x, trained, state) for x in own_labels], is_found)):
        for path, z in paths.flatten(own.z)[0].items():
            leaf, param = plan.leaves[path], params[path].astype(z.dtype)
            average = contrib.schedule_free_eval_params(own._replace(z=z), param)
            found[path] = average if leaf.frozen_rows is None else select(jnp.asarray(leaf.frozen_rows), param, average)
    averaged = {path for label in labels if label not in own_labels for path in plan.members[label]}
    return {path: x.astype(params[path].dtype) for path, x in found.items() if path not in averaged}
