"""A step as Optax's updates: what it adds to each parameter.

The new value less the old would lose whatever rounding took, which is all of 1e-6 beside a weight of 100. So
each stage is traced to find the term that it adds, and leaves that in a slot that lasts for the one step.
"""

import dataclasses
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from fnopt import compat
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.plan import Leaf, LeafStage
from fnopt.optim.stage import Stage
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree

_ADDED = "update/added"
_REPLACED = "update/replaced"  # Where a stage changed an entry in another way, as a constraint does.


def updates_of(opt: Optimizer, params: PyTree, state: State, grads: PyTree, /, **extra: Any) -> tuple[PyTree, State]:
    """As `opt.update` under a trace, but with updates in place of the new parameters."""
    bound = opt._plan_for_state(params, state, "update")
    given = opt._leaf_gradients(bound, state, grads)
    slots = {label: dict(own) for label, own in state.slots.items()}
    leaves = {path: _recording(leaf) for path, leaf in bound.plan.leaves.items()}
    for path, leaf in leaves.items():
        array = bound.arrays[path]
        for label in _recorders(leaf):
            slots[label][path] = slots[label][path] | {
                _ADDED: jnp.zeros_like(array),
                _REPLACED: jnp.zeros_like(array, bool),
            }
    bound = bound._replace(plan=dataclasses.replace(bound.plan, leaves=leaves))
    new, state = opt._apply(bound, state._replace(slots=slots), given, extra)

    after = paths.flatten(new)[0]
    updates = {path: _difference(after[path], old) for path, old in bound.leaves.items()}
    for path, leaf in leaves.items():
        if records := [state.slots[label][path] for label in _recorders(leaf)]:
            replaced = sum(record.pop(_REPLACED).astype(jnp.int32) for record in records) > 0
            updates[path] = jnp.where(replaced, updates[path], sum(record.pop(_ADDED) for record in records))
    return paths.unflatten(bound.plan.structure, updates), state


def _difference(new: Any, old: Any) -> Any:
    """In float32, so that adding it to a 16-bit parameter gives back the rounded result."""
    if not paths.is_trainable(old):
        return jnp.zeros_like(old) if paths.is_array(old) else None
    wide = paths.wide_dtype(old.dtype)
    return jnp.where(new == old, 0, new.astype(wide) - old.astype(wide))


def _recording(leaf: Leaf) -> Leaf:
    """A 16-bit leaf is left alone: its update is to include the stochastic rounding."""

    def recording(use: LeafStage) -> LeafStage:
        writes = use.stage.phase in ("rule", "param") and not use.stage.average_slot
        return use._replace(stage=_Recorder(use.stage)) if writes else use

    is_wide = leaf.dtype == paths.wide_dtype(leaf.dtype)
    return dataclasses.replace(leaf, stages=tuple(map(recording, leaf.stages))) if is_wide else leaf


def _recorders(leaf: Leaf) -> list[str]:
    return [use.label for use in leaf.stages if isinstance(use.stage, _Recorder)]


class _Recorder:
    """A stage that also records how it changes the parameter."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        own = {name: slot for name, slot in slots.items() if name not in (_ADDED, _REPLACED)}
        term = _term(lambda param: self._stage.apply(param, grad, own, context)[0], param)
        new, grad, own = self._stage.apply(param, grad, own, context)
        record = {_REPLACED: new != param} if term is None else {_ADDED: slots[_ADDED] + term}
        return new, grad, slots | own | record


def _term(function: Any, param: jax.Array) -> jax.Array | None:
    """`x`, if the function's last operation is `param + x` or `param - -x`."""
    jaxpr, constants = compat.opened(jax.make_jaxpr(function)(param))
    last = next((eqn for eqn in jaxpr.eqns if jaxpr.outvars[0] in eqn.outvars), None)
    if last is None or last.primitive not in (lax.add_p, lax.sub_p):
        return None
    for own, other in [last.invars, last.invars[::-1]][: 1 + (last.primitive is lax.add_p)]:
        if own is jaxpr.invars[0]:
            [term] = jax.core.eval_jaxpr(jaxpr.replace(outvars=[other]), constants, param)
            return term if last.primitive is lax.add_p else -term
    return None
