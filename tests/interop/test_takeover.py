"""`init(keep=optax_state)`: a run that switches in the middle goes on with Optax's numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fnopt
from tests.optim.helpers import assert_close

RATE = optax.linear_schedule(0.1, 0.01, 8)
LABELS = {"table": "a", "bias": "b"}
ONLY_TABLE = {"table": True, "bias": False}


def model(rows=6):
    return {"table": jax.random.normal(jax.random.key(0), (rows, 8)), "bias": jnp.full(8, 0.1)}


def loss(params, ids):
    return jnp.sin(params["table"][ids] + params["bias"]).sum()


def trained(tx, params, state, batches):
    def one(carry, ids):
        updates, state = tx.update(jax.grad(loss)(carry[0], ids), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(one, (params, state), batches)[0]


def both(name, *args, **kwargs):
    return getattr(optax, name)(*args, **kwargs), fnopt.exact(getattr(fnopt, name)(*args, **kwargs))


def itself(tx, **options):
    return tx, fnopt.from_optax(tx, **options)


ADAM, EXACT_ADAM = both("adam", RATE)
SPLIT = optax.partition({"a": optax.sgd(RATE, 0.9), "b": ADAM}, LABELS)
PAIRS = {
    "adamw": both("adamw", RATE, weight_decay=0.5, mask=ONLY_TABLE),
    "amsgrad": both("amsgrad", 0.1),
    "sgd": both("sgd", RATE, 0.0),
    "nesterov": both("sgd", RATE, 0.9, True),
    "adagrad": both("adagrad", RATE),
    "rmsprop": both("rmsprop", RATE, 0.9, 1e-2, centered=True, momentum=0.5, bias_correction=True),
    "adadelta": both("adadelta", 1.0),
    "lion": both("lion", RATE),
    "muon": (optax.contrib.muon(RATE), fnopt.muon(RATE)),
    "momentum after the rate": (
        optax.chain(optax.sgd(RATE), optax.trace(0.9)),
        fnopt.exact(fnopt.sgd(RATE, 0.9, lr_in_velocity=True)),
    ),
    "clip and guard": (
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), ADAM), 3),
        fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(1.0), EXACT_ADAM)),
    ),
    "injected": (optax.inject_hyperparams(optax.adam)(RATE), EXACT_ADAM),
    "injected for each label": (
        optax.partition({x: optax.inject_hyperparams(optax.sgd)(rate) for x, rate in zip("ab", (0.1, 0.2))}, LABELS),
        fnopt.by_path({"table": fnopt.sgd(0.1), "bias": fnopt.sgd(0.2)}),
    ),
    "partition": (SPLIT, fnopt.by_path({"bias": ADAM, "table": fnopt.exact(fnopt.sgd(RATE, 0.9))})),
    "frozen": (optax.partition({"a": ADAM, "b": optax.set_to_zero()}, LABELS), fnopt.freeze(EXACT_ADAM, "bias")),
    "between two steps": (optax.MultiSteps(ADAM, 3), fnopt.accumulate(EXACT_ADAM, 3)),
    "ema of the gradient": (optax.chain(optax.ema(0.5), ADAM), fnopt.chain(optax.ema(0.5), EXACT_ADAM)),
    "ema of the update": (optax.chain(ADAM, optax.ema(0.5)), fnopt.exact(fnopt.chain(EXACT_ADAM, optax.ema(0.5)))),
    "member": itself(optax.MultiSteps(optax.chain(SPLIT, optax.ema(0.5)), 3)),
}


@pytest.mark.filterwarnings("ignore:Each step on")
@pytest.mark.parametrize(("name", "rows"), [*((name, 6) for name in PAIRS), ("adamw", 8192)])
def test_the_run_goes_on_with_optaxs_numbers(name, rows):
    (tx, opt), batches = PAIRS[name], np.random.default_rng(0).integers(0, 6, (9, 2))
    params, reference = trained(tx, model(rows), tx.init(model(rows)), batches[:5])
    step, state = fnopt.train_step(loss, opt, donate=True), opt.init(params, keep=reference)
    found = jax.tree.map(jnp.copy, params)
    for ids in batches[5:]:
        found, state, _ = step(found, state, ids)
    assert_close(found, trained(tx, params, reference, batches[5:])[0])  # So Optax's state was not donated.


@pytest.mark.parametrize("opt", [fnopt.adam(RATE), fnopt.from_optax(ADAM, rowwise=True)], ids=["rule", "rowwise"])
@pytest.mark.parametrize("params", [jnp.ones((3, 2)), jnp.ones(()), (jnp.ones(2), {"count": jnp.ones(())})])
def test_any_tree_is_taken_over_also_under_jit(opt, params):
    reference = ADAM.update(params, ADAM.init(params))[1]
    grads = jax.tree.map(lambda x: -3 * x, params)
    found = opt.update(params, grads, jax.jit(opt.init)(params, reference))[0]
    assert_close(found, optax.apply_updates(params, ADAM.update(grads, reference)[0]))


def test_moments_are_sharded_as_their_table():
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), P("x"))
    state = EXACT_ADAM.init(jax.device_put(model(), sharding), keep=jax.device_get(ADAM.init(model())))
    assert state.slots["adam"]["table"]["nu"].sharding == sharding


def advanced(tx):
    return tx.update(model(), tx.init(model()), model())[1]


@pytest.mark.parametrize(
    ("state", "opt", "message"),
    [
        (lambda: advanced(ADAM), fnopt.sgd(0.1), "a place for Optax's ScaleByAdamState at '0'"),
        (lambda: advanced(ADAM), fnopt.lion(0.1), "needs ScaleByLionState for 'bias'.*holds Optax's ScaleByAdamState"),
        (lambda: advanced(ADAM), fnopt.rowwise_adam(0.1), "no rule of Optax"),
        (lambda: advanced(optax.adabelief(0.1)), fnopt.adam(0.1), "ScaleByBeliefState"),
        (lambda: advanced(optax.sgd(0.1)), fnopt.sgd(0.1, 0.9), "needs TraceState"),
        (lambda: advanced(optax.chain(ADAM, optax.ema(0.9))), fnopt.adam(0.1), "EmaState"),
        (lambda: advanced(optax.rmsprop(0.1)), fnopt.rmsprop(0.1, centered=True), "needs .'mu', 'nu'."),
        (lambda: advanced(optax.sgd(0.1, 0.9)), fnopt.sgd(0.1, 0.9, lr_in_velocity=True), "before the learning rate"),
        (lambda: advanced(optax.MultiSteps(ADAM, 2)), fnopt.adam(0.1), "mini_step"),
        (lambda: advanced(optax.inject_hyperparams(optax.adam)(0.5)), fnopt.adam(0.1), "learning_rate=0.5"),
        (lambda: (advanced(optax.sgd(RATE)), optax.sgd(RATE).init(model())), fnopt.sgd(0.1), "only one count"),
        (lambda: ADAM.init(model(7)), fnopt.adam(0.1), r"'mu/table' has shape \(7, 8\)"),
        (lambda: ADAM.init({"params": model()}), fnopt.adam(0.1), "'params/bias'"),
        (lambda: [{"count": 0, "mu": model(), "nu": model()}], fnopt.adam(0.1), r"tx.init\(params\)"),
    ],
)
def test_the_part_that_does_not_match_is_named(state, opt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        opt.init(model(), keep=state())
