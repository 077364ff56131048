"""The role of each stage that a leaf meets: before the rule, the rule, or after it. Other orders are refused."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.stage import Stage
from fnopt.params import paths


class LeafStage(NamedTuple):
    """One entry in the list of stages that a leaf meets."""

    label: str
    """The stage's key in the state."""
    stage: Stage
    exact: bool
    """Whether it acts on every row at every step. Otherwise it is lazy, and acts on the touched rows."""


def following(entries: Sequence[LeafStage]) -> list[LeafStage]:
    """The gradient stages that come after the rule."""
    from_rule = itertools.dropwhile(lambda entry: entry.stage.phase != "rule", entries)
    return [entry for entry in from_rule if entry.stage.phase == "grad"]


def with_roles(entries: list[LeafStage], stages: dict[str, Stage], after_rules: set[str]) -> tuple[LeafStage, ...]:
    """Without a rule of fnopt's, a leaf's rule is its last Optax transformation that follows none on any other leaf."""
    from_optax = [i for i, entry in enumerate(entries) if isinstance(entry.stage, OptaxStage)]
    entries = [x._replace(stage=stages[x.label]) if i in from_optax else x for i, x in enumerate(entries)]
    candidates = [i for i in from_optax if entries[i].label not in after_rules]
    if candidates and not any(entry.stage.phase == "rule" for entry in entries):
        last = entries[candidates[-1]]
        entries[candidates[-1]] = last._replace(stage=cast(OptaxStage, last.stage).as_rule)
    # Once a stage has given the idle rows an update, those after it must act on them too.
    on_update, exact = {entry.label for entry in following(entries)}, False
    for i, entry in enumerate(entries):
        if entry.stage.phase == "rule" or entry.label in on_update:
            entries[i] = entry._replace(exact=(exact := exact or entry.exact))
    return tuple(entries)


def check_order(path: str, entries: tuple[LeafStage, ...]) -> None:
    entries = tuple(entry for entry in entries if entry.stage.phase != "guard")
    rules = [entry.label for entry in entries if entry.stage.phase == "rule"]
    if not rules:
        met = paths.listing(entry.label for entry in entries) or "no stage"
        raise ValueError(f"{path!r} has no rule: it meets only {met}. Add one, such as fnopt.adam, or freeze it.")
    if len(rules) > 1:
        raise ValueError(
            f"{path!r} meets more than one rule: {paths.listing(rules)}. Give each rule its own leaves with by_path."
        )
    for before, after in itertools.pairwise(entries):
        if before.stage.phase == "param" != after.stage.phase:
            raise ValueError(
                f"{path!r} meets {after.label!r} after {before.label!r}. Put it before: the order is gradient stages "
                "(clipping), the rule, stages on its update, and parameter stages (decay, constraints, averages)."
            )
    on_update = {entry.label for entry in following(entries)}
    for before, after in itertools.combinations([entry for entry in entries if entry.label not in on_update], 2):
        if _is_rowwise(before.stage) and _needs_all_rows(after.stage):
            raise ValueError(
                f"{path!r} meets {after.label!r} after the row-wise {before.label!r}, whose output exists only a "
                f"few rows at a time. Put {after.label!r} first, or drop rowwise=True."
            )


def check_sign(path: str, entries: list[LeafStage]) -> None:
    """Optax does not say whether a transformation is a whole rule, so a missing or extra one shows only in the sign."""
    from_optax = [(entry.label, entry.stage) for entry in entries if isinstance(entry.stage, OptaxStage)]
    faults = [(label, fault) for label, stage in from_optax if (fault := stage.sign_error())]
    # Beside another, an Optax rule may only pass on the update of the whole optimizer before it.
    passes_on = len(from_optax) > 1 and any(x.phase == "rule" and not x.descends for _, x in from_optax)
    if faults and not (passes_on and sum(x.descends for _, x in from_optax) < 2):
        raise ValueError(
            f"{path!r} would move up its gradient: the Optax transformation {faults[0][0]!r} {faults[0][1]}. To "
            "maximize, negate the loss."
        )


def _is_rowwise(stage: Stage) -> bool:
    return isinstance(stage, OptaxStage) and stage.rowwise


def _needs_all_rows(stage: Stage) -> bool:
    """Whether the stage does its work in `prepare`, before any block of rows is stepped."""
    return not stage.rowwise if isinstance(stage, OptaxStage) else stage.reduces
