"""Reading the state of a run under Optax as the part of a `State` that `init(keep=)` carries over.

An Optax state is a nest of named tuples. Each stage claims the ones that it has a place for, leaf by leaf, and
whatever is left over is an error. The tuples say nothing of hyperparameters, so those are taken on trust.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.optim import hyper, members
from fnopt.optim.accumulator import Accumulator
from fnopt.optim.handover import on_host
from fnopt.optim.log import Log
from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.plan import Plan
from fnopt.optim.stage import Stage
from fnopt.optim.state import State, fresh
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree

_ADAM = {"ScaleByAdamState"}
_RMS = {"ScaleByRmsState", "ScaleByRmsWithCountState", "ScaleByRStdDevState", "ScaleByRStdDevWithCountState"}
_MOMENTS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "amsgrad": {"ScaleByAmsgradState"},
    "lion": {"ScaleByLionState"},
    "adagrad": {"ScaleByRssState"},
    "adadelta": {"ScaleByAdaDeltaState"},
    "muon": {"MuonState", *_ADAM},
    "rmsprop": _RMS,
    "sgd": set(),
}
"""For each rule, the classes in which Optax keeps its moments. A velocity is in a `TraceState`."""
_SLOTS = {"sum_of_squares": "total", "e_g": "nu", "e_x": "delta"}
"""The slots that Optax calls otherwise."""
_INJECTED = {"InjectHyperparamsState", "InjectStatefulHyperparamsState"}
_SCHEDULES = {"ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState"}
_CURE = (
    "Take the state over with the optimizer that matches Optax's, in which `fnopt.from_optax` can stand for any part, "
    "and then change to this one with another `init(params, keep=state)`."
)


@dataclasses.dataclass(eq=False)
class _Part:
    """One transformation's state, without those nested in it.

    Attributes:
        kind: The name of its class.
        where: Its path in the whole state.
        fields: The arrays of each field, by path.
        holds: The trained paths for which it has an array that no stage has claimed.
        ends_chain: Whether it comes last, right after what may be a learning rate.
        branch: All the parts under the same `masked` or label of `partition`.
        is_claimed: Whether any stage has claimed any of it.
    """

    kind: str
    where: str
    fields: dict[str, Arrays]
    holds: set[str]
    ends_chain: bool
    branch: list["_Part"]
    is_claimed: bool = False

    def __str__(self) -> str:
        return f"Optax's {self.kind}" + (f" at {self.where!r}" if self.where else "")

    def scalar(self, field: str) -> Any:
        return self.fields[field][""]

    def governs(self, path: str) -> bool:
        """Only the arrays in its branch show which leaves a transformation has. Without any, it may have all."""
        seen = {key for part in self.branch for own in part.fields.values() for key, x in own.items() if np.ndim(x)}
        return not seen or path in seen


def is_optax_state(value: object) -> bool:
    return not isinstance(value, State) and any(map(_is_named, jax.tree.leaves(value, _is_named)))


def _is_named(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _parts(plan: Plan, state: PyTree) -> list[_Part]:
    """The parts that have arrays, in the order in which a gradient meets them."""

    def walk(node: Any, where: str, branch: list[_Part], ends_chain: bool = False) -> Iterator[_Part]:
        if isinstance(node, Sequence | Mapping) and not _is_named(node):
            items = list(node.items() if isinstance(node, Mapping) else enumerate(node))
            items = sorted(items) if type(node) is dict else items  # As JAX orders it.
            for i, (key, child) in enumerate(items):
                follows_rate = i > 0 and type(items[i - 1][1]).__name__ not in _RMS
                yield from walk(child, paths.join(where, str(key)), branch, follows_rate and i == len(items) - 1)
            return
        kind, children = type(node).__name__, cast(Any, node)._asdict() if _is_named(node) else {"": node}
        flat = {name: paths.flatten(child)[0] for name, child in children.items()}
        trees = [name for name, own in flat.items() if own and own.keys() <= set(plan.order)]
        nested = [name for name in children if name and name not in trees and is_optax_state(children[name])]
        if fields := {name: own for name, own in flat.items() if own and name not in nested}:
            held = ((path, x) for name in trees for path, x in flat[name].items() if path in plan.leaves)
            holds = {path for path, x in held if path or np.ndim(x) or not plan.leaves[path].shape}
            branch.append(part := _Part(kind, where, fields, holds, ends_chain, branch))
            yield part
        for name in nested:
            yield from walk(children[name], paths.join(where, name), [] if kind == "MaskedState" else branch)

    return list(walk(state, "", []))


def taken_over(plan: Plan, params: Arrays, optax_state: PyTree) -> State:
    """The counts, slots and members' states that continue the run. It raises unless both sides match in full."""
    parts, layout = _parts(plan, optax_state), jax.eval_shape(functools.partial(fresh, plan), params)
    stages, slots = {label: {} for label in plan.stages}, {label: {} for label in plan.stages}
    rules = {leaf.rule.label for leaf in plan.leaves.values()}
    for label, stage in plan.stages.items():
        if isinstance(stage, OptaxStage):
            flat = _member(label, _parts(plan, members.layout(plan, label, params)), plan.members[label], parts)
            stages[label], slots[label] = members.stored(flat, layout.stages[label], layout.slots[label])
        elif label in rules:
            stages[label], slots[label] = _rule(label, stage, layout.slots[label], parts)
    step, log = _step([part for part in parts if not part.is_claimed], parts), Log()
    for label in rules - {label for label, stage in plan.stages.items() if isinstance(stage, OptaxStage)}:
        stages[label].setdefault("count", step)
    for part in (part for part in parts if not part.is_claimed):
        if part.kind == "MultiStepsState" and np.any(on_host(part.scalar("mini_step")) != 0):
            label, stages_and_slots = _collected(plan, layout, part)
            stages[label], slots[label], log["collected_every"] = stages_and_slots
        elif part.kind == "ApplyIfFiniteState":
            guards = (label for label, stage in plan.stages.items() if stage.kind == "skip_nonfinite")
            stages |= {label: {"skips": part.scalar("total_notfinite")} for label in guards}
        elif part.kind in _INJECTED:
            _check_injected(plan, part)
    for part in parts:
        is_wrapper = part.kind in {*_INJECTED, *_SCHEDULES, "MultiStepsState", "ApplyIfFiniteState"}
        is_frozen = any(own.keys() <= plan.frozen for own in part.fields.values())
        if not is_wrapper and (part.holds or not (part.is_claimed or is_frozen)):
            held = f" for {paths.listing(sorted(part.holds))}" if part.holds else ""
            raise ValueError(f"No stage of this optimizer has a place for {part}{held}. {_CURE}")
    return State(step, stages, slots, {}, log)


def _claim(label: str, kinds: Collection[str], path: str, parts: list[_Part]) -> _Part:
    """The first part of one of these classes that still holds the leaf."""
    part = next((part for part in parts if part.kind in kinds and path in part.holds), None)
    if part is None:
        found = ", ".join(str(part) for part in parts if path in part.holds) or "nothing"
        strangers = {key for part in parts if part.kind in kinds for own in part.fields.values() for key in own}
        others = f" Its moments are for {paths.listing(sorted(strangers - {''}))}." if strangers - {"", path} else ""
        raise ValueError(
            f"{label!r} needs {' or '.join(sorted(kinds)) or 'slots that no rule of Optax has'} for {path!r}, but the "
            f"state holds {found} for it.{others} {_CURE}"
        )
    part.holds.remove(path)
    part.is_claimed = True
    return part


def _array(part: _Part, field: str, key: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    array = part.fields.get(field, {}).get(key)
    if array is None or np.shape(array) != like.shape:
        found = "is missing" if array is None else f"has shape {np.shape(array)}, not {like.shape}"
        raise ValueError(f"In {part}, {paths.join(field, key)!r} {found}. Pass the parameters of that run. {_CURE}")
    return array


def _one_count(whose: str, counts: Mapping[_Part, Any]) -> Any:
    known = {part: value.tolist() for part, count in counts.items() if (value := on_host(count)) is not None}
    if any(value != next(iter(known.values())) for value in known.values()):
        found = ", ".join(f"{part} is at {value}" for part, value in known.items())
        raise ValueError(f"{whose} can have only one count, but {found}. {_CURE}")
    return next(iter(counts.values()))


def _counts(parts: Collection[_Part]) -> dict[_Part, Any]:
    return {part: part.scalar("count") for part in parts if "" in part.fields.get("count", {})}


def _rule(label: str, stage: Stage, layout: dict[str, Arrays], parts: list[_Part]) -> tuple[Arrays, Arrays]:
    """The shared state and the slots of one of fnopt's rules."""
    slots, sources = {}, []
    for path, like in layout.items():
        slots[path] = own = {}
        if wanted := like.keys() - {"velocity"} if stage.kind in _MOMENTS else like.keys():
            sources.append(part := _claim(label, _MOMENTS.get(stage.kind, ()), path, parts))
            fields = {_SLOTS.get(field, field): field for field in part.fields if field not in ("count", "ns_coeffs")}
            if fields.keys() != wanted or (stage.corrects_bias and "count" not in part.fields):
                needs = sorted(wanted) + ["count"] * stage.corrects_bias
                raise ValueError(f"{label!r} needs {needs}, but {part} has {list(part.fields)}. {_CURE}")
            own |= {name: _array(part, field, path, like[name]) for name, field in fields.items()}
        if "velocity" in like:
            part = _claim(label, {"TraceState"}, path, parts)
            if part.ends_chain != (stage.kind == "rmsprop" or bool(stage.arguments().get("lr_in_velocity"))):
                raise ValueError(
                    f"{part} comes {'after' if part.ends_chain else 'before'} the learning rate, but the momentum of "
                    f"{label!r} does not. For sgd, `lr_in_velocity` chooses that. {_CURE}"
                )
            trace = _array(part, "trace", path, like["velocity"])
            own["velocity"] = -trace if part.ends_chain else trace  # Optax's rate is negative.
        elif stage.arguments().get("momentum") == 0 and any(x.kind == "TraceState" and path in x.holds for x in parts):
            _claim(label, {"TraceState"}, path, parts)  # Optax keeps one that it never reads.
    counts = _counts(sources)
    return {"count": _one_count(repr(label), counts)} if counts else {}, slots


def _member(label: str, wanted: list[_Part], governed: list[str], parts: list[_Part]) -> Arrays:
    """The flat state of an Optax member, from parts of the classes that its own are of."""
    flat = {}
    for own in wanted if governed else ():
        sources = {path: _claim(label, {own.kind}, path, parts) for path in sorted(own.holds)}
        alike = [*sources.values()] or [
            part for part in parts if part.kind == own.kind and any(map(part.governs, filter(own.governs, governed)))
        ]
        if not alike:
            raise ValueError(f"{label!r} needs a {own.kind}, but the state has none. {_CURE}")
        if sources and (counts := _counts(alike)):
            _one_count(repr(label), counts)
        first = min(alike, key=lambda part: part.is_claimed)
        first.is_claimed = True
        for field, arrays in own.fields.items():
            for key, like in arrays.items():
                flat[paths.join(own.where, field, key)] = _array(sources.get(key, first), field, key, like)
    return flat


def _step(unclaimed: list[_Part], parts: list[_Part]) -> Any:
    """Where fnopt's schedules are: at the count of those of Optax's that no member keeps, or else at any count."""
    if counts := _counts([part for part in unclaimed if part.kind in _SCHEDULES]):
        return _one_count("The schedules", counts)
    steps = [part.scalar("gradient_step") for part in unclaimed if part.kind == "MultiStepsState"]
    return [*steps, *_counts(parts).values(), 0][0]


def _collected(plan: Plan, layout: State, part: _Part) -> tuple[str, tuple[Arrays, Arrays, Any]]:
    """For `MultiSteps` between two steps: the label of `accumulate`, its shared state, its slots and its divisor."""
    label = plan.outer[-1] if plan.outer else ""
    stage, calls = plan.stages.get(label), part.scalar("mini_step")
    if not isinstance(stage, Accumulator) or any("sum" not in own for own in layout.slots[label].values()):
        raise ValueError(
            f"{part} holds gradients for its next step, which only `accumulate` without max_ids can take over. Call "
            "init outside `jit` and right after a step, when `mini_step` is 0."
        )
    slots = {}
    for path, like in layout.slots[label].items():
        mean = jnp.asarray(_array(part, "acc_grads", path, like["sum"]), like["sum"].dtype)
        named = (mean != 0).any(-1) if mean.ndim > 1 else mean != 0
        slots[path] = {"sum": mean * calls / stage.every, "named": named}
    return label, ({"calls": calls}, slots, np.int32(stage.every))


def _check_injected(plan: Plan, part: _Part) -> None:
    """A run may have changed an injected hyperparameter, and then it is not clear which value is meant."""
    scheduled = [other.where for other in part.branch if other.where.startswith(paths.join(part.where, "hyperparams_"))]
    rules = {leaf.rule.label: leaf.rule.stage.arguments() for path, leaf in plan.leaves.items() if part.governs(path)}
    for name, array in part.fields.get("hyperparams", {}).items():
        key, value = "lr" if name == "learning_rate" else name, on_host(array)
        own = {label: arguments[key] for label, arguments in rules.items() if key in arguments}
        if (
            value is None
            or not all(map(hyper.is_known, own.values()))
            or any(x.endswith(f"/{name}") for x in scheduled)
        ):
            continue
        if own and not any(np.allclose(value, np.asarray(x, value.dtype), rtol=1e-5, atol=0) for x in own.values()):
            found = ", ".join(f"{label!r} has {x}" for label, x in own.items())
            raise ValueError(f"{part} has {name}={value:.7g}, but {found}. {_CURE}")
