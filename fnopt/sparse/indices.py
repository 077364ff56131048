"""Telling `table[i + 1]` from `table[3]` in a trace that was given the Python int `i`, where both are slices."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import numpy as np
from jax import lax

from fnopt import compat
from fnopt.compat import JaxprEqn, Literal, Var, jaxprs_in_params
from fnopt.params.static import Jitted

Integers = dict[int, Any]


def with_lookups(jaxpr: Any, call: Callable[[Integers], Any], integers: Integers) -> tuple[Any, set[int]]:
    """The trace of `call(integers)` with a lookup for each row that they choose, and the numbers of those rows.

    Those are the slices that disappear when the integers are traced. No value comes from that second trace.
    """
    if not integers or not (chosen := _row_slices(jaxpr)):
        return jaxpr, set()
    try:
        traced = Jitted(call, models=0).trace(integers)
    except (TypeError, ValueError, LookupError):  # Only a Python int can be static, if its value is needed.
        return jaxpr, set()
    chosen -= _row_slices(traced.jaxpr)
    return _replaced(jaxpr, chosen), {row for row, *_ in chosen}


def _row_slice(eqn: Any) -> tuple[int, Hashable, Hashable] | None:
    """For a slice of one row: the row, and what else identifies it in another trace of the same loss."""
    if eqn.primitive is not lax.slice_p or eqn.outvars[0].aval.shape[:1] != (1,):
        return None
    return eqn.params["start_indices"][0], eqn.invars[0].aval.shape, compat.call_site(eqn)


def _row_slices(program: Any) -> set[Any]:
    eqns = compat.opened(program)[0].eqns
    nested = (_row_slices(inner) for eqn in eqns for inner in jaxprs_in_params(eqn.params))
    return set(map(_row_slice, eqns)).union(*nested) - {None}


def _replaced(value: Any, chosen: Collection[Any]) -> Any:
    """A jaxpr, or any parameter of an equation, with lookups for the `chosen` slices."""
    if type(value) is tuple:
        return tuple(_replaced(item, chosen) for item in value)
    if not compat.is_jaxpr(value) or _row_slices(value).isdisjoint(chosen):
        return value
    eqns = []
    for eqn in compat.opened(value)[0].eqns:
        params = {name: _replaced(own, chosen) for name, own in eqn.params.items()}
        eqns += _as_lookup(eqn) if _row_slice(eqn) in chosen else [eqn.replace(params=params)]
    return compat.with_equations(value, eqns)


def _as_lookup(eqn: Any) -> list[JaxprEqn]:
    """A lookup of the whole row, and a slice of its columns."""
    table, (first, *starts) = eqn.invars[0], eqn.params["start_indices"]
    row = Var(table.aval.update(shape=(1, *table.aval.shape[1:])))
    corner = [Literal(np.int32(i), jax.typeof(np.int32(0))) for i in [first] + [0] * len(starts)]
    sizes = {"slice_sizes": (1, *table.aval.shape[1:])}
    columns = {"start_indices": (0, *starts), "limit_indices": (1, *eqn.params["limit_indices"][1:])}
    return [
        eqn.replace(primitive=lax.dynamic_slice_p, invars=[table, *corner], outvars=[row], params=sizes),
        eqn.replace(invars=[row], params=eqn.params | columns),
    ]
