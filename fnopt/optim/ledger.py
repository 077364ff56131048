"""The ledger of idle steps, from which `exact` brings a row up to date when it is next read.

Each row has a `stamp`: the ledger's `clock` when the row was last written. For each recent stamp the ledger
holds, in a ring, how far such a row has moved since, as `moves`: a multiple of the row itself (column 0) and
the weights of the rule's `Idle.drift` (the other columns). Every step updates every entry, so schedules
need no special case. Each step also rewrites the rows whose id equals the clock modulo the ring's length,
so no row outlives its entry and no step sweeps the table.

The newest entry has no rounding error yet, so its `residue` holds a signature of the hyperparameters instead.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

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
    moves, residue, anchor = ledger["moves"], jnp.where(_newest(ledger), 0, ledger["residue"]), ledger["anchor"]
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

    ledger = {**ledger, "residue": residue, "anchor": anchor, "clock": ledger["clock"] + 1}
    ring = jax.tree.map(lambda array: jnp.where(_newest(ledger), 0, array), {"moves": moves, "averages": averages})
    return _signed(leaf, ledger | ring)


def catch_up(
    leaf: Leaf, ledger: Arrays, stamp: jax.Array, param: jax.Array, slots: dict[str, Arrays]
) -> tuple[jax.Array, dict[str, Arrays]]:
    """A block of rows and their slots after the idle steps since `stamp`."""
    stamp = jnp.where(stamp == RESTING, ledger["clock"], stamp)
    ages = (ledger["clock"] - stamp).astype(param.dtype)
    age = along_rows(ages, param.ndim)
    entry = stamp & (len(ledger["anchor"]) - 1)
    anchor = along_rows(take_entries(ledger["anchor"], entry), param.ndim)
    idles = _idles(leaf)
    # Without decay `own` is 0, and an infinite entry, such as a masked logit, must not make the product NaN.
    base = param if any(idle.shrink for idle in idles.values()) else jnp.where(jnp.isinf(param), 0, param)

    def moved(start: jax.Array, ring: jax.Array) -> jax.Array:
        flat, first = ring.reshape(-1), entry * ring.shape[1]
        own, *weights = (along_rows(take_entries(flat, first + i), param.ndim) for i in range(ring.shape[1]))
        distance = own * base
        for label, idle in idles.items():
            if idle.drift:
                distance += idle.drift(weights, anchor, slots[label])
        return jnp.where(age > 0, start + distance, start)

    caught = dict(slots)
    for label, idle in idles.items():
        own = slots[label]
        faded = {name: own[name] * _power(by, along_rows(ages, own[name].ndim)) for name, by in idle.fade.items()}
        caught[label] = own | faded
    for label, ring in ledger["averages"].items():
        name = leaf.followers[label].slot
        caught[label] = slots[label] | {name: moved(slots[label][name], ring)}
    return moved(param, ledger["moves"]), caught


def _power(factor: Any, age: jax.Array) -> jax.Array:
    """`factor**age`, whose derivative by a traced factor is not NaN when both are 0."""
    return (jnp.where(age > 0, factor, 1) if isinstance(factor, jax.core.Tracer) else factor) ** age


def moves_idle_rows(leaf: Leaf) -> bool:
    """Whether the stored parameter lags, and not only its slots."""
    return any(idle.shrink or idle.drift for idle in _idles(leaf).values())


def _newest(ledger: Arrays) -> jax.Array:
    """A mask of the ring's entry for the rows written last."""
    length = len(ledger["anchor"])
    return (jnp.arange(length, dtype=jnp.int32) == ledger["clock"] % length)[:, None]


def _signature(leaf: Leaf) -> int:
    """A hash of the hyperparameters that `catch_up` uses, small enough for float32. It is 0 if one is traced."""
    used = [(sorted(idle.fade.items()), idle.constants) for idle in _idles(leaf).values() if idle.fade]
    used += [sorted(use.stage.arguments().items()) for use in leaf.uses if use.stage.follower]
    if any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(used)):
        return 0
    return zlib.crc32(repr(used).encode()) >> 8 or 1


def _signed(leaf: Leaf, ledger: Arrays) -> Arrays:
    return {**ledger, "residue": jnp.where(_newest(ledger), _signature(leaf), ledger["residue"])}


def is_from_other_stages(leaf: Leaf, ledger: Arrays) -> bool:
    """Whether a ledger is known to have been kept with hyperparameters that would catch its rows up differently."""
    signatures = {int(np.asarray(ledger["residue"])[int(ledger["clock"]) % len(ledger["anchor"]), 0]), _signature(leaf)}
    return len(signatures - {0}) > 1


def freezes_more(leaf: Leaf, ledger: Arrays) -> bool:
    """Whether the leaf has a frozen row that the ledger was following."""
    if leaf.frozen_rows is None:
        return False
    frozen = np.zeros(len(ledger["stamp"]), bool)
    frozen[: len(leaf.frozen_rows)] = leaf.frozen_rows[: len(frozen)]
    return bool((frozen & (ledger["stamp"] != RESTING)).any())


def fits(new: Arrays, old: Arrays) -> bool:
    """Whether a ledger laid out as `new` has room for the entries of `old`, and gives them the same meaning."""
    (length, width), (old_length, old_width) = new["moves"].shape, old["moves"].shape
    return length >= old_length and width == old_width and new["averages"].keys() == old["averages"].keys()


def carried_over(leaf: Leaf, old: Arrays) -> Arrays:
    """An old ledger that `fits`, for a table that may have gained or lost rows at its end."""
    # Lengths are powers of two, so repeating the ring leaves each stamp's entry where it is looked for.
    repeats, rows = ring_length(leaf.shape[0]) // len(old["anchor"]), leaf.shape[0]
    ring = {name: old[name] for name in ("moves", "residue", "anchor", "averages")}
    ring = jax.tree.map(lambda array: jnp.concatenate([array] * repeats), ring)
    current, before = stamps(leaf, old["clock"]), old["stamp"][:rows]
    before = jnp.pad(before, (0, rows - len(before)), constant_values=RESTING)
    stamp = jnp.where((before == RESTING) | (current == RESTING), current, before)
    return _signed(leaf, {**old, **ring, "stamp": stamp})
