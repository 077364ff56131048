"""The range and norm of an array, computed on the device that holds it and without a copy."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.jax_internals import eval_context
from fnopt.params import paths
from fnopt.params.paths import AnyArray
from fnopt.params.placement import is_on_host

_HOST_BLOCK = 1 << 18  # Elements of a NumPy array that are upcast at a time.
_SAFE_EXPONENT = 40  # Numbers within 2**±40 can be squared and summed in float32.


class Statistics(NamedTuple):
    """The range and L2 norm of an array's finite entries, and how many others it has."""

    low: float
    high: float
    norm: float
    nonfinite: int


def measure(leaf: Any) -> Statistics:
    """Measure a concrete array that is not empty. Complex entries count by their magnitude."""
    low, high, squares, nonfinite = _reduce(leaf, 1.0)
    exponent = math.frexp(max(-low, high, 0.0))[1]
    if abs(exponent) <= _SAFE_EXPONENT:
        return Statistics(low, high, math.sqrt(squares), int(nonfinite))
    limit = 1000 if leaf.dtype in (np.float64, np.complex128) else 120
    scale = 2.0 ** -max(-limit, min(exponent, limit))
    return Statistics(low, high, math.sqrt(_reduce(leaf, scale)[2]) / scale, int(nonfinite))


def real_entries(leaf: Any) -> jax.Array:
    """An array's entries, or their magnitudes if complex, as floats of at least 32 bits."""
    values = leaf.entries() if paths.is_sparse(leaf) else leaf
    values = jnp.abs(values) if jnp.iscomplexobj(values) else values
    return values if values.dtype == np.float64 else values.astype(np.float32)


def _reduce(leaf: Any, scale: float) -> list[float]:
    if isinstance(leaf, np.ndarray | np.generic) or is_on_host(leaf):
        return [float(total) for total in _reduce_on_host(np.asarray(leaf), scale)]
    with eval_context():
        return [float(total) for total in jax.device_get(_reduce_on_device(leaf, scale))]


def _terms(values: AnyArray, scale: float, xp: ModuleType) -> tuple[Any, ...]:
    """What each entry contributes to the minimum, the maximum, the sum of squares and the count."""
    finite = xp.isfinite(values)
    lows, highs = xp.where(finite, values, xp.inf), xp.where(finite, values, -xp.inf)
    return lows, highs, xp.where(finite, values * scale, 0) ** 2, (~finite).astype(values.dtype)


def _totals(lows: AnyArray, highs: AnyArray, squares: AnyArray, counts: AnyArray) -> tuple[Any, ...]:
    return lows.min(), highs.max(), squares.sum(), counts.sum()


def _reduce_on_host(array: np.ndarray, scale: float) -> tuple[Any, ...]:
    flat = array.reshape(-1, order="A") if array.flags.forc else array.flat
    blocks = (flat[start : start + _HOST_BLOCK] for start in range(0, array.size, _HOST_BLOCK))
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        upcast = ((np.abs(x) if np.iscomplexobj(x) else x).astype(np.float64) for x in blocks)
        return _totals(*np.array([_totals(*_terms(x, scale, np)) for x in upcast]).T)


@jax.jit
def _reduce_on_device(leaf: Any, scale: float) -> tuple[jax.Array, ...]:
    values = real_entries(leaf)
    if paths.is_sparse(leaf):
        # Rows that are not stored are zero. There must be one if fewer rows are stored than the table has.
        short = values.size < math.prod(leaf.shape)
        values = jnp.append(values, 0) if short else real_entries(leaf.to_dense())
    terms = _terms(values, scale, jnp)
    if 1 < math.prod(values.shape[1:]) <= 1 << 16:
        # XLA materializes the operand of each separate reduction, but fuses one variadic `lax.reduce`. That one
        # adds sequentially and so loses precision, which is why it only reduces within each row.
        starts = tuple(np.array(start, values.dtype) for start in (np.inf, -np.inf, 0, 0))
        terms = lax.reduce(terms, starts, _combine, range(1, values.ndim))
    return _totals(*terms)


def _combine(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2], a[3] + b[3]
