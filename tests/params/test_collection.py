import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnopt import Collection, glorot, size

DATA = Path(__file__).parents[1] / "data" / "params"
SEQUENCES = json.loads((DATA / "names.json").read_text(encoding="utf-8"))["sequences"]
MEASUREMENTS = json.loads((DATA / "init.json").read_text(encoding="utf-8"))["measurements"]


def replay(collection, call):
    if call["call"] == "add_subcollection":
        return collection.sub(call["name"])
    if call["call"] == "add_parameters":
        return collection.add(call["name"], (3, 2), init=0)
    return collection.add_table(call["name"], 3, 2, init=0)


@pytest.mark.parametrize("sequence", SEQUENCES, ids=lambda sequence: sequence["title"])
def test_names_match_dynet(sequence):
    collections = {"/": Collection(0)}
    for call in sequence["calls"]:
        if "/" in call["name"]:
            with pytest.raises(ValueError, match="holds a slash"):
                replay(collections[call["on"]], call)
        elif call["result"] is not None:  # DyNet also refuses underscores.
            result = replay(collections[call["on"]], call)
            if isinstance(result, Collection):
                collections[call["result"]], result = result, result.path + "/"
            assert "/" + result == call["result"]
    for path, contents in sequence["contents"].items():
        params = collections[path].build()
        assert ["/" + name for name in params] == sorted(contents["dense"] + contents["tables"])
        assert ["/" + name for name in collections[path].tables] == contents["tables"]
        assert size(params) == contents["parameter_count"]


@given(st.lists(st.sampled_from(["", "_", "_0", "_1", "w", "w_1", "w_2", "w_1_1"]), max_size=12))
def test_a_suffix_never_collides(names):
    model, given_out = Collection(0), []
    for name in names:
        path = model.add(name, (), init=0)
        assert path not in given_out
        assert (path == name) == (name != "" and name not in given_out)
        given_out.append(path)
    assert len({model.sub(name).path for name in names}) == len(names)


@pytest.mark.parametrize(
    "case",
    [case for case in MEASUREMENTS if "bound" in case and case["init"] != "uniform"],
    ids=lambda case: f"{case['init']}{case['shape']}",
)
def test_glorot_has_dynets_bound(case, monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape, dtype, low, high: (low, high))
    init = glorot(case.get("gain", 1.0), per_row=case["init"] == "glorot_lookup")
    np.testing.assert_allclose(init(None, case["shape"]), (-case["bound"], case["bound"]), atol=1e-6)


def test_the_defaults_have_dynets_statistics():
    model = Collection(0)
    model.add("python_default", (1000, 16))
    model.add_table("glorot_lookup", 1000, 16)
    params = model.build()
    for case in [case for case in MEASUREMENTS if case["shape"] == [1000, 16]]:
        values = np.asarray(params[case["init"]])
        found = [values.min(), values.max(), values.mean(), values.std()]
        expected = [case[name] for name in ("min", "max", "mean", "std")]
        np.testing.assert_allclose(found, expected, atol=0.02 * case["bound"])


def build(key, *names):
    model = Collection(key)
    for name in names:
        model.sub(name).add("w", (2, 3))
    return model.build()


def test_values_depend_on_the_key_and_the_path_alone():
    first = build(jax.random.key(1), "a", "b")
    assert build(1, "c", "b", "a").select(["a/w", "b/w"]) == first == build(jax.random.PRNGKey(1), "b", "a")
    assert not np.any(first["a/w"] == first["b/w"])
    assert not np.any(first["a/w"] == build(2, "a")["a/w"])


def test_it_builds_under_vmap_and_eval_shape():
    keys = jax.random.split(jax.random.key(0), 2)
    np.testing.assert_allclose(jax.vmap(lambda k: build(k, "a"))(keys)["a/w"][1], build(keys[1], "a")["a/w"])
    assert jax.eval_shape(lambda k: build(k, "a"), keys[0])["a/w"].shape == (2, 3)


def test_init_is_a_function_a_number_or_an_array():
    model, values = Collection(0), np.arange(3, dtype=np.int16)
    model.add("function", 2, jax.nn.initializers.constant(3), jnp.bfloat16)
    model.add("number", 2, 7)
    model.add("array", 3, values)
    model.add_table("list", 1, (1, 2), [[[1, 2]]])
    values[:] = 0
    assert {path: (x.dtype.name, x.tolist()) for path, x in model.build().items()} == {
        "function": ("bfloat16", [3, 3]),
        "number": ("float32", [7, 7]),
        "array": ("int16", [0, 1, 2]),
        "list": ("float32", [[[1, 2]]]),
    }


def test_building_again_after_donation_gives_the_same_values():
    model, start = Collection(0), jnp.ones(2)
    model.add("given", 2, start)
    model.add("w", (2, 3))
    before = jax.tree.map(np.array, model.build())
    for leaf in [start, *model.build().values()]:
        leaf.delete()
    assert model.build() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((2, 3), np.ones((3, 2))), r"'net/w' is declared with shape \(2, 3\), but .* \(3, 2\)"),
        (((2, 3), np.ones(3)), r"gives shape \(3,\)"),
        (((2,), lambda key, shape, dtype: jnp.ones(3)), r"gives shape \(3,\)"),
        (((2, 3), jax.nn.initializers.normal), "with its brackets"),
        (((2,), None, jnp.int32), "fails for shape"),
        (((2,), 0.5, jnp.int32), "'net/w' holds int32"),
        (((2,), "glorot"), "must be numbers"),
        (((2, -1),), "negative length"),
        ((2.5,), "must hold integers"),
    ],
)
def test_a_bad_declaration_is_refused_and_takes_no_name(arguments, message):
    net = Collection(0).sub("net")
    with pytest.raises((TypeError, ValueError), match=message):
        net.add("w", *arguments)
    assert net.add("w", 1, 0) == "net/w"


def test_it_needs_one_key():
    with pytest.raises(TypeError, match="one random key"):
        Collection(jax.random.split(jax.random.key(0)))


def test_a_collection_has_a_default_dtype():
    model = Collection(0, dtype=jnp.bfloat16)
    model.sub("layer").add("w", 2, init=1)
    model.add("b", 2, init=0, dtype=jnp.float32)
    assert {path: leaf.dtype.name for path, leaf in model.build().items()} == {"b": "float32", "layer/w": "bfloat16"}
