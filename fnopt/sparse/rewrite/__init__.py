"""Moving the lookups of a loss up to its tables, before it is differentiated.

`normalize(table)[ids]` equals `normalize(table[ids])`, and only the second costs no more than its rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from fnopt import compat
from fnopt.sparse.rewrite.emit import Emitter
from fnopt.sparse.rewrite.plan import Plan, Role, Use

__all__ = ["Rewritten", "Role", "Use", "lookups_first"]


class Rewritten(NamedTuple):
    """A closed jaxpr, the arrays to call it with, and how it uses each.

    Attributes:
        has_empty_batch: It seems to look up an empty array of ids, in some table.
        has_custom_lookup: A `custom_vjp` looks rows up, and was left as it is.
    """

    program: Any
    inputs: list[jax.Array]
    uses: list[Use]
    has_empty_batch: bool
    has_custom_lookup: bool


def lookups_first(
    program: Any, inputs: Sequence[jax.Array], roles: Sequence[Role], differentiated: bool = True
) -> Rewritten:
    """Rewrite a closed jaxpr, whose first result is a loss if it is to be `differentiated`.

    An input whose row is that of several leading axes comes back with those merged. A jaxpr whose lookups are
    all plain comes back as it is.
    """
    plan, inputs = Plan(program, roles, differentiated), list(inputs)
    if plan.lookups:
        inputs = [_merged(array, use.row_axes) for array, use in zip(inputs, plan.uses)]
        program = compat.pruned(jax.make_jaxpr(lambda arrays: Emitter(plan, arrays).run(plan.graph.body))(inputs))
    return Rewritten(program, inputs, plan.uses, plan.has_empty_batch, plan.demand.has_custom_lookup)


def _merged(array: jax.Array, axes: int) -> jax.Array:
    return array if axes == 1 else array.reshape(math.prod(array.shape[:axes]), *array.shape[axes:])
