"""What a training step makes of objects, wide integers and arrays that appear twice."""

import collections
import dataclasses
import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt

SGD, WIDE = fnopt.sgd(1.0), 2**32 + 1


@dataclasses.dataclass
class Batch:
    ids: object
    factor: float = 1.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object
    ids = property(lambda self: self.inner.ids)


class Slotted:
    __slots__ = ("ids", "itself", "lock")
    shared = threading.Lock()

    def __init__(self, ids):
        self.ids, self.itself, self.lock = ids, self, self.shared


class Plain:
    def __init__(self, ids, factor=1.0):
        self.ids, self.factor = ids, factor

    def read(self, w):
        return w[self.ids].sum() * self.factor


class Items(dict):
    pass


def run(step, params, *calls):
    state = SGD.init(params)
    for argument in calls:
        params, state, _ = step(params, state, argument)
    return params


@pytest.mark.parametrize("make", [Batch, Slotted, Plain, lambda ids: types.SimpleNamespace(ids=ids)])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_arrays_in_an_object_are_traced(make, array):
    traces = []
    step = fnopt.train_step(lambda w, batch: traces.append(1) or w[batch.ids].sum(), SGD)

    def batches():
        yield (batch := make(array([0])))
        batch.ids = array([2])
        yield batch
        yield make(array([3]))

    params = jnp.zeros(4)
    state = SGD.init(params)
    for batch in batches():
        params, state, _ = step(params, state, batch)
    assert params.tolist() == [-1, 0, -1, -1] and len(traces) == 1


@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda x: x, lambda w, x: x.read(w)),
        (Frozen, lambda w, x: x.inner.read(w)),
        (lambda x: x.read, lambda w, read: read(w)),
        (lambda x: functools.partial(Plain.read, x), lambda w, read: read(w)),
        (lambda x: collections.UserDict(x=x), lambda w, x: x["x"].read(w)),
    ],
)
def test_a_number_changed_in_an_object_is_seen(wrap, loss):
    step, inner, w = fnopt.train_step(loss, SGD), Plain(1), jnp.zeros(2)
    argument = wrap(inner)
    for inner.factor in 1.0, 10.0, 1.0:
        w = run(step, w, argument)
    assert w.tolist() == [0, -12]


def test_an_array_in_an_object_is_static_if_its_value_is_needed():
    step, batch = fnopt.train_step(lambda w, batch: w[: int(batch.ids[0])].sum(), SGD), Batch(np.array([1]))
    w = run(step, jnp.zeros(3), batch)
    batch.ids[0] = 2
    assert run(step, w, batch).tolist() == [-2, -1, 0]


def test_a_loss_may_return_an_object():
    step = fnopt.train_step(lambda w: (w.sum(), Batch(w + 1)), SGD, has_aux=True)
    assert step(jnp.ones(2), SGD.init(jnp.ones(2)))[2][1].ids.tolist() == [2, 2]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.filterwarnings("ignore:The arrays in 'held'")
def test_an_object_among_the_parameters_is_read_and_handed_back(sharded):
    def loss(params, _):
        return (params["inner"]["w"] * params["held"].ids).sum()

    step, params = fnopt.train_step(loss, SGD), {"inner": Items(w=jnp.zeros(2), name="text")}
    params = fnopt.shard(params, jax.make_mesh((2,), ("rows",)), {}) if sharded else params
    for held in Batch(jnp.array([1.0, 2.0])), Batch(jnp.array([10.0, 20.0])):
        params = run(step, params | {"held": held}, None)
        assert params["held"] is held and not held.ids.is_deleted()
    assert params["inner"]["w"].tolist() == [-11, -22]


def test_arrays_that_cannot_be_trained_get_a_warning_with_their_path():
    params = {"w": jnp.ones(1), "net": [Plain(jnp.ones(1))], "options": Plain(None)}
    with pytest.warns(UserWarning, match="in 'net/0' are not trained, because a Plain") as caught:
        fnopt.grad(lambda params: params["w"].sum())(params)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("batch", "ids_of", "value"),
    [
        (np.array([0, WIDE]), lambda x: x, WIDE),
        (np.uint64(WIDE), lambda x: x, WIDE),
        ({"ids": np.array([-1, -WIDE])}, lambda x: x["ids"], -WIDE),
        (Batch(np.array([2**31])), lambda x: x.ids, 2**31),
    ],
)
def test_a_wide_integer_is_named(batch, ids_of, value):
    def loss(w, batch):
        return fnopt.lookup(w, ids_of(batch)).sum()

    with pytest.warns(UserWarning, match=f"Argument 2.* holds {value},"):
        fnopt.grad(loss)(jnp.zeros(3), batch)
    with pytest.warns(UserWarning, match=f"Argument 3.* holds {value},"):
        run(fnopt.train_step(loss, SGD), jnp.zeros(3), batch)


@pytest.mark.parametrize("read", [fnopt.lookup, fnopt.bag])
def test_a_checked_lookup_raises_for_a_wide_id_in_any_step(read):
    def loss(w, ids):
        return read(w, ids, check=True).sum()

    step = fnopt.train_step(loss, SGD)
    w = run(step, jnp.zeros(3), np.array([1]), np.array([-1]))
    for call in [lambda ids: run(step, w, ids), functools.partial(fnopt.grad(loss), w)] * 2:
        with pytest.raises(IndexError, match=f"id {WIDE},"):
            call(np.array([WIDE]))
    assert w.tolist() == [0, -1, 0]


@pytest.mark.parametrize("sharded", [False, True])
def test_one_array_under_two_paths_is_trained_as_two(sharded):
    step = fnopt.train_step(lambda p, x: p["query"].sum() + 2 * p["item"].sum() + x.sum(), SGD)
    for _ in range(2):  # The first call is searched, and a later one is not.
        x = jnp.zeros(2)
        x = fnopt.shard(x, jax.make_mesh((2,), ("rows",)), {"*": jax.P("rows")}) if sharded else x
        params = run(step, {"query": x, "item": x}, x)
        assert (params["query"].tolist(), params["item"].tolist()) == ([-1, -1], [-2, -2])
