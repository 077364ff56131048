"""Arithmetic on trees of gradients that may hold `Rows`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from fnopt.engine.program import LookupGradient
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.sparse.rows import Gradient, Rows, is_rows
from fnopt.sparse.stacked import unstacked


def _map(on_rows: Callable[[Rows], Gradient], on_array: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """Map over the gradients in a tree, and leave any other leaf as it is."""

    def apply(leaf: Any) -> Any:
        return on_rows(leaf) if is_rows(leaf) else on_array(leaf) if _is_gradient(leaf) else leaf

    leaves, structure = jax.tree.flatten(tree, is_rows)
    return structure.unflatten(map(apply, leaves))


def _is_gradient(leaf: object) -> bool:
    return is_rows(leaf) or paths.is_trainable(leaf) or isinstance(leaf, float)


def to_dense(grads: PyTree) -> PyTree:
    """Replace every `Rows` in a tree by the array that it stands for."""
    return _map(Rows.to_dense, lambda array: array, grads)


def map_gradients(f: Callable[[jax.Array], jax.Array], grads: PyTree) -> PyTree:
    """Apply an element-wise function with `f(0) = 0` to each gradient: to divide, cast or clip them, say.

    For `Rows` repeated ids are summed first, so the result stands for `f` of the dense gradient.

    >>> map_gradients(lambda g: g.clip(-2, 2), Rows([1, 1], [1.5, 1.5], 3)).to_dense().tolist()
    [0.0, 2.0, 0.0]
    """

    def on_array(array: jax.Array) -> jax.Array:
        if jnp.shape(result := f(jnp.asarray(array))) != jnp.shape(array):
            raise ValueError(
                f"map_gradients needs an element-wise function, but it gave shape {jnp.shape(result)} for a gradient "
                f"of shape {jnp.shape(array)}. For a norm use fnopt.global_norm."
            )
        return result

    def on_rows(rows: Rows) -> Rows:
        merged = rows.coalesce()
        return merged.with_values(on_array(merged.values))

    return _map(on_rows, on_array, grads)


def _map_terms(function: Callable[[LookupGradient], LookupGradient], rows: Rows) -> Rows:
    return Rows.of_terms(map(function, rows.terms), rows.leading_shape)


def add(a: PyTree, b: PyTree) -> PyTree:
    """Add two trees of gradients. Two `Rows` give `Rows`, and `None` counts as no gradient.

    >>> add(Rows([0], [1.0], 3), Rows([2], [5.0], 3)).to_dense().tolist()
    [1.0, 0.0, 5.0]
    """
    (left, structure), (right, _) = (paths.flatten(x, lambda n: n is None or is_rows(n)) for x in (a, b))
    if left.keys() != right.keys():
        unmatched = paths.listing(sorted(left.keys() ^ right.keys()))
        raise ValueError(f"Cannot add trees with different paths: only one of them has {unmatched}.")
    return paths.unflatten(structure, {path: _add(path, left[path], right[path]) for path in left})


def _add(path: str, a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if not (_is_gradient(a) or _is_gradient(b)):
        return a
    if np.shape(a) != np.shape(b):
        raise ValueError(f"Cannot add the gradients of {path!r}: their shapes are {np.shape(a)} and {np.shape(b)}.")
    if is_rows(a) and is_rows(b):
        if a.batch_shape != b.batch_shape:
            raise ValueError(f"Cannot add the gradients of {path!r}: only one of them is a batch of Rows.")
        parts = (a, b) if a.leading_shape == b.leading_shape else (unstacked(a), unstacked(b))
        dtype = jnp.promote_types(a.dtype, b.dtype)
        terms = [term._replace(values=term.values.astype(dtype)) for part in parts for term in part.terms]
        return Rows.of_terms(terms, parts[0].leading_shape).with_bad_id(a.bad_id, b.bad_id)
    if is_rows(a) or is_rows(b):
        raise TypeError(
            f"Cannot add the gradients of {path!r}: one is Rows and one an array, and their sum would be dense, so a "
            "lazy rule would move every row. To average over slices of a batch pass microbatches= to fnopt.grad or "
            "train_step, or use fnopt.accumulate. If a dense sum is meant, call fnopt.to_dense first."
        )
    return a + b


def scale(tree: PyTree, c: ArrayLike, dtype: DTypeLike | None = None) -> PyTree:
    """Multiply every gradient by the number `c`. Each keeps its type, unless `dtype` is given.

    In float16 a product below 6e-8 is zero, so undo loss scaling with `dtype=jnp.float32`. An optimizer takes
    float32 gradients for float16 parameters.

    >>> small = Rows([0], jnp.float16([2**-10]), 3)
    >>> scale(small, 2**-15).values.item(), scale(small, 2**-15, jnp.float32).values.item() == 2**-25
    (0.0, True)
    """
    if jnp.ndim(c):
        raise ValueError(f"scale needs one number, but got an array of shape {jnp.shape(c)}.")

    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"scale needs a floating-point dtype, such as jnp.float32, but got {np.dtype(dtype)}.")

    def times(array: jax.Array) -> jax.Array:
        array = jnp.asarray(array)
        result_dtype = array.dtype if dtype is None else dtype
        wide = jnp.promote_types(paths.wide_dtype(array.dtype), paths.wide_dtype(result_dtype))
        return (array.astype(wide) * c).astype(result_dtype)

    def on_rows(rows: Rows) -> Rows:
        return _map_terms(lambda term: term._replace(values=times(term.values)), rows).with_bad_id(rows.bad_id)

    return _map(on_rows, times, tree)


def _all_gather(array: jax.Array, axis_name: Hashable) -> jax.Array:
    """Concatenate every device's array. Unlike `all_gather`'s, the result is typed as the same on all."""
    size = lax.axis_size(axis_name)
    is_this_device = (jnp.arange(size) == lax.axis_index(axis_name)).reshape(size, *[1] * array.ndim)
    return lax.psum(jnp.where(is_this_device, array[None], 0), axis_name).reshape(size * len(array), *array.shape[1:])


def summed_over_devices(term: LookupGradient, axis_name: Hashable) -> LookupGradient:
    return jax.tree.map(lambda array: _all_gather(array, axis_name), term)


def psum(grads: PyTree, axis_name: Hashable) -> PyTree:
    """As `jax.lax.psum`, under `shard_map` or `vmap`. The devices exchange rows, never tables."""

    def merge(rows: Rows) -> Rows:
        if rows.batch_shape:
            return jax.vmap(merge)(rows)
        bad_id = None if rows.bad_id is None else lax.pmax(rows.bad_id, axis_name)
        return _map_terms(lambda term: summed_over_devices(term, axis_name), rows).with_bad_id(bad_id)

    return _map(merge, lambda array: lax.psum(array, axis_name), grads)


def pmean(grads: PyTree, axis_name: Hashable) -> PyTree:
    """As `jax.lax.pmean`, under `shard_map` or `vmap`. The devices exchange rows, never tables."""
    return scale(psum(grads, axis_name), 1 / lax.axis_size(axis_name))
