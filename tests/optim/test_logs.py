"""What a run can be asked: `info` as plain numbers, also of a stacked state."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fnopt


def test_info_goes_into_json_and_pandas():
    opt, w = fnopt.sgd(0.5), jnp.ones(3)
    step, state, rows = fnopt.train_step(lambda w, ids: w[ids].sum(), opt), opt.init(w), []
    for ids in [0, 1], [1, 3]:
        w, state, loss = step(w, state, np.array(ids))
        rows.append(opt.info(state, loss=loss, run="a"))
    first = {"step": 1, "sgd/lr": 0.5, "rows_updated": 2, "nonfinite": 0, "bad_ids": 0, "loss": 2.0, "run": "a"}
    assert json.loads(json.dumps(rows[0])) == first
    frame = pd.DataFrame(rows)
    assert (frame["bad_ids"].tolist(), frame["step"].dtype, frame["loss"].dtype) == ([0, 1], int, float)
    assert {type(value) for value in rows[0].values()} == {int, float, str}
    for arrays in opt.info(state, wait=False), jax.jit(opt.info)(state):
        assert all(isinstance(value, jax.Array) for value in arrays.values())


def test_a_logged_number_in_a_batch_is_traced():
    opt, w, traces = fnopt.sgd(0.5), jnp.ones(1), []
    step, state = fnopt.train_step(lambda w, t: traces.append(t) or (w * t).sum(), opt), opt.init(w)
    for _ in range(3):
        w, state, _ = step(w, state, opt.info(state)["step"])
    assert w.tolist() == [-0.5] and all(isinstance(t, jax.Array) for t in traces)


def test_a_stacked_state_is_checked_and_logged_run_by_run():
    opt, params = fnopt.adam(lambda step: 1 / (step + 1)), jnp.ones((2, 3))
    state = jax.vmap(opt.init)(params)
    opt.check(state)
    state = jax.vmap(opt.update)(params, params.at[1, 0].set(jnp.nan), state)[1]
    assert opt.info(state)["adam/lr"] == [0.5, 0.5]
    with pytest.raises(FloatingPointError, match=r"In run \[1\]"):
        opt.check(state)


def test_a_replicated_state_is_said_to_be_stacked():
    opt, tables = fnopt.exact(fnopt.adam(0.1), lag=True), jnp.ones((2, 8192, 8))
    state = jax.pmap(opt.init)(tables)
    for method in opt.settle, opt.settled, opt.restart, opt.init:
        with pytest.raises(ValueError, match="stacked"):
            method(tables, state)
    assert opt.settle(*jax.tree.map(lambda x: x[0], (tables, state)))[0].shape == (8192, 8)
    assert jax.pmap(opt.settle)(tables, state)[0].shape == tables.shape


def loss(params, ids):
    return jnp.sin(params["a"][ids] * params["w"] + params["b"][ids[::2]].sum(0)).sum()


def model(rows):
    return {"a": jnp.ones((rows, 8)), "b": jnp.ones((rows, 8)), "w": jnp.arange(8.0)}


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        (fnopt.sgd(0.1), 20),
        (fnopt.chain(fnopt.clip_by_global_norm(0.1), fnopt.exact(fnopt.adamw(0.1, weight_decay=1.0))), 20),
        (fnopt.exact(fnopt.adamw(0.1, weight_decay=1.0)), 8192),
    ],
)
def test_norms_are_those_of_the_dense_gradient_and_of_the_change(rule, rows):
    opt, params = fnopt.chain(rule, fnopt.norms()), model(rows)
    step, state = fnopt.train_step(loss, opt, donate=False), opt.init(params)
    params, state, _ = step(*step(params, state, np.array([5, 7, 7]))[:2], np.array([1, 2, 3]))
    new, state, _ = step(params, state, ids := np.array([7, 7, 4]))
    info = opt.info(state)
    for path, grad in jax.grad(loss)(jax.device_get(params), ids).items():
        counted = grad.any(-1) if len(grad) == 8192 else ...
        assert info[f"norms/{path}/grad_norm"] == pytest.approx(np.linalg.norm(grad), rel=1e-5)
        change = np.asarray(new[path] - params[path])[counted]
        assert info[f"norms/{path}/update_norm"] == pytest.approx(np.linalg.norm(change), rel=1e-4)


def test_norms_cost_no_table():
    opt, params = fnopt.chain(fnopt.adam(0.1), fnopt.norms()), model(100_000)
    report = fnopt.report(fnopt.train_step(loss, opt), params, opt.init(params), np.arange(4))
    assert not report.table_sized and report.temporary_bytes < 100_000


@pytest.mark.parametrize("as_rows", [False, True])
def test_norms_do_not_overflow_and_are_zero_for_a_skipped_step(as_rows):
    opt, w = fnopt.skip_nonfinite(fnopt.chain(fnopt.sgd(1.0), fnopt.norms())), jnp.array([0, 0, -jnp.inf])
    state, found = opt.init(w), []
    for grad in jnp.array([[3e30, 4e30, 0], [jnp.nan, 1, 0]]):
        w, state = opt.update(w, fnopt.Rows([0, 1, 2], grad, 3) if as_rows else grad, state)
        found += [opt.info(state)[f"norms/{kind}_norm"] for kind in ("grad", "update")]
    assert found == pytest.approx([5e30, 5e30, 0, 0])
