import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fnopt import global_norm, pack, size, summary
from fnopt.params import statistics
from fnopt.sparse.rows import Rows


def test_size_counts_values_but_not_padding_or_frozen_paths():
    tree = {"dense": pack({"w": jnp.ones((2, 3)), "b": jnp.ones(3)}, align=256), "n": np.arange(2), "f": abs}
    assert size(tree) == 11
    assert size(tree, frozen=["dense/w", "n"]) == 3
    with pytest.raises(ValueError, match="matches no path"):
        size(tree, frozen="dense/x")


def test_global_norm_matches_optax_and_ignores_what_is_not_trained():
    tree = {"w": jnp.array([[1.0, -2.0]]), "z": jnp.array([3 + 4j])}
    others = {"n": jnp.arange(5), "key": jax.random.key(0), "f": abs}
    np.testing.assert_allclose(global_norm(tree | others), optax.tree.norm(tree), rtol=1e-6)
    assert global_norm({}) == 0


def test_global_norm_neither_overflows_in_half_precision_nor_hides_infinity():
    assert global_norm(jnp.array([300, 400], jnp.float16)) == 500
    assert global_norm(jnp.array([jnp.inf, 1])) == jnp.inf


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, jnp.asarray])
@pytest.mark.parametrize("shape", [(7,), (30, 5)])
@pytest.mark.parametrize("scale", [1.0, 1e30, 1e-30])
def test_statistics_match_float64(convert, shape, scale):
    values = (scale * np.random.default_rng(0).normal(size=shape)).astype(np.float32)
    values.flat[[1, 3]] = np.nan, -np.inf
    facts = summary({"w": convert(values)})["w"]
    finite = values[np.isfinite(values)].astype(np.float64)
    expected = [np.linalg.norm(finite), np.sqrt(np.mean(finite**2)), finite.min(), finite.max()]
    np.testing.assert_allclose([facts.norm, facts.rms, facts.min, facts.max], expected, rtol=1e-5)
    assert (facts.shape, facts.dtype, facts.bytes) == (shape, "float32", values.nbytes)
    assert (facts.nonfinite, facts.note) == (2, "2 not finite")


@pytest.mark.parametrize("num_rows", [2, 1000])
def test_rows_are_measured_as_the_dense_gradient(num_rows):
    rows = Rows([1, 0, 1, -1], [[3.0], [3.0], [1.0], [np.nan]], num_rows)
    facts = summary({"table": rows})["table"]
    assert (facts.shape, facts.bytes, facts.note) == ((num_rows, 1), 32, "rows")
    assert (facts.norm, facts.min, facts.max) == (5, 3 if num_rows == 2 else 0, 4)
    assert (size(rows), global_norm(rows)) == (num_rows, 5)


def test_arrays_without_readable_values_keep_their_shapes():
    gone, packed = jnp.ones(3), pack({"w": jnp.ones(2)})
    gone.delete()
    packed.buffers["float32"].delete()
    tree = {
        "gone": gone,
        "packed": packed,
        "abstract": jax.ShapeDtypeStruct((10**9, 64), jnp.bfloat16),
        "empty": jnp.ones((0, 2)),
        "key": jax.random.key(0),
        "nan": np.float32("nan"),
        "text": np.array(["a"]),
    }
    found = summary(tree)
    assert [facts.norm for facts in found.values()] == [None] * 7
    assert (found["gone"].note, found["packed/w"].shape) == ("donated or deleted", (2,))
    assert str(found).endswith("7 arrays, 64,000,000,008 values, 128 GB")


def test_inside_jit_it_measures_only_what_is_concrete():
    found, constant = {}, jnp.array([3.0, 4.0])
    jax.eval_shape(lambda x: found.update(summary({"x": x, "constant": constant})), constant)
    assert (found["x"].note, found["x"].shape, found["constant"].norm) == ("traced", (2,), 5)


def test_it_is_immutable_and_keeps_each_path_on_one_line():
    found = summary({"a\nb": np.ones(1)})
    assert len(str(found).splitlines()) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        found["a\nb"].norm = 0
    with pytest.raises(TypeError):
        found["c"] = None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_table_is_not_copied_on_the_device(dtype):
    table = jax.ShapeDtypeStruct((100_000, 64), dtype)
    compiled = statistics._reduce_on_device.lower(table, 1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size * 4 / 10


def test_a_host_table_is_read_in_blocks():
    table = np.broadcast_to(np.float32(2), (1 << 17, 64))
    tracemalloc.start()
    facts = summary(table)[""]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert facts.rms == pytest.approx(2)
    assert peak < table.nbytes / 2
