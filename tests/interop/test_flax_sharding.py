"""Flax's own recipes for sharding, which must place fnopt's slots as they place Optax's."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnopt
from fnopt.interop import NNXOptimizer, TrainState
from tests.optim.helpers import assert_close, assert_same_bits

ROWS, WIDTH, IDS = 8192, 8, np.array([[3, 5000, 3, 9], [7, 9, 8000, 1]])
ONES = nn.initializers.ones


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind))


def is_on(array, *spec):
    return array.sharding.is_equivalent_to(NamedSharding(array.sharding.mesh, P(*spec)), array.ndim)


def linen_state(kind, tx, partitioning=nn.with_partitioning, names=("x", "y")):
    model = nn.Sequential([nn.Embed(ROWS, WIDTH, embedding_init=partitioning(ONES, names)), nn.Dense(1)])
    return kind.create(apply_fn=model.apply, params=model.init(jax.random.key(0), IDS[0])["params"], tx=tx)


def linen_run(kind, tx):
    def step(state, ids):
        grad = getattr(state, "grad", jax.grad)
        return state.apply_gradients(
            grads=grad(lambda p: (state.apply_fn({"params": p}, ids) ** 2).sum())(state.params)
        )

    def create():
        return linen_state(kind, tx).replace(apply_fn=apply_fn)

    apply_fn = linen_state(kind, tx).apply_fn
    with jax.set_mesh(mesh := make_mesh()):
        shardings = nn.get_sharding(jax.eval_shape(create), mesh)
        state = jax.jit(create, out_shardings=shardings)()
        jax.jit(lambda state: nn.unbox(state), out_shardings=shardings).lower(state)
        step = jax.jit(step, in_shardings=(shardings, None), out_shardings=shardings, donate_argnums=0)
        return step(step(state, IDS[0]), IDS[1])


@pytest.fixture(scope="module")
def dense():
    return linen_run(train_state.TrainState, optax.adam(0.1))


@pytest.mark.parametrize("sparse", [True, False])
def test_linens_recipe_shards_the_slots(dense, sparse):
    opt = fnopt.exact(fnopt.adam(0.1), lag=True)
    state = linen_run(TrainState, opt) if sparse else linen_run(train_state.TrainState, fnopt.to_optax(opt))
    table = "layers_0/embedding"
    assert is_on(dense.opt_state[0].mu["layers_0"]["embedding"].value, "x", "y")
    assert all(is_on(slot, "x", "y") for slot in state.opt_state.slots["adam"][table].values())
    assert is_on(state.opt_state.ledgers[table]["stamp"], "x") and is_on(state.opt_state.step)
    assert_close(opt.settled(state.params, state.opt_state), dense.params)


def test_logical_axes_reach_row_wise_slots_and_optax_members():
    opt = fnopt.chain(optax.trace(0.9), fnopt.rowwise_adagrad(0.1))
    shapes = jax.eval_shape(lambda: linen_state(TrainState, opt, nn.with_logical_partitioning, ("vocab", "embed")))
    shardings = nn.logical_to_mesh_sharding(
        nn.get_partition_spec(shapes), make_mesh(), [("vocab", "x"), ("embed", "y")]
    )
    found = fnopt.params.paths.flatten(shardings.opt_state)[0]
    assert [own.spec for path, own in found.items() if "embedding" in path] == [P("x", "y"), P("x")]
    assert opt.state_shardings(shapes.params, shardings.params) == shardings.opt_state
    assert type(opt.state_shardings(shapes.params, shardings.params)) is type(shapes.opt_state)


def test_boxes_leave_the_stored_state_as_it_is(tmp_path):
    import orbax.checkpoint as ocp

    opt, params = fnopt.adam(0.1), {"w": nn.Partitioned(jnp.ones((4, 2)), ("x", None))}
    _, state = opt.update(params, params, opt.init(params))
    _, plain = opt.update(nn.unbox(params), nn.unbox(params), opt.init(nn.unbox(params)))
    assert repr(state) == repr(plain)
    fnopt.save(tmp_path / "state.safetensors", {"state": plain})
    fnopt.save(tmp_path / "boxed.safetensors", {"state": state})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", plain)
        checkpointer.wait_until_finished()
        restored = [checkpointer.restore(tmp_path / "orbax", opt.init(params))]
    restored += [serialization.from_bytes(opt.init(params), serialization.to_bytes(plain))]
    restored += [fnopt.load(tmp_path / "state.safetensors", like={"state": opt.init(params)})["state"]]
    for found in [*restored, pickle.loads(pickle.dumps(state)), opt.init(params, keep=plain)]:
        assert type(found) is type(state)
        assert_same_bits(found.slots, plain.slots)
    assert_same_bits(fnopt.load(tmp_path / "boxed.safetensors", like={"state": plain})["state"], plain)


class Table(nnx.Module):
    def __init__(self, **metadata):
        self.table = nnx.Param(nnx.with_partitioning(ONES, ("x", "y"), **metadata)(None, (ROWS, WIDTH)))


def loss(model, ids):
    return (fnopt.lookup(model.table[...], ids) ** 2).sum()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_nnx_optimizer_made_in_jit_is_sharded_and_trains_as_optax_does(kind):
    @nnx.jit
    def create():
        return (model := Table()), NNXOptimizer(model, fnopt.exact(fnopt.adam(0.1), lag=True))

    step = nnx.jit(lambda model, opt, ids: opt.update(model, opt.grad(loss)(model, ids)), donate_argnums=(0, 1))
    expected, tx = jnp.ones((ROWS, WIDTH)), optax.adam(0.1)
    state = tx.init(expected)
    for ids in IDS:
        updates, state = tx.update(jax.grad(lambda w, ids=ids: (w[ids] ** 2).sum())(expected), state)
        expected = expected + updates
    with jax.set_mesh(make_mesh(kind)):
        model, optimizer = create()
        for ids in IDS:
            slots, stamp = optimizer.state.slots["adam"]["table"], optimizer.state.ledgers["table"]["stamp"]
            assert is_on(slots["mu"], "x", "y") and is_on(slots["nu"], "x", "y") and is_on(stamp, "x")
            step(model, optimizer, ids)
        assert_close(optimizer.settled(model).table[...], expected)


@pytest.mark.parametrize(
    ("metadata", "spec"),
    [
        ({}, P("x", "y")),
        ({"sharding_rules": (("x", "y"), ("y", None))}, P("y", None)),
        ({"optimizer_sharding": ("y",)}, P("y")),
    ],
)
def test_nnx_finds_the_specs_that_it_finds_for_optax(metadata, spec):
    with jax.set_mesh(mesh := make_mesh()):
        model = Table(**metadata)
        theirs = nnx.get_named_sharding(nnx.state(nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)), mesh)
    ours = nnx.get_named_sharding(nnx.state(NNXOptimizer(model, fnopt.adam(0.1))), mesh)  # It needs no mesh.
    slots = ours["opt_state"]["slots"]["adam"]["table"]
    assert slots["mu"].get_value().spec == theirs["opt_state"][0]["mu"]["table"].get_value().spec == spec


def test_every_method_of_the_nnx_optimizer_works_on_a_mesh():
    def column(model):
        assert is_on(model.table[...], "x", "y") and is_on(optimizer.state.slots["sgd"]["table"]["velocity"], "x", "y")
        return np.asarray(model.table[...])[:4, 0]

    def call(row):
        optimizer.update(model, optimizer.grad(loss)(model, np.array([row, row])))

    rule = fnopt.chain(optax.scale_by_schedule(lambda _: 1.0), fnopt.sgd(0.25, momentum=0.5), fnopt.average(0.5))
    with jax.set_mesh(make_mesh()), pytest.warns(UserWarning, match="is dense"):
        model = Table()
        optimizer = NNXOptimizer(model, fnopt.accumulate(rule, 2, max_ids={"table": 2}))
        call(1)
        optimizer.flush(model)
        assert_close((column(model), optimizer.info(loss=1.5)["loss"]), (np.array([1, 0, 1, 1]), 1.5))
        call(2)
        optimizer.flush(model, donate=True)
        assert_close(column(model), np.array([1, -0.5, 0, 1]))
        assert_close(column(optimizer.averaged(model)), np.array([1, -1 / 3, 1 / 3, 1]))
        assert optax.tree.get(optimizer.optax_state(model), "count") == 2
        optimizer.reset_rows(model, "table", [2], 7.0)
        assert optimizer.assign_rows(model, fnopt.Vocabulary(capacity=ROWS), "table", ["a"], 5.0).tolist() == [0]
        optimizer.take_rows(model, "table", [2, 1, 1, 0])
        assert_close(column(model), np.array([7, -0.5, -0.5, 5]))
        assert_close(np.asarray(optimizer.state.slots["sgd"]["table"]["velocity"])[:, 0], np.array([0, 2, 2, 0]))
        optimizer.restart(model)
        assert not np.any(optimizer.state.slots["sgd"]["table"]["velocity"])
        optimizer.check()
        call(4)
        with pytest.raises(IndexError, match="id 4 of 'table'"):
            optimizer.check()
