"""The ledger of idle steps, from which `exact` brings a row up to date when it is next read.

Each row has a `stamp`: the ledger's `clock` when the row was last written. For each recent stamp the ledger
holds, in a ring, how far such a row has moved since, as `moves`: a multiple of the row itself (column 0) and
the weights of the rule's `Idle.drift` (the other columns). Every step updates every entry, so schedules
need no special case. Each step also rewrites the rows whose id equals the clock modulo the ring's length,
so no row outlives its entry and no step sweeps the table.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.engine.indexing import along_rows, take_entries
from fnopt.optim.plan import Leaf
from fnopt.optim.stage import Idle
from fnopt.params.paths import Arrays, wide_dtype

RESTING = -1
"""The stamp of a frozen row, which is never behind."""


def ring_length(rows: int) -> int:
    """A power of two that balances the cost of updating the ring against that of refreshing rows."""
    return 2 ** math.ceil(math.log2(4 * math.sqrt(rows)))


def _idles(leaf: Leaf) -> dict[str, Idle]:
    return {label: idle for label, idle in leaf.idles.items() if isinstance(idle, Idle)}


def stamps(leaf: Leaf, clock: Any) -> jax.Array:
    """The stamps of a table whose rows are all up to date."""
    current = jnp.full(leaf.shape[:1], clock, jnp.int32)
    return current if leaf.frozen_rows is None else jnp.where(leaf.frozen_rows, RESTING, current)


def empty(leaf: Leaf) -> Arrays:
    length, dtype = ring_length(leaf.shape[0]), wide_dtype(leaf.dtype)
    shape = (length, 1 + sum(idle.width for idle in _idles(leaf).values()))
    return {
        "clock": jnp.zeros((), jnp.int32),
        "settled": jnp.zeros((), jnp.int32),  # The clock when every row was last up to date.
        "stamp": stamps(leaf, 0),
        "moves": jnp.zeros(shape, dtype),
        "residue": jnp.zeros(shape, dtype),  # What rounding took from `moves`, as in a Kahan sum.
        "anchor": jnp.ones(length, dtype),
        "averages": {label: jnp.zeros(shape, dtype) for label in leaf.followers},
    }


def is_behind(ledger: Arrays) -> jax.Array:
    return ledger["clock"] != ledger["settled"]


def due_rows(leaf: Leaf, ledger: Arrays) -> jax.Array:
    """The rows that this step refreshes. The choice does not depend on the row count, so a table may grow."""
    length = len(ledger["anchor"])
    return ledger["clock"] % length + jnp.arange(0, leaf.shape[0], length, dtype=jnp.int32)


def advance(leaf: Leaf, ledger: Arrays, contexts: Mapping[str, Any]) -> Arrays:
    """Enter one more idle step for every stamp, and open the entry of the rows written in this step."""
    moves, residue, anchor = ledger["moves"], ledger["residue"], ledger["anchor"]
    averages, idles = dict(ledger["averages"]), _idles(leaf)
    length, width = moves.shape
    entries = jnp.arange(length, dtype=jnp.int32)
    age = ((ledger["clock"] - entries) % length + 1).astype(moves.dtype)

    for label, *_ in leaf.uses:
        context = contexts[label]
        if follower := leaf.followers.get(label):
            averages[label] += (follower.share(context) * (moves - averages[label])).astype(moves.dtype)
        if (idle := idles.get(label)) is None:
            continue
        change = residue
        if idle.shrink:
            change -= idle.shrink(context) * (moves + jnp.eye(1, width, dtype=moves.dtype))
        if idle.anchor:
            anchor = jnp.where(age == 1, idle.anchor(context), anchor).astype(moves.dtype)
        if idle.push:
            change += jnp.pad(idle.push(context, age, anchor), ((0, 0), (1, 0)))
        total = moves + change.astype(moves.dtype)
        moves, residue = total, (change - (total - moves)).astype(moves.dtype)

    clock = ledger["clock"] + 1
    ring = {"moves": moves, "residue": residue, "averages": averages}
    ring = jax.tree.map(lambda array: jnp.where((entries == clock % length)[:, None], 0, array), ring)
    return {**ledger, **ring, "anchor": anchor, "clock": clock}


def catch_up(
    leaf: Leaf, ledger: Arrays, stamp: jax.Array, param: jax.Array, slots: dict[str, Arrays]
) -> tuple[jax.Array, dict[str, Arrays]]:
    """A block of rows and their slots after the idle steps since `stamp`."""
    stamp = jnp.where(stamp == RESTING, ledger["clock"], stamp)
    age = along_rows((ledger["clock"] - stamp).astype(param.dtype), param.ndim)
    entry = stamp & (len(ledger["anchor"]) - 1)
    anchor = along_rows(take_entries(ledger["anchor"], entry), param.ndim)
    idles = _idles(leaf)

    def moved(start: jax.Array, ring: jax.Array) -> jax.Array:
        flat, first = ring.reshape(-1), entry * ring.shape[1]
        own, *weights = (along_rows(take_entries(flat, first + i), param.ndim) for i in range(ring.shape[1]))
        distance = own * param
        for label, idle in idles.items():
            if idle.drift:
                distance += idle.drift(weights, anchor, slots[label])
        return jnp.where(age > 0, start + distance, start)

    caught = dict(slots)
    for label, idle in idles.items():
        faded = {name: slots[label][name] * factor**age for name, factor in idle.fade.items()}
        caught[label] = slots[label] | faded
    for label, ring in ledger["averages"].items():
        name = leaf.followers[label].slot
        caught[label] = slots[label] | {name: moved(slots[label][name], ring)}
    return moved(param, ledger["moves"]), caught


def carried_over(leaf: Leaf, fresh: Arrays, old: Arrays) -> Arrays | None:
    """An old ledger fitted to a table with at least as many rows, or None if its entries mean something else."""
    if old["moves"].shape[1] != fresh["moves"].shape[1] or old["averages"].keys() != fresh["averages"].keys():
        return None
    # Lengths are powers of two, so repeating the ring leaves each stamp's entry where it is looked for.
    repeats = len(fresh["anchor"]) // len(old["anchor"])
    ring = {name: old[name] for name in ("moves", "residue", "anchor", "averages")}
    ring = jax.tree.map(lambda array: jnp.concatenate([array] * repeats), ring)
    current = stamps(leaf, old["clock"])
    before = jnp.pad(old["stamp"], (0, len(current) - len(old["stamp"])), constant_values=RESTING)
    return {**old, **ring, "stamp": jnp.where((before == RESTING) | (current == RESTING), current, before)}
