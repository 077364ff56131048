"""Subclasses of `dict` are containers, however they are made."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt.params import paths


class Plain(dict):
    pass


class Forwarding(dict):
    __getattr__ = dict.__getitem__


class OwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Sealed(dict):
    __slots__ = ("label",)

    def __init__(self, w, n):
        super().__init__(w=w, n=n)
        self.label = "kept"

    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Defaulting(collections.defaultdict):
    def __init__(self, **items):
        super().__init__(list, items)


KINDS = [Plain, Forwarding, OwnNamespace, Mirrored, Sealed, Defaulting]


@pytest.mark.parametrize("kind", KINDS)
def test_flatten_enters_it_and_unflatten_rebuilds_it(kind):
    leaves, structure = paths.flatten([kind(w=1, n=Plain(x=(2,)))])
    assert leaves == {"0/w": 1, "0/n/x/0": 2}
    [node] = paths.unflatten(structure, {path: 10 * leaf for path, leaf in leaves.items()})
    assert (type(node), type(node["n"]), list(node.items())) == (kind, Plain, [("w", 10), ("n", {"x": (20,)})])
    assert kind not in (Forwarding, OwnNamespace, Mirrored) or node.w == 10
    assert kind is not Sealed or node.label == "kept"
    assert kind is not Defaulting or node["new"] == []
    assert jax.tree.leaves(node)[0] is node  # JAX's own view of the class is as it was.


@pytest.mark.parametrize("kind", [Forwarding, Mirrored, Sealed])
def test_it_is_trained(kind):
    def loss(params, batch):
        return params["inner"]["w"][batch["w"]].sum() * params["inner"]["n"] * batch["n"]

    opt, batch = fnopt.sgd(1.0), kind(w=np.array([1]), n=3)
    params = {"inner": kind(w=jnp.zeros(2), n=2)}
    params, state = opt.update(params, fnopt.scale(fnopt.grad(loss)(params, batch), 0.5), opt.init(params))
    params = fnopt.train_step(loss, opt)(params, state, batch)[0]
    assert type(params["inner"]) is kind and params["inner"]["w"].tolist() == [0, -9]


def test_it_is_saved_and_packed(tmp_path):
    fnopt.save(tmp_path / "a.safetensors", {"inner": Plain(w=jnp.arange(2.0))})
    for found in (
        fnopt.load(tmp_path / "a.safetensors", like={"inner": Plain(w=jnp.zeros(2))}),
        fnopt.pack({"inner": Plain(w=jnp.arange(2.0))}).unpack(),
    ):
        assert type(found["inner"]) is Plain and found["inner"]["w"].tolist() == [0, 1]
