"""The optimizer's state: its layout, and how one leaf's part of it is split off and merged back."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.optim import ledger as ledgers
from fnopt.optim import offloaded
from fnopt.optim.hyper import checksum
from fnopt.optim.ledger import Ledger
from fnopt.optim.log import COUNTERS, Log, is_history, joined_key, terms
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import SCALARS, Slots, Stage
from fnopt.params import displayable, paths
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.placement import is_on_host


class State(NamedTuple):
    """What an optimizer remembers between steps: plain dicts of arrays, keyed by stage name and path.

    Attributes:
        step: How many steps have been taken.
        stages: `[stage]`: what a stage keeps for all its leaves, such as counts and `set_lr`'s overrides.
        slots: `[stage][path][name]`: what a stage keeps for one leaf, such as Adam's moments.
        ledgers: `[path]`: the pending idle steps of a table under `exact`.
        log: The counters behind `info` and `check`, and what is known of the optimizer that made the state.
    """

    step: jax.Array
    stages: dict[str, Arrays]
    slots: dict[str, dict[str, Arrays]]
    ledgers: dict[str, Ledger]
    log: Log

    # A NamedTuple cannot inherit these from `Displayable`.
    _repr_html_ = displayable.as_html
    __treescope_repr__ = displayable.as_treescope

    def __repr__(self) -> str:
        return displayable.as_text(self)


class Block(NamedTuple):
    """All that is stored for each row of a leaf: the parameter, every stage's slots, and the ledger's stamp."""

    param: jax.Array
    slots: dict[str, Slots]
    stamp: jax.Array | None


class LeafState(NamedTuple):
    """What belongs to a leaf as a whole: every stage's scalars, and the ledger without its stamps.

    `seeds` is laid out as the leaf's `Block`, with a number for each array that is rounded stochastically.
    """

    scalars: dict[str, Slots]
    ledger: Ledger | None
    seeds: Block


def path_code(path: str) -> int:
    """A positive int32 that stands for a path, whatever other paths there are."""
    return zlib.crc32(path.encode()) >> 1 | 1


def path_with_code(state: State, code: jax.Array) -> str | None:
    """The trained path with this `path_code`, if the state still has it."""
    trained, wanted = (path for by_path in state.slots.values() for path in by_path), int(code)
    return next((path for path in trained if path_code(path) == wanted), None)


def fresh(plan: Plan, params: Arrays) -> State:
    """The state before the first step."""
    stages, slots, on_host = {}, {}, {path: leaf for path, leaf in plan.leaves.items() if leaf.is_on_host}
    for path, leaf in on_host.items():
        offloaded.check(plan, leaf, params[path])
    for label, stage in plan.stages.items():
        scope = plan.scope(label, params)
        stages[label] = stage.init_shared(scope)
        slots[label] = {
            path: offloaded.slots(plan.stage_on(label, path), on_host[path], scope, params[path])
            if path in on_host
            else plan.stage_on(label, path).init(path, scope)
            for path in scope.params
        }
    pending = ledgers.by_path({path: ledgers.empty(leaf) for path, leaf in plan.leaves.items() if leaf.has_ledger})
    log = dict.fromkeys([*COUNTERS, *(f"{name}={value}" for name, value in _terms(plan).items())], 0)
    log |= {"made_by": made_by(plan.stages)} | ({"collected_every": 0} if plan.outer else {})
    log = Log({key: jnp.array(value, jnp.int32) for key, value in log.items()} | idle_under(plan))
    return State(jnp.zeros((), jnp.int32), stages, slots, pending, log)


def made_by(stages: Mapping[str, Stage]) -> int:
    return checksum([stage.fingerprint() for stage in stages.values()])


def stepped_by(stages: Mapping[str, Stage], log: Log, is_taken: jax.Array) -> Log:
    """The log after a step. Inside a user's `jit` nothing can refuse another optimizer's state, so it is noted."""
    recorded, own = log["made_by"], made_by(stages)
    return log | {"made_by": jnp.where(is_taken & (recorded != 0), jnp.where(recorded == own, 0, -own), recorded)}


def is_stepped_by_another(stages: Mapping[str, Stage], log: Mapping[str, jax.Array]) -> jax.Array:
    """Whether the state's steps were taken with other hyperparameters than these stages and its `init` had."""
    return (log["made_by"] < 0) & (log["made_by"] != -(own := made_by(stages))) & (own != 0)


def idle_under(plan: Plan) -> Arrays:
    signatures = [ledgers.signature(leaf) for leaf in plan.leaves.values() if leaf.has_ledger]
    return {"idle_under": jnp.array(signatures, jnp.int32)} if signatures else {}


def _terms(plan: Plan) -> dict[str, str]:
    found = {f"{label}/{name}": x for label, stage in plan.stages.items() for name, x in stage.terms.items()}
    tables = [leaf for leaf in plan.leaves.values() if leaf.has_ledger and leaf.frozen_rows is not None]
    frozen = [(leaf.path, np.packbits(np.trim_zeros(np.asarray(leaf.frozen_rows), "b"))) for leaf in tables]
    return found | ({"frozen_rows": str(checksum(frozen))} if frozen else {})


def changed_terms(new: Log, old: Log) -> dict[str, str]:
    """For each setting that two logs spell differently, the words that say so."""
    now, before = terms(new), terms(old)
    pairs = {name: (before.get(name, "none"), now.get(name, "none")) for name in sorted(now.keys() | before.keys())}
    return {name: f"{name!r} was {a}, not {b}" for name, (a, b) in pairs.items() if a != b and "traced" not in (a, b)}


def require_state(state: object, call: str) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"{call} expected the state from `init`, but got {type(state).__name__}. The parameters come first "
            "and the state last, as in `params, state = opt.update(params, grads, state)`; Optax's order, "
            "(grads, state, params), is different."
        )


def check_layout(plan: Plan, params: Arrays, state: State) -> None:
    """Raise unless the state is one that this optimizer would make for these parameters."""
    layout = jax.eval_shape(lambda arrays: fresh(plan, arrays), params)
    expected, found = (
        paths.arrays(x._replace(log={key: array for key, array in x.log.items() if not is_history(key)}))
        for x in (layout, state)
    )
    problems = [
        f"it has other frozen rows in {paths.listing(state.ledgers)}" if name == "frozen_rows" else text
        for name, text in changed_terms(layout.log, state.log).items()
    ]
    if missing := [key for key in expected if key not in found]:
        problems.append(f"it lacks {paths.listing(missing, 4)}")
    if extra := [key for key in found if key not in expected]:
        problems.append(f"it also has {paths.listing(extra, 4)}")
    for key in expected:
        if key in found and (want := _type(expected[key])) != (got := _type(found[key])):
            problems.append(f"{key!r} is {got}, not {want}")
            break
    if problems:
        raise ValueError(
            f"The state was made by another optimizer or for other parameters: {'; '.join(problems)}. Use "
            "`opt.init(params)`, or `opt.init(params, keep=state)` to carry over what still matches."
        )
    for path, leaf in plan.leaves.items():
        if not leaf.is_on_host and any(map(is_on_host, jax.tree.leaves([x.get(path) for x in state.slots.values()]))):
            raise ValueError(f"The slots of {path!r} lie in host memory, but it does not. Offload it again.")


def _type(array: jax.Array | jax.ShapeDtypeStruct) -> str:
    return f"{array.dtype}{list(array.shape)}"


def split_leaf(leaf: Leaf, params: Arrays, state: State) -> tuple[Block, LeafState]:
    """A leaf's parameter and its part of the state, split into what has rows and what does not."""
    slots = {entry.label: dict(state.slots[entry.label].get(leaf.path, {})) for entry in leaf.stages}
    scalars = {label: slots[label].pop(SCALARS, {}) for label in slots}
    scalars |= {label: {"joined": state.log[joined_key(label, leaf.path)]} for label in leaf.joined_late}
    ledger = dict(state.ledgers[leaf.path]) if leaf.has_ledger else None
    stamp = cast(jax.Array, ledger.pop("stamp")) if ledger else None
    block = Block(jnp.asarray(params[leaf.path], leaf.dtype), slots, stamp)

    def seed(array: jax.Array, *names: str) -> PyTree:
        rounded = paths.is_trainable(array) and array.dtype.itemsize < 4 and leaf.rule.stage.rounding == "stochastic"
        return np.uint32(zlib.crc32(paths.join(leaf.path, *names).encode())) if rounded else None

    seeds = {label: {name: seed(array, name) for name, array in slots[label].items()} for label in slots}
    return block, LeafState(scalars, cast(Ledger | None, ledger), Block(seed(block.param), seeds, None))


def merge_leaves(params: Arrays, state: State, parts: dict[str, tuple[Block, LeafState]]) -> tuple[Arrays, State]:
    """The inverse of `split_leaf`, for any number of leaves."""
    params, pending = dict(params), {}
    slots = {label: dict(by_path) for label, by_path in state.slots.items()}
    for path, (block, leaf_state) in parts.items():
        params[path] = _as_weak_as(block.param, params[path])
        for label, row_slots in block.slots.items():
            if row_slots or leaf_state.scalars[label]:
                scalars = {SCALARS: leaf_state.scalars[label]} if SCALARS in slots[label][path] else {}
                slots[label][path] = row_slots | scalars
        if leaf_state.ledger is not None and block.stamp is not None:
            pending[path] = {**leaf_state.ledger, "stamp": block.stamp}
    return params, state._replace(slots=slots, ledgers=state.ledgers | pending)


def _as_weak_as(new: jax.Array, old: jax.Array) -> jax.Array:
    """`jnp.full(shape, 0.5)` is weakly typed. If it came back strongly typed, the next step would recompile."""
    if not jax.typeof(old).weak_type:
        return new
    return jax_internals.with_weak_type(new, True)
