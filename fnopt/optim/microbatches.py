"""Averaging a gradient over slices of a batch."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.static import hide, reveal
from fnopt.sparse.derive import Program, Usage
from fnopt.sparse.rewrite import Role


def averaged_over(
    count: int, args: tuple[PyTree, ...], carry: bool, program_for: Callable[[tuple[PyTree, ...]], Program]
) -> Program:
    """A program that scans `count` slices of `args`. The interpreter keeps the sums of `Rows` as rows.

    With `carry`, the first argument is not sliced: each slice gets the `aux` of the one before in its place.
    """
    first = args[:1] if carry else ()
    leaves, structure = paths.flatten({"args": (None,) * len(first) + args[len(first) :]})
    split = {path: leaf for path, leaf in leaves.items() if paths.is_array(leaf) and leaf.ndim}
    keys = {path: leaf for path, leaf in leaves.items() if path not in split and _is_key(leaf)}
    _check_sizes(count, split)

    def run(arrays: Arrays, roles: Mapping[str, Role] | None) -> tuple[PyTree, Arrays, Usage]:
        @functools.partial(jax.jit, inline=True)  # One trace gives the shapes of the sums, and the loop's body.
        def gradient(arrays: Arrays, carried: PyTree, number: jax.Array, piece: Arrays) -> tuple[PyTree, Arrays, Usage]:
            folded_keys = {path: jax.random.fold_in(key, number) for path, key in keys.items()}
            sliced_args = paths.unflatten(structure, leaves | piece | folded_keys)["args"]
            return program_for((*reveal(carried), *sliced_args[len(first) :]))(arrays, roles)

        def add_slice(
            before: tuple[Arrays, PyTree], piece: tuple[jax.Array, Arrays]
        ) -> tuple[tuple[Arrays, PyTree], PyTree]:
            total, carried = before
            output, grads, _ = gradient(arrays, carried, *piece)
            total = {path: total[path] + grads[path].astype(total[path].dtype) for path in total}
            return ((total, (output[1],)), output[0]) if carry else ((total, ()), output)

        pieces = jnp.arange(count), {path: _slices(array, count) for path, array in split.items()}
        _, types, usage = gradient.eval_shape(arrays, hide(first), *jax.tree.map(lambda x: x[0], pieces))
        reshaped = {path: array.reshape(types[path].shape) for path, array in arrays.items()}
        zeros = {path: jnp.zeros_like(array, paths.wide_dtype(array.dtype)) for path, array in reshaped.items()}
        (total, carried), outputs = lax.scan(add_slice, (zeros, hide(first)), pieces)
        output = jax.tree.map(_combine, outputs)
        return (output, *carried) if carry else output, {path: grad / count for path, grad in total.items()}, usage

    return run


def _is_key(leaf: PyTree) -> bool:
    return paths.is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _slices(array: jax.Array, count: int) -> jax.Array:
    """`[batch, ...]` as `[count, batch // count, ...]`, with each slice sharded as the batch was."""
    sharding = jax.typeof(array).sharding
    within = sharding.update(spec=jax.P(None, *sharding.spec)) if sharding.mesh.explicit_axes else None
    return lax.reshape(array, (count, len(array) // count, *array.shape[1:]), out_sharding=within)


def _combine(stacked: jax.Array) -> jax.Array:
    """Average a floating-point scalar over the slices, and leave anything else stacked."""
    return stacked.mean() if stacked.ndim == 1 and paths.is_trainable(stacked) else stacked


def _check_sizes(count: int, split: Arrays) -> None:
    sizes = {len(array) for array in split.values()}
    if len(sizes) != 1 or sizes.pop() % count:
        shapes = ", ".join(f"{path!r} has shape {array.shape}" for path, array in split.items()) or "there is none"
        raise ValueError(
            f"microbatches={count} splits the leading axis of every array argument, so they must share one length "
            f"that {count} divides, but {shapes}. Pass what is not part of the batch by keyword, or, if the loss "
            "returns it changed, first with carry=True. Make random keys with jax.random.key."
        )
