"""Matching a tree of gradients to the parameters, and choosing how each leaf is stepped."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from fnopt.engine.grouping import distinct
from fnopt.engine.indexing import along_rows, at, sum_by
from fnopt.engine.mesh import ShardAxes, mesh_of, replicate, take_rows, untyped
from fnopt.engine.program import LookupGradient, RowGradient
from fnopt.optim import ledger as ledgers
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.state import State, split_leaf
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.params.warning import warn
from fnopt.sparse.causes import is_large_table, on_host_message
from fnopt.sparse.derive import Derived
from fnopt.sparse.rows import Rows

_MOST_TERMS = 8
_SHORT = 2**16
_COUPLED = "it takes all that follows the first axis as one row"
_EXACT = "`exact` can put off idle steps only for rows on the first axis"


class DenseGradient(NamedTuple):
    """A gradient for every entry. If it was given as `Rows`, `info` reports that it `named` so many.

    For a stack of tables whose stages are lazy, `touched` has a flag for each index of its leading axes. `rows` is
    the gradient that it was made from, if any.
    """

    values: jax.Array
    touched: jax.Array | None = None
    named: jax.Array | int = 0
    rows: RowGradient | None = None


LeafGradient = DenseGradient | RowGradient
"""How a leaf is stepped: whole, or by rows. Each is in at least float32, without frozen rows."""


def trained_part(leaf: Leaf, grad: Derived, axes: ShardAxes) -> LeafGradient:
    """A gradient in at least float32, without the leaf's frozen rows."""
    dtype, frozen = paths.wide_dtype(leaf.dtype), leaf.frozen_rows
    if not isinstance(grad, RowGradient):
        if leaf.is_on_host:
            raise ValueError(on_host_message(leaf.path, "its gradient is an array", "Take Rows from fnopt.grad"))
        values = jnp.asarray(grad, dtype)
        return DenseGradient(
            values if frozen is None else jnp.where(along_rows(jnp.asarray(frozen), values.ndim), 0, values)
        )
    terms = tuple(
        LookupGradient(_unfrozen(leaf, ids, grad.num_rows), *jax.tree.map(lambda x: x.astype(dtype), arrays))
        for ids, *arrays in grad.terms
    )
    return RowGradient(_few(terms), None, grad.num_rows, axes, grad.fetched)


def _few(terms: tuple[LookupGradient, ...]) -> tuple[LookupGradient, ...]:
    """Separate terms are not copied into one array, but each costs a kernel a test for every id."""
    if len(terms) <= _MOST_TERMS:
        return terms
    alike: dict[tuple[int, bool], list[LookupGradient]] = {}
    for term in terms:
        alike.setdefault((term.ids.shape[1], term.weights is None), []).append(jax.tree.map(untyped, term))
    if len(alike) > _MOST_TERMS:
        alike = {
            (1, True): [LookupGradient(x.ids.reshape(-1, 1), x.for_each_id()) for own in alike.values() for x in own]
        }
    return tuple(jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *own) for own in alike.values())


def as_derived(grad: jax.Array | Rows) -> Derived:
    return RowGradient(grad.terms, None, grad.num_rows) if isinstance(grad, Rows) else grad


def _unfrozen(leaf: Leaf, ids: PyTree, num_rows: int) -> jax.Array:
    """The ids, with those of frozen rows turned into padding."""
    if leaf.frozen_rows is None:
        return ids
    rows_per_table = num_rows // max(leaf.shape[0], 1)  # In a stack, the rows of one table.
    return jnp.where(take_rows(jnp.asarray(leaf.frozen_rows), ids // rows_per_table) & (ids < num_rows), -1, ids)


def leaf_gradient(leaf: Leaf, grad: Derived, param: jax.Array, state: State, axes: ShardAxes) -> LeafGradient:
    """The gradient in the form in which the leaf's stages can step it."""
    rows = trained_part(leaf, grad, axes)
    if not isinstance(rows, RowGradient):
        return rows
    mesh = mesh_of((param, rows))
    if leaf.couples_rows:
        return _densified(leaf, rows, mesh, 0)
    if rows.leading_axes([param]) > 1 and (lazy_axes := _stack_row_axes(leaf, rows, param, state)):
        return _densified(leaf, rows, mesh, lazy_axes)
    return rows


def with_idle_rows(group: Sequence[Leaf], grads: list[RowGradient], state: State) -> list[RowGradient]:
    """The gradients of tables that are stepped alike, with the rows that `exact` steps though they are not touched."""
    if not group[0].idles:
        return grads
    if group[0].has_ledger:
        idle = ledgers.due_rows([state.ledgers[leaf.path] for leaf in group])
    else:  # A short constant spares XLA a kernel.
        idle = [(np if x.num_rows <= _SHORT else jnp).arange(x.num_rows, dtype=np.int32) for x in grads]
    return [dataclasses.replace(x, idle=_unfrozen(leaf, own, x.num_rows)) for leaf, x, own in zip(group, grads, idle)]


def _densified(leaf: Leaf, rows: RowGradient, mesh: AbstractMesh | None, lazy_axes: int) -> LeafGradient:
    """Rows as an array. With `lazy_axes`, it marks which indices of that many leading axes they touch."""
    rows = jax.tree.map(lambda array: replicate(array, mesh), rows)
    values = sum_by(rows.ids(), rows.values(), rows.num_rows).reshape(leaf.shape)
    if not lazy_axes:
        return DenseGradient(values, named=leaf.shape[0], rows=rows)
    touched = at(jnp.zeros(rows.num_rows, bool), rows.ids(), "set", True)
    count = math.prod(leaf.shape[:lazy_axes])
    count = (distinct(rows.ids() // (rows.num_rows // count), count)[0] < count).sum()
    return DenseGradient(values, touched.reshape(*leaf.shape[:lazy_axes], -1).any(-1), count, rows)


def masked(leaf: Leaf, values: jax.Array, named: jax.Array, param: jax.Array, state: State) -> DenseGradient:
    """A dense sum of gradients, with a flag for each row that one of them named. Lazy stages skip the other rows."""
    if leaf.couples_rows or not leaf.shape:
        return DenseGradient(values)
    touched = named.any(tuple(range(1, named.ndim))) if _with_whole_rows(leaf, param, state) else named
    return DenseGradient(values, touched, jnp.where(touched.all(), 0, touched.sum(dtype=jnp.int32)))


def _with_whole_rows(leaf: Leaf, param: jax.Array, state: State) -> list[str]:
    """The labels of the stages that take all that follows the first axis as one row."""
    slots = split_leaf(leaf, {leaf.path: param}, state)[0].slots
    coupling = [entry.label for entry in leaf.stages if entry.stage.span(len(leaf.shape)) != "element"]
    return coupling + [label for label, own in slots.items() if any(x.shape != leaf.shape for x in own.values())]


def _stack_row_axes(leaf: Leaf, grad: RowGradient, param: jax.Array, state: State) -> int:
    """If a stack of tables must be stepped whole, how many leading axes make a row for its stages. Otherwise 0."""
    leading, coupling = leaf.shape[: grad.leading_axes([param])], _with_whole_rows(leaf, param, state)
    if leaf.is_on_host and (whole := [*coupling, *leaf.idles]):
        cure = "Store the stack as one table and reshape that in the loss"
        raise ValueError(on_host_message(leaf.path, f"{whole[0]!r} steps a stack of tables whole", cure))
    if is_large_table(grad.num_rows, leaf.shape) and not leaf.dense_cause:
        exact = [label for label in leaf.idles if label not in leaf.quiet]
        if coupling or exact:
            warn(
                f"Each step on the stacked tables {leaf.path!r} of shape {leaf.shape} costs whole tables because of "
                f"{(coupling or exact)[0]!r}: {_COUPLED if coupling else _EXACT}. Store them with shape "
                f"{(grad.num_rows, *leaf.shape[len(leading) :])} and reshape that in the loss; to accept the cost "
                "without this warning, name the path in dense=."
            )
    return 1 if coupling else len(leading) if leaf.idles else 0


def by_leaf(plan: Plan, grads: PyTree) -> dict[str, Derived]:
    """The gradient of each trained leaf that has one. `None`, for a leaf or a subtree, pauses it."""
    given = paths.flatten(grads, lambda node: node is None or paths.is_sparse(node))[0]
    paused = tuple(f"{path}/" if path else "" for path, grad in given.items() if grad is None)
    missing = [path for path in plan.leaves if path not in given and not f"{path}/".startswith(paused)]
    known = set(plan.order)
    extra = [path for path, grad in given.items() if grad is not None and path not in known]
    if missing or extra:
        problems = [f"there is none for {paths.listing(missing)}"] * bool(missing)
        problems += [f"there is no parameter {paths.listing(extra)}"] * bool(extra)
        raise ValueError(
            f"The gradients do not have the structure of the parameters: {', and '.join(problems)}. Differentiate "
            "the same tree that you update, and give None for a leaf that sits this step out."
        )
    return {
        path: as_derived(_checked(path, leaf.shape, given[path]))
        for path, leaf in plan.leaves.items()
        if given.get(path) is not None
    }


def _checked(path: str, shape: tuple[int, ...], grad: PyTree) -> jax.Array | Rows:
    grad = jnp.asarray(grad) if isinstance(grad, int | float) else grad
    if not (paths.is_array(grad) or paths.is_sparse(grad)):
        raise TypeError(f"The gradient of {path!r} must be an array, Rows or None, but is a {type(grad).__name__}.")
    if grad.dtype == jax.dtypes.float0 or jnp.issubdtype(grad.dtype, jnp.complexfloating):
        raise TypeError(f"The gradient of {path!r} must be real, as the parameter is, but is {grad.dtype}.")
    if grad.shape != shape:
        hint = (
            "If these are per-example gradients, average over the batch first."
            if len(grad.shape) > len(shape)
            else "For the gradient of some rows, pass Rows(ids, values, num_rows) with the table's row count."
        )
        raise ValueError(
            f"The gradient of {path!r} has shape {grad.shape}, but the parameter has shape {shape}. {hint}"
        )
    return grad
