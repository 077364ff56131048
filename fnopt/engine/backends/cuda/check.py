"""The check at first use: the kernels against the XLA backend, on two tables with bags, padding and a hot id."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.engine.backends import xla
from fnopt.engine.backends.cuda.bus import fetch, store
from fnopt.engine.backends.cuda.read import read
from fnopt.engine.backends.cuda.update import update
from fnopt.engine.program import Lookup, LookupGradient, RowGradient, RowProgram, UnsupportedError

_WIDTH, _BAGS, _LENGTH = 24, 700, 3


def self_check() -> None:
    """Raise unless the kernels agree with XLA. With no GPU here, the code is being compiled for another machine."""
    if devices := _gpus():
        compare_on(devices[0])


@functools.cache
def check_bus() -> None:
    """Raise unless rows reach pinned host memory, and come back."""

    def there_and_back(table: jax.Array, ids: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        table = store(jax_internals.in_memory_space(table, False, "cuda"), ids, rows)
        return jax_internals.in_memory_space(table, True, "cuda"), fetch(table, ids)

    for device in _gpus()[:1]:
        pinned = jax.sharding.make_single_device_sharding(device).with_memory_kind("pinned_host")
        table, rows = np.zeros((_BAGS, _WIDTH), np.float32), np.ones((2, _WIDTH), np.float32)
        with jax_internals.outside_traces():
            results = jax.jit(there_and_back, donate_argnums=0)(
                jax.device_put(table, pinned), np.array([5, -1], np.int32), rows
            )
        table[5], rows[1] = 1, 0
        if not all(map(np.array_equal, results, (table, rows))):
            raise UnsupportedError("its kernels gave a wrong answer for pinned memory")


def _gpus() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def compare_on(device: Any) -> None:
    """The numbers are small and whole, so that sums are exact in any order."""
    random, tables, lookups, grads = np.random.default_rng(0), [], [], []

    def numbers(*shape: int) -> Any:
        return random.integers(-2, 3, shape).astype(np.float32)

    for rows in 5000, 37:
        ids: Any = np.where(random.random((_BAGS, _LENGTH)) < 0.7, 5, random.integers(-9, rows + 9, (_BAGS, _LENGTH)))
        term = LookupGradient(ids.astype(np.int32), numbers(_BAGS, _WIDTH), numbers(_BAGS, _LENGTH))
        tables.append([numbers(rows, _WIDTH), numbers(rows)])
        lookups.append([Lookup(term.ids, term.weights)])
        grads.append(RowGradient((term,), None, rows))

    def both(tables: Any, lookups: Any, grads: Any) -> list[Any]:
        reading, stepping = RowProgram(_reading), RowProgram(_stepping)
        reading = dataclasses.replace(reading, function=reading.trace(tables[0]))
        stepping = dataclasses.replace(stepping, function=stepping.trace(tables[0], grads[0]))
        backends = (read, update), (xla.read, xla.update)
        return [(a(reading, tables, lookups), b(stepping, tables, grads, None)) for a, b in backends]

    ours, theirs = jax.device_get(jax.jit(both)(*jax.device_put((tables, lookups, grads), device)))
    if not all(map(np.array_equal, jax.tree.leaves(ours), jax.tree.leaves(theirs))):
        raise RuntimeError("the test kernels gave a wrong answer")


def _reading(own: object, rows: jax.Array, totals: jax.Array) -> Sequence[jax.Array]:
    return [rows + totals[:, None]]


def _stepping(own: object, rows: jax.Array, totals: jax.Array, *batch: jax.Array) -> Sequence[jax.Array]:
    _, grad, touched = batch
    totals += grad.sum(1)
    return [rows - grad + totals[:, None], totals, touched.astype(jnp.int32)]
