"""`take_rows`, against Optax with its state indexed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnopt

from .helpers import assert_close, assert_same_bits


def loss(params, ids):
    return jnp.sin(params["table"][ids] + params["bias"]).sum()


def model(rows, width=8):
    return {"table": jax.random.normal(jax.random.key(0), (rows, width)), "bias": jnp.zeros(width)}


def adamw():
    return fnopt.adamw(0.01, weight_decay=0.5)


TX = optax.chain(optax.adamw(0.01, weight_decay=0.5))
MULTI = optax.MultiSteps(TX, 2).gradient_transformation()
CASES = {  # The optimizer, Optax's, and the rows before and after.
    "ledger": (lambda: fnopt.exact(adamw()), TX, 8192, 20_000),
    "lagging": (lambda: fnopt.exact(adamw(), lag=True), TX, 8192, 8192),
    "ledger is lost": (lambda: fnopt.exact(adamw()), TX, 8192, 30),
    "ledger is gained": (lambda: fnopt.exact(adamw()), TX, 30, 8192),
    "optax": (lambda: fnopt.from_optax(TX), TX, 30, 40),
    "collected rows": (lambda: fnopt.accumulate(fnopt.exact(adamw()), 2, {"table": 12}), MULTI, 30, 40),
    "collected rows to a sum": (lambda: fnopt.accumulate(fnopt.exact(adamw()), 2, {"table": 12}), MULTI, 30, 20),
    "collected sum to rows": (lambda: fnopt.accumulate(fnopt.exact(adamw()), 2, {"table": 12}), MULTI, 20, 30),
    "collected sum": (lambda: fnopt.accumulate(fnopt.exact(adamw()), 2), MULTI, 20, 30),
}


@pytest.mark.filterwarnings("ignore:Each step on")
@pytest.mark.parametrize("name", CASES)
def test_the_run_goes_on_as_optaxs(name):
    make, tx, before, after = CASES[name]
    opt, params, expected = make(), model(before), model(before)
    step, state, reference = fnopt.train_step(loss, opt), opt.init(params), tx.init(expected)
    taken = np.concatenate([[3, 3, 0, 7, 1], np.arange(after - 5) % (before - 10) + 10])

    @jax.jit
    def dense_step(params, state, ids):
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    for i, ids in enumerate(np.random.default_rng(0).integers(0, 10, (10, 4))):
        if i == 5:
            params, state = opt.take_rows(params, state, "table", taken)
            expected, reference = jax.tree.map(lambda x: x[taken] if x.ndim == 2 else x, (expected, reference))
        params, state, _ = step(params, state, ids)
        expected, reference = dense_step(expected, reference, ids)
    assert_close(opt.settled(params, state), expected)


@pytest.mark.parametrize(
    "inner", [fnopt.rowwise_adagrad(0.1), fnopt.from_optax(optax.adam(0.1), rowwise=True)], ids=["fnopt", "optax"]
)
def test_a_permutation_under_jit_permutes_the_run_and_its_average(inner):
    opt, order = fnopt.chain(inner, fnopt.average(0.9)), np.random.default_rng(0).permutation(12)
    step, params = fnopt.train_step(loss, opt, donate=False), model(12)
    state = opt.init(params)
    for ids in [1, 2], [2, 3], [4, 4]:
        params, state, _ = step(params, state, np.array(ids))
    moved = jax.jit(lambda *args: opt.take_rows(*args[:2], "table", args[2]))(params, state, order)
    expected = opt.averaged(*step(params, state, np.array([1, 5]))[:2])
    found = opt.averaged(*step(*moved, np.argsort(order)[[1, 5]])[:2])
    assert_close(found, expected | {"table": expected["table"][order]})


def test_a_mask_prunes_frozen_and_integer_tables_too():
    params = {"a": jnp.arange(4.0), "b": jnp.arange(4.0), "c": jnp.arange(4)}
    opt = fnopt.freeze(fnopt.freeze(fnopt.adam(0.1), "b"), "a", rows=slice(1))
    params, state = opt.take_rows(params, opt.init(params), "*", jnp.array([True, False, True, False]))
    assert [x.tolist() for x in params.values()] == [[0, 2]] * 3
    assert_same_bits(state.slots, opt.init(params).slots)


def test_rows_on_another_axis_of_an_optax_state_follow():
    tx, params = optax.lbfgs(0.1, memory_size=3, linesearch=None), {"w": jnp.arange(6.0).reshape(3, 2)}
    opt, state = fnopt.from_optax(tx), fnopt.from_optax(tx).init(params)
    for _ in range(2):
        params, state = opt.update(params, params, state)
    old, new = state.stages["optax"]["optax"], opt.take_rows(params, state, "w", [2, 0])[1].stages["optax"]["optax"]
    assert_same_bits(new["0/diff_params_memory/w"], old["0/diff_params_memory/w"][:, [2, 0]])
    assert_same_bits(new["0/weights_memory"], old["0/weights_memory"])


@pytest.mark.parametrize(
    ("opt", "ids", "message"),
    [
        (adamw(), [0, 10], "id 10, but 'table' has the rows 0 to 9"),
        (adamw(), [-1], "id -1"),
        (adamw(), np.array([2**32 + 1]), "id 4,294,967,297"),
        (adamw(), [[0]], "vector"),
        (adamw(), [0.0], "integer ids"),
        (adamw(), [True], "mask of 1 rows"),
        (fnopt.freeze(adamw(), "table", rows=slice(2)), [2, 1, 0], "frozen places"),
        (fnopt.freeze(adamw(), "table", rows=np.arange(10) < 2), [0, 1], r"mask\[ids\]"),
        (fnopt.by_path({lambda _, x: x.shape[0] > 9: adamw(), "*": fnopt.sgd(0.1)}), [0], "predicate"),
        (fnopt.from_optax(optax.adafactor(0.1, min_dim_size_to_factor=2)), np.arange(8), "row by row"),
    ],
)
def test_what_cannot_follow_is_refused(opt, ids, message):
    params = model(10)
    with pytest.raises((ValueError, TypeError), match=message):
        opt.take_rows(params, opt.init(params), "table", ids)


def test_a_mask_of_frozen_rows_follows_as_the_message_says():
    mask, ids, base, params = np.arange(8192) < 2, np.arange(8192)[::-1], fnopt.exact(adamw()), model(8192)
    old, new = (fnopt.freeze(base, "table", rows=rows) for rows in (mask, mask[ids]))
    params, state, _ = fnopt.train_step(loss, old)(params, old.init(params), np.array([1, 2]))
    params, state = base.take_rows(params, base.init(params, keep=state), "table", ids)
    state = new.init(params, keep=state)
    assert state.slots["adamw"]["table"]["mu"][-3].all()
    params, state, _ = fnopt.train_step(loss, new)(params, state, np.array([8191]))
    assert_same_bits(params["table"][-2:], model(8192)["table"][1::-1])


def test_copies_that_outgrow_max_ids_need_a_flush():
    opt, params = fnopt.accumulate(fnopt.sgd(1.0), 2, {"w": 1}), {"w": jnp.zeros(3)}
    params, state = opt.update(params, {"w": fnopt.Rows([1], [1.0], 3)}, opt.init(params))
    with pytest.raises(ValueError, match="flush"):
        opt.take_rows(params, state, "w", [1, 1, 0])
    assert opt.take_rows(*opt.flush(params, state), "w", [1, 1, 0])[0]["w"].tolist() == [-1, -1, 0]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arrays_stay_sharded(kind):
    mesh, opt = jax.make_mesh((4,), ("x",), (kind,)), fnopt.exact(adamw())
    shardings = {"table": NamedSharding(mesh, P("x")), "bias": NamedSharding(mesh, P())}
    params, ids = jax.device_put(model(8192), shardings), np.arange(8196)[::-1] % 8192
    state = opt.init(params)
    with pytest.raises(ValueError, match="3 rows do not divide"):
        opt.take_rows(params, state, "table", [0, 1, 2])
    params, state = opt.take_rows(params, state, "table", ids)
    assert_same_bits(params["table"], model(8192)["table"][ids])
    assert params["table"].sharding == shardings["table"]
    for array, fresh in zip(jax.tree.leaves(state), jax.tree.leaves(opt.init(params)), strict=True):
        assert array.sharding.is_equivalent_to(fresh.sharding, array.ndim)
