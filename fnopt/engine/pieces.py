"""Work on all the rows of arrays in host memory, a piece at a time, so that no copy of them is made anywhere."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.fence import fenced
from fnopt.engine.placement import host
from fnopt.params.paths import PyTree

_PIECE = 2**19  # Entries. That is enough to fill a GPU's bus.


def rows_of(arrays: PyTree, ids: jax.Array) -> PyTree:
    return jax.tree.map(lambda array: host.take(array, ids), arrays)


def updated(function: Callable[[jax.Array, PyTree], PyTree], arrays: PyTree, when: jax.Array | bool = True) -> PyTree:
    """The arrays with `function(ids, rows)` in place of each piece of rows. The last piece has ids past the end."""
    leaves = jax.tree.leaves(arrays)
    num_rows, width = len(leaves[0]), max(math.prod(array.shape[1:]) for array in leaves)
    size = max(1, min(num_rows, _PIECE // width))

    def write(piece: jax.Array, arrays: PyTree) -> PyTree:
        ids = piece * size + jnp.arange(size, dtype=jnp.int32)
        rows = fenced(lambda: function(ids, rows_of(arrays, ids)))
        return jax.tree.map(lambda array, new: host.put(array, ids, new), arrays, rows)

    return lax.fori_loop(jnp.int32(0), jnp.where(when, -(-num_rows // size), 0).astype(jnp.int32), write, arrays)


def created(function: Callable[[jax.Array], PyTree], num_rows: int, row: tuple[int, ...]) -> PyTree:
    """New arrays whose rows are `function(ids)`. Those of floats with rows of shape `row` lie in host memory."""

    def empty(like: jax.ShapeDtypeStruct) -> jax.Array:
        is_wide = like.shape[1:] == row and jnp.issubdtype(like.dtype, jnp.floating)
        return (_empty if is_wide else lax.empty)((num_rows, *like.shape[1:]), like.dtype)

    types = jax.eval_shape(lambda: function(jnp.zeros(1, jnp.int32)))
    return updated(lambda ids, _: function(ids), jax.tree.map(empty, types)) if jax.tree.leaves(types) else types


def copied(source: np.ndarray, device: Any, done: Callable[[np.ndarray], None] = lambda piece: None) -> jax.Array:
    """An array in a device's host memory. `done` is given each piece of the source once that has been read."""
    dtype, rows = jax.dtypes.canonicalize_dtype(source.dtype), source.reshape(-1, *source.shape[1:][-1:])
    size = max(1, 4 * _PIECE // math.prod(rows.shape[1:]))
    with jax.default_device(device):
        array = jax.jit(_empty, static_argnums=(0, 1))(source.shape, dtype)
    for start in range(0, len(rows), size):
        array = _written(array, start, rows[start : start + size]).block_until_ready()
        done(rows[start : start + size])
    return array


@functools.partial(jax.jit, donate_argnums=0)
def _written(array: jax.Array, start: int, rows: jax.Array) -> jax.Array:
    ids = (start + jnp.arange(len(rows))).astype(jnp.int32)
    return host.put(array.reshape(-1, *rows.shape[1:]), ids, rows).reshape(array.shape)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return jax.device_put(lax.empty(shape, dtype), jax.memory.Space.Host)  # Zeros would be built on the card.


def check_fit(sizes: dict[str, int], what: str) -> None:
    """Raise if arrays of these many bytes, by path, exceed the machine's memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sum(sizes.values()) > memory:
        raise MemoryError(
            f"{', '.join(map(repr, sizes))} would take {sum(sizes.values()) / 1e9:,.1f} GB of host memory{what}, but "
            f"this machine has {memory / 1e9:,.1f} GB. Use fewer rows, 16-bit tables, or a row-wise rule such as "
            "fnopt.rowwise_adagrad, whose slots are narrow."
        )
