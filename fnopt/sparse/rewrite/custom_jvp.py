"""A `custom_jvp` call as ordinary operations, through which a lookup can move.

The rule was traced for the whole table, so it cannot be called on a few rows. Instead `f(x)` becomes
`differentiated_as(y, t)`, where `y, t = rule(held(x), x)`. The rule is linear in its tangent, so `t` has the
derivative that the rule prescribes, and its value is never used.
"""

from collections.abc import Sequence
from typing import Any

import jax

from fnopt import compat
from fnopt.compat import JaxprEqn, zero_from_primal


@jax.custom_jvp
def held(value: jax.Array) -> jax.Array:
    """`stop_gradient` for the innermost derivative only, so that a gradient of the gradient is still right."""
    return value


held.defjvp(lambda primals, _: (primals[0], zero_from_primal(primals[0], symbolic_zeros=True)), symbolic_zeros=True)


@jax.custom_jvp
def differentiated_as(value: jax.Array, model: jax.Array) -> jax.Array:
    """`value`, with the innermost derivative of `model`."""
    return value


differentiated_as.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def traced_rule(eqn: JaxprEqn, perturbed: Sequence[int]) -> Any:
    """A jaxpr from the operands and the tangents of those at `perturbed` to the results and their tangents.

    It is None if the rule cannot be traced. JAX reports that itself, should the gradient need the rule.
    """

    def rule(operands: list[Any], tangents: list[Any]) -> Any:
        def call(*chosen: Any) -> list[Any]:
            given = dict(enumerate(operands)) | dict(zip(perturbed, chosen))
            return compat.bind(eqn, *given.values())

        return jax.jvp(call, [operands[i] for i in perturbed], tangents)

    types = [compat.type_of(var.aval) for var in eqn.invars]
    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(rule)(types, [types[i] for i in perturbed])
    except Exception:
        return None
