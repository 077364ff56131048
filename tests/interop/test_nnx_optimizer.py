"""A standard NNX loop under `NNXOptimizer`, against the same loop under `nnx.Optimizer`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

WIDTH = 16
IDS = np.random.default_rng(0).integers(0, 50, (4, 12))


class Model(nnx.Module):
    def __init__(self, rows=4096, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(rows, WIDTH, rngs=rngs)
        self.shared = self.embed
        self.norm, self.dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))

    def __call__(self, ids, rngs):
        x = self.dropout(self.norm(self.embed(ids) + self.shared(ids + 1))) + rngs.normal((WIDTH,))
        return nnx.scan(lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


def loss_fn(model, ids, rngs):
    output = model(ids, rngs)
    return jnp.mean((output - 1) ** 2), {"output": output}


def sparse_step(model, optimizer, rngs, ids):
    (loss, _), grads = optimizer.value_and_grad(loss_fn, has_aux=True, sparse="*embedding")(model, ids, rngs=rngs)
    optimizer.update(model, grads)
    return loss


def numbers(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))


def start(**options):
    model = Model(**options)
    return (
        model,
        fnopt.interop.NNXOptimizer(model, fnopt.exact(fnopt.adamw(0.01, eps=1e-3, weight_decay=0.1), lag=True)),
        nnx.Rngs(1),
    )


@pytest.fixture(scope="module")
def dense():
    @nnx.jit
    def step(model, optimizer, rngs, ids):
        (loss, _), grads = nnx.value_and_grad(loss_fn, has_aux=True)(model, ids, rngs)
        optimizer.update(model, grads)
        return loss

    model, rngs = Model(), nnx.Rngs(1)
    optimizer = nnx.Optimizer(model, optax.adamw(0.01, eps=1e-3, weight_decay=0.1), wrt=nnx.Param)
    return np.array([step(model, optimizer, rngs, ids) for ids in IDS]), numbers(model)


def test_a_jitted_loop_that_resumes_from_orbax_matches(dense, tmp_path):
    import orbax.checkpoint as ocp

    traces, (model, optimizer, rngs) = [], start()
    step = nnx.jit(lambda *args: traces.append(None) or sparse_step(*args), donate_argnums=(0, 1))
    losses = [step(model, optimizer, rngs, ids) for ids in IDS[:2]]
    earlier = optimizer.settled(model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", nnx.state({"model": model, "optimizer": optimizer}))
        checkpointer.wait_until_finished()
        step(model, optimizer, nnx.Rngs(2), IDS[0])
        run = dict(zip(("model", "optimizer"), start(seed=5)))
        nnx.update(run, checkpointer.restore(tmp_path / "run", nnx.state(run)))
    model, optimizer = run.values()
    assert_close(numbers(optimizer.settled(model)), numbers(earlier), 0)
    losses += [step(model, optimizer, rngs, ids) for ids in IDS[2:]]
    optimizer.settle(model, donate=True)
    assert_close((np.array(losses), numbers(model)), dense)
    assert optimizer.step[...] == optimizer.info()["step"] == len(IDS) and model.shared is model.embed
    assert len(traces) <= 2  # Orbax commits the arrays that it restores.


def test_steps_in_nnx_scan_match(dense):
    model, optimizer, _ = run = start()
    losses = nnx.scan(lambda run, ids: (run, sparse_step(*run, ids)))(run, IDS)[1]
    assert_close((losses, numbers(optimizer.settled(model))), dense)


def test_without_jit_it_trains_only_wrt_and_keeps_what_the_loss_stores():
    def loss(model):
        model.seen = nnx.Intermediate(rows := model.layers[0](jnp.array([1])))
        return model.layers[1](rows).sum()

    model = nnx.Sequential(nnx.Embed(3, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    table, kernel = np.array(model.layers[0].embedding[...]), np.array(model.layers[1].kernel[...])
    optimizer = fnopt.interop.NNXOptimizer(model, fnopt.loss_scale(fnopt.sgd(1.0)), wrt=nnx.PathContains("embedding"))
    optimizer.set_lr(scale=0.5)
    optimizer.update(model, optimizer.grad(loss)(model))
    assert_close(model.seen[...], table[1:2])
    table[1] -= 0.5 * kernel[:, 0]
    assert_close((model.layers[0].embedding[...], model.layers[1].kernel[...]), (table, kernel))


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.PathContains("kernel")])
def test_a_donating_step_copies_no_table_trained_or_not(wrt):
    def step(model, optimizer, rngs, ids):
        optimizer.update(model, optimizer.grad(loss_fn, has_aux=True)(model, ids, rngs)[0])

    model = Model(rows=100_000)
    optimizer = fnopt.interop.NNXOptimizer(model, fnopt.adam(0.1), wrt=wrt)
    compiled = nnx.jit(step, donate_argnums=(0, 1)).lower(model, optimizer, nnx.Rngs(0), IDS[0]).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 100_000 * WIDTH


def test_flaxs_own_classes_point_here():
    from flax.training.train_state import TrainState

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"fnopt\.interop\.NNXOptimizer"):
        nnx.Optimizer(model, fnopt.adam(0.1), wrt=nnx.Param).update(model, nnx.state(model))
    with pytest.raises(TypeError, match=r"fnopt\.interop\.TrainState"):
        TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=fnopt.adam(0.1)).apply_gradients(grads={"w": 1})
    with pytest.raises(TypeError, match="Pass the module itself"):
        fnopt.interop.NNXOptimizer(nnx.state(model), fnopt.adam(0.1))


def test_no_method_or_argument_of_the_optimizer_is_missing():
    def arguments(kind):
        methods = {name: x for name, x in vars(kind).items() if inspect.isfunction(x) and name[0] != "_"}
        return {name: [*inspect.signature(x).parameters] for name, x in methods.items()}

    offered, expected = arguments(fnopt.interop.NNXOptimizer), arguments(fnopt.Optimizer)
    del expected["init"], expected["state_shardings"]  # These are the constructor and `nnx.get_named_sharding`.
    for name, own in expected.items():
        assert offered[name] == ["model" if x == "params" else x for x in own if x != "state"]


def test_it_takes_over_from_flaxs_optimizer():
    def loss(model):
        return (model(jnp.array([1, 2])) ** 2).sum()

    model = nnx.Embed(4, 2, rngs=nnx.Rngs(0))
    theirs = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    for _ in range(2):
        theirs.update(model, nnx.grad(loss)(model))
    ours = fnopt.interop.NNXOptimizer(copy := nnx.clone(model), fnopt.exact(fnopt.adam(0.1)), keep=theirs)
    ours = fnopt.interop.NNXOptimizer(copy, ours.opt, keep=ours)
    theirs.update(model, nnx.grad(loss)(model))
    ours.update(copy, ours.grad(loss)(copy))
    assert_close((numbers(copy), ours.step[...]), (numbers(model), 3))
