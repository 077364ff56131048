"""The state of a table in host memory: its wide slots lie there too, and are made a piece at a time."""

import math

import jax
import jax.numpy as jnp

from fnopt.engine import pieces
from fnopt.engine.indexing import along_rows
from fnopt.engine.placement import host
from fnopt.optim.accumulator import Accumulator
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import SCALARS, Scope, Stage
from fnopt.params.paths import Arrays, wide_dtype
from fnopt.params.placement import is_on_host
from fnopt.sparse.causes import on_host_message


def check(plan: Plan, leaf: Leaf, table: jax.Array) -> None:
    """Raise if a stage needs all of the table at once."""
    host.require_kernels(leaf.path)
    causes = [f"{leaf.couples_rows.label!r} couples its rows"] if leaf.couples_rows else []
    if leaf.is_large:
        causes += [f"`exact` has no closed form for {x!r}" for x, idle in leaf.idles.items() if isinstance(idle, str)]
    causes += [f"the slots of {x.label!r} start from it" for x in leaf.stages if not x.stage.has_rowwise_slots(table)]
    if causes:
        raise ValueError(on_host_message(leaf.path, causes[0], "Give it other stages with by_path"))
    for stage in plan.stages.values():
        if isinstance(stage, Accumulator) and leaf.is_large and stage.limit(leaf.path) is None:
            cure = f"Pass max_ids={{{leaf.path!r}: n}} with the most ids in a batch"
            raise ValueError(on_host_message(leaf.path, "accumulate would keep a dense sum", cure))


def slots(stage: Stage, leaf: Leaf, scope: Scope, table: jax.Array) -> Arrays:
    """As `stage.init`."""
    whole = stage.init(leaf.path, scope)
    if isinstance(stage, Accumulator):
        return whole
    shapes = {name: slot.shape for name, slot in whole.items() if name != SCALARS}
    if table.ndim > 2 and stage.span(table.ndim) == "element" and set(shapes.values()) == {leaf.shape}:
        table = table.reshape(-1, leaf.shape[-1])  # One table of a stack would be too large a piece.

    def piece(ids: jax.Array) -> Arrays:
        rows = host.take(table, ids).astype(wide_dtype(leaf.dtype))
        found = stage.init(leaf.path, scope._replace(params={leaf.path: rows}))
        return {name: found[name] for name in shapes}

    made = pieces.created(piece, len(table), table.shape[1:])
    return whole | {name: made[name].reshape(shape) for name, shape in shapes.items()}


def check_fit(plan: Plan, layout: dict[str, dict[str, Arrays]]) -> None:
    """Raise if the tables with these slots exceed the host's memory."""

    def size(leaf: Leaf) -> int:
        own = jax.tree.leaves([layout[entry.label][leaf.path] for entry in leaf.stages])
        return math.prod(leaf.shape) * sum(x.dtype.itemsize for x in [leaf, *own] if x.shape == leaf.shape)

    pieces.check_fit({path: size(leaf) for path, leaf in plan.leaves.items() if leaf.is_on_host}, " with the slots")


def merged(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new`, where it lies, with the rows of `old` as far as those go. One of them is in host memory."""
    if new.shape[1:] != old.shape[1:]:
        raise ValueError(
            f"init(keep=) cannot turn slots of shape {old.shape} in host memory into {new.shape}: only a table's first "
            "axis may change there. Store the stack as one table, and reshape it in the loss."
        )
    old = old if is_on_host(old) else jnp.asarray(old)

    def piece(ids: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.where(along_rows(ids < len(old), rows.ndim), host.take(old, ids).astype(rows.dtype), rows)

    return pieces.updated(piece, new)
