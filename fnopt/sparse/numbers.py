"""Python numbers among a loss's arguments, when its gradient is called without `jit`.

The loss computes with the numbers themselves, as under `jax.grad`. What they leave in its trace is then made an
input, so that a new number needs no new program, and `table[i]` is a lookup and not a fixed slice.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt import compat
from fnopt.compat import JaxprEqn, Literal, Var
from fnopt.params.static import hide, reveal
from fnopt.sparse.indices import with_lookups


def with_numbers_as_inputs(loss: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, whose trace does not depend on numbers that are only used as factors or indices."""

    def wrapped(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        numbers = {i: leaf for i, leaf in enumerate(leaves) if _is_number(leaf)}
        if not numbers:
            return loss(params, *args, **kwargs)

        def call(changed: dict[int, Any]) -> Any:
            args, kwargs = structure.unflatten(changed.get(i, leaf) for i, leaf in enumerate(leaves))
            return hide(loss(params, *args, **kwargs))

        program, types = jax.make_jaxpr(lambda: call({}), return_shape=True)()
        jaxpr, constants = compat.opened(program)
        integers = {i: number for i, number in numbers.items() if np.result_type(number).kind in "iu"}
        jaxpr, rows = with_lookups(jaxpr, call, integers)
        inputs = _Inputs(rows.union(map(int, integers.values())))
        jaxpr = jaxpr.replace(eqns=[inputs.lift(eqn) for eqn in jaxpr.eqns], invars=[*jaxpr.invars, *inputs.values])
        results = compat.eval_jaxpr(jaxpr, constants, *inputs.values.values())
        return reveal(jax.tree.structure(types).unflatten(results))

    return wrapped


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float) or (isinstance(leaf, np.number | np.ndarray) and not leaf.ndim)


class _Inputs:
    """New variables for a jaxpr's floating-point literals, and for those among `integers`."""

    def __init__(self, integers: set[int]) -> None:
        self._integers = integers
        self.values: dict[Var, jax.Array] = {}

    def lift(self, eqn: Any) -> JaxprEqn:
        count = 2 if eqn.primitive is lax.dynamic_slice_p else len(eqn.invars)  # Row 0 must not lift column 0.
        lifted = [self._add(x.val, x.aval) if self._may_vary(x) else x for x in eqn.invars[:count]]
        return eqn.replace(invars=[*lifted, *eqn.invars[count:]])

    def _may_vary(self, atom: Any) -> bool:
        if not isinstance(atom, Literal) or np.ndim(atom.val):
            return False
        dtype = getattr(atom.aval, "dtype", bool)
        return jnp.issubdtype(dtype, jnp.floating) or (
            jnp.issubdtype(dtype, jnp.integer) and int(atom.val) in self._integers
        )

    def _add(self, value: Any, aval: Any) -> Var:
        array = jnp.asarray(np.array([value], aval.dtype))[0]  # A scalar would be written into the trace again.
        var = Var(aval)
        self.values[var] = compat.with_weak_type(array, aval.weak_type)
        return var
