"""Under `exact`, whatever a program reads is what the dense optimizer would hold."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import fnopt
from fnopt.optim import pending

ROWS, STEPS = 8192, 12
START = {name: np.random.default_rng(i).normal(size=(ROWS, 8)).astype(np.float32) for i, name in enumerate("ab")}
START["bias"] = np.ones(8, np.float32)
IDS = np.random.default_rng(2).integers(0, 64, (STEPS + 30, 16))
OPT, TX = fnopt.exact(fnopt.adamw(0.01, weight_decay=0.1)), optax.adamw(0.01, weight_decay=0.1)


def loss_fn(params, ids):
    return jnp.square(params["a"][ids] * params["b"][ids] + params["bias"]).mean()


STEP = fnopt.train_step(loss_fn, OPT)


@jax.jit
def dense_step(params, state, ids):
    updates, state = TX.update(jax.grad(loss_fn)(params, ids), state, params)
    return optax.apply_updates(params, updates), state, None


def run(step, params, state, batches=IDS[:STEPS]):
    for ids in batches:
        params, state, _ = step(params, state, ids)
    return params, state


def trained(opt=OPT, step=STEP):
    params = jax.tree.map(jnp.array, START)
    return run(step, params, opt.init(params))


def dense():
    return trained(TX, dense_step)


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, expected)


def is_behind(table):
    return bool(getattr(table, "_backlog", None))


def captured(table):
    return jax.jit(lambda: table + 0)()


def under_another_mesh(table):
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))):
        return np.asarray(table)


def from_four_threads(table):
    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(np.array, [table] * 4)) / 4


READS = {
    "numpy": np.asarray,
    "jnp": jnp.asarray,
    "jit": jax.jit(lambda x: x),
    "grad": jax.grad(lambda x: (x**2).sum() / 2),
    "vmap": jax.vmap(lambda x: x),
    "index": lambda x: x[jnp.arange(ROWS)],
    "operators": lambda x: (np.float32(1) * x) % 100 - 100 * (x < 0),
    "method": lambda x: x.T.T.astype(jnp.float32),
    "at": lambda x: x.at[0].add(0),
    "lookup": lambda x: fnopt.lookup(x, np.arange(ROWS)),
    "device_put": jax.device_put,
    "device_get": jax.device_get,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "dlpack": np.from_dlpack,
    "closure": captured,
    "mesh": under_another_mesh,
    "threads": from_four_threads,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_gives_optax_s_values_and_training_goes_on(read):
    (params, state), (expected, dense_state) = trained(), dense()
    assert is_behind(params["a"])
    assert_close(read(params["a"]), expected["a"])
    assert is_behind(params["b"])
    assert_close(run(STEP, params, state)[0], run(dense_step, expected, dense_state)[0])


def test_a_loop_that_reads_no_table_settles_none(monkeypatch):
    monkeypatch.setattr(pending.Backlog, "_settle", lambda self: pytest.fail("A table was settled."))
    params, state = trained()
    for ids in IDS[:3]:
        state = OPT.set_lr(state, scale=1.0)
        OPT.info(state), OPT.check(state), np.asarray(params["bias"]), params["a"].shape, jax.typeof(params["a"])
        OPT.settled(params, state), fnopt.report(STEP, params, state, ids)
        params, state = OPT.update(params, OPT.value_and_grad(loss_fn)(params, state, ids)[1], state)
        params, state = OPT.reset_rows(params, state, "a", [1], 0.0)
        params, state, _ = jax.block_until_ready(STEP(params, state, ids))
    assert is_behind(params["a"]) and is_behind(params["b"])


def test_an_edit_is_not_given_the_past():
    (params, state), (expected, dense_state) = trained(), dense()
    edited = [x | {"a": x["a"].at[5000].set(1), "b": jnp.array(START["b"])} for x in (params, expected)]
    assert_close(run(STEP, edited[0], state)[0], run(dense_step, edited[1], dense_state)[0])


def test_the_parameters_of_a_checkpoint_are_current(tmp_path):
    params, state = trained()
    fnopt.save(tmp_path / "run", {"params": params, "state": state})
    assert_close(fnopt.load(tmp_path / "run", like=START, prefix="params"), dense()[0])


def test_a_loss_may_capture_or_be_given_the_table_that_it_trains():
    def losses(params):
        return lambda p, ids, given: loss_fn(p, ids) + 0 * (params["a"][ids] + given[ids]).sum()

    params, state = trained()
    new = fnopt.train_step(losses(params), OPT)(params, state, IDS[0], params["b"])[0]
    assert_close(new, dense_step(*dense(), IDS[0])[0])


def test_another_optimizer_gets_the_past_of_the_first():
    other = fnopt.exact(fnopt.adamw(0.01, eps=0.5, weight_decay=0.1))
    assert_close(other.settled(*trained()), dense()[0])


def test_a_table_that_was_read_keeps_no_slot_alive():
    params, state = trained()
    np.asarray(params["a"])
    slot = weakref.ref(pending.as_stored(jax.tree.leaves(state.slots["adamw"]["a"])[0]))
    del state
    gc.collect()
    assert slot() is None


def test_reading_at_every_step_warns():
    opt = fnopt.exact(fnopt.sgd(0.1, 0.9))
    step = fnopt.train_step(loss_fn, opt)
    params, state = trained(opt, step)
    with pytest.warns(UserWarning, match="'a' is read after nearly every step"):
        for ids in IDS:
            params, state, _ = step(params, state, ids)
            params["a"].sum()


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step.lower(START, OPT.init(START), IDS[0]).compile()])
def test_tables_leave_ones_own_jit_current(wrap):
    with pytest.warns(UserWarning, match=r"lag=True"):
        params, _ = trained(OPT, wrap(fnopt.train_step(loss_fn, OPT)))
    assert_close(params, dense()[0])


def test_with_lag_the_caller_settles():
    opt = fnopt.exact(fnopt.adamw(0.01, weight_decay=0.1), lag=True)
    params, state = trained(opt, jax.jit(fnopt.train_step(loss_fn, opt)))
    assert (params["a"][5000] == START["a"][5000]).all()
    assert_close(opt.settled(params, state), dense()[0])


def test_every_step_settles_if_jax_refuses_the_stand_in(monkeypatch):
    monkeypatch.setattr(pending, "_is_supported", lambda: False)
    params, _ = trained()
    assert type(params["a"]) is type(params["bias"])
    assert_close(params, dense()[0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table_settles_where_it_lies(kind):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    params = jax.device_put(START, {"a": by_rows, "b": by_rows, "bias": NamedSharding(mesh, PartitionSpec())})
    step = fnopt.train_step(
        lambda p, ids: jnp.square(fnopt.lookup(p["a"], ids) * fnopt.lookup(p["b"], ids) + p["bias"]).mean(), OPT
    )
    params, _ = run(step, params, OPT.init(params))
    assert_close(params, dense()[0])
    assert params["a"].sharding.is_equivalent_to(by_rows, 2)


def test_dynet_s_decay_reaches_idle_rows():
    opt = fnopt.presets.dynet("sgd", weight_decay=0.1)
    params, _ = trained(opt, fnopt.train_step(loss_fn, opt))
    assert_close(params["a"][5000], START["a"][5000] * 0.9**STEPS)


def test_an_nnx_model_is_current_even_if_the_loss_writes_rows():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Embed(ROWS, 8, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = fnopt.interop.NNXOptimizer(model, fnopt.chain(fnopt.sgd(0.1), fnopt.exact(fnopt.weight_decay(0.1))))

    def loss(model, ids, writes):
        value = model(ids).sum()
        if writes:
            model.embedding[...] = model.embedding[...].at[ids].min(2)
        return value

    for step, ids in enumerate(IDS[:10]):
        optimizer.update(model, optimizer.grad(loss)(model, ids, bool(step % 2)))
    assert_close(model(jnp.array([5000])), np.full((1, 8), 0.9**10))


def test_a_dense_gradient_costs_no_catching_up():
    params = jax.tree.map(jnp.array, START)
    program = fnopt.train_step(loss_fn, OPT, dense="*")._program.traced(params, OPT.init(params), IDS[:1], {}, False)
    assert "cond[" not in str(program.jaxpr)


@pytest.mark.parametrize("stored", [False, True], ids=["from a step", "stored with steps pending"])
def test_a_dense_step_may_follow_steps_by_rows(stored):
    params, state = trained()
    if stored:
        params, state = jax.tree.map(lambda leaf: np.array(pending.as_stored(leaf)), (params, state))
    params, state = run(fnopt.train_step(loss_fn, OPT, dense="a"), params, state)
    assert_close(run(STEP, params, state)[0], run(dense_step, *run(dense_step, *dense()))[0])


def test_a_table_that_a_shard_map_closes_over_is_current():
    start = jax.tree.map(jnp.array, START)
    params, expected = run(STEP, start, OPT.init(start))[0], run(dense_step, START, TX.init(START))[0]
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    read = jax.shard_map(lambda ids: params["a"][ids], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    np.testing.assert_allclose(jax.jit(read)(np.arange(100)), expected["a"][:100], atol=1e-5)
