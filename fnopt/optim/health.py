"""Noticing steps that are not finite: skipping them, and reporting them afterwards."""

import functools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.optim import bad_ids
from fnopt.optim.counts import incremented
from fnopt.optim.log import Log
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.scaling import LossScale
from fnopt.optim.stage import Shared, Stage
from fnopt.optim.state import State, is_stepped_by_another, path_code, path_with_code
from fnopt.params import paths
from fnopt.params.placement import is_on_host

SquareSums = Mapping[tuple[str, ...], jax.Array]
"""For the paths of each group of leaves, a number for each gradient. One that is not finite marks a bad step."""
Verdicts = dict[str, jax.Array]
"""Whether each guard lets the step be taken, by its label."""


def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.isfinite(jnp.hstack(arrays, dtype=jnp.float32)) if arrays else jnp.ones(0, bool)


def judge(plan: Plan, guards: list[str], square_sums: SquareSums, state: State) -> tuple[Verdicts, dict[str, Shared]]:
    """Each guard's verdict on its leaves, and its new shared state."""
    verdicts, shared = {}, {}
    for label in guards:
        finite = _are_finite([sums for group, sums in square_sums.items() if group[0] in plan.members[label]]).all()
        verdicts[label], shared[label] = plan.stages[label].judge(state.stages[label], finite)
    return verdicts, shared


def should_step(leaves: list[Leaf], verdicts: Verdicts, allowed: jax.Array | None) -> jax.Array | None:
    """Whether the step is `allowed` and any of the leaves takes it; None if one of them always does."""
    guards = {leaf.guards for leaf in leaves}
    if not guards or () in guards:
        return allowed
    each = (functools.reduce(operator.and_, (verdicts[label] for label in labels)) for labels in sorted(guards))
    passed = functools.reduce(operator.or_, each)
    return passed if allowed is None else passed & allowed


def record(plan: Plan, square_sums: SquareSums, stages: Mapping[str, jax.Array | None], state: State) -> Log:
    """The log, with this step in it if a leaf's norm or a stage's reduction is not finite. A leaf is blamed first."""
    flags = {label: finite for label, finite in stages.items() if finite is not None and plan.members[label]}
    suspects = [path for group in square_sums for path in group]
    if not suspects and not flags:
        return state.log
    leaves_finite = _are_finite(list(square_sums.values()))
    finite = jnp.concatenate([leaves_finite, *(flag[None] for flag in flags.values())])
    ranks = np.append(np.argsort(np.argsort(suspects)), len(suspects) + np.arange(len(flags))).astype(np.int32)
    blamed = sorted(suspects) + [plan.members[label][0] for label in flags]
    codes = jnp.array([path_code(path) for path in blamed], jnp.int32)
    bad, log = ~finite.all(), state.log
    for label, stage in plan.stages.items():
        if isinstance(stage, LossScale):
            bad &= ~stage.can_recover(state.stages[label])
    first = bad & (log["nonfinite"] == 0)
    return log | {
        "nonfinite": incremented(log["nonfinite"], bad),
        "first_bad_path": jnp.where(
            first, codes[jnp.where(finite, len(ranks) - 1, ranks).min()], log["first_bad_path"]
        ),
        "first_bad_step": jnp.where(first, state.step, log["first_bad_step"]),
    }


def check(state: State, stages: Mapping[str, Stage]) -> None:
    """`Optimizer.check`: look in the log, and then in the slots."""
    if is_stepped_by_another(stages, state.log).any():
        raise ValueError(
            "The state's steps were taken by an optimizer with other hyperparameters than this one. A jitted function "
            "keeps the optimizer that it was traced with: define and jit the step again."
        )
    bad_ids.check(state)
    guards = [label for label, stage in stages.items() if stage.phase == "guard"]
    advice = "Lower the learning rate, or look for a division by zero or an id out of range. "
    if not guards:
        advice += "To survive such steps, use skip_nonfinite."
    else:
        advice += " ".join(f"{label!r} skipped {int(state.stages[label]['skips'])} step(s)." for label in guards)
    if count := int(state.log["nonfinite"]):
        path = path_with_code(state, state.log["first_bad_path"])
        raise FloatingPointError(
            f"The gradient was non-finite (NaN, infinite, or too large to apply) on {count} "
            f"step(s), first for {'a parameter since removed' if path is None else repr(path)} at step "
            f"{int(state.log['first_bad_step'])}. {advice}"
        )
    for label, by_path in state.slots.items():
        if stages[label].phase == "accumulate":  # What it holds is checked when the step is taken.
            continue
        for path, slots in by_path.items():
            if not all(_all_finite(slot) for slot in jax.tree.leaves(slots) if paths.is_trainable(slot)):
                raise FloatingPointError(
                    f"The gradient of {path!r} was non-finite at some step: the slots of {label!r} hold NaN or "
                    f"infinity. {advice}"
                )


def _all_finite(array: jax.Array) -> bool:
    if not is_on_host(array):
        return bool(_finite_on_device(array))
    entries = np.asarray(array).reshape(-1)
    return all(np.isfinite(entries[start : start + 2**20]).all() for start in range(0, len(entries), 2**20))


@jax.jit
def _finite_on_device(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()
