import ctypes
import mmap
import re
import weakref
from pathlib import Path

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


def huge_bytes(address):
    """How much of the mapping that holds `address` the kernel keeps in huge pages."""
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^AnonHugePages: +(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return next(1024 * int(size) for start, end, size in found if int(start, 16) <= address < int(end, 16))


def kernel_moves_pages_on_request():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[madvise]" not in setting.read_text():
        return False
    with mmap.mmap(-1, 2**23, flags=mmap.MAP_PRIVATE) as memory:
        memory.write(bytes(2**23))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        return ctypes.CDLL(None).madvise(start, ctypes.c_size_t(2**23), 25) == 0


def test_the_kernel_reports_huge_pages_after_init():
    if not kernel_moves_pages_on_request():
        pytest.skip("This system gives no huge pages on request.")
    table = jnp.ones(SHAPE).block_until_ready()
    middle = table.unsafe_buffer_pointer() + table.nbytes // 2
    before = huge_bytes(middle)
    if before > table.nbytes / 4:
        pytest.skip("The allocator reused memory that has huge pages already.")
    fnopt.sgd(1.0).init(table)
    assert huge_bytes(middle) - before > table.nbytes / 2


def test_a_moved_table_keeps_its_values_and_is_still_stepped_in_place():
    expected = np.random.default_rng(0).random(SHAPE, np.float32)
    opt, table = fnopt.sgd(1.0), jnp.array(expected) + 0
    address, state = table.unsafe_buffer_pointer(), opt.init(table)
    table = fnopt.train_step(lambda w, ids: w[ids].sum(), opt)(table, state, np.array([5]))[0]
    expected[5] -= 1
    assert table.unsafe_buffer_pointer() == address and (np.asarray(table) == expected).all()
