"""Both ways of finding a batch's distinct ids, against NumPy."""

import jax
import numpy as np
import pytest

from fnopt.engine.distinct import _by_doubling, by_hashing, by_sorting

ROWS, SIZE = 2**31 - 2, 1024


def batches():
    rng = np.random.default_rng(0)
    yield from (rng.integers(-3, high, SIZE) for high in (1, 9, 900, 10**6, 2**31 - 1))
    yield from (np.full(SIZE, id) for id in (0, -1, ROWS - 1, ROWS, -(2**31)))
    # Multiples of a Fibonacci number crowd into few buckets, and those of a power of two share their stride.
    yield from (np.arange(SIZE) * step for step in (1, 2**20, 832_040))


@pytest.mark.parametrize("method", [by_hashing, by_sorting])
def test_each_id_is_found_once_and_filler_has_no_place(method):
    every = np.array(list(batches()), np.int32)
    for ids, found, place, used in zip(every, *jax.device_get(jax.jit(jax.vmap(lambda x: method(x, ROWS)))(every))):
        real = (ids >= 0) & (ids < ROWS)
        assert sorted(found[:used]) == np.unique(ids[real]).tolist()
        assert ((found[used:] < 0) | (found[used:] >= ROWS)).all()
        assert (place[real] >= 0).all() and (found[place[real]] == ids[real]).all()
        assert ((place[~real] < 0) | (place[~real] >= SIZE)).all()


@pytest.mark.parametrize("size", [0, 1, 2, 7, 64, 65])
def test_the_running_count_of_accelerators_is_cumsum(size):
    counts = np.random.default_rng(size).integers(0, 3, size, np.int32)
    assert jax.jit(_by_doubling)(counts).tolist() == np.cumsum(counts).tolist()


def test_hashing_is_compiled_into_one_kernel():
    """Otherwise each id would cost a dozen kernel launches, or a copy of the hash table."""
    text = jax.jit(lambda ids: by_hashing(ids, ROWS)).lower(np.zeros(8192, np.int32)).compile().as_text()
    entry = text[text.index("ENTRY") :]
    assert "xla_cpu_small_call" in entry and " while(" not in entry
