"""Training steps lowered for accelerators, which need none to be present."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import fnopt

NAMES = ("sgd", "adagrad", "rowwise_adagrad", "adadelta", "rmsprop", "adam", "adamw", "amsgrad", "ftrl", "lion")
RULES = {name: getattr(fnopt, name)(0.1) for name in (*NAMES, "exponentiated_gradient", "muon")}
RULES |= {"momentum": fnopt.sgd(0.1, 0.9), "optax": fnopt.from_optax(optax.adam(0.1), rowwise=True)}
RULES |= {"exact": fnopt.skip_nonfinite(fnopt.chain(fnopt.exact(fnopt.adamw(0.1, name="exact")), fnopt.average()))}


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


@pytest.mark.parametrize("name", ["adam", "exact"])
def test_the_loop_over_chunks_is_for_the_cpu_alone(name):
    table = jax.ShapeDtypeStruct((100_000, 64), jnp.float32)
    with warnings.catch_warnings(action="error"):
        text = {p: exported(RULES[name], table, [p]).mlir_module() for p in ("cpu", "cuda")}
    assert "stablehlo.while" in text["cpu"] and "tensor<256x64xf32>" in text["cpu"]
    assert "stablehlo.while" not in text["cuda"] and "tensor<256x64xf32>" not in text["cuda"]
    assert "stablehlo.sort" in text["cuda"] and "stablehlo.sort" not in text["cpu"]


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_accelerators_get_one_gather_and_one_scatter_for_a_bag(name):
    opt, table = RULES[name], jax.ShapeDtypeStruct((100_000, 64), jnp.float32)
    step = fnopt.train_step(lambda w, ids: jnp.mean(w[ids].sum(1) ** 2), opt)
    arguments = (table, jax.eval_shape(opt.init, table), jax.ShapeDtypeStruct((512, 20), jnp.int32))
    text = {p: jax.export.export(jax.jit(step), platforms=[p])(*arguments).mlir_module() for p in ("cpu", "cuda")}
    one_position = "tensor<512x1x64xf32> loc"
    assert text["cpu"].count(one_position) >= 20 > text["cuda"].count(one_position)
    assert "stablehlo.while" not in text["cuda"] and "inlineable" not in text["cuda"]
