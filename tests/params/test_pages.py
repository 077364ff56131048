import mmap
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt.params import pages

SHAPE = (2**17, 64)  # The smallest that is moved.


@pytest.fixture
def requests(monkeypatch):
    made = []
    monkeypatch.setattr(pages, "_madvise", lambda: lambda start, size, advice: made.append((start, size)) or -1)
    return made


def test_init_asks_for_whole_pages_inside_the_large_arrays_that_it_trains(requests):
    params = {"table": jnp.ones(SHAPE), "frozen": jnp.ones(SHAPE), "small": jnp.ones(9), "name": "text"}
    state = fnopt.freeze(fnopt.adagrad(0.1), "frozen").init(params)
    arrays = params["table"], state.slots["adagrad"]["table"]["total"]
    for (start, size), array in zip(requests, arrays, strict=True):
        first = array.unsafe_buffer_pointer()
        assert start % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
        assert first <= start < first + mmap.PAGESIZE and 0 <= first + array.nbytes - start - size < mmap.PAGESIZE


def test_each_shard_is_asked_for_and_no_array_is_kept_alive(requests):
    whole = jnp.ones(SHAPE)
    sharded = fnopt.shard(whole, jax.make_mesh((2,), ("rows",)), {"*": jax.P("rows")})
    pages.prefer_huge_pages((whole, sharded))
    assert [round(size / whole.nbytes, 2) for _, size in requests] == [1, 0.5, 0.5] and len(set(requests)) == 3
    references = weakref.ref(whole), weakref.ref(sharded)
    del whole, sharded
    assert [reference() is None for reference in references] == [True, True]


def test_nothing_is_asked_under_a_trace_or_when_it_is_turned_off(requests, monkeypatch):
    opt, table = fnopt.adagrad(0.1), jnp.ones(SHAPE)
    jax.eval_shape(opt.init, table)
    monkeypatch.setenv("FNOPT_HUGE_PAGES", "0")
    opt.init(table)
    assert not requests


@pytest.mark.parametrize("setting", ["always madvise [never]", "[always] madvise never", None])
def test_the_systems_own_setting_is_followed(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_SETTING", tmp_path / "enabled")
    if setting:
        pages._SETTING.write_text(setting)
    assert pages._madvise.__wrapped__() is None


def test_a_moved_table_keeps_its_values_and_is_still_stepped_in_place():
    expected = np.random.default_rng(0).random(SHAPE, np.float32)
    opt, table = fnopt.sgd(1.0), jnp.array(expected) + 0
    address, state = table.unsafe_buffer_pointer(), opt.init(table)
    table = fnopt.train_step(lambda w, ids: w[ids].sum(), opt)(table, state, np.array([5]))[0]
    expected[5] -= 1
    assert table.unsafe_buffer_pointer() == address and (np.asarray(table) == expected).all()
