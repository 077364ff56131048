"""Norms of arrays whose squares leave the range of their dtype. A power of two scales them without rounding."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def _down(dtype: DTypeLike) -> float:
    """After this factor, the squares of the largest numbers can be summed. It is 2**-80 for float32."""
    return 2.0 ** -(jnp.finfo(dtype).maxexp * 5 // 8)


def scales(dtype: DTypeLike) -> tuple[float, float]:
    """The two scales that `without_overflow` asks for."""
    return 1.0, _down(dtype)


def without_overflow(
    square_sums: Callable[[float, float], Sequence[jax.Array]], dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The sum of squares of the entries times a scale, and that scale, given the sums for two scales.

    Both are always computed: for a branch, a GPU's host would have to wait.
    """
    plain, scaled = square_sums(*(both := scales(dtype)))
    return jnp.where(jnp.isinf(plain), scaled, plain), jnp.where(jnp.isinf(plain), both[1], jnp.ones_like(plain))


def safe_scale(norm: jax.Array) -> jax.Array:
    """The factor that keeps squares in range, given the plain norm, which may be 0 or infinite. It is mostly 1."""
    down = _down(norm.dtype)
    return jnp.where(jnp.isinf(norm), down, jnp.where(norm < down**0.5, 1 / down, jnp.ones_like(norm)))
