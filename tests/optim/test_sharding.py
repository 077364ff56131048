"""Sharded training on 8 virtual devices, against the same training on one."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnopt

ROWS, WIDTH, BATCH = 8192, 8, 64
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
LAYOUTS = {  # The mesh's shape, then the specs of the table and the batch.
    "replicated": ((8, 1), P(), P("x")),
    "rows": ((8, 1), P("x"), P("x")),
    "columns": ((1, 8), P(None, "y"), P()),
    "grid": ((4, 2), P("x", "y"), P("x")),
}
OPTIMIZERS = {
    "lazy": lambda: fnopt.chain(
        fnopt.clip_by_global_norm(0.05),
        fnopt.by_path({"table": fnopt.rowwise_adagrad(0.1), "*": optax.adam(0.01)}),
        fnopt.average(0.9, lag=True),
    ),
    "exact": lambda: fnopt.skip_nonfinite(
        fnopt.chain(
            fnopt.clip_by_global_norm(0.05), fnopt.exact(fnopt.adamw(0.01, weight_decay=0.1), lag=True), fnopt.average()
        )
    ),
    "sgd": lambda: fnopt.sgd(0.1),
}
CASES = [
    ("replicated", AUTO, "exact"),
    ("rows", AUTO, "lazy"),
    ("rows", AUTO, "sgd"),
    ("rows", EXPLICIT, "exact"),
    ("columns", EXPLICIT, "lazy"),
    ("grid", AUTO, "lazy"),
    ("grid", EXPLICIT, "sgd"),
]


def loss(params, ids):
    return jnp.mean((jnp.sum(fnopt.lookup(params["table"], ids) * params["head"][None], axis=1) - 1) ** 2)


def start():
    rng = np.random.default_rng(0)
    return {"table": jnp.asarray(rng.normal(size=(ROWS, WIDTH)), "float32"), "head": jnp.linspace(0.1, 0.5, WIDTH)}


def batches():
    """Spread ids, then hot ones that all land on the first shard, with padding; then the first ones again."""
    rng = np.random.default_rng(1)
    spread, hot = rng.integers(0, ROWS, BATCH), rng.integers(-1, 5, BATCH)
    return [ids.astype(np.int32) for ids in (spread, hot, hot[::-1], spread)]


def make_mesh(shape, kind):
    return jax.make_mesh(shape, ("x", "y"), axis_types=(kind, kind))


@functools.cache
def on_one_device(name):
    opt, params = OPTIMIZERS[name](), start()
    step, state = fnopt.train_step(loss, opt), opt.init(params)
    for ids in batches():
        params, state, _ = step(params, state, ids)
    return results(opt, params, state)


def results(opt, params, state):
    return opt.settle(params, state)[0], opt.averaged(params, state) if "average" in state.stages else {}


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), found, expected)


def shardings(tree):
    return [leaf.sharding for leaf in jax.tree.leaves(tree)]


def traffic(compiled):
    """The number of elements in each collective's result."""
    found = re.findall(
        r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)", compiled.as_text()
    )
    shapes = [shape for types in found for shape in re.findall(r"\[([\d,]*)\]", types)]
    return [int(np.prod([int(n) for n in shape.split(",") if n])) for shape in shapes]


@pytest.mark.parametrize(("layout", "kind", "name"), CASES)
def test_training_equals_one_device_and_stays_in_place(layout, kind, name):
    shape, table, batch = LAYOUTS[layout]
    mesh, opt, traces = make_mesh(shape, kind), OPTIMIZERS[name](), []
    params = fnopt.shard(start(), mesh, {"table": table})
    state = opt.init(params)
    for slots in (own["table"] for own in state.slots.values() if "table" in own):
        for slot in (slot for key, slot in slots.items() if key != "scalars"):
            assert (
                slot.sharding.shard_shape(slot.shape)
                == params["table"].sharding.shard_shape((ROWS, WIDTH))[: slot.ndim]
            )

    def counted(params, ids):
        traces.append(1)
        return loss(params, ids)

    step, before = fnopt.train_step(counted, opt), shardings((params, state))
    with jax.set_mesh(mesh):
        for ids in batches():
            params, state, _ = step(params, state, jax.device_put(ids, batch))
            assert shardings((params, state)) == before
        found = results(opt, params, state)
    assert len(traces) == 1
    assert_close(found, on_one_device(name))
    assert all(tree["table"].sharding.is_equivalent_to(params["table"].sharding, 2) for tree in found if tree)


@pytest.mark.parametrize(("layout", "kind", "name"), [("replicated", AUTO, "lazy"), *CASES[3:6]])
def test_no_collective_or_temporary_grows_with_the_table(layout, kind, name):
    shape, table, batch = LAYOUTS[layout]
    mesh, opt = make_mesh(shape, kind), OPTIMIZERS[name]()

    def compiled(rows):
        def described(shape, dtype, spec):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

        params = {"table": described((rows, WIDTH), "float32", table), "head": described((WIDTH,), "float32", P())}
        with jax.set_mesh(mesh):
            return (
                fnopt.train_step(loss, opt)
                .lower(params, opt.init(params), described((4096,), "int32", batch))
                .compile()
            )

    small, large = compiled(100_000), compiled(1_000_000)
    # Under `exact`, the ring and the rows refreshed each step grow with the square root of the table.
    slack, ring = (1.15, 2**18) if name == "exact" else (1, 0)
    assert sum(traffic(large)) <= slack * sum(traffic(small))
    assert max(traffic(large)) < 100_000
    assert large.memory_analysis().temp_size_in_bytes <= slack * small.memory_analysis().temp_size_in_bytes + ring


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_gradient_and_update_by_hand_without_a_current_mesh(kind):
    mesh, opt = make_mesh((8, 1), kind), OPTIMIZERS["exact"]()
    params = fnopt.shard(start(), mesh, {"table": P("x")})
    state, value_and_grad = opt.init(params), opt.value_and_grad(loss, sparse="table")
    before = shardings((params, state))
    for ids in batches():
        _, grads = value_and_grad(params, state, jax.device_put(ids, NamedSharding(mesh, P("x"))))
        params, state = opt.update(params, grads, opt.set_lr(state))
    assert shardings((params, state)) == before
    assert_close(results(opt, params, state), on_one_device("exact"))
    assert shardings(opt.restart(params, state)) == before


@pytest.mark.parametrize(("check_vma", "name"), [(True, "lazy"), (False, "exact"), (True, "exact")])
def test_a_shard_map_step_with_pmean(check_vma, name):
    mesh, opt = make_mesh((8, 1), AUTO), OPTIMIZERS[name]()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P(), check_vma=check_vma)
    def step(params, state, ids):
        # With check_vma, JAX sums the gradient of a replicated value itself, unless it is marked as varying.
        mine = jax.lax.pcast(params, "x", to="varying") if check_vma else params
        _, grads = opt.value_and_grad(loss, sparse="table")(mine, state, ids)
        return opt.update(params, fnopt.pmean(grads, "x"), state)

    params = fnopt.shard(start(), mesh, {"table": P()})
    state = opt.init(params)
    assert max(traffic(step.lower(params, state, batches()[0]).compile())) < ROWS
    for ids in batches():
        params, state = step(params, state, ids)
    assert_close(results(opt, params, state), on_one_device(name))


def test_the_sum_that_shard_map_inserts_stays_sparse():
    def mean_loss(params, ids):
        return jax.lax.pmean(loss(params, ids), "x")

    grad = jax.shard_map(
        fnopt.grad(mean_loss, sparse="table"), mesh=make_mesh((8, 1), AUTO), in_specs=(P(), P("x")), out_specs=P()
    )
    ids = batches()[1]
    assert_close(fnopt.to_dense(jax.jit(grad)(start(), ids)), jax.grad(loss)(start(), ids))


def test_a_sum_inside_a_cond_on_which_devices_disagree_is_refused():
    def branching(table, ids):
        return jax.lax.pmean(jax.lax.cond(ids[0] > 3, lambda: table[ids].sum(), lambda: -table[ids + 1].sum()), "x")

    grad = jax.shard_map(fnopt.grad(branching), mesh=make_mesh((8, 1), AUTO), in_specs=(P(), P("x")), out_specs=P())
    with pytest.raises(ValueError, match=r"condition differs.*pcast"):
        jax.jit(grad).trace(jnp.ones(100), jnp.arange(8))


def test_clipping_comes_after_merging_replicas():
    opt = fnopt.chain(fnopt.clip_by_global_norm(0.5), fnopt.sgd(1.0))

    @jax.jit
    @jax.shard_map(mesh=make_mesh((2, 1), AUTO), in_specs=(P(), P("x")), out_specs=P())
    def step(table, values):
        return opt.update(table, fnopt.pmean(fnopt.Rows([1], values, 8), "x"), opt.init(table))[0]

    assert step(jnp.zeros(8), jnp.array([3.0, -1.0])).tolist() == [0, -0.5, 0, 0, 0, 0, 0, 0]


def test_constraints_and_flax_annotations_keep_a_gradient_sparse():
    mesh = make_mesh((8, 1), AUTO)
    model = nn.Embed(ROWS, WIDTH, embedding_init=nn.with_partitioning(nn.initializers.normal(), ("x", None)))

    def constrained(variables, ids):
        variables = jax.lax.with_sharding_constraint(variables, P("x"))
        return jnp.sum(model.apply(variables, ids) ** 2)

    with jax.set_mesh(mesh):
        ids = jnp.asarray(batches()[0])
        variables = jax.jit(model.init)(jax.random.key(0), ids)
        grads = fnopt.grad(constrained, sparse="params/embedding")(variables, ids)
        assert_close(fnopt.to_dense(grads), jax.jit(jax.grad(constrained))(variables, ids))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_microbatches_on_a_sharded_table(kind):
    mesh, opt = make_mesh((8, 1), kind), OPTIMIZERS["sgd"]()
    params = fnopt.shard(start(), mesh, {"table": P("x")})
    step, state = fnopt.train_step(loss, opt, microbatches=2, sparse="table"), opt.init(params)
    with jax.set_mesh(mesh):
        for ids in batches():
            params, state, _ = step(params, state, jax.device_put(ids, P("x")))
    assert_close(params, on_one_device("sgd")[0])


def test_orbax_restores_an_unsettled_run_onto_another_mesh(tmp_path):
    opt = OPTIMIZERS["exact"]()
    step = fnopt.train_step(loss, opt)
    params = fnopt.shard(start(), make_mesh((8, 1), AUTO), {"table": P("x")})
    state = opt.init(params)
    for ids in batches()[:2]:
        params, state, _ = step(params, state, ids)
    blank = fnopt.shard(start(), make_mesh((2, 2), AUTO), {"table": P("x", "y")})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {"params": params, "state": state})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", {"params": blank, "state": opt.init(blank)})
    params, state = restored["params"], restored["state"]
    for ids in batches()[2:]:
        params, state, _ = step(params, state, ids)
    assert params["table"].sharding == blank["table"].sharding
    assert_close(results(opt, params, state), on_one_device("exact"))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_state_follows_a_sharded_table_that_grew(kind):
    mesh, opt = make_mesh((8, 1), kind), fnopt.adagrad(0.1)
    table = fnopt.shard(jnp.zeros((16, 2)), mesh, {"*": P("x")})
    _, state = opt.update(table, fnopt.Rows([9], jnp.ones((1, 2)), 16), opt.init(table))
    grown = fnopt.shard(jnp.zeros((32, 2)), mesh, {"*": P("x")})
    total = opt.init(grown, keep=state).slots["adagrad"][""]["total"]
    assert total.sharding == grown.sharding
    np.testing.assert_allclose(np.asarray(total)[:, 0], 0.1 + (np.arange(32) == 9), rtol=1e-6)
