import hashlib
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnopt import Params, grad, pack, summary
from fnopt.params.packed import close_packed, open_packed

MARIAN = json.loads((Path(__file__).parents[1] / "data/params/marian_stores.json").read_text())


@pytest.fixture
def tree():
    return {"z": [jnp.arange(6.0).reshape(2, 3), jnp.tanh], "n": jnp.arange(2), "a": jnp.array([1.0, 2.0])}


def test_align_256_gives_marians_stores_byte_for_byte():
    items = {item["name"]: item for item in MARIAN["bin"]["items"]}
    arrays = {n: np.array(items[n]["values"], items[n]["dtype"]) for n in MARIAN["creation_order"]}
    with jax.enable_x64():
        packed = pack(arrays, align=256)
    assert set(packed.buffers) == {store["dtype"] for store in MARIAN["stores"]}
    for store in MARIAN["stores"]:
        buffer = np.asarray(packed.buffers[store["dtype"]])
        assert hashlib.sha256(buffer.tobytes()).hexdigest() == store["flat_sha256"]
        for param in store["params"]:
            assert packed.offsets[param["name"]] * buffer.itemsize == param["byte_offset"]


@settings(max_examples=8)
@given(
    st.dictionaries(
        st.text("aB_é1", min_size=1, max_size=2),
        st.tuples(st.lists(st.integers(0, 3), max_size=2), st.sampled_from(["float32", "bfloat16", "bool"])),
        max_size=5,
    ),
    st.sampled_from([1, 6, 256]),
)
def test_unpack_inverts_pack(specs, align):
    rng = np.random.default_rng(0)
    params = Params({k: np.asarray(rng.normal(size=shape)).astype(t) for k, (shape, t) in specs.items()})
    packed = pack(params, align)
    assert packed.unpack() == params
    assert all(packed.offsets[path] * leaf.itemsize % align == 0 for path, leaf in params.items())


def test_the_buffers_are_the_only_leaves(tree):
    packed = jax.jit(lambda p: jax.tree.map(lambda x: 2 * x, p))(pack(tree))
    assert [x.tolist() for x in jax.tree.leaves(packed)] == [[2, 4, 0, 2, 4, 6, 8, 10], [0, 2]]
    assert packed["z/0"].tolist() == packed.unpack()["z"][0].tolist() == [[0, 2, 4], [6, 8, 10]]
    assert packed.unpack()["z"][1] is jnp.tanh
    assert list(packed) == ["a", "n", "z/0"]


def test_random_keys_are_carried_and_it_pickles():
    packed = pickle.loads(pickle.dumps(pack({"key": jax.random.key(3)}, align=16)))
    assert packed["key"] == jax.random.key(3)


def test_a_stack_of_packed_trees_reads_as_stacked_arrays():
    stacked = jax.vmap(lambda x: pack({"a": x, "b": x[0]}))(jnp.arange(6.0).reshape(3, 2))
    assert stacked["b"].tolist() == stacked.unpack()["b"].tolist() == [0, 2, 4]


def test_the_gradient_has_the_same_layout(tree):
    def loss(params):
        dense = params["dense"]
        return (dense["a"] ** 3).sum() + dense.unpack()["z"][0][1].sum() * params["x"]

    params = {"dense": pack(tree, align=16), "x": jnp.float32(5)}
    plain = jax.grad(loss, allow_int=True)
    opened = jax.jit(lambda p: close_packed(plain(open_packed(p))))(params)
    assert jax.tree.structure(opened) == jax.tree.structure(params)
    for found in (opened, plain(params)):
        assert found["dense"].buffers["float32"].tolist() == [3, 12, 0, 0, 0, 0, 0, 5, 5, 5, 0, 0]
        assert found["dense"].unpack()["a"].tolist() == [3, 12]
    assert opened["dense"].buffers["int32"].tolist() == [0, 0, 0, 0]


def test_a_gradient_can_be_read_although_integer_buffers_have_none(tree):
    grads = grad(lambda packed: packed["a"][packed["n"]].sum())(pack(tree))
    assert grads.unpack()["a"].tolist() == [1, 1]
    assert grads.unpack()["n"] is grads["n"] is None
    assert list(summary(grads)) == ["a", "z/0"]


def test_close_inverts_open_and_both_leave_other_trees_alone(tree):
    params = Params({"dense": pack(tree, align=16)})
    assert len(jax.tree.leaves(open_packed(params))) == 3
    assert close_packed(open_packed(params)) == params
    assert open_packed(tree) is tree is close_packed(tree)


def test_equal_layouts_share_a_trace(tree):
    traces = []
    read = jax.jit(lambda packed: traces.append(packed["a"]))
    read(pack(tree))
    read(pack(tree))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("params", "align", "message"),
    [
        ({"w": np.ones(1)}, 0, "positive number of bytes"),
        ({"ids": np.array([2**40])}, 1, "'ids' .* int32 cannot hold"),
        ({"tags": {"a"}}, 1, "'tags': .* must be hashable"),
        ({"w": jax.ShapeDtypeStruct((1,), "float32")}, 1, "'w': it has no values"),
    ],
)
def test_bad_input_is_refused(params, align, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pack(params, align)


def test_an_unknown_path_lists_the_nearest(tree):
    with pytest.raises(KeyError, match="nearest paths are 'z/0'"):
        pack(tree)["z"]
