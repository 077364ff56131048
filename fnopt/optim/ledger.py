"""The ledger of idle steps, from which `exact` brings a row up to date when it is next read.

An idle step is one in which a row's gradient is zero. Each row has a `stamp`: the ledger's `clock` when the row was
last written. Rows with one stamp have missed the same steps, so a ring buffer holds one summary of those steps for
each recent stamp. Every step updates every entry, so schedules need no special case. Each step also rewrites the
rows whose id equals the clock modulo the ring's length, so no row outlives its entry and no step sweeps the table.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnopt.engine import views
from fnopt.engine.indexing import along_rows, take_entries
from fnopt.optim.counts import elapsed, ticked
from fnopt.optim.hyper import Scalar, checksum
from fnopt.optim.migrating import Migrating
from fnopt.optim.plan import Leaf
from fnopt.optim.stage import Context, Fade, Idle, Slots
from fnopt.params.paths import wide_dtype

FROZEN = -1
"""The stamp of a frozen row, which is never behind."""


class Ledger(TypedDict):
    """The pending idle steps of one table. The keys are part of the checkpoint format."""

    clock: jax.Array
    settled: jax.Array
    """The clock when every row was last up to date."""
    stamp: jax.Array
    """One for each row. A step reads and writes them with the rows, as `Block.stamp`."""
    moves: jax.Array
    """The ring: how far a row has moved, as a multiple of itself (column 0) and the coefficients of `Idle.drift`."""
    residue: jax.Array
    """What rounding took from `moves`, as in a Kahan sum. That of the newest entry is ignored."""
    anchor: jax.Array
    """`Idle.anchor` for each entry of the ring."""
    averages: dict[str, jax.Array]
    """The moving average of `moves`, by the label of each averaging stage."""
    fades: NotRequired[Slots]
    """For each slot whose `Idle.fade` follows a schedule, the product of its values, for each entry of the ring."""


class Ledgers(Migrating):
    """The ledgers by path. A release stepped some of these tables densely, and so stored them up to date."""

    def completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {path: empty_like(path, like) for path, like in self.items() if path not in stored} | dict(stored)


def empty_like(path: str, like: dict[str, Any], may_freeze: bool = True) -> dict[str, Any]:
    """As `empty`, on the host, for a table of which only another ledger is known."""
    if may_freeze and isinstance(like["stamp"], jax.ShapeDtypeStruct):
        raise ValueError(
            f"{path!r} was stored without a ledger, and shapes alone do not show which of its rows are frozen. "
            "Restore it with `opt.init(params)` as the target."
        )
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
    return zeros | {
        "stamp": np.minimum(like["stamp"], 0) if may_freeze else zeros["stamp"],
        "anchor": zeros["anchor"] + 1,
    }


def by_path(found: dict[str, Ledger]) -> dict[str, Ledger]:
    """As `State.ledgers`. An empty one is a plain dict, which costs a call less to flatten."""
    return Ledgers(found) if found else {}


class Missed(NamedTuple):
    """What `catch_up` reads of a ledger. The tables of a group share the rings, in which each has its own entries."""

    clock: jax.Array
    first_entry: np.int32
    entries: np.int32
    moves: jax.Array
    anchor: jax.Array
    averages: dict[str, jax.Array]
    fades: Slots


def _rings(ledger: Ledger) -> dict[str, Any]:
    """The parts that have an entry for each recent stamp."""
    return {key: ring for key, ring in ledger.items() if key not in ("clock", "settled", "stamp")}


def missed(group: Sequence[Ledger]) -> list[Missed]:
    lengths = [len(ledger["anchor"]) for ledger in group]
    rings = [(ledger["moves"], ledger["anchor"], ledger["averages"], ledger.get("fades", {})) for ledger in group]
    joined, firsts = jax.tree.map(lambda *own: jnp.concatenate(own), *rings), itertools.accumulate(lengths, initial=0)
    return [Missed(x["clock"], np.int32(first), np.int32(n), *joined) for x, first, n in zip(group, firsts, lengths)]


def ring_length(rows: int) -> int:
    """A power of two that balances the cost of updating the ring against that of refreshing rows."""
    return 2 ** math.ceil(math.log2(4 * math.sqrt(rows)))


def _idles(leaf: Leaf) -> dict[str, Idle]:
    return {label: idle for label, idle in leaf.idles.items() if isinstance(idle, Idle)}


def stamps(leaf: Leaf, clock: ArrayLike) -> jax.Array:
    """The stamps of a table whose rows are all up to date."""
    current = jnp.full(leaf.shape[:1], clock, jnp.int32)
    return current if leaf.frozen_rows is None else jnp.where(leaf.frozen_rows, FROZEN, current)


def empty(leaf: Leaf) -> Ledger:
    length, dtype = ring_length(leaf.shape[0]), wide_dtype(leaf.dtype)
    shape = (length, 1 + sum(idle.width for idle in _idles(leaf).values()))
    scheduled = [name for idle in _idles(leaf).values() for name, by in idle.fade.items() if callable(by)]
    ledger: Ledger = {
        "clock": jnp.zeros((), jnp.int32),
        "settled": jnp.zeros((), jnp.int32),
        "stamp": stamps(leaf, 0),
        "moves": jnp.zeros(shape, dtype),
        "residue": jnp.zeros(shape, dtype),
        "anchor": jnp.ones(length, dtype),
        "averages": {label: jnp.zeros(shape, dtype) for label in leaf.average_slots},
    }
    return {**ledger, "fades": {name: jnp.ones(length, dtype) for name in scheduled}} if scheduled else ledger


def is_behind(ledger: Ledger) -> jax.Array:
    """Whether any idle step is pending."""
    return ledger["clock"] != ledger["settled"]


def due_rows(group: Sequence[Ledger]) -> list[jax.Array]:
    """The rows that this step refreshes. The choice does not depend on the row count, so a table may grow."""
    starts = [np.arange(0, len(x["stamp"]), len(x["anchor"]), dtype=np.int32) for x in group]
    phases = _clocks(group) % np.array([len(x["anchor"]) for x in group], np.int32)
    due = _for_each(phases, list(map(len, starts))) + np.concatenate(starts)
    return views.split(due, [own.shape for own in starts])


def _clocks(group: Sequence[Ledger]) -> jax.Array:
    return jnp.stack([ledger["clock"] for ledger in group])


def _for_each(values: jax.Array, counts: Sequence[int]) -> jax.Array:
    """Each table's value, once for each of its entries."""
    return jnp.concatenate([jnp.broadcast_to(value, count) for value, count in zip(values, counts)])


def advance(
    leaf: Leaf, group: Sequence[Ledger], contexts: Mapping[str, Context], should_step: jax.Array | None
) -> list[Ledger]:
    """Record one more idle step for every stamp, and open the entry of the rows written in this step.

    The tables have the same `contexts`. Their rings are laid end to end, so that XLA compiles the formula once.
    """
    rings = list(map(_rings, group))
    joined, lengths = jax.tree.map(lambda *own: jnp.concatenate(own), *rings), [len(x["anchor"]) for x in group]
    moves, anchor, averages, idles = joined["moves"], joined["anchor"], dict(joined["averages"]), _idles(leaf)
    entries = jnp.concatenate([jnp.arange(length, dtype=jnp.int32) for length in lengths])
    clock, last = _for_each(_clocks(group), lengths), _for_each(jnp.array(lengths, jnp.int32) - 1, lengths)
    age = (((clock - entries) & last) + 1).astype(moves.dtype)
    residue, fades = jnp.where((age == 1)[:, None], 0, joined["residue"]), dict(joined.get("fades", {}))

    for label, *_ in leaf.stages:
        context = contexts[label]
        if average_slot := leaf.average_slots.get(label):
            averages[label] += (average_slot.weight(context) * (moves - averages[label])).astype(moves.dtype)
        if (idle := idles.get(label)) is None:
            continue
        change, factor = residue, math.prod(contexts[x] for x in leaf.factors if label == leaf.rule.label)
        if idle.shrink:
            change -= factor * idle.shrink(context) * (moves + jnp.eye(1, moves.shape[1], dtype=moves.dtype))
        if idle.anchor:
            anchor = jnp.where(age == 1, idle.anchor(context), anchor).astype(moves.dtype)
        faded = {name: fades[name] if callable(by) else _power(by, age - 1) for name, by in idle.fade.items()}
        fades |= {name: (fades[name] * by(context)).astype(age.dtype) for name, by in idle.fade.items() if callable(by)}
        if idle.push:
            change += jnp.pad(factor * idle.push(context, faded, anchor), ((0, 0), (1, 0)))
        total = moves + change.astype(moves.dtype)
        moves, residue = total, (change - (total - moves)).astype(moves.dtype)

    is_newest = (entries == ticked(clock) & last)[:, None]
    averages, moves = jax.tree.map(lambda ring: jnp.where(is_newest, 0, ring), (averages, moves))
    new = {"moves": moves, "residue": residue, "anchor": anchor, "averages": averages, "clock": ticked(_clocks(group))}
    new |= {"fades": {name: jnp.where(is_newest[:, 0], 1, ring) for name, ring in fades.items()}} if fades else {}
    if should_step is not None:
        new = jax.tree.map(functools.partial(jnp.where, should_step), new, joined | {"clock": _clocks(group)})
    old = [ring | {"clock": ledger["clock"]} for ring, ledger in zip(rings, group)]
    columns = zip(jax.tree.leaves(new), zip(*map(jax.tree.leaves, old)))
    parts = zip(*(views.split(array, [x.shape for x in own]) for array, own in columns))
    return [{**ledger, **jax.tree.structure(new).unflatten(own)} for ledger, own in zip(group, parts)]  # pyright: ignore


def catch_up(
    leaf: Leaf, missed: Missed, stamp: jax.Array, param: jax.Array, slots: dict[str, Slots]
) -> tuple[jax.Array, dict[str, Slots]]:
    """A block of rows and their slots after the idle steps since `stamp`."""
    stamp = jnp.where(stamp == FROZEN, missed.clock, stamp)
    ages = elapsed(missed.clock, stamp).astype(param.dtype)
    age = along_rows(ages, param.ndim)
    entry = missed.first_entry + (stamp & (missed.entries - 1))
    anchor = along_rows(take_entries(missed.anchor, entry), param.ndim)
    idles = _idles(leaf)
    # Without decay `growth` is 0, and an infinite entry, such as a masked logit, must not make the product NaN.
    base = param if any(idle.shrink for idle in idles.values()) else jnp.where(jnp.isinf(param), 0, param)

    def moved(start: jax.Array, ring: jax.Array) -> jax.Array:
        flat, first = ring.reshape(-1), entry * ring.shape[1]
        growth, *coefficients = (along_rows(take_entries(flat, first + i), param.ndim) for i in range(ring.shape[1]))
        distance = growth * base
        for label, idle in idles.items():
            if idle.drift:
                distance += idle.drift(coefficients, anchor, slots[label])
        return jnp.where(age > 0, start + distance, start)

    def faded(slot: jax.Array, name: str, by: Fade) -> jax.Array:
        if callable(by):
            return slot * along_rows(take_entries(missed.fades[name], entry), slot.ndim)
        return slot * _power(by, along_rows(ages, slot.ndim))

    new_slots = dict(slots)
    for label, idle in idles.items():
        new_slots[label] = slots[label] | {name: faded(slots[label][name], name, by) for name, by in idle.fade.items()}
    for label, ring in missed.averages.items():
        name = leaf.average_slots[label].name
        new_slots[label] = slots[label] | {name: moved(slots[label][name], ring)}
    return moved(param, missed.moves), new_slots


def _power(factor: Scalar, age: jax.Array) -> jax.Array:
    """`factor**age`, whose derivative by a traced factor is not NaN when both are 0."""
    return (jnp.where(age > 0, factor, 1) if isinstance(factor, jax.core.Tracer) else factor) ** age


def signature(leaf: Leaf) -> int:
    """A checksum of the hyperparameters that `catch_up` uses. A schedule is not one: the ring holds its past."""
    return checksum([(sorted(idle.fade.items()), idle.constants) for idle in _idles(leaf).values() if idle.fade])


def freezes_more(leaf: Leaf, ledger: Ledger) -> bool:
    """Whether the leaf has a frozen row that the ledger was following."""
    if leaf.frozen_rows is None:
        return False
    frozen = np.zeros(len(ledger["stamp"]), bool)
    frozen[: len(leaf.frozen_rows)] = leaf.frozen_rows[: len(frozen)]
    return bool((frozen & (ledger["stamp"] != FROZEN)).any())


def fits(new: Ledger, old: Ledger) -> bool:
    """Whether a ledger laid out as `new` has room for the entries of `old`, and gives them the same meaning."""
    (length, width), (old_length, old_width) = new["moves"].shape, old["moves"].shape
    same_rings = jax.tree.structure(_rings(new)) == jax.tree.structure(_rings(old))
    return length >= old_length and width == old_width and same_rings


def carried_over(leaf: Leaf, old: Ledger) -> Ledger:
    """An old ledger that `fits`, for a table that may have gained or lost rows at its end."""
    # Lengths are powers of two, so repeating the ring leaves each stamp's entry where it is looked for.
    repeats, rows = ring_length(leaf.shape[0]) // len(old["anchor"]), leaf.shape[0]
    rings = jax.tree.map(lambda ring: jnp.concatenate([ring] * repeats), _rings(old))
    current, before = stamps(leaf, old["clock"]), old["stamp"][:rows]
    before = jnp.pad(before, (0, rows - len(before)), constant_values=FROZEN)
    stamp = jnp.where((before == FROZEN) | (current == FROZEN), current, before)
    return cast(Ledger, {**old, **rings, "stamp": stamp})
