"""Giving a value a parameter's dtype without silently changing what it means."""

from typing import Any

import jax.numpy as jnp
import numpy as np


def check_fits(path: str, value: Any, dtype: Any) -> None:
    """Raise if `value` holds host integers that would wrap round in the integer type `dtype`."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype == dtype or not value.size:
        return
    if jnp.issubdtype(value.dtype, jnp.integer) and jnp.issubdtype(dtype, jnp.integer):
        low, high, limits = int(value.min()), int(value.max()), jnp.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise ValueError(
                f"The values of {path!r} run from {low} to {high}, which {dtype} cannot hold. Use a "
                "wider dtype; 64-bit types need jax.config.update('jax_enable_x64', True)."
            )
