"""`exact` on tables large enough for a ledger, against dense Optax."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt

ROWS, WIDTH, IDS = 256, 256, 16  # The smallest table that has a ledger. Its ring has 64 entries.
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 10, 400)


def table(rows=ROWS, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(0).normal(size=(rows, WIDTH)).astype(np.float32), dtype)


def zipf(steps, rows=ROWS - 32, ids=IDS, seed=1):
    """The last rows are never read."""
    weights = 1 / np.arange(1, rows + 1) ** 1.5
    return np.random.default_rng(seed).choice(rows, (steps, ids), p=weights / weights.sum()).astype(np.int32)


def loss(params, ids):
    """The columns' gradients span six orders of magnitude, so that each meets `eps` differently."""
    columns = jnp.logspace(-6, 0, jax.tree.leaves(params)[0].shape[1])[None]
    return sum(jnp.sum(columns * (w[ids] - jnp.cos(ids)[:, None]) ** 2) / len(ids) for w in jax.tree.leaves(params))


@functools.partial(jax.jit, static_argnums=0)
def train(opt, params, state, batches):
    step = fnopt.train_step(loss, opt, sparse="*")
    return jax.lax.scan(lambda carry, ids: (step(*carry, ids)[:2], None), (params, state), batches)[0]


def train_optax(tx, params, batches, decay=0.9):
    """The final parameters, and their exponential average without debiasing."""

    def step(carry, ids):
        params, state, average = carry
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state, optax.incremental_update(params, average, 1 - decay)), None

    start = (params, tx.init(params), jax.tree.map(jnp.zeros_like, params))
    return jax.lax.scan(step, start, batches)[0][::2]


def assert_close(found, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), found, expected)


def assert_same_bits(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def then_decay(tx, d):
    def update(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return jax.tree.map(lambda u, w: u - d * (w + u), updates, params), state

    return optax.GradientTransformation(tx.init, update)


def same(name, **hyperparameters):
    return getattr(fnopt, name)(RATE, **hyperparameters), getattr(optax, name)(RATE, **hyperparameters)


PAIRS = {
    "momentum": same("sgd", momentum=0.9),
    "nesterov": same("sgd", momentum=0.8, nesterov=True),
    "adagrad_decay": (fnopt.chain(same("adagrad")[0], fnopt.weight_decay(1e-3)), then_decay(same("adagrad")[1], 1e-3)),
    "rmsprop": same("rmsprop", eps=1e-4, centered=True, momentum=0.5),
    "adadelta": same("adadelta", eps=1e-2),
    "adamw": same("adamw", eps=1e-4, weight_decay=0.3),
    "nadam": same("adam", b1=0.8, b2=0.95, eps=1e-3, nesterov=True),
    "eps_root": same("adam", b2=0.99, eps=1e-3, eps_root=1e-6),
    "adamw_no_momentum": same("adamw", b1=0.0, eps=1e-3, weight_decay=0.1),
    "amsgrad": same("amsgrad", b2=0.9, eps=1e-3),
}


def test_every_closed_form_matches_dense_optax_with_clipping_and_an_average():
    rules = fnopt.by_path({name: pair[0] for name, pair in PAIRS.items()})
    opt = fnopt.chain(fnopt.clip_by_global_norm(12.0), fnopt.exact(rules, lag=True), fnopt.average(0.9))
    rules = optax.partition({name: pair[1] for name, pair in PAIRS.items()}, {name: name for name in PAIRS})
    params, batches = dict.fromkeys(PAIRS, table()), zipf(200)
    expected, average = train_optax(optax.chain(optax.clip_by_global_norm(12.0), rules), params, batches)

    lagging, state = train(opt, params, opt.init(params), batches)
    assert state.ledgers.keys() == PAIRS.keys() and 0 < opt.info(state)["clip_by_global_norm/clips"] < 200
    assert np.abs(lagging["adamw"] - expected["adamw"]).max() > 1e-2
    assert_close(opt.averaged(lagging, state, debias=False), average)
    assert_close(opt.settle(lagging, state)[0], expected)


def test_lion_matches_optax_on_given_gradients():
    """Its sign makes real training chaotic, so both get the same gradients."""
    (opt, tx), batches = same("lion", weight_decay=0.3), zipf(150)
    opt, values = fnopt.exact(opt, lag=True), np.random.default_rng(2).normal(size=(150, 4, WIDTH)).astype(np.float32)

    def step(carry, batch):
        w, state, dense, tx_state = carry
        rows = fnopt.Rows(*batch, ROWS)
        updates, tx_state = tx.update(rows.to_dense(), tx_state, dense)
        return (*opt.update(w, rows, state), dense + updates, tx_state), None

    w = table()
    w, state, expected, _ = jax.lax.scan(step, (w, opt.init(w), w, tx.init(w)), (batches[:, :4], values))[0]
    assert_close(opt.settle(w, state)[0], expected)


@pytest.mark.parametrize(
    ("b1", "b2", "eps", "eps_root", "weight_decay"),
    [
        (0.9, 0.999, 1e-8, 0, 1e-6),
        (0.99, 0.99, 1e-15, 0, 0.1),
        (0.9, 0.95, 1e-2, 0, 0.01),
        (0.9, 0.99, 1e-15, 1e-15, 1e-6),  # Instant-NGP's.
    ],
)
def test_error_against_float64_is_like_float32_optax(b1, b2, eps, eps_root, weight_decay):
    rate = optax.warmup_cosine_decay_schedule(0.0, 0.01, 50, 1000)
    hyperparameters, batches = {"b1": b1, "b2": b2, "eps": eps, "weight_decay": weight_decay}, zipf(1000)
    hyperparameters["eps_root"] = eps_root
    opt, tx = fnopt.exact(fnopt.adamw(rate, **hyperparameters), lag=True), optax.adamw(rate, **hyperparameters)
    with jax.enable_x64():
        truth = np.asarray(train_optax(tx, table(dtype=np.float64), batches)[0])
    own_error = np.abs(np.asarray(train_optax(tx, table(), batches)[0]) - truth).max()
    w, state = train(opt, table(), opt.init(table()), batches)
    assert state.ledgers
    assert np.abs(np.asarray(opt.settle(w, state)[0]) - truth).max() <= max(3 * own_error, 1e-5)


OPT = fnopt.skip_nonfinite(
    fnopt.chain(fnopt.exact(fnopt.adamw(0.01, eps=1e-4, weight_decay=0.3), lag=True), fnopt.average(0.9))
)
TX = optax.adamw(0.01, eps=1e-4, weight_decay=0.3)


@functools.cache
def halfway():
    return train(OPT, table(), OPT.init(table()), zipf(80)[:40])


@functools.cache
def unbroken():
    return train(OPT, *halfway(), zipf(80)[40:])


def test_settling_is_idempotent_and_does_not_change_where_training_goes():
    once = OPT.settle(*halfway())
    assert_same_bits(OPT.settle(*once), once)
    after = train(OPT, *once, zipf(80)[40:])
    assert_close(OPT.settle(*after)[0], OPT.settle(*unbroken())[0], atol=2e-6)
    assert_close(OPT.averaged(*after), OPT.averaged(*unbroken()), atol=2e-6)


def test_a_run_saved_without_settling_continues_bit_for_bit(tmp_path):
    fnopt.save(tmp_path / "run.safetensors", halfway())
    loaded = fnopt.load(tmp_path / "run.safetensors", like=(table(), OPT.init(table())))
    assert_same_bits(train(OPT, *loaded, zipf(80)[40:]), unbroken())


def test_skipped_and_paused_steps_are_not_idle_steps():
    w, state = halfway()
    bad = fnopt.Rows([3], jnp.full((1, WIDTH), jnp.nan), ROWS)
    for grad in (bad, bad.to_dense(), None):
        new_w, new = OPT.update(w, grad, state)
        assert_same_bits((new_w, new.slots, new.ledgers), (w, state.slots, state.ledgers))
        assert new.step == state.step + (grad is None)


def test_rows_and_arrays_may_alternate_and_the_rate_may_be_set():
    w, state = halfway()
    batches, tx = zipf(80), optax.adamw(lambda step: jnp.where(step < 41, 0.01, 0.03), eps=1e-4, weight_decay=0.3)
    _, grad = OPT.value_and_grad(loss, dense="*")(w, state, batches[40])
    w, state = OPT.update(w, grad, state)
    w, state = train(OPT, w, OPT.set_lr(state, 0.03), np.concatenate([batches[41:], batches[:1]]))
    expected, average = train_optax(tx, table(), np.concatenate([batches, batches[:1]]))
    assert_close((OPT.settle(w, state)[0], OPT.averaged(w, state, debias=False)), (expected, average))


def test_a_table_grows_without_settling():
    w, state = halfway()
    extra, batches = table(4 * ROWS)[ROWS:], zipf(200)
    w = jnp.concatenate([w, extra])
    grown = OPT.init(w, keep=state)
    assert len(grown.ledgers[""]["anchor"]) == 2 * len(state.ledgers[""]["anchor"])
    w, _ = OPT.settle(*train(OPT, w, grown, batches[40:]))
    assert_close(w[:ROWS], train_optax(TX, table(), batches)[0])
    assert_close(w[ROWS:], np.asarray(extra) * (1 - 0.01 * 0.3) ** 160)


def test_pending_steps_are_never_dropped_by_keep():
    w, state = halfway()
    frozen = fnopt.freeze(OPT, "*", rows=np.arange(ROWS) < 5)
    for other in (fnopt.adamw(0.01), fnopt.exact(fnopt.lion(0.01), lag=True), frozen):
        with pytest.raises(ValueError, match=r"idle steps pending.*settle"):
            other.init(w, keep=state)
    w, state = OPT.settle(w, state)
    assert_same_bits(fnopt.adamw(0.01).init(w, keep=state).slots["adamw"], state.slots["adamw"])


def test_frozen_rows_neither_coast_nor_decay_and_microbatches_agree():
    frozen = np.arange(ROWS) % 3 == 0
    opt = fnopt.freeze(OPT, "*", rows=frozen)
    step, w = fnopt.train_step(loss, opt, microbatches=2, sparse="*"), table()
    state = opt.init(w)
    for ids in zipf(80):
        w, state, _ = step(w, state, ids)
    found = np.stack([opt.settle(w, state)[0], opt.averaged(w, state)])
    assert_same_bits(found[:, frozen], np.stack([table()[frozen]] * 2))
    assert_close(found[:, ~frozen], np.stack([OPT.settle(*unbroken())[0], OPT.averaged(*unbroken())])[:, ~frozen])


def test_lazy_and_exact_stages_mix_as_in_dynet():
    """The rule acts on touched rows only, the decay on all, and the average is sampled between them."""
    opt = fnopt.chain(
        fnopt.sgd(0.1, momentum=0.5), fnopt.average(every=3), fnopt.exact(fnopt.weight_decay(0.01), lag=True)
    )
    batches, w = zipf(100), np.asarray(table(), np.float64)
    velocity, samples = np.zeros_like(w), []
    for step, ids in enumerate(batches):
        grad, rows = np.zeros_like(w), np.unique(ids)
        np.add.at(grad, ids, 2 * np.logspace(-6, 0, WIDTH) * (w[ids] - np.cos(ids)[:, None]) / IDS)
        velocity[rows] = 0.5 * velocity[rows] + grad[rows]
        w[rows] -= 0.1 * velocity[rows]
        samples += [w.copy()] * (step % 3 == 0)
        w *= 0.99
    found = train(opt, table(), opt.init(table()), batches)
    assert_close((opt.settle(*found)[0], opt.averaged(*found)), (w, np.mean(samples, axis=0)))


def test_batches_nearly_as_large_as_the_table_agree_with_optax():
    for ids in (100, 250):
        batches = zipf(70, ids=ids)
        assert_close(
            OPT.settle(*train(OPT, table(), OPT.init(table()), batches))[0], train_optax(TX, table(), batches)[0]
        )


def test_weighted_bags_are_read_up_to_date():
    def pooled(w, ids):
        return jnp.sum((fnopt.bag(w, ids, jnp.cos(ids), combine="sqrtn") - 1) ** 2)

    opt, tx = fnopt.exact(fnopt.adamw(0.01, eps=1e-4), lag=True), optax.adamw(0.01, eps=1e-4)
    w, expected, step = table(1024)[:, :64], table(1024)[:, :64], fnopt.train_step(pooled, opt)
    state, tx_state, gradient = opt.init(w), tx.init(w), jax.jit(jax.grad(pooled))
    for ids in zipf(20, rows=900, ids=300).reshape(20, -1, 3) - 1:
        w, state, _ = step(w, state, ids)
        updates, tx_state = jax.jit(tx.update)(gradient(expected, ids), tx_state, expected)
        expected += updates
    assert state.ledgers
    assert_close(opt.settle(w, state)[0], expected)


@pytest.mark.parametrize("rows", [4, 2**16])
class TestSmallCases:
    """Each with a table that is stepped whole, and with one that has a ledger."""

    def test_a_row_coasts_also_inside_the_next_forward_pass(self, rows):
        opt, w = fnopt.exact(fnopt.adam(0.1), lag=True), jnp.zeros((rows, 1))
        step, state = fnopt.train_step(lambda w, ids: w[ids].sum(), opt), opt.init(w)
        for row in (3, 1, 1, 3):
            w, state, seen = step(w, state, jnp.array([row]))
        assert seen == pytest.approx(-0.21880, abs=1e-5)

    def test_decay_follows_the_schedule(self, rows):
        opt, w = fnopt.exact(fnopt.adamw(lambda step: 0.1 * (step + 1), weight_decay=1.0), lag=True), jnp.ones(rows)
        state = opt.init(w)
        for _ in range(3):
            w, state = opt.update(w, fnopt.Rows([0], [1.0], rows), state)
        assert opt.settle(w, state)[0][3] == pytest.approx(0.504, abs=1e-6)

    def test_restart_settles_first(self, rows):
        opt, w = fnopt.exact(fnopt.adam(0.1), lag=True), jnp.zeros(rows)
        state = opt.init(w)
        for row in (3, 1, 1, 1, 1):
            w, state = opt.update(w, fnopt.Rows([row], [1.0], rows), state)
        settled = opt.settle(w, state)[0]
        w, state = opt.restart(w, state)
        w, state = opt.settle(*opt.update(w, fnopt.Rows([3], [1.0], rows), state))
        assert settled[3] < -0.25
        assert_close(w - settled, np.where(np.arange(rows) == 3, -0.1, 0))


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (fnopt.adam(0.01, b1=0.99, b2=0.95, eps=1e-3), r"'adam'.*b1\*\*2"),
        (fnopt.amsgrad(0.01, b2=optax.linear_schedule(0.9, 0.99, 2)), "'amsgrad'.*schedule for b2"),
        (fnopt.chain(fnopt.sgd(0.1, 0.9), fnopt.max_norm(15.0)), "'max_norm'.*not linear"),
        (fnopt.ftrl(0.1, l1=0.01), "'ftrl'.*recomputes"),
    ],
)
def test_without_a_closed_form_it_steps_densely_and_warns_once(inner, reason):
    opt, w, dense = fnopt.exact(inner, lag=True), table(), table()
    state, dense_state = opt.init(w), inner.init(w)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2, 2, 3):
            grad = fnopt.Rows(np.arange(size) * size, jnp.ones((size, WIDTH)), ROWS)
            w, state = opt.update(w, grad, state)
            dense, dense_state = inner.update(dense, grad.to_dense(), dense_state)
    assert len(caught) == 1 and re.search(reason, str(caught[0].message))
    assert_close(w, dense, atol=1e-6)


def test_the_standard_table_needs_little_state_and_no_large_temporary():
    w, opt = jax.ShapeDtypeStruct((1_000_000, 64), jnp.float32), fnopt.exact(fnopt.adamw(1e-3), lag=True)
    state = jax.eval_shape(opt.init, w)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.ledgers)) < 0.02 * 4 * w.size
    step = fnopt.train_step(lambda w, ids: jnp.mean((w[ids] - 1) ** 2), opt)
    assert step.lower(w, state, jnp.zeros(8192, int)).compile().memory_analysis().temp_size_in_bytes < 16e6
