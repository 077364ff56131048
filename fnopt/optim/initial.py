"""Making a state: on the right devices, and with whatever an earlier state can pass on."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnopt import jax_internals
from fnopt.optim import handover, offloaded, stacked
from fnopt.optim import ledger as ledgers
from fnopt.optim.log import COUNTERS, Log, joined_key, terms
from fnopt.optim.nodes import name_in
from fnopt.optim.optax_stage import owner_of
from fnopt.optim.plan import Plan
from fnopt.optim.sharding import created_on, state_shardings
from fnopt.optim.stage import SCALARS
from fnopt.optim.state import State, fresh
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.placement import is_on_host

_LARGE = 2**20  # Entries. Outside `jit`, a cast of a leaf or of a slot is a temporary copy.


def as_state(keep: Any) -> State:
    """The argument of `init(keep=)`, which may have been restored as plain dicts."""
    if isinstance(keep, Mapping) and {"step", "log"} <= keep.keys() <= set(State._fields):
        # An empty dict is None from Orbax, and is left out by `nnx.state`.
        found = jax.tree.map(lambda x: {} if x is None else x, dict(keep), is_leaf=lambda x: x is None)
        stages, slots, pending = (found.get(field, {}) for field in ("stages", "slots", "ledgers"))
        empty, pending = (
            {label: {} for label in stages | slots},
            {path: {"averages": {}} | x for path, x in pending.items()},
        )
        return State(found["step"], empty | stages, empty | slots, pending, found["log"])
    if not isinstance(keep, State):
        raise TypeError(
            f"init(keep=) needs an earlier state, of fnopt's or of Optax's, but got {type(keep).__name__}. Restore an "
            "Optax state with `tx.init(params)` as the target, since its classes say what its arrays are."
        )
    stacked.refuse(keep, "init(keep=)")
    return keep


def initial_state(plan: Plan, params: Arrays, old: State | None) -> State:
    """`Optimizer.init`. The parameters may be `ShapeDtypeStruct`s, and `old` is its `keep`."""
    abstract = {path: x for path, x in params.items() if isinstance(x, jax.ShapeDtypeStruct)}
    concrete = {path: x for path, x in params.items() if path not in abstract}

    def make(concrete: Arrays, old: State | None) -> State:
        arrays = concrete | {path: jnp.zeros(x.shape, x.dtype) for path, x in abstract.items()}
        return fresh(plan, arrays) if old is None else _carry_over(plan, arrays, old)

    layout = jax.eval_shape(lambda arrays: fresh(plan, arrays), params)
    if old is not None:
        with jax_internals.eval_context():
            _check_pending_steps(plan, layout, old)
            _check_terms(plan, layout, old)
            _check_optax_counts(layout, old)
            _check_collected(plan, layout, old)
        layout = layout._replace(log=layout.log | jax.eval_shape(functools.partial(_late_leaves, plan, layout), old))
    if any(map(is_on_host, params.values())):  # Then the types of the results say where they belong.
        offloaded.check_fit(plan, layout.slots)
        return jax.jit(make, keep_unused=True)(concrete, old)
    if (shardings := state_shardings(params, layout)) is not None:
        return created_on(shardings, make)(concrete, old)
    if old is None and all(math.prod(x.shape) < _LARGE for x in params.values()):
        return make({path: jnp.asarray(x) for path, x in concrete.items()}, None)  # Alike leaves share a compilation.
    return jax.jit(make)(concrete, old)


def _carry_over(plan: Plan, params: Arrays, old: State) -> State:
    """A new state, with whatever of `old` still matches by stage name and path."""
    new = fresh(plan, params)
    stages, slots, new_ledgers = {}, {}, {}
    for label, stage in plan.stages.items():
        stages[label] = _merge(new.stages[label], _old_shared(label, new, old))
        if stage.corrects_bias and _fresh_paths(label, new, old) == list(new.slots[label]):
            stages[label] = stage.restarted(stages[label], new.stages[label])
        for path, own in new.slots[label].items():  # A stack counts samples by table, so its new rows miss none.
            if stage.average_slot and params[path].ndim > 2 and _holder(label, path, old):
                own[stage.average_slot.name] = params[path].astype(own[stage.average_slot.name].dtype)
        slots[label] = {path: _merge_slots(x, _old_slots(label, path, old)) for path, x in new.slots[label].items()}
    for path in new.ledgers:
        if _keeps_ledger(plan, path, new, old):
            new_ledgers[path] = ledgers.carried_over(plan.leaves[path], old.ledgers[path])
    kept = {key: old.log[key] for key in (*COUNTERS, "collected_every") if key in old.log}
    log = Log(_merge(new.log, kept)) | _late_leaves(plan, new, old)
    return jax.tree.map(
        jnp.copy, State(jnp.asarray(old.step, jnp.int32), stages, slots, new.ledgers | new_ledgers, log)
    )


def _may_be_set(count: Any) -> bool:
    """Whether a count is above 0, or is traced, so that only a guess could say that it is not."""
    return (value := handover.on_host(count)) is None or bool(value.any())


def _check_pending_steps(plan: Plan, new: State, old: State) -> None:
    """Raise if `old` has idle steps pending that a state laid out as `new` cannot take over."""
    for path, ledger in old.ledgers.items():
        if (is_behind := handover.is_behind(ledger)) is False:
            continue
        if path not in plan.order:
            fault = "but is not among the new parameters. If it was renamed or is used elsewhere, they would be lost"
        elif not _keeps_ledger(plan, path, new, old) or (is_behind and ledgers.freezes_more(plan.leaves[path], ledger)):
            fault = "which the new optimizer or shape cannot take over"
        else:
            continue
        traced = "" if is_behind else " Then call init outside `jit`, where it can see that none is pending."
        raise ValueError(f"{path!r} has idle steps pending under `exact`, {fault}. {handover.SETTLE_FIRST}{traced}")
    handover.check_pending(plan, old)


def _check_terms(plan: Plan, new: State, old: State) -> None:
    """Raise if slots would be carried over that were filled with another value of a hyperparameter in `terms`."""
    recorded = terms(old.log)
    for label, stage in plan.stages.items():
        for name, now in stage.terms.items():
            for path in new.slots[label]:
                before = recorded.get(f"{_holder(label, path, old)}/{name}", now)
                if before != now and "traced" not in (before, now) and _may_be_set(old.step):
                    raise ValueError(
                        f"{label!r} has kept {path!r} with {name}={before}, and {name}={now} would weigh the past "
                        "steps anew. Keep the old value, or give the stage another name= to start it afresh."
                    )


def _check_optax_counts(new: State, old: State) -> None:
    """Raise if a leaf's moments would start at zero under an Optax count that is under way."""
    for label, shared in new.stages.items():
        before = _old_shared(label, new, old).get("optax", {})
        for key, array in shared.get("optax", {}).items():
            path = owner_of(key, new.slots[label])
            counter = paths.join(key.removesuffix(path or "").rstrip("/").rpartition("/")[0], "count")
            if path is not None and not _fits(array, before.get(key)) and _may_be_set(before.get(counter, 0)):
                raise ValueError(
                    f"{path!r} would start with new moments under {label!r}, but Optax has one count for all leaves, "
                    "so its bias correction would be wrong. Use one of fnopt's rules, or use by_path to give the new "
                    "leaves a transformation with another name=, which counts from 0."
                )


def _check_collected(plan: Plan, new: State, old: State) -> None:
    """Raise if `accumulate` has collected gradients for which `new` has no place."""
    for label in (label for label, shared in old.stages.items() if _may_be_set(shared.get("calls", 0))):
        for path in old.slots[label].keys() & plan.leaves.keys():
            before, after = old.slots[label][path], new.slots.get(label, {}).get(path, {})
            fits = after.keys() == before.keys() and _all_fit(after, before)
            if not fits or ("ids" in after and after["ids"].shape != before["ids"].shape):
                raise ValueError(
                    f"{label!r} holds gradients of {path!r} for which the new optimizer or shape has no place. Call "
                    f"init outside `jit` and right after a step, when `opt.info(state)['{label}/calls']` is 0."
                )


def _late_leaves(plan: Plan, new: State, old: State) -> Arrays:
    """The log's entries for the leaves whose own count differs from that of their stage."""
    late = {}
    for label in (label for label, stage in plan.stages.items() if stage.corrects_bias):
        shared, started = _old_shared(label, new, old), _fresh_paths(label, new, old)
        if "count" not in shared or started == list(new.slots[label]):
            continue
        for path in new.slots[label]:
            holder = None if path in started else _holder(label, path, old)
            joined = old.log.get(joined_key(holder, path)) if holder else None
            if path in started:
                late[joined_key(label, path)] = shared["count"]
            elif holder and (old.stages[holder] is not shared or joined is not None):
                own = old.stages[holder].get("count", 0) - (0 if joined is None else joined)
                late[joined_key(label, path)] = shared["count"] - own
    return late


def _sources(label: str, old: State) -> list[str]:
    """The old stages with this one's name, the one with the very same label first."""
    return sorted((other for other in old.stages if name_in(other) == name_in(label)), key=lambda x: x != label)


def _old_shared(label: str, new: State, old: State) -> Arrays:
    """The shared state to carry over, from an old stage that had one of the same leaves if there is one."""
    sources = _sources(label, old)
    holders = [source for source in sources if old.slots[source].keys() & new.slots[label].keys()] or sources
    return old.stages[holders[0]] if holders else {}


def _holder(label: str, path: str, old: State) -> str | None:
    """The old stage from which this one takes a leaf's slots."""
    return next((source for source in _sources(label, old) if path in old.slots[source]), None)


def _old_slots(label: str, path: str, old: State) -> Arrays:
    return old.slots[holder][path] if (holder := _holder(label, path, old)) else {}


def _fresh_paths(label: str, new: State, old: State) -> list[str]:
    """The leaves of a stage that have slots, of which none is carried over."""

    def is_carried_over(after: Arrays, before: Arrays) -> bool:
        return bool(after.keys() & before.keys()) and _all_fit(after, before)

    return [path for path, x in new.slots[label].items() if x and not is_carried_over(x, _old_slots(label, path, old))]


def _fits(new: jax.Array, old: PyTree) -> bool:
    """Whether `new` has the shape of `old`, apart from rows added or cut at the end of a table or of a stack's."""
    if not paths.is_array(old) or new.ndim != old.ndim:
        return False
    return new.ndim < 2 or (new.shape[-1] == old.shape[-1] and sum(a != b for a, b in zip(new.shape, old.shape)) < 2)


def _merge(new: PyTree, old: PyTree, fits: Callable[[jax.Array, PyTree], bool] = _fits) -> PyTree:
    """`new`, with each array that `old` also has replaced by that one, as far as its rows go."""
    if isinstance(new, dict):
        return {key: _merge(value, old[key], fits) if key in old else value for key, value in new.items()}
    if not fits(new, old):
        return new
    if is_on_host(new) or is_on_host(old):
        return offloaded.merged(new, old)
    old = jnp.asarray(old, new.dtype)
    if (axis := next((i for i in range(new.ndim) if new.shape[i] != old.shape[i]), None)) is None:
        return old
    kept, before = min(old.shape[axis], new.shape[axis]), (slice(None),) * axis
    return jnp.concatenate([old[*before, :kept], new[*before, kept:]], axis)


def _all_fit(new: Arrays, old: Arrays) -> bool:
    """The slots with the most axes decide. The others, such as a flag for each row, follow the leading ones."""
    names = (new.keys() & old.keys()) - {SCALARS}
    most = max((new[name].ndim for name in names), default=0)
    return all(_fits(new[x], old[x]) if new[x].ndim == most else new[x].ndim == old[x].ndim for x in names)


def _merge_slots(new: Arrays, old: Arrays) -> Arrays:
    """A leaf whose shape changed in any way but its number of rows starts afresh, its scalars too."""
    return _merge(new, old, lambda a, b: a.ndim == b.ndim) if _all_fit(new, old) else new


def _keeps_ledger(plan: Plan, path: str, new: State, old: State) -> bool:
    """Whether the table's pending idle steps can be carried over, with the rule's slots that they depend on."""
    if path not in new.ledgers or path not in old.ledgers or not ledgers.fits(new.ledgers[path], old.ledgers[path]):
        return False
    rule = plan.leaves[path].rule.label
    after, before = new.slots[rule][path], _old_slots(rule, path, old)
    return after.keys() == before.keys() and all(after[x].shape[1:] == before[x].shape[1:] for x in after)
