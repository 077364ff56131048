"""Casting a value to a parameter's dtype, with an error or a warning where JAX would silently change it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnopt.params import dicts, objects
from fnopt.params.paths import AnyArray, PyTree, is_array
from fnopt.params.warning import warn

_KINDS = (jnp.integer, jnp.floating, jnp.complexfloating)
_HOST_TYPES = (np.ndarray, np.integer)
_RANGES = {"i": range(-(2**31), 2**31), "u": range(2**32)}


def cast(path: str, value: object, dtype: Any = None) -> Any:
    """`value` as an array of `dtype`, by default the one that JAX would give it. Host values stay on the host.

    Floats are rounded, but fractions, imaginary parts and high bits of integers are never dropped.
    """
    array = value if isinstance(value, jax.Array) else _host_array(path, value)
    wanted = array.dtype if dtype is None else dtype
    dtype = jax.dtypes.canonicalize_dtype(wanted, allow_extended_dtype=True)
    if array.dtype == dtype:
        return array
    if _kind(array.dtype) > _kind(dtype):
        raise TypeError(f"{path!r} holds {dtype}, but the value is {array.dtype}. Convert it first if that is meant.")
    check_fits(path, array, dtype)
    return array.astype(dtype)


def check_fits(path: str, value: object, dtype: Any) -> None:
    """Raise if `value` holds host integers that would overflow the integer type `dtype`."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype == dtype or not value.size:
        return
    if jnp.issubdtype(value.dtype, jnp.integer) and jnp.issubdtype(dtype, jnp.integer):
        low, high, limits = int(value.min()), int(value.max()), jnp.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise ValueError(
                f"The values of {path!r} run from {low} to {high}, which {dtype} cannot hold. Use a "
                "wider dtype; 64-bit types need jax.config.update('jax_enable_x64', True)."
            )


def would_wrap(value: object) -> bool:
    """Whether `value` holds 64-bit NumPy integers that JAX would silently cut to 32 bits."""
    if not isinstance(value, _HOST_TYPES) or value.itemsize != 8 or not (fitting := _RANGES.get(value.dtype.kind)):
        return False
    # This runs at every step, and `argmin` and `argmax` take a third of the time of `min` and `max`.
    array = np.asarray(value)
    fits = not array.size or (array.item(int(array.argmin())) in fitting and array.item(int(array.argmax())) in fitting)
    return not fits and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype


def wide_integers(args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> dict[str, np.ndarray]:
    """The arrays among a call's arguments for which `would_wrap` holds, under names such as `Argument 1['ids']`."""
    return {
        name + jax.tree_util.keystr(keys): array
        for name, value in [*((f"Argument {i + 1}", value) for i, value in enumerate(args)), *kwargs.items()]
        for keys, leaf in jax.tree.leaves_with_path(dicts.registered(value))
        for array in ([leaf] if is_array(leaf) else objects.arrays_in(leaf))
        if would_wrap(array)
    }


def warn_of_wrapping(where: str, value: np.ndarray) -> None:
    """Warn of the first entry of `value` that overflows 32 bits. `would_wrap(value)` must hold."""
    value = np.ravel(value)
    narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
    first = np.argmax(narrow != value)
    warn(
        f"{where} holds {value[first]}, which JAX's {narrow.dtype} turns into {narrow[first]}. As an id it would "
        "name the wrong row. Map ids to rows in NumPy first, as by `ids % num_rows`, or set jax_enable_x64."
    )


def _host_array(path: str, value: object) -> AnyArray:
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        return jnp.asarray(value)
    array = np.asarray(value)
    if _kind(array.dtype) == len(_KINDS):
        raise TypeError(f"The value for {path!r} must be numbers, but it is a {type(value).__name__}.")
    return array


def _kind(dtype: DTypeLike) -> int:
    """0 for bool and integers, 1 for floats, 2 for complex and 3 for the rest. A cast to a lower kind is lossy."""
    if dtype == np.bool_:
        return 0
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), len(_KINDS))
