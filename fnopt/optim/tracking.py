"""The stage behind `norms`. A step measures a leaf while it writes it, so a table's rows are visited only once."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp

from fnopt.optim.leaf import GradientRows, Settings, Totals, catch_up, select, upcast
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import Metrics, Scope, Shared, Stage
from fnopt.params import norms, paths

_KINDS = ("grad_norm", "update_norm")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Norms(Stage):
    phase: ClassVar = "param"
    kind: str = "norms"

    def init_shared(self, scope: Scope) -> Shared:
        return {paths.join(path, kind): jnp.zeros((), jnp.float32) for path in scope.params for kind in _KINDS}

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        return shared


def square_sums(leaf: Leaf, settings: Settings, rows: GradientRows, new: jax.Array) -> Totals:
    """If the leaf's norms are kept, the squares of its gradient and of its update, each at both of `norms.scales`."""
    if not any(isinstance(entry.stage, Norms) for entry in leaf.stages):
        return []
    old = upcast(rows.stored)
    update = new.astype(old.param.dtype) - (
        before := (old if rows.ids is None else catch_up(leaf, old, settings)).param
    )
    update = jnp.where(jnp.isinf(before), 0, update)  # Such as a masked logit.
    if rows.ids is not None and leaf.has_ledger:  # The ledger adds some idle rows to each step.
        update = select(rows.touched, update, jnp.zeros_like(update))
    return [rows.total(jnp.square(scale * x)) for x in (rows.grad, update) for scale in norms.scales(update.dtype)]


def recorded(plan: Plan, shared: Mapping[str, Shared], sums: Mapping[tuple[str, ...], Totals]) -> dict[str, Shared]:
    """The new state of each `Norms`, given the `square_sums` of each group of leaves."""
    found = {}
    for group, own in sums.items():
        for kind, plain, scaled in zip(_KINDS, own[::2], own[1::2]):
            squares, scale = norms.without_overflow(lambda *_, both=(plain, scaled): both, plain.dtype)
            each = (jnp.sqrt(squares) / scale).astype(jnp.float32).reshape(-1)
            found |= {paths.join(path, kind): norm for path, norm in zip(group, each)}
    labels = (label for label, stage in plan.stages.items() if isinstance(stage, Norms))
    return {label: {key: found.get(key, jnp.zeros_like(x)) for key, x in shared[label].items()} for label in labels}
