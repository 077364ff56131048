"""What a run can be asked: `info` as plain numbers, also of a stacked state."""

import json
import pickle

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
    assert type(rows[0]["step"].item()) is type(pickle.loads(pickle.dumps(rows))[0]["step"]) is int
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
