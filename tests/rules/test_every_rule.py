"""The properties that every rule has. All rules run under one `by_path`, so they share compilations."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import SIZES, assert_close, assert_same_bits, batches, run, stacked_rows
from tests.rules.catalog import RULES, dense_and_touched, falling, reference

LR, H = 0.2, 0.8
LAZY = [name for name, case in RULES.items() if not case.couples_rows]
every_rule = pytest.mark.parametrize("name", RULES)


def all_rules(names=RULES, lr=LR, h=H):
    return fnopt.by_path({f"{name}*": RULES[name].make(falling(lr), h) for name in sorted(names, reverse=True)})


def positive(shape):
    return np.random.default_rng(1).uniform(0.2, 1, shape).astype(np.float32)


def on_rows(opt, params, ids, values, rows):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Each step on 'muon' is dense")
        return run(opt, params, dict.fromkeys(params, stacked_rows(ids, values, rows)), watch=lambda p, s: (p, s.slots))


def lazy_reference(name, start, ids, values, lr=LR, h=H):
    grads, touched = zip(*(dense_and_touched(*batch, len(start)) for batch in zip(ids, values)))
    return reference(name, start, grads, lr, h, touched)


@functools.cache
def dense_run():
    rng = np.random.default_rng(0)
    start = {"matrix": positive((3, 5)), "vector": positive(4)}
    grads = {key: rng.normal(size=(12, *x.shape)).astype("f") for key, x in start.items()}
    grads["matrix"][3:, 0] *= 0.01  # So that AMSGrad's maximum matters.
    return start, grads, run(all_rules(), dict.fromkeys(RULES, start), dict.fromkeys(RULES, grads))[0]


@functools.cache
def sparse_run(way):
    rows, count = SIZES[way]
    start, (ids, values) = positive((rows, 3)), batches(rows, count)
    return start, ids, values, *on_rows(all_rules(), dict.fromkeys(RULES, start), ids, values, rows)


@every_rule
def test_dense_steps_match_numpy(name):
    start, grads, found = dense_run()
    assert_close(found[name], {key: reference(name, start[key], grads[key], LR, H) for key in start}, 2e-5)


@pytest.mark.parametrize("name", [name for name in RULES if RULES[name].optax])
def test_dense_steps_match_optax(name):
    start, grads, found = dense_run()
    tx = RULES[name].optax(falling(LR), H)

    def one(carry, grad):
        updates, state = tx.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    assert_close(found[name], jax.jit(lambda: jax.lax.scan(one, (start, tx.init(start)), grads)[0][0])(), 2e-5)


@every_rule
@pytest.mark.parametrize("way", SIZES)
def test_rows_match_the_dense_step_on_those_rows(name, way):
    start, ids, values, params, *_ = sparse_run(way)
    assert_close(params[name], lazy_reference(name, start, ids, values), 3e-5)


@pytest.mark.parametrize("name", LAZY)
@pytest.mark.parametrize("way", SIZES)
def test_untouched_rows_and_their_slots_keep_their_bits(name, way):
    start, ids, *_, (params, slots) = sparse_run(way)
    (own,) = (by_path[name] for by_path in slots.values() if name in by_path)
    assert_same_bits(params[name][-1][[0, -1]], start[[0, -1]])
    for step in range(1, len(ids)):
        resting = ~np.isin(np.arange(len(start)), ids[step])
        for history in [params[name], *(slot for key, slot in own.items() if key != "scalars")]:
            assert_same_bits(history[step][resting], history[step - 1][resting])


@functools.cache
def mixed_types_run():
    """bfloat16 weights and float32 gradients. `scan` refuses a carry whose types drift."""
    ids, values = batches(*SIZES["gather"])
    start = positive((60, 3)).astype(jnp.bfloat16)
    return start, ids, values, *on_rows(all_rules(), dict.fromkeys(RULES, start), ids, values, 60)[:2]


@every_rule
def test_16_bit_weights_keep_their_type_and_get_float32_slots(name):
    start, ids, values, params, state = mixed_types_run()
    assert params[name].dtype == jnp.bfloat16
    slots = jax.tree.leaves([by_path.get(name) for by_path in state.slots.values()])
    assert {slot.dtype.name for slot in slots} <= {"float32", "int32"}
    assert_close(params[name], lazy_reference(name, start, ids, values), 0.04)


@every_rule
@pytest.mark.filterwarnings("ignore:Each step on 'weak' is dense.*'muon'")
def test_a_step_returns_the_types_it_took_and_so_is_traced_once(name):
    opt = RULES[name].make(falling(LR), H)
    params = {"weak": jnp.full((9, 2), 0.5), "half": np.ones(3, np.float16), "scalar": jnp.float32(1)}
    rows, traces = fnopt.Rows([1], np.ones((1, 2), "f"), 9), []

    @jax.jit
    def step(params, state):
        traces.append(name)
        return opt.update(params, params | {"weak": rows}, state)

    jax.eval_shape(lambda params: step(*step(params, opt.init(params))), params)
    assert traces == [name]


KNOBS = np.float32([[LR, H, 1, 1], [0.5 * LR, 0.6, 1.3, 0.9]])


def outcome(table):
    return (table * np.cos(np.arange(table.size).reshape(table.shape))).sum()


@functools.cache
def tuned_run(way, names):
    """Outcomes and their gradients in the rate, `h`, the scale of the gradients and that of the start."""
    rows, count = SIZES[way]
    start, (ids, values) = positive((rows, 3)), batches(rows, count, steps=4)
    values = np.nan_to_num(values)

    def train(name, knobs):
        opt, w = RULES[name].make(falling(knobs[0]), knobs[1]), start * knobs[3]

        def one(carry, batch):
            return opt.update(carry[0], fnopt.Rows(batch[0], batch[1] * knobs[2], rows), carry[1]), None

        return outcome(jax.lax.scan(one, (w, opt.init(w)), (ids, values))[0][0])

    def expected(name, knobs):
        return outcome(lazy_reference(name, start * knobs[3], ids, values * knobs[2], *knobs[:2]))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Each step on .* 'muon'")
        each = jax.jit(jax.vmap(lambda k: {n: jax.value_and_grad(functools.partial(train, n))(k) for n in names}))
        return jax.device_get(each(KNOBS)), expected


@pytest.mark.parametrize(
    ("way", "name"), [*(("masked", name) for name in RULES), ("gather", "adam"), ("tasks", "adam")]
)
def test_vmap_over_hyperparameters_and_gradient_through_update(way, name):
    found, expected = tuned_run(way, tuple(RULES) if way == "masked" else (name,))
    for knobs, value, slopes in zip(KNOBS.astype(float), *found[name]):
        differences = [(expected(name, knobs + d) - expected(name, knobs - d)) / 2e-6 for d in 1e-6 * np.eye(4)]
        np.testing.assert_allclose(value, expected(name, knobs), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(slopes, differences, rtol=2e-3, atol=2e-3)
