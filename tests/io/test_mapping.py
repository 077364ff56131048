import functools
import gc
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import fnopt
from tests.io.helpers import DYNET, MARIAN, assert_refused, assert_same

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


def mapped_permissions(array, path):
    """The permissions of the map of `path` that an array points into, or `None`."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if line.endswith(str(path)) and start <= array.unsafe_buffer_pointer() < end:
            return permissions
    return None


def awkward_tables():
    """Sizes that would leave the second and third table unaligned."""
    rng = np.random.default_rng(0)
    return {name: rng.random((100_001, 3), np.float32) for name in "ABC"} | {"a": np.ones(3, np.int8)}


@linux_only
@pytest.mark.parametrize("name", ["run.safetensors", "model.bin"])
def test_large_arrays_point_into_the_read_only_file(tmp_path, name):
    path, tree = tmp_path / name, awkward_tables()
    fnopt.save(path, tree)
    for loaded in (dict(fnopt.load(path, mmap=True)), fnopt.load(path, like=tree, mmap=True)):
        gc.collect()
        assert [mapped_permissions(loaded[table], path) for table in "ABC"] == ["r--s"] * 3
        assert_same(loaded, tree)
    assert not any(mapped_permissions(array, path) for array in fnopt.load(path).values())


@linux_only
def test_marians_own_file_is_mapped():
    path = (MARIAN / "float32.bin").resolve()
    assert all(mapped_permissions(array, path) for array in fnopt.load(path, mmap=True).values())


@linux_only
@pytest.mark.parametrize("name", ["run.safetensors", "model.bin", "table.mach", "table.npz", "table.model"])
def test_nothing_stays_mapped_unless_that_was_asked_for(tmp_path, name):
    path, tree = tmp_path / name, {"E": np.ones((64, 16), np.float32)}
    fnopt.save(path, tree)
    sharding = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
    likes = [None, tree, {"E": jax.ShapeDtypeStruct((64, 16), "float32", sharding=sharding)}, {"E": np.ones(1)}]
    gc.disable()
    try:
        for call in [*(functools.partial(fnopt.load, like=like) for like in likes), fnopt.io.describe]:
            try:
                kept = call(path)
            except fnopt.io.FormatError as error:
                kept = error
            assert str(path) not in Path("/proc/self/maps").read_text(), kept
    finally:
        gc.enable()


def test_without_a_cpu_backend_numpy_points_into_the_file(tmp_path, monkeypatch):
    def no_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    fnopt.save(tmp_path / "run", {"E": np.float32([1, 2])})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", no_backend)
    table = fnopt.load(tmp_path / "run", mmap=True)["E"]
    assert table.tolist() == [1, 2] and not table.flags.owndata and not table.flags.writeable


def test_a_compressed_checkpoint_is_read_instead_of_mapped(tmp_path):
    fnopt.save(tmp_path / "run.gz", {"E": np.float32([1, 2])})
    with pytest.warns(UserWarning, match="instead of mapped, because it is compressed"):
        assert fnopt.load(tmp_path / "run.gz", mmap=True)["E"].tolist() == [1, 2]


def test_padded_files_open_in_the_safetensors_library(tmp_path):
    tree = awkward_tables()
    fnopt.save(tmp_path / "run", tree)
    found = safetensors.numpy.load_file(tmp_path / "run")
    assert_same({name: x for name, x in found.items() if not name.startswith("__padding__/")}, tree)


def test_a_large_array_that_must_be_copied_is_reported(tmp_path):
    tree = awkward_tables()
    safetensors.numpy.save_file(tree, tmp_path / "run")
    with pytest.warns(UserWarning, match="copied instead of mapped.*fnopt convert"):
        assert_same(dict(fnopt.load(tmp_path / "run", mmap=True)), tree)


def test_saving_over_a_mapped_file_leaves_its_arrays_whole(tmp_path):
    path, tree = tmp_path / "run", awkward_tables()
    fnopt.save(path, tree)
    mapped = fnopt.load(path, mmap=True)
    fnopt.save(path, mapped)
    fnopt.save(path, {})
    assert_same(dict(mapped), tree)


def test_a_loaded_array_is_updated_in_place_and_outlives_its_file(tmp_path):
    path = tmp_path / "run"
    fnopt.save(path, {"E": np.ones((64, 16), np.float32)})
    table = fnopt.load(path)["E"]
    path.write_bytes(bytes(path.stat().st_size))
    address = table.unsafe_buffer_pointer()
    table = jax.jit(lambda table: table.at[0].add(1), donate_argnums=0)(table)
    assert table.unsafe_buffer_pointer() == address
    assert float(jnp.sum(table)) == 65 * 16


@pytest.mark.parametrize("path", [DYNET / "nested.model", MARIAN / "mixed.npz"], ids=["dynet", "npz"])
def test_other_formats_say_that_they_cannot_be_mapped(path):
    assert_refused(path, "cannot be mapped. Convert", mmap=True)
