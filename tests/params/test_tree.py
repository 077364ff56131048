import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnopt import Packed, Params, pack


@pytest.fixture
def params():
    return Params({"table": jnp.zeros((4, 2), jnp.bfloat16), "enc": {"w": jnp.ones(3), "n": jnp.arange(2)}})


def test_it_is_a_sorted_immutable_pytree(params):
    assert list(params) == ["enc/n", "enc/w", "table"]
    assert jax.jit(lambda p: p)(params) == params
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    with pytest.raises(TypeError):
        params["table"] = 0
    with pytest.raises(AttributeError, match="immutable"):
        params.table = 0


def test_sub_and_select(params):
    assert list(params.set("encoder/w", 1.0).sub("enc")) == ["n", "w"]
    assert list(params.select(["*/w", "table"])) == ["enc/w", "table"]
    with pytest.raises(KeyError, match="nearest paths are 'table'"):
        params["tabel"]


def test_a_packed_subtree_and_a_paused_gradient_stay_whole(params):
    mixed = params.set("dense", pack({"w": jnp.ones(2)})).set("enc/w", None)
    assert isinstance(mixed["dense"], Packed)
    assert mixed["enc/w"] is None
    assert jax.jit(lambda p: p)(mixed) == mixed


def test_set_keeps_the_type_of_what_it_replaces_unless_given_an_array(params):
    def after(value):
        leaf = params.set("table", value)["table"]
        return leaf.shape, leaf.dtype, jax.typeof(leaf).weak_type, float(leaf.max())

    assert after(2) == ((4, 2), jnp.bfloat16, False, 2)
    assert after([[0.5, 1.5]]) == ((1, 2), jnp.bfloat16, False, 1.5)
    assert after(np.ones((6, 2))) == ((6, 2), jnp.float32, False, 1)
    assert not params["table"].any()


@pytest.mark.parametrize(
    ("path", "value", "error", "message"),
    [
        ("enc/n", 0.5, TypeError, "'enc/n' holds int32"),
        ("enc/n", np.array([2**40]), ValueError, "int32 cannot hold"),
        ("enc/w", "text", TypeError, "must be numbers"),
        ("/enc/w", 1, ValueError, "no leading slash"),
    ],
)
def test_set_refuses_what_it_would_garble(params, path, value, error, message):
    with pytest.raises(error, match=message):
        params.set(path, value)


def test_equality_compares_paths_types_and_values(params):
    odd = Params({"x": jnp.array([jnp.nan, 1]), "key": jax.random.key(0)})
    assert odd == Params({"x": np.array([np.nan, 1], np.float32), "key": jax.random.key(0)})
    assert odd != odd.set("key", jax.random.key(1))
    assert params == dict(params)
    assert params != params.set("enc/w", 2)
    assert params != params.set("enc/w", jnp.ones(1))
    assert params != params.set("enc/w", jnp.ones(3, jnp.float16))
    assert params != params.select("enc/*")
    assert params != 3


def test_repr_shows_types_and_no_values(params):
    assert repr(params.select("table")) == "Params({'table': bfloat16 of shape (4, 2)})"


def test_set_rows_changes_only_those_rows(params):
    table = params.set_rows("table", np.array([3, 1]), np.array([[1.0, 2], [3, 4]]))["table"]
    assert table.dtype == jnp.bfloat16
    assert table.tolist() == [[0, 0], [3, 4], [0, 0], [1, 2]]
    assert params.set_rows("table", 2, [5, 6])["table"][2].tolist() == [5, 6]
    assert params.set_rows("table", [], np.zeros((0, 2))) == params


def test_traced_ids_outside_the_table_set_nothing(params):
    result = jax.jit(lambda p, ids: p.set_rows("table", ids, jnp.ones((3, 2))))(params, jnp.array([-1, 1, 4]))
    assert result["table"][:, 0].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("ids", "shape", "message"),
    [
        ([0, 4], (2, 2), "rows 0 to 3, but the ids include 4"),
        ([-1], (1, 2), "ids include -1"),
        ([1, 1], (2, 2), "id 1 into 'table' is repeated"),
        ([0, 1], (2, 3), r"need values of shape \(2, 2\), but the values have shape \(2, 3\)"),
        ([0, 1], (2,), r"need values of shape \(2, 2\)"),
        ([True, False], (2, 2), "must be integers"),
    ],
)
def test_set_rows_checks_ids_and_shapes(params, ids, shape, message):
    with pytest.raises((ValueError, TypeError), match=message):
        params.set_rows("table", ids, np.ones(shape))


def test_copy_from_goes_by_path_and_keeps_dtypes(params):
    source = {"table": np.ones((4, 2)), "head": jnp.ones(9)}
    assert params.copy_from(source, only="table") == params.set("table", 1)
    assert params.copy_from(pack({"w": jnp.zeros(3)}), prefix="enc") == params.set("enc/w", 0)


def test_a_copy_outlives_its_source(params):
    source = jax.tree.map(jnp.ones_like, params)
    copied = params.copy_from(source)
    jax.jit(lambda p: jax.tree.map(jnp.negative, p), donate_argnums=0)(source)
    assert source["enc/w"].is_deleted()
    assert copied["enc/w"].tolist() == [1, 1, 1]


def test_copy_from_lists_every_mismatch(params):
    with pytest.raises(ValueError, match=r"'head' is not a parameter; 'table' .* \(4, 2\) here .* \(2, 4\)"):
        params.copy_from({"table": jnp.ones((2, 4)), "head": jnp.ones(1)})
    with pytest.raises(ValueError, match="nothing to copy"):
        params.copy_from("model.safetensors")
