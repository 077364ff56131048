"""Making a state: on the right devices, and with whatever an earlier state can pass on."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from fnopt.optim import ledger as ledgers
from fnopt.optim.nodes import name_in
from fnopt.optim.plan import Plan
from fnopt.optim.sharding import created_on, state_shardings
from fnopt.optim.stage import SCALARS
from fnopt.optim.state import State, fresh
from fnopt.params import paths
from fnopt.params.paths import Arrays


def initial_state(plan: Plan, params: Arrays, old: State | None) -> State:
    described = {path: x for path, x in params.items() if isinstance(x, jax.ShapeDtypeStruct)}
    given = {path: x for path, x in params.items() if path not in described}

    def make(given: Arrays, old: State | None) -> State:
        new = fresh(plan, given | {path: jnp.zeros(x.shape, x.dtype) for path, x in described.items()})
        return new if old is None else _carry_over(plan, new, old)

    layout = jax.eval_shape(lambda arrays: fresh(plan, arrays), params)
    if old is not None:
        _check_nothing_is_lost(plan, layout, old)
    shardings = state_shardings(params, layout)
    if shardings is None and old is None:  # Without `jit`, leaves of one shape share one compilation.
        return make({path: jnp.asarray(x) for path, x in given.items()}, None)
    return created_on(shardings, make)(given, old)


def _carry_over(plan: Plan, new: State, old: State) -> State:
    """`new`, with whatever of `old` still matches by stage name and path."""
    stages, slots = {}, {}
    for label in plan.stages:
        sources = _sources(label, old)
        holders = [source for source in sources if old.slots[source].keys() & new.slots[label].keys()] or sources
        stages[label] = _merge(new.stages[label], old.stages[holders[0]]) if holders else new.stages[label]
        slots[label] = {path: _slots(own, _old_slots(label, path, old)) for path, own in new.slots[label].items()}
    pending = {path: _ledger(plan, path, new, old) or own for path, own in new.ledgers.items()}
    return jax.tree.map(jnp.copy, State(old.step, stages, slots, pending, _merge(new.log, old.log)))


def _check_nothing_is_lost(plan: Plan, new: State, old: State) -> None:
    """Raise if `old` has idle steps pending that a state laid out as `new` cannot take over."""
    for path, ledger in old.ledgers.items():
        if path not in plan.order or isinstance(ledger["clock"], jax.core.Tracer) or not ledgers.is_behind(ledger):
            continue
        kept = path in new.ledgers and jax.eval_shape(lambda *states, path=path: _ledger(plan, path, *states), new, old)
        frozen = plan.leaves[path].frozen_rows if kept else None
        if not kept or (frozen is not None and (frozen[: len(ledger["stamp"])] & (ledger["stamp"] >= 0)).any()):
            raise ValueError(
                f"{path!r} has idle steps pending under `exact`, which the new optimizer or shape cannot take "
                "over. Call `params, state = old_opt.settle(params, state)` before changing either."
            )


def _sources(label: str, old: State) -> list[str]:
    """The old stages with this one's name, the one with the very same label first."""
    return sorted((other for other in old.stages if name_in(other) == name_in(label)), key=lambda x: x != label)


def _old_slots(label: str, path: str, old: State) -> Arrays:
    return next((old.slots[source][path] for source in _sources(label, old) if path in old.slots[source]), {})


def _fits(new: Any, old: Any) -> bool:
    """Whether `new` has the shape of `old`, apart from added rows."""
    return new.shape[1:] == old.shape[1:] and new.ndim == old.ndim and new.shape[:1] >= old.shape[:1]


def _merge(new: Any, old: Any) -> Any:
    if isinstance(new, dict):
        return {key: _merge(value, old[key]) if key in old else value for key, value in new.items()}
    if not paths.is_array(old) or not _fits(new, old):
        return new
    old = jnp.asarray(old, new.dtype)
    return old if old.shape == new.shape else jnp.concatenate([old, new[len(old) :]])


def _all_fit(new: Arrays, old: Arrays) -> bool:
    return all(_fits(new[name], old[name]) for name in new.keys() & old.keys() if name != SCALARS)


def _slots(new: Arrays, old: Arrays) -> Arrays:
    """A leaf whose shape changed in any way but growth starts afresh, its scalars too."""
    return _merge(new, old) if _all_fit(new, old) else new


def _ledger(plan: Plan, path: str, new: State, old: State) -> Arrays | None:
    if path not in old.ledgers or not _fits(new.ledgers[path]["stamp"], old.ledgers[path]["stamp"]):
        return None
    leaf = plan.leaves[path]
    own, before = new.slots[leaf.rule.label][path], _old_slots(leaf.rule.label, path, old)
    if own.keys() != before.keys() or not _all_fit(own, before):
        return None
    return ledgers.carried_over(leaf, new.ledgers[path], old.ledgers[path])
