"""Noticing non-finite gradients: skipping their steps, and reporting them afterwards."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.engine.terms import Terms
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import SCALARS
from fnopt.optim.state import State, path_code
from fnopt.params import paths
from fnopt.params.paths import Arrays


def square_sum(values: jax.Array) -> jax.Array:
    """Written once, so that the compiler shares it between the check for NaN and a clip's norm."""
    return jnp.sum(jnp.square(values))


def _size(grad: jax.Array | list[Terms]) -> Any:
    """A number that is finite if the gradient is, and can be squared."""
    return sum(square_sum(terms.extremes()) for terms in grad) if isinstance(grad, list) else square_sum(grad)


def _is_watched(leaf: Leaf, state: State) -> bool:
    """Whether each step must look at the gradient.

    A non-finite gradient that reaches a rule's slots stays there, so `check` can find it later and the step
    is spared a pass over the gradient.
    """
    reaches_slots = leaf.uses[0] is leaf.rule and any(
        name != SCALARS for name in state.slots[leaf.rule.label][leaf.path]
    )
    return not reaches_slots or any(use.stage.phase == "guard" for use in leaf.uses)


def inspect(plan: Plan, grads: Arrays, state: State) -> tuple[dict[str, Any], State]:
    """For each guard whether its gradients are finite, and the state with any that is not on record."""
    squares = {path: _size(grad) for path, grad in grads.items() if _is_watched(plan.leaves[path], state)}
    if not squares:
        return {}, state
    finite = jnp.isfinite(jnp.stack([square.astype(jnp.float32) for square in squares.values()]))
    codes = jnp.array([path_code(path) for path in squares], jnp.int32)
    bad, log = ~finite.all(), state.log
    first = bad & (log["nonfinite"] == 0)
    log = log | {
        "nonfinite": log["nonfinite"] + bad.astype(jnp.int32),
        "first_bad_path": jnp.where(first, codes[jnp.argmin(finite)], log["first_bad_path"]),
        "first_bad_step": jnp.where(first, state.step, log["first_bad_step"]),
    }

    verdicts, stages = {}, dict(state.stages)
    for label, stage in plan.stages.items():
        if stage.phase == "guard":
            own = set(plan.members[label])
            verdicts[label] = (finite | jnp.array([path not in own for path in squares])).all()
            stages[label] = {"skips": stages[label]["skips"] + (~verdicts[label]).astype(jnp.int32)}
    return verdicts, state._replace(stages=stages, log=log)


def go_ahead(leaves: list[Leaf], verdicts: dict[str, Any]) -> jax.Array | None:
    """Whether any of the leaves takes this step; None if one of them always does."""
    guards = {tuple(use.label for use in leaf.uses if use.label in verdicts) for leaf in leaves}
    if not guards or () in guards:
        return None
    each = (functools.reduce(operator.and_, (verdicts[label] for label in own)) for own in sorted(guards))
    return functools.reduce(operator.or_, each)


def check(state: State) -> None:
    advice = "Lower the learning rate, look for a division by zero or an id out of range, or use skip_nonfinite."
    if count := int(state.log["nonfinite"]):
        code = int(state.log["first_bad_path"])
        path = next((path for own in state.slots.values() for path in own if path_code(path) == code), None)
        raise FloatingPointError(
            f"The gradient was non-finite (NaN, infinite, or too large to square) on {count} step(s), first for "
            f"{'a parameter since removed' if path is None else repr(path)} at step "
            f"{int(state.log['first_bad_step'])}. {advice}"
        )
    for label, own in state.slots.items():
        for path, slots in own.items():
            if not all(_all_finite(slot) for slot in jax.tree.leaves(slots) if paths.is_trainable(slot)):
                raise FloatingPointError(
                    f"The gradient of {path!r} was non-finite at some step: the slots of {label!r} hold NaN or "
                    f"infinity. {advice}"
                )


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()
