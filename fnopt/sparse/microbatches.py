"""Averaging a gradient over slices of a batch."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.engine.mesh import untyped, zeros_of
from fnopt.engine.program import RowGradient
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.static import hide, reveal
from fnopt.sparse.derive import Derived

Outcome = tuple[tuple[PyTree, PyTree], list[Derived]]
"""The loss and its watched ids, with a list that is empty or has its `aux`; and the gradients."""


class Carried(NamedTuple):
    """The `aux` of a loss that changes its argument after the parameters: its new `value`, and the `rest`."""

    value: PyTree
    rest: PyTree = None


def averaged_over(
    count: int, once: Callable[[Sequence[PyTree]], Outcome], args: Sequence[PyTree], whole: Collection[int], carry: bool
) -> Outcome:
    """The mean of `once` over `count` slices of the arguments that are not `whole`. Rows stay rows.

    With `carry`, argument 1 is not sliced: each slice gets what the one before has `Carried` in its place.
    """
    if count == 1:
        return once(args)
    kept = {i: args[i] for i in whole}
    leaves, structure = paths.flatten(
        {"args": [None if i in kept or (carry and i == 1) else x for i, x in enumerate(args)]}
    )
    split = {path: leaf for path, leaf in leaves.items() if paths.is_array(leaf) and leaf.ndim}
    keys = {path: leaf for path, leaf in leaves.items() if path not in split and paths.is_key(leaf)}
    _check_sizes(count, split)

    @functools.partial(jax.jit, inline=True)  # One trace gives the shapes of the sums, and the loop's body.
    def gradient(carried: dict[int, PyTree], number: jax.Array, piece: Arrays) -> Outcome:
        folded_keys = {path: jax.random.fold_in(key, number) for path, key in keys.items()}
        sliced = dict(enumerate(paths.unflatten(structure, leaves | piece | folded_keys)["args"]))
        return once(list((sliced | kept | reveal(carried)).values()))

    def add_slice(before: tuple[dict[int, jax.Array], PyTree], piece: tuple[jax.Array, Arrays]) -> PyTree:
        sums, carried = before
        (loss, aux), grads = gradient(carried, *piece)
        sums = {i: total + jnp.asarray(grads[i], total.dtype) for i, total in sums.items()}
        carried, aux = ({1: aux[0].value}, [aux[0].rest]) if carry else (carried, aux)
        return (sums, carried), (loss, aux, {i: grad for i, grad in enumerate(grads) if i not in sums})

    pieces, first = (
        (jnp.arange(count), {path: _slices(x, count) for path, x in split.items()}),
        hide({1: args[1]} if carry else {}),
    )
    types = gradient.eval_shape(first, *jax.tree.map(lambda x: x[0], pieces))[1]
    zeros = {
        i: zeros_of(x).astype(paths.wide_dtype(x.dtype)) for i, x in enumerate(types) if not isinstance(x, RowGradient)
    }
    (sums, carried), (losses, auxes, rows) = lax.scan(add_slice, (zeros, first), pieces)
    loss, aux = jax.tree.map(_combine, (losses, auxes))
    grads = [sums[i] / count if i in sums else _joined(rows[i], count) for i in range(len(types))]
    return (loss, [Carried(carried[1], *aux)] if carry else aux), grads


def _joined(stacked: RowGradient, count: int) -> RowGradient:
    """The mean of the gradients along a leading axis."""
    grad = jax.tree.map(lambda x: untyped(x).reshape(x.shape[0] * x.shape[1], *x.shape[2:]), stacked)
    return dataclasses.replace(grad, terms=tuple(term._replace(values=term.values / count) for term in grad.terms))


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
