"""DyNet's Glorot initializers, with the signature of those in `jax.nn.initializers`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Initializer = Callable[[jax.Array, tuple[int, ...], Any], Any]


def glorot(gain: float = 1.0, *, per_row: bool = False) -> Initializer:
    """DyNet's Glorot initializer: uniform on `[-bound, bound]`, for any number of axes.

        bound = gain * sqrt(3 * len(shape) / sum(shape))
        bound = gain * sqrt(6 / (h * w * (n_in + n_out)))      if shape is (h, w, n_in, n_out)

    For a matrix or such a kernel, this is `jax.nn.initializers.glorot_uniform`. With `per_row`, the first
    axis is left out of `shape`, so that a table's scale does not shrink as it gains rows.

    >>> values = glorot(per_row=True)(jax.random.key(0), (1000, 12), jnp.float32)
    >>> round(float(abs(values).max()), 2)
    0.5
    """
    return _Glorot(float(gain), per_row)


@dataclasses.dataclass(frozen=True)
class _Glorot:
    """A value, unlike a closure, so that equal initializers share one compilation."""

    gain: float
    per_row: bool

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        dims = tuple(shape[1:] if self.per_row else shape) or (1,)
        fan = dims[0] * dims[1] * (dims[2] + dims[3]) / 2 if len(dims) == 4 else sum(dims) / len(dims)
        bound = self.gain * math.sqrt(3 / (fan or 1))
        return jax.random.uniform(key, shape, dtype, -bound, bound)
