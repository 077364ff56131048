"""`grad` and `value_and_grad` against JAX's own, and under JAX's other transformations."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import fnopt
from tests.sparse.models import MODELS, Tagger, normal, reversed_gradient, score
from tests.sparse.programs import random_program

TABLE, IDS = np.asarray(normal(9, 2)), np.array([1, 5, 1])


def assert_close(found, expected, tolerance=1e-5):
    chex.assert_trees_all_close(fnopt.to_dense(found), expected, rtol=tolerance, atol=tolerance)


def both_gradients(loss):
    """One program for fnopt's loss and gradient, as found and made dense, and for JAX's."""

    @jax.jit
    def both(params, ids):
        found = fnopt.value_and_grad(loss)(params, ids)
        return found[1], fnopt.to_dense(found), jax.value_and_grad(loss)(params, ids)

    return both


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_jax(seed):
    loss, params, batches, only_lookups = random_program(seed, depth=2 if seed == 5 else 1)
    both = both_gradients(loss)
    for ids in batches:
        grads, found, expected = both(params, ids)
        assert_close(found, expected, 1e-4)
    assert isinstance(grads["w"], fnopt.Rows) == only_lookups


def test_negative_ids_count_from_the_end():
    opt, table = fnopt.sgd(0.1, momentum=0.9), jnp.zeros(4)
    grads = fnopt.grad(lambda w: w[jnp.array([-1, 3])].sum())(table)
    assert grads.ids.tolist() == [3, 3]
    table, state = opt.update(table, grads, opt.init(table))
    np.testing.assert_allclose(table, [0, 0, 0, -0.2])
    assert opt.info(state)["rows_updated"] == 1


def test_ids_out_of_range_mean_what_they_mean_to_jax():
    def loss(w, ids):
        modes = ["clip", "fill", "promise_in_bounds"]
        reads = [w[ids], w[ids[0]], w[ids[1]], jax.vmap(lambda i: w[i])(ids)]
        reads += [(2 * w).at[ids].get(mode=mode, fill_value=0.5) for mode in modes]
        return sum(jnp.sin(rows * (1 + i)).sum() for i, rows in enumerate(reads))

    _, found, expected = both_gradients(loss)(TABLE[:3], np.array([4, -5, 3, 1]))
    assert_close(found, expected)


def test_a_tied_output_layer_is_dense_and_an_unused_leaf_is_zero():
    embed = nn.Embed(9, 2)

    def loss(params, ids):
        return score(embed.apply({"params": params["embed"]}, ids, method=lambda m, ids: m.attend(m(ids))))

    grads, _, (_, expected) = both_gradients(loss)({"embed": {"embedding": TABLE}, "unused": TABLE}, IDS)
    chex.assert_trees_all_close(grads, expected, atol=1e-6)
    assert not grads["unused"].any()


@pytest.mark.parametrize("rows", [1, 3, 1000])
def test_the_kind_of_gradient_does_not_depend_on_sizes(rows):
    table, ids = jax.ShapeDtypeStruct((rows, 3), jnp.float32), jax.ShapeDtypeStruct((3,), jnp.int32)
    assert isinstance(jax.eval_shape(fnopt.grad(lambda w, ids: score(w[ids])), table, ids), fnopt.Rows)


def test_leaves_that_are_not_floating_arrays_get_none():
    params = {"w": TABLE, "map": np.arange(9), "activation": jnp.tanh, "key": jax.random.key(0)}
    grads, aux = fnopt.grad(
        lambda p, ids: (p["activation"](p["w"][p["map"][ids]]).sum(), {"note": "text", "key": p["key"]}), has_aux=True
    )(params, IDS)
    assert grads["w"].ids.tolist() == [1, 5, 1]
    assert (grads["map"], grads["activation"], grads["key"]) == (None, None, None)
    assert aux["note"] == "text" and aux["key"] == params["key"]


def test_equinox_gradients_have_the_structure_of_the_model():
    model = MODELS["equinox"]
    grads, _ = eqx.filter_eval_shape(fnopt.grad(model.loss, has_aux=True), model.init(9), np.zeros((4, 2), int))
    assert isinstance(grads.layers[0].weight, fnopt.Rows) and grads.layers[1].fn is None


def test_dense_forces_an_array_and_sparse_names_the_cause():
    def loss(p):
        return p["a"][IDS].sum() + p["b"][IDS].sum() + (p["b"] ** 2).sum()

    params = {"a": TABLE, "b": TABLE}
    assert isinstance(jax.eval_shape(fnopt.grad(loss, sparse="a"), params)["a"], fnopt.Rows)
    assert jax.eval_shape(fnopt.grad(loss, dense="a"), params)["a"] == jax.ShapeDtypeStruct((9, 2), jnp.float32)
    with pytest.raises(ValueError, match=r"matches 'b', but its gradient is dense.*test_grad.py.*\*\* 2"):
        fnopt.grad(loss, sparse="*")(params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fnopt.grad(lambda p: p["table"].sum(), dense="tabel")({"table": TABLE}), ValueError, "'table'"),
        (lambda: fnopt.grad(jnp.sum, sparse="*", dense="*")(TABLE), ValueError, "Both sparse= and dense="),
        (lambda: fnopt.grad(jnp.sum, has_aux=True)(TABLE), TypeError, "must return a pair"),
        (lambda: fnopt.grad(jnp.sin)(TABLE), TypeError, "scalar"),
        (lambda: fnopt.grad(jnp.sum)(IDS), ValueError, "no floating-point array"),
        (lambda: fnopt.grad(TABLE), TypeError, "Expected a loss function"),
        (lambda: fnopt.grad(jnp.sum, 1)(TABLE), TypeError, "argnums"),
        (lambda: fnopt.grad(lambda w, ids: w[ids].sum())(TABLE, IDS * 1.0), TypeError, "integer"),
        (lambda: fnopt.grad(lambda m: m(IDS).sum())({"m": nnx.eval_shape(lambda: Tagger(9, None))}), TypeError, "'m'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def stepped(w, ids):
    return lax.scan(lambda h, i: (jnp.sin(h + lax.cond(i > 1, lambda: (2 * w)[i], lambda: h)), None), w[ids[0]], ids)[
        0
    ][0]


def test_vmap_gives_a_batch_of_rows():
    batches = np.array([[1, 5, 1], [0, 8, 2]])
    grads = jax.vmap(fnopt.grad(stepped), (None, 0))(TABLE, batches)
    assert isinstance(grads, fnopt.Rows) and grads.shape == (2, 9, 2)
    assert_close(grads, jax.jit(jax.vmap(jax.grad(stepped), (None, 0)))(TABLE, batches))


@jax.custom_jvp
def steep_lookup(w, ids):
    return w[ids]


steep_lookup.defjvp(lambda primals, tangents: (steep_lookup(*primals), 3 * tangents[0][primals[1]]))


def test_gradients_of_gradients_keep_custom_rules():
    def loss(w):
        return jnp.sin(steep_lookup(w, IDS) * reversed_gradient((2 * w)[IDS[::-1]])).sum()

    def second(grad):
        return jax.jit(jax.grad(lambda w: jnp.sin(fnopt.to_dense(grad(loss)(w))).sum()))(TABLE)

    assert_close(second(fnopt.grad), second(jax.grad), 1e-4)


def test_x64_keeps_precision_and_ids_past_int32():
    with jax.enable_x64():
        ids = np.array([1, 2**32 + 2, -(2**32) + 3], np.int64)
        loss = lambda w, ids: jnp.sin((w / 3).at[ids].get(mode="fill", fill_value=0)).sum() + stepped(w, ids)  # noqa: E731
        grads, found, expected = both_gradients(loss)(TABLE.astype(np.float64), ids)
        assert grads.dtype == np.float64
        assert_close(found, expected, 1e-13)


@pytest.mark.parametrize("rows", [1, 4])
def test_without_jit_and_with_nan_checks(rows):
    embed, params = nn.Embed(rows, 2), {"params": {"embedding": jnp.asarray(TABLE[:rows])}}

    def loss(params):
        return score(embed.apply(params, jnp.zeros(3, int)))

    with jax.disable_jit(), jax.debug_nans():
        found = fnopt.to_dense(fnopt.grad(loss)(params))
    assert_close(found, jax.jit(jax.grad(loss))(params))


def test_a_callback_in_the_loss_runs_once():
    seen = []

    def loss(w, ids):
        def branch():
            jax.debug.callback(seen.append, ids[0])
            return (w * w[ids[0]])[ids].sum()

        return lax.cond(ids[0] > 0, branch, lambda: jnp.float32(0))

    fnopt.grad(loss)(TABLE, IDS)
    jax.effects_barrier()
    assert seen == [1]
