"""Training steps lowered for accelerators, which need none to be present."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close

NAMES = ("sgd", "adagrad", "rowwise_adagrad", "adadelta", "rmsprop", "adam", "adamw", "amsgrad", "ftrl", "lion")
RULES = {name: getattr(fnopt, name)(0.1) for name in (*NAMES, "exponentiated_gradient", "muon")}
RULES |= {"momentum": fnopt.sgd(0.1, 0.9), "optax": fnopt.from_optax(optax.adam(0.1), rowwise=True)}
RULES |= {
    "exact": fnopt.skip_nonfinite(fnopt.chain(fnopt.exact(fnopt.adamw(0.1, name="exact"), lag=True), fnopt.average()))
}


def exported(opt, params, platforms):
    step = fnopt.train_step(lambda p, ids: sum(jnp.mean(w[ids] ** 2) for w in jax.tree.leaves(p)), opt)
    arguments = (params, jax.eval_shape(opt.init, params), jax.ShapeDtypeStruct((8192,), jnp.int32))
    return jax.export.export(jax.jit(step), platforms=platforms)(*arguments)


def test_every_rule_lowers_for_tpu_and_cuda():
    params = dict.fromkeys(RULES, jax.ShapeDtypeStruct((100_000, 64), jnp.float32))
    params["adam"] = jax.ShapeDtypeStruct((50_000, 64), jnp.bfloat16)
    with pytest.warns(UserWarning, match="muon"):
        module = exported(fnopt.by_path(RULES), params, ["tpu", "cuda"])
    assert module.platforms == ("tpu", "cuda")
    assert module.mlir_module().count("stablehlo.while") == 1  # Muon's iteration.


@pytest.mark.parametrize("name", ["sgd", "adam", "exact"])
def test_a_step_exported_for_the_cpu_holds_no_kernel_and_gives_the_native_numbers(name):
    opt, rng = RULES[name], np.random.default_rng(0)
    table, ids = rng.normal(size=(3000, 24)).astype("f"), rng.integers(3000, size=(128, 4), dtype=np.int32)
    step = fnopt.train_step(lambda w, ids: jnp.sum(w[ids].sum(1) ** 2), opt, donate=False)
    leaves, structure = jax.tree.flatten(opt.init(table))
    flat = jax.jit(lambda table, leaves: step(table, structure.unflatten(leaves), ids)[0])
    module = jax.export.export(flat)(table, leaves)
    assert "@fnopt_" in flat.lower(table, leaves).as_text() and "@fnopt_" not in module.mlir_module()
    np.testing.assert_allclose(module.call(table, leaves), flat(table, leaves), atol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_accelerators_get_no_loop_and_sort_only_to_merge(name):
    opt, table = RULES[name], jax.ShapeDtypeStruct((100_000, 64), jnp.float32)
    step = fnopt.train_step(lambda w, ids: jnp.mean(w[ids].sum(1) ** 2), opt)
    arguments = (table, jax.eval_shape(opt.init, table), jax.ShapeDtypeStruct((512, 20), jnp.int32))
    text = jax.export.export(jax.jit(step), platforms=["cuda"])(*arguments).mlir_module()
    assert "stablehlo.while" not in text and "inlineable" not in text
    assert text.count("stablehlo.sort") == (name == "adam")


@pytest.mark.parametrize("name", ["sgd", "exact"])
def test_a_serialized_step_gives_the_same_numbers(name):
    packed = fnopt.pack({"layers": [jnp.ones(2), (jnp.ones(1), None)], "name": "mlp"})
    params = {"embedding": fnopt.Params({"table": jnp.ones((8192, 8))}), "dense": packed}

    def loss(p, samplers, key):
        rows = sum(p["embedding"]["table"][sampler.sample(key, 4)[0]].sum() for sampler in samplers)
        return rows * p["dense"]["layers/0"].sum()

    step = fnopt.train_step(loss, RULES[name], donate=False)
    samplers = fnopt.log_uniform_sampler(10), fnopt.unigram_sampler([1, 2, 3])
    arguments = params, RULES[name].init(params), samplers, jax.random.PRNGKey(0)
    restored = jax.export.deserialize(jax.export.export(step)(*arguments).serialize())
    assert_close(restored.call(*arguments), step(*arguments))
