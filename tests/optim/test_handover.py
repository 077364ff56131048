"""A state that meets another optimizer, or edited parameters, is carried over rightly or refused."""

import contextlib
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt import Rows
from tests.optim import released
from tests.optim.helpers import assert_close, assert_same_bits

ROWS = 2**16  # The fewest for a vector to have a ledger.


def calls(opt, params, state, grads):
    for grad in grads:
        params, state = opt.update(params, grad, state)
    return params, state


def row(id, rows, value=1.0):
    return Rows([id], [value], rows)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(("before", "after", "made"), [(4, 2, 3), (2, 4, 1)])
def test_another_every_still_steps_on_the_mean(before, after, made, keep):
    old, new = (fnopt.accumulate(fnopt.sgd(0.1), every) for every in (before, after))
    w, state = calls(old, 0 * jnp.ones(1), old.init(jnp.ones(1)), [jnp.full(1, 1.0 + i) for i in range(made)])
    state = new.init(w, keep=state) if keep else state
    w, state = calls(new, w, state, [jnp.full(1, 1.0 + i) for i in range(made, 4)])
    assert_close((w, state.step), (-0.25, 1))
    assert_close(calls(new, w, state, [jnp.ones(1)] * after)[0], -0.35)


@pytest.mark.parametrize("max_ids", [None, {"*": 1}])
def test_collected_gradients_go_with_a_grown_table(max_ids):
    opt, w = fnopt.accumulate(fnopt.sgd(1.0), 2, max_ids), jnp.zeros(3)
    w, state = opt.update(w, row(0, 3), opt.init(w))
    with pytest.raises(ValueError, match=r"holds gradients.*right after a step"):
        fnopt.sgd(1.0).init(w, keep=state)
    w = jnp.pad(w, (0, 1))
    assert opt.update(w, row(3, 4), opt.init(w, keep=state))[0].tolist() == [-0.5, 0, 0, -0.5]


def test_a_stack_that_gains_rows_keeps_its_slots_and_average():
    opt, w = fnopt.chain(fnopt.sgd(1.0, 0.5), fnopt.average()), jnp.zeros((2, 3, 4))
    w, state = opt.update(w, jnp.ones_like(w), opt.init(w))
    w = jnp.pad(w, ((0, 0), (0, 1), (0, 0)), constant_values=7)
    w, state = opt.update(w, jnp.zeros_like(w), opt.init(w, keep=state))
    assert_close((w[1, :, 0], opt.averaged(w, state)[1, :, 0]), (np.r_[[-1.5] * 3, 7], np.r_[[-1.25] * 3, 7]))


@pytest.mark.parametrize(("before", "after"), [(None, slice(2)), (slice(1), slice(2)), (slice(1), None)])
def test_other_frozen_rows_are_refused_even_under_jit_and_the_cure_works(before, after):
    momentum = fnopt.exact(fnopt.sgd(1.0, 0.5), lag=True)
    old, new = (fnopt.freeze(momentum, "*", rows=rows) if rows else momentum for rows in (before, after))
    w = jnp.zeros(ROWS)
    w, state = old.settle(*old.update(w, row(1, ROWS), old.init(w)))
    with pytest.raises(ValueError, match=r"other frozen rows.*keep=state"):
        jax.jit(new.update)(w, row(5, ROWS), state)
    assert new.settled(*new.update(w, row(5, ROWS), new.init(w, keep=state)))[1] == (-1 if after else -1.5)


def test_an_average_is_not_weighed_anew():
    old, new, renamed = (
        fnopt.chain(fnopt.sgd(1.0), x) for x in (fnopt.average(0.5), fnopt.average(), fnopt.average(name="mean"))
    )
    w, state = old.update(jnp.zeros(2), row(0, 2), old.init(jnp.zeros(2)))
    with pytest.raises(ValueError, match=r"'average/decay' was 0\.5, not None"):
        jax.jit(new.averaged)(w, state)
    with pytest.raises(ValueError, match=r"decay=0.5.*another name="):
        new.init(w, keep=state)
    assert renamed.averaged(*renamed.update(w, row(0, 2), renamed.init(w, keep=state))).tolist() == [-2, 0]


@pytest.mark.parametrize(
    "make", [fnopt.sgd, lambda lr: fnopt.sgd(optax.linear_schedule(lr, 0, 9)), lambda lr: fnopt.chain(optax.sgd(lr))]
)
def test_a_step_refuses_the_new_state_of_another_optimizer(make):
    step, w = fnopt.train_step(lambda w: w.sum(), make(0.1)), jnp.zeros(1)
    w, stepped, _ = step(w, make(0.1).init(w))
    with pytest.raises(ValueError, match=r"other hyperparameters.*train_step again"):
        step(w, make(0.001).init(w))
    assert_close(w, -0.1)
    assert fnopt.train_step(lambda w: w.sum(), make(0.0))(w, stepped)[0] == np.float32(-0.1)  # A run may change rate.


def test_a_step_that_has_run_still_notices_other_hyperparameters():
    old, new = (fnopt.exact(fnopt.sgd(0.1, momentum), lag=True) for momentum in (0.9, 0.5))
    first, second = (fnopt.train_step(lambda w, ids: w[ids].sum(), opt) for opt in (old, new))
    second(jnp.zeros(ROWS), new.init(jnp.zeros(ROWS)), np.array([0]))
    w, state, _ = first(jnp.zeros(ROWS), old.init(jnp.zeros(ROWS)), np.array([0]))
    with pytest.raises(ValueError, match="idle steps pending"):
        second(w, state, np.array([0]))
    assert_close(old.settled(w, state)[0], -0.1)


def test_a_loop_reads_no_array_of_its_own_state(monkeypatch):
    opt, w = fnopt.chain(fnopt.exact(fnopt.adam(0.1), lag=True), fnopt.average()), jnp.zeros(ROWS)
    step = fnopt.train_step(lambda w, ids: w[ids].sum(), opt)
    w, state, _ = step(w, opt.init(w), np.array([0]))
    monkeypatch.setattr("fnopt.optim.handover.on_host", None)
    w, state = opt.reset_rows(w, opt.set_lr(state, scale=0.5), "*", [1], 0.0)
    assert step(w, state, np.array([0]))[1].step == 2


@pytest.mark.parametrize("exact", [False, True])
def test_a_late_table_steps_as_in_a_new_run_also_after_loading(exact, tmp_path):
    opt, grads = (
        fnopt.exact(fnopt.adam(0.1), lag=True) if exact else fnopt.adam(0.1),
        [row(i, ROWS, i + 1.0) for i in (0, 1, 0)],
    )
    params = {"a": jnp.zeros(ROWS)}
    params, state = calls(opt, params, opt.init(params), [{"a": grad} for grad in grads])
    params["b"] = jnp.zeros(ROWS)
    fnopt.save(tmp_path / "state.safetensors", opt.init(params, keep=state))
    state = opt.init(params, keep=fnopt.load(tmp_path / "state.safetensors", like=opt.init(params)))
    params, state = calls(opt, params, state, [{"a": grad, "b": grad} for grad in grads])
    alone = opt.settled(*calls(opt, jnp.zeros(ROWS), opt.init(jnp.zeros(ROWS)), grads))
    assert_close(opt.settled(params, state)["b"], alone)
    params, state = opt.restart(params, state)
    after = opt.settled(*opt.update(params, dict.fromkeys("ab", row(9, ROWS)), state))
    assert_close((after["a"][9], after["b"][9]), (-0.1, -0.1))


@pytest.mark.parametrize("rows", [4, ROWS])
@pytest.mark.parametrize("how", ["step", "keep", "load", "donate", "replace", "jit", "lag"])
def test_an_edit_leaves_the_past_of_an_average(how, rows, tmp_path):
    opt, w = fnopt.chain(fnopt.sgd(1.0), fnopt.average(lag=how == "lag")), jnp.zeros(rows)
    update, state = jax.jit(opt.update) if how in ("jit", "lag") else opt.update, opt.init(w)
    with pytest.warns(match="average.*lag=True") if (how, rows) == ("jit", ROWS) else contextlib.nullcontext():
        for _ in range(9):
            w, state = update(w, row(0, rows), state)
    w, state = opt.settle(w, state) if how == "lag" else (w, state)
    if how == "load":
        fnopt.save(tmp_path / "run.safetensors", (w, state))
        w, state = fnopt.load(tmp_path / "run.safetensors", like=(w, state))
    w = jnp.zeros(rows).at[0].set(-9) if how == "replace" else w
    w = jax.jit(lambda w: w.at[3].set(10), donate_argnums=(0,) * (how == "donate"))(w)
    state = opt.init(w, keep=state) if how == "keep" else state
    assert_close(opt.averaged(w, state)[3], 0)
    assert_close(opt.averaged(*update(w, row(0, rows), state))[:4], np.array([-5.5, 0, 0, 1]))


def test_a_stale_step_inside_jit_shows():
    old, new, w = fnopt.sgd(0.1), fnopt.sgd(0.001), jnp.zeros(2)
    step = jax.jit(fnopt.train_step(jnp.sum, old))
    w, state, _ = step(*step(w, new.init(w))[:2])
    assert np.isnan(new.info(state)["sgd/lr"]) and old.info(state)["sgd/lr"] == pytest.approx(0.1)
    old.check(state)
    with pytest.raises(ValueError, match="define and jit the step again"):
        new.check(state)
    new.check(jax.jit(fnopt.train_step(jnp.sum, new))(w, state)[1])


def restored_by_fnopt(folder, like):
    return fnopt.load(folder / "run.safetensors", like=like)


def restored_by_flax(folder, like):
    return pytest.importorskip("flax.serialization").from_bytes(like, (folder / "run.msgpack").read_bytes())


def restored_by_orbax(folder, like):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        run = checkpointer.restore(folder / "orbax")
    return run | {"state": released.optimizer().init(run["params"], keep=run["state"])}


def restored_into_nnx(folder, like):
    nnx, run = pytest.importorskip("flax.nnx"), released.in_nnx(like["params"])
    nnx.update(run, fnopt.load(folder / "nnx.safetensors", like=nnx.state(run)))
    return {"params": nnx.to_pure_dict(nnx.state(run["model"])), "state": run["optimizer"].state}


def restored_into_nnx_by_orbax(folder, like):
    pytest.importorskip("flax.nnx")
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        run = checkpointer.restore(folder / "nnx")
    params = {path: x["value"] for path, x in run["model"].items()}
    return {"params": params, "state": released.in_nnx(params, keep=run["optimizer"])["optimizer"].state}


@pytest.mark.parametrize(
    ("release", "restored"),
    [
        *itertools.product(["e633ec1", "b61d9f8"], [restored_by_fnopt, restored_by_flax, restored_by_orbax]),
        *itertools.product(["b61d9f8"], [restored_into_nnx, restored_into_nnx_by_orbax]),
    ],
)
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_the_files_of_a_release_resume(release, restored, tmp_path):
    shutil.unpack_archive(released.FOLDER / f"{release}.tar.xz", tmp_path, filter="data")
    run = restored(tmp_path, released.start())
    assert run["state"].ledgers["table"]["clock"] > run["state"].ledgers["table"]["settled"]
    assert_close(released.outcome(released.optimizer(), **run), np.load(tmp_path / "outcome.npy"), atol=5e-7)


def test_shapes_stand_for_a_missing_ledger_unless_rows_are_frozen(tmp_path):
    shutil.unpack_archive(released.FOLDER / "b61d9f8.tar.xz", tmp_path, filter="data")
    with pytest.raises(ValueError, match=r"'grid' was stored without a ledger.*opt.init\(params\)"):
        restored_by_fnopt(tmp_path, jax.eval_shape(released.start))

    state = fnopt.exact(fnopt.adam(0.1, eps_root=1e-8)).init(jnp.zeros(ROWS))
    log = {key: state.log[key] for key in ("rows_updated", "nonfinite", "first_bad_path", "first_bad_step")}
    fnopt.save(tmp_path / "run.safetensors", state._replace(ledgers={}, log=log))
    assert_same_bits(restored_by_fnopt(tmp_path, jax.eval_shape(lambda: state)).ledgers, state.ledgers)


def test_todays_state_goes_through_flax_and_orbax(tmp_path):
    serialization, ocp = pytest.importorskip("flax.serialization"), pytest.importorskip("orbax.checkpoint")
    state = released.start()["state"]
    assert_same_bits(serialization.from_bytes(state, serialization.to_bytes(state)), state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "orbax", state), state)
