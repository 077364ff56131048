"""`fnopt.gradient_stage` and `fnopt.parameter_stage`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close, batches, run, stacked_rows
from tests.rules.catalog import dense_and_touched

TABLE = np.ones((9, 2), np.float32)


@fnopt.gradient_stage
def smoothed_l2(param, grad, mean, *, count, strength, beta=0.5):
    mean = beta * mean + (1 - beta) * (grad + strength * param)
    return mean / (1 - beta**count), mean


@fnopt.parameter_stage(init=lambda param, values: {"start": param}, span="row")
def tether(param, start, *, radius):
    distance = jnp.linalg.norm(param - start, axis=-1, keepdims=True)
    return start + (param - start) * radius / jnp.maximum(distance, radius), start


@fnopt.gradient_stage
def l2(param, grad, *, strength):
    return grad + strength * param


@fnopt.gradient_stage
def relative_clip(param, grad, *, ratio):
    return jnp.clip(grad, -ratio * abs(param), ratio * abs(param))


def start_of(rows, width=3):
    return np.random.default_rng(1).normal(size=(rows, width)).astype("f")


def dense_gradients(ids, values, rows):
    return np.stack([dense_and_touched(*batch, rows)[0] for batch in zip(ids, values)]).astype("f")


@pytest.mark.parametrize(("backend", "rows"), [("native", 60), ("xla", 60), ("xla", 12), ("dense", 12)])
def test_stages_with_slots_and_schedules_match_numpy(backend, rows, monkeypatch):
    """The clip that follows must measure what the stage returns, for the touched rows that are not frozen."""
    monkeypatch.setenv("FNOPT_BACKEND", "native" if backend == "native" else "xla")
    (ids, values), start, frozen = batches(rows, 7), start_of(rows), np.arange(rows) % 5 == 0
    stages = smoothed_l2(strength=lambda step: 1 / (1 + step)), fnopt.clip_by_global_norm(2.0), fnopt.sgd(0.5)
    opt = fnopt.freeze(fnopt.chain(*stages, tether(radius=0.4)), "*", rows=frozen)

    w, mean = start.astype(float), np.zeros(start.shape)
    for step, batch in enumerate(zip(ids, values)):
        grad, touched = dense_and_touched(*batch, rows)
        moves = ((touched | (backend == "dense")) & ~frozen)[:, None]
        mean = np.where(moves, 0.5 * mean + 0.5 * (grad + w / (1 + step)), mean)
        grad = moves * mean / (1 - 0.5 ** (step + 1))
        away = w - 0.5 * grad * 2 / max(np.linalg.norm(grad), 2) - start
        w = start + away * 0.4 / np.maximum(np.linalg.norm(away, axis=1, keepdims=True), 0.4)

    grads = dense_gradients(ids, values, rows) if backend == "dense" else stacked_rows(ids, values, rows)
    found, state, _ = run(opt, start, grads)
    assert_close((found, state.slots["smoothed_l2"][""]["mean"]), (w, mean))


def test_a_step_is_native_and_touches_no_whole_table(monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", "native")
    opt = fnopt.chain(l2(strength=0.1), fnopt.clip_by_global_norm(1.0), fnopt.sgd(0.1), tether(radius=1.0))
    table, step = jax.ShapeDtypeStruct((100_000, 8), "f"), fnopt.train_step(lambda w, ids: w[ids].sum(), opt)
    report = fnopt.report(step, table, jax.eval_shape(opt.init, table), np.arange(5))
    assert (report.backends[""].name, report.table_sized) == ("native", ())
    assert report.temporary_bytes < 100_000


def test_beside_exact_a_stage_reads_rows_up_to_date_and_the_step_stays_sparse():
    (ids, values), start = batches(8, 7, width=256), start_of(256, 256)
    ids = np.where(ids < 8, ids, -1)
    opt = fnopt.chain(
        relative_clip(ratio=0.5), fnopt.clip_by_global_norm(5.0), fnopt.exact(fnopt.sgd(0.5, 0.9), lag=True)
    )
    w, velocity = start.astype(float), 0
    for grad in dense_gradients(ids, values, 256):
        grad = grad.clip(-0.5 * abs(w), 0.5 * abs(w))
        velocity = 0.9 * velocity + grad * 5 / max(np.linalg.norm(grad), 5)
        w = w - 0.5 * velocity
    found, state, _ = run(opt, start, stacked_rows(ids, values, 256))
    assert state.ledgers
    assert_close(opt.settled(found, state), w)


@pytest.mark.parametrize(
    ("opt", "cause"),
    [
        (fnopt.exact(fnopt.chain(l2(strength=0.3), fnopt.clip_by_global_norm(2.0), fnopt.sgd(0.5))), "'l2': `exact`"),
        (fnopt.chain(l2(strength=0.3), optax.clip_by_global_norm(2.0), fnopt.sgd(0.5)), "'optax'"),
    ],
)
def test_on_every_row_a_stage_matches_optax_and_warns_that_it_is_dense(opt, cause):
    (ids, values), start = batches(60, 7), start_of(60)
    tx = optax.chain(optax.add_decayed_weights(0.3), optax.clip_by_global_norm(2.0), optax.sgd(0.5))

    def optax_step(w, grad):
        return optax.apply_updates(w, tx.update(grad, tx.init(w), w)[0]), None

    with pytest.warns(UserWarning, match=f"is dense.*{cause}"):
        found = run(opt, start, stacked_rows(ids, values, 60))[0]
    assert_close(found, jax.lax.scan(optax_step, start, dense_gradients(ids, values, 60))[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda param: param - param.mean(0),
        lambda param: jnp.where(param.max() > 1e4, param / 2, param),
        lambda param, *, count: jnp.where(count % 100 == 0, param / param.max(), param),
    ],
)
def test_a_stage_that_couples_rows_is_refused_even_if_it_seldom_acts(function):
    with pytest.raises(ValueError, match=r"span='row', but on 'w'.*@fnopt.parameter_stage\(span=...\): 'leaf'"):
        fnopt.chain(fnopt.sgd(0.1), fnopt.parameter_stage(function, span="row")()).init({"w": TABLE})


def init_with(function):
    return fnopt.chain(fnopt.gradient_stage(function)(), fnopt.sgd(0.1)).init(TABLE)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fnopt.gradient_stage("row"), TypeError, "decorates a function"),
        (lambda: fnopt.gradient_stage(lambda g: g), TypeError, r"\(param, grad, \*slots"),
        (lambda: fnopt.gradient_stage(lambda grad, param: grad), TypeError, r"takes \['grad', 'param'\]"),
        (lambda: fnopt.parameter_stage(lambda param, grad: param), TypeError, r"\(param, \*slots"),
        (lambda: fnopt.parameter_stage(lambda param, by=1: param), TypeError, r"after the `\*`"),
        (lambda: fnopt.parameter_stage(lambda param, *, name: param), TypeError, "hyperparameter 'name'"),
        (lambda: fnopt.parameter_stage(lambda param: param, span="all"), ValueError, "'element', 'row' or 'leaf'"),
        (lambda: l2(0.1), TypeError, r"by keyword, as in l2\(strength=...\)"),
        (lambda: l2(), TypeError, "needs a value for 'strength'"),
        (lambda: l2(strength=1, lr=1), TypeError, "no hyperparameter 'lr'"),
        (lambda: init_with(lambda param, grad, limit: grad), TypeError, r"must return \(grad, limit\)"),
        (lambda: init_with(lambda param, grad: None), TypeError, "returned None"),
        (lambda: init_with(lambda param, grad: grad[0]), ValueError, "changed the shape of its grad"),
        (
            lambda: fnopt.chain(fnopt.sgd(0.1), fnopt.max_norm(1), l2(strength=1)).init(TABLE),
            ValueError,
            "after 'max_norm'",
        ),
    ],
)
def test_a_malformed_stage_is_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_stage_prints_as_its_call_and_can_be_pickled():
    opt = fnopt.chain(smoothed_l2(strength=0.1), tether(radius=1.0, name="near"))
    assert repr(opt) == "chain(smoothed_l2(strength=0.1, beta=0.5), tether(radius=1.0, name='near'))"
    assert pickle.loads(pickle.dumps(opt)) == opt
