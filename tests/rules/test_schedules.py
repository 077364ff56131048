"""Schedules for other hyperparameters than the rate, against `optax.inject_hyperparams`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import run
from tests.optim.test_exact import RATE, ROWS, WIDTH, assert_close, loss, table, train, train_optax, zipf

CYCLE = fnopt.cyclical(0.5, 0.9, 17)
RISING = optax.linear_schedule(0.98, 0.995, 60)
JUMP = optax.piecewise_constant_schedule(0.995, {40: 0.985})


def injected(name, **hyperparameters):
    fixed = {key: x for key, x in hyperparameters.items() if not callable(x)}
    scheduled = {key: x for key, x in hyperparameters.items() if callable(x)}
    tx = optax.inject_hyperparams(
        lambda learning_rate, a=None, b=None: getattr(optax, name)(
            learning_rate, **fixed, **dict(zip(scheduled, (a, b)))
        )
    )
    return getattr(fnopt, name)(RATE, **hyperparameters), tx(RATE, *scheduled.values())


def test_schedules_under_exact_are_sparse_and_match_optax():
    pairs = {
        "sgd": injected("sgd", momentum=CYCLE, nesterov=True),
        "rmsprop": injected("rmsprop", decay=RISING, momentum=CYCLE, eps=1e-4, centered=True),
        "adadelta": injected("adadelta", rho=CYCLE, eps=1e-2),
        "adamw": injected("adamw", b1=CYCLE, b2=JUMP, eps=1e-4, weight_decay=0.3),
        "nadam": injected("adam", b1=CYCLE, eps=1e-3, nesterov=True),
        "amsgrad": injected("amsgrad", b1=CYCLE, b2=0.9, eps=1e-3),
    }
    opt = fnopt.exact(fnopt.by_path({name: pair[0] for name, pair in pairs.items()}), lag=True)
    tx = optax.partition({name: pair[1] for name, pair in pairs.items()}, {name: name for name in pairs})
    params, batches = dict.fromkeys(pairs, table()), zipf(150)
    lagging, state = train(opt, params, opt.init(params), batches)
    assert state.ledgers.keys() == pairs.keys()
    assert_close(opt.settled(lagging, state), train_optax(tx, params, batches)[0])


def test_lions_schedules_survive_a_table_that_grows_with_steps_pending():
    opt, tx = injected("lion", b1=CYCLE, b2=RISING)
    opt, dense = fnopt.exact(opt, lag=True), table(4 * ROWS)
    w, tx_state, tx_update = dense[:ROWS], tx.init(dense), jax.jit(tx.update)
    state, values = opt.init(w), np.random.default_rng(2).normal(size=(30, 4, WIDTH)).astype(np.float32)
    for step, ids in enumerate(zipf(30, ids=4)):
        if step == 15:
            w = jnp.concatenate([w, dense[ROWS:]])
            state = opt.init(w, keep=state)
        w, state = opt.update(w, fnopt.Rows(ids, values[step], len(w)), state)
        updates, tx_state = tx_update(fnopt.Rows(ids, values[step], len(dense)).to_dense(), tx_state, dense)
        dense += updates
    w, state = opt.settle(w, state)
    assert_close((w, state.slots["lion"][""]["mu"]), (dense, tx_state.inner_state[0].mu))
    with pytest.raises(ValueError, match="idle steps pending"):
        constant = fnopt.exact(fnopt.lion(RATE), lag=True)
        constant.init(w, keep=opt.update(w, fnopt.Rows(ids, values[0], len(w)), state)[1])


@functools.partial(fnopt.rule, init=lambda param, values: {"velocity": values["beta"]})
def squashed(param, grad, velocity, *, lr, beta, squash):
    velocity = beta * velocity + grad
    return param - lr * squash(velocity), velocity


def test_a_custom_rule_evaluates_schedules_and_is_given_the_functions_that_it_calls():
    opt, grads = squashed(0.1, beta=CYCLE, squash=jax.nn.soft_sign), np.float32([[1, -2], [3, 0], [-1, 1]])
    expected, velocity = np.zeros(2), 0.5
    for step, grad in enumerate(grads):
        velocity = (0.5 + 0.4 * step / 17) * velocity + grad
        expected -= 0.1 * velocity / (1 + abs(velocity))
    assert_close(run(opt, np.zeros(2, "f"), grads)[0], expected)


def test_an_optimizer_with_scheduled_betas_can_be_pickled_after_use():
    opt = fnopt.exact(fnopt.adam(0.1, b1=CYCLE))
    assert jax.eval_shape(opt.init, table()).ledgers[""]["fades"].keys() == {"mu"}
    assert pickle.loads(pickle.dumps(opt)) == opt


def test_a_schedule_that_returns_a_vector_is_refused():
    with pytest.raises(ValueError, match="momentum must return one number"):
        run(fnopt.sgd(0.1, lambda step: jnp.ones(2)), np.zeros(2, "f"), np.ones((1, 2), "f"))


@pytest.mark.parametrize(("is_exact", "every"), [(False, 1), (True, 3)])
def test_an_average_follows_a_schedule_in_rows_that_are_long_idle(is_exact, every):
    def decay(step):  # It starts by copying, which runs its clock up far beyond a later step's share.
        return jnp.where(step < 40, 0, jnp.minimum(0.9999, step / (step + 1.0)))

    rule, batches = fnopt.sgd(0.1, 0.9), zipf(200)
    opt = fnopt.chain(fnopt.exact(rule, lag=True) if is_exact else rule, fnopt.average(decay, every, lag=True))
    step, w = fnopt.train_step(loss, opt, sparse="*"), table()
    state, expected = opt.init(w), 0
    for count, ids in enumerate(batches):
        w, state, _ = step(w, state, ids)
        if count % every == 0:
            d = 0 if count < 40 else count / (count + 1)
            expected = d * expected + (1 - d) * np.asarray(opt.settled(w, state), float)
    assert_close(opt.averaged(w, state), expected)


def test_a_scheduled_average_is_debiased_by_the_product_of_its_decays():
    opt = fnopt.chain(fnopt.sgd(1.0), fnopt.average(lambda step: 0.5 + step / 4))
    w, state, _ = run(opt, np.zeros(1, "f"), np.float32([[-8], [-8]]))
    assert_close([opt.averaged(w, state, debias) for debias in (False, True)], [7, 7 / (1 - 0.5 * 0.75)])
