from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from fnopt.params import paths


class Pair(NamedTuple):
    first: object
    second: object


class Net(nnx.Module):
    def __init__(self):
        zeros = nnx.initializers.zeros
        self.embed = nnx.Embed(5, 2, embedding_init=zeros, rngs=nnx.Rngs(0))
        self.layers = nnx.List([nnx.Linear(2, 3, kernel_init=zeros, rngs=nnx.Rngs(0))])


class Activated(eqx.Module):
    weights: list
    activation: object
    width: int


def doubled(tree):
    leaves, structure = paths.flatten(tree)
    return paths.unflatten(structure, {p: 2 * x if paths.is_array(x) else x for p, x in leaves.items()})


def test_keys_attributes_and_indices_make_the_path():
    tree = {"b": [1, (2, None)], "a": Pair({3: 4}, 5)}
    assert paths.flatten(tree)[0] == {"a/first/3": 4, "a/second": 5, "b/0": 1, "b/1/0": 2}
    assert paths.flatten(7)[0] == {"": 7}


@given(
    st.recursive(
        st.integers(),
        lambda trees: st.lists(trees, max_size=3) | st.dictionaries(st.text("ab_é", min_size=1), trees),
        max_leaves=10,
    )
)
def test_unflatten_inverts_flatten(tree):
    leaves, structure = paths.flatten(tree)
    assert list(leaves.values()) == jax.tree.leaves(tree)
    assert paths.unflatten(structure, leaves) == tree


def test_two_leaves_with_one_path_are_refused():
    with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
        paths.flatten({"a": {"b": 1}, "a/b": 2})


def test_linen_boxes_add_nothing_to_a_path_and_survive():
    init = nn.with_partitioning(nn.initializers.ones, ("rows", None))
    variables = nn.Embed(4, 2, embedding_init=init).init(jax.random.key(0), jnp.array([0]))
    assert list(paths.flatten(variables)[0]) == ["params/embedding"]
    box = doubled(variables)["params"]["embedding"]
    assert box.names == ("rows", None)
    np.testing.assert_array_equal(box.value, np.full((4, 2), 2))


def test_nnx_variables_are_named_without_value():
    graphdef, state = nnx.split(Net())
    assert list(paths.flatten(state)[0]) == ["embed/embedding", "layers/0/bias", "layers/0/kernel"]
    model = nnx.merge(graphdef, doubled(jax.tree.map(jnp.ones_like, state)))
    np.testing.assert_array_equal(model.layers[0].kernel[...], np.full((2, 3), 2))


def test_a_variable_that_holds_a_tree_names_its_parts():
    tree = {"v": nnx.Variable({"a": jnp.ones(1), "b": jnp.ones(2)})}
    assert list(paths.flatten(tree)[0]) == ["v/a", "v/b"]


@pytest.mark.parametrize(("wrap", "where"), [(lambda m: m, "the root"), (lambda m: {"net": m}, "'net'")])
def test_a_live_nnx_module_is_refused_with_the_recipe(wrap, where):
    with pytest.raises(TypeError, match=rf"live NNX module \(Net\) at {where}.*nnx\.split"):
        paths.flatten(wrap(Net()))


def test_equinox_leaves_that_are_not_arrays_are_carried():
    model = Activated([jnp.ones(2), np.ones(3)], jnp.tanh, 3)
    assert list(paths.arrays(model)) == ["weights/0", "weights/1"]
    result = doubled(model)
    assert (result.activation, result.width, result.weights[0].tolist()) == (jnp.tanh, 3, [2, 2])


def test_only_floating_arrays_are_trainable():
    leaves = [jnp.ones(1, jnp.bfloat16), np.float32(1), jnp.arange(2), jax.random.key(0), 1.0]
    assert [paths.is_trainable(leaf) for leaf in leaves] == [True, True, False, False, False]


def test_patterns_cover_the_whole_path():
    names = ["enc/w", "enc/deep/w", "w[0]", "W"]
    assert paths.match("*/w", names) == ["enc/w", "enc/deep/w"]
    assert paths.match(["W", "w[0]", "?"], names) == ["w[0]", "W"]
    with pytest.raises(ValueError, match=r"'deep/w' matches no path. The nearest paths are 'enc/deep/w'"):
        paths.match(["W", "deep/w"], names)
    with pytest.raises(TypeError, match="A pattern is a glob"):
        paths.match(3, names)
