"""Stepping some rows of a small table by a pass over all of it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Literal

from fnopt import compat
from fnopt.optim.block import choose

T = TypeVar("T")


def change_where(flags: jax.Array, change: Callable[[T], T], stored: T) -> T:
    """`change(stored)` on the flagged rows and `stored` on the others. `change` must treat each row on its own.

    Each result is masked as soon as it is made, and what follows reads the masked one. Were the parameter
    computed from slots not yet masked, XLA would compute them twice, and copy the old ones in order to do so.
    """
    jaxpr, constants = compat.opened(jax.make_jaxpr(change)(stored))
    old, structure = jax.tree.flatten(stored)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *old]))
    results = {id(var): index for index, var in enumerate(jaxpr.outvars)}
    masked = {}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            known.update(zip(eqn.outvars, compat.bind(eqn, *map(read, eqn.invars))))
        for var in eqn.outvars:
            if (index := results.get(id(var))) is not None:
                known[var] = masked[index] = choose(flags, known[var], old[index])
    return structure.unflatten(
        masked[index] if index in masked else choose(flags, read(var), old[index])
        for index, var in enumerate(jaxpr.outvars)
    )
