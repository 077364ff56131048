"""Square roots through which an update can be differentiated.

A row that no batch has touched has zero slots. The infinite slope of a root there would turn the gradient of
every hyperparameter into NaN, so it is taken to be zero.
"""

import jax
import jax.numpy as jnp


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return sqrt(*primals), tangents[0] * (0.5 * inverse_sqrt(*primals))


def inverse_sqrt(x: jax.Array) -> jax.Array:
    """`1 / sqrt(x)`, and 0 at 0. On CPU `rsqrt` is an estimate and its repair, which take twice as long."""
    return 1 / jnp.where(x == 0, jnp.inf, sqrt(x))
