"""A step in the form of Optax's updates: what it adds to each parameter.

Subtracting the old value from the new would lose small updates to rounding: in float32, 100 + 1e-6 is 100. So each
stage is traced to find the term that it adds, and records that in a temporary slot.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.optim.followers import added_term
from fnopt.optim.gradients import by_leaf
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.plan import Leaf
from fnopt.optim.roles import LeafStage
from fnopt.optim.stage import Stage
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree

_ADDED = "update/added"
_REPLACED = "update/replaced"  # Where a stage changed an entry in another way, as a constraint does.


def updates_of(
    opt: Optimizer, _: object, params: PyTree, state: State, grads: PyTree, /, **extra: Any
) -> tuple[PyTree, State]:
    """As `opt.update` under a trace, but with updates in place of the new parameters."""
    planned = opt._programs.plan_for_state(params, state, "update")
    given = opt._programs.leaf_gradients(planned, state, by_leaf(planned.plan, grads))
    slots = {label: dict(by_path) for label, by_path in state.slots.items()}
    leaves = {path: _recording(leaf) for path, leaf in planned.plan.leaves.items()}
    for path, leaf in leaves.items():
        array = planned.arrays[path]
        for label in _recorders(leaf):
            slots[label][path] = slots[label][path] | {
                _ADDED: jnp.zeros_like(array),
                _REPLACED: jnp.zeros_like(array, bool),
            }
    planned = planned._replace(plan=dataclasses.replace(planned.plan, leaves=leaves))
    new, state = opt._programs.apply(planned, state._replace(slots=slots), given, extra)

    after = paths.flatten(new)[0]
    updates = {path: _difference(after[path], old) for path, old in planned.leaves.items()}
    for path, leaf in leaves.items():
        if records := [state.slots[label][path] for label in _recorders(leaf)]:
            replaced = sum(record.pop(_REPLACED).astype(jnp.int32) for record in records) > 0
            updates[path] = jnp.where(replaced, updates[path], sum(record.pop(_ADDED) for record in records))
    return paths.unflatten(planned.plan.structure, updates), state


def _difference(new: jax.Array, old: jax.Array) -> PyTree:
    """In float32, so that adding it to a 16-bit parameter gives back the rounded result."""
    if not paths.is_trainable(old):
        return jnp.zeros_like(old) if paths.is_array(old) else None
    wide = paths.wide_dtype(old.dtype)
    return jnp.where(new == old, 0, new.astype(wide) - old.astype(wide))


def _recording(leaf: Leaf) -> Leaf:
    """The leaf with its stages wrapped in `_Recorder`. A 16-bit one is left, so its update includes the rounding."""

    def recording(entry: LeafStage) -> LeafStage:
        adds_update = entry is (leaf.followers or [leaf.rule])[-1]
        writes = adds_update or (entry.stage.phase == "param" and not entry.stage.average_slot)
        return entry._replace(stage=_Recorder(entry.stage)) if writes else entry

    is_wide = leaf.dtype == paths.wide_dtype(leaf.dtype)
    return dataclasses.replace(leaf, stages=tuple(map(recording, leaf.stages))) if is_wide else leaf


def _recorders(leaf: Leaf) -> list[str]:
    return [entry.label for entry in leaf.stages if isinstance(entry.stage, _Recorder)]


class _Recorder:
    """A stage that also records how it changes the parameter."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def apply(
        self, param: jax.Array, grad: jax.Array, slots: Arrays, context: Any
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        stage_slots = {name: slot for name, slot in slots.items() if name not in (_ADDED, _REPLACED)}
        term = added_term(lambda param: self._stage.apply(param, grad, stage_slots, context)[0], param)
        new, grad, stage_slots = self._stage.apply(param, grad, stage_slots, context)
        term = grad if self._stage.phase == "grad" else term  # It is the last to act on the rule's update.
        record = {_REPLACED: new != param} if term is None else {_ADDED: slots[_ADDED] + term}
        return new, grad, slots | stage_slots | record
