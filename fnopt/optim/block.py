"""Running a leaf's stages on a block of rows: some rows of a table, or a whole array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnopt.engine.indexing import along_rows
from fnopt.optim import ledger as ledgers
from fnopt.optim.plan import Leaf
from fnopt.optim.rounding import noise, round_stochastically
from fnopt.params.paths import Arrays, is_trainable, join, wide_dtype


class Block(NamedTuple):
    """All that is stored for each row: the parameter, every stage's slots, and the ledger's stamp."""

    param: jax.Array
    slots: dict[str, Arrays]
    stamp: jax.Array | None


class Books(NamedTuple):
    """What is stored for the leaf as a whole: every stage's scalars, and the ledger without its stamps."""

    scalars: dict[str, Arrays]
    ledger: Arrays | None


def widen(block: Block) -> Block:
    return jax.tree.map(lambda x: x.astype(wide_dtype(x.dtype)) if is_trainable(x) else x, block)


def narrow(leaf: Leaf, block: Block, stored: Block, step: jax.Array, ids: jax.Array | None) -> Block:
    """Give a block the types of the `stored` one."""

    def fit(name: str, new: jax.Array, old: jax.Array) -> jax.Array:
        if old.dtype.itemsize >= 4 or not is_trainable(old) or leaf.rule.stage.rounding == "nearest":
            return new.astype(old.dtype)
        return round_stochastically(new.astype(jnp.float32), noise(name, step, ids, new.shape), old.dtype)

    slots = {
        label: {name: fit(join(leaf.path, name), block.slots[label][name], old) for name, old in own.items()}
        for label, own in stored.slots.items()
    }
    return Block(fit(leaf.path, block.param, stored.param), slots, block.stamp)


def catch_up(leaf: Leaf, block: Block, books: Books) -> Block:
    """A wide block after the steps in which its rows rested."""
    param, stamp = block.param, block.stamp
    slots = {
        use.label: use.stage.catch_up(param, block.slots[use.label], books.scalars[use.label]) for use in leaf.uses
    }
    if books.ledger is not None and stamp is not None:
        param, slots = ledgers.catch_up(leaf, books.ledger, stamp, param, slots)
        stamp = jnp.where(stamp == ledgers.RESTING, stamp, books.ledger["clock"])
    return Block(param, slots, stamp)


def run_stages(leaf: Leaf, block: Block, grad: jax.Array, contexts: dict[str, Any], touched: jax.Array | None) -> Block:
    """One step on a wide block. Lazy stages leave alone the rows that are not `touched`."""
    param, slots = block.param, dict(block.slots)
    for label, stage, exact in leaf.uses:
        new_param, new_grad, new_slots = stage.apply(param, grad, slots[label], contexts[label])
        if touched is not None and not exact and not stage.is_average:
            new_param, new_slots = choose(touched, (new_param, new_slots), (param, slots[label]))
            if stage.phase == "grad":
                new_grad = choose(touched, new_grad, grad)
        param, grad, slots[label] = new_param, new_grad, new_slots
    return Block(param, slots, block.stamp)


def choose(flags: jax.Array | None, new: Any, old: Any) -> Any:
    """`new` where the flag of the row, or the only flag, is set, else `old`. Without flags, `new`."""
    if flags is None:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(along_rows(flags, b.ndim), a, b), new, old)
