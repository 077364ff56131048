import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt import ops

DATA = Path(__file__).parents[1] / "data" / "clstm"
NETWORKS = json.loads((DATA / "lstm.json").read_text())["networks"]
UPDATES = json.loads((DATA / "ops.json").read_text())["sgd_update"]


def as_params(recorded):
    return fnopt.Params({name.replace(".", "/"): np.float32(w) for name, w in recorded.items()})


def as_sequence(recorded):
    """CLSTM's sequences are [time, features, batch]."""
    return np.float32(recorded).swapaxes(1, 2)


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-6), found, expected)


def loss_of(network):
    nonlins = {name: getattr(ops, network[name]) for name in ("cell_input_nonlin", "cell_output_nonlin")}
    targets = as_sequence(network["targets"])

    def loss_fn(params, xs):
        if "reversed/WGI" in params:
            outputs = ops.bilstm(params.sub("lstm"), params.sub("reversed"), xs, **nonlins)
        else:
            outputs = ops.lstm(params.sub("lstm"), xs, **nonlins)
        if network["loss"] == "squared_error":
            return 0.5 * jnp.sum((targets - outputs) ** 2), outputs
        outputs = ops.softmax(params["softmax/W1"], outputs)
        return -jnp.sum(targets * jnp.log(outputs)), outputs

    return loss_fn


@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: network["name"])
def test_a_network_trains_as_in_clstm(network):
    params, xs, first = as_params(network["params"]), as_sequence(network["inputs"]), network["first_pass"]
    loss_fn = loss_of(network)

    grads, outputs = jax.jit(jax.grad(loss_fn, (0, 1), has_aux=True))(params, xs)
    assert_close(outputs, as_sequence(first["outputs"]))
    # What CLSTM calls `d` is minus the gradient.
    assert_close(jax.tree.map(np.negative, grads), (as_params(first["d_params"]), as_sequence(first["d_inputs"])))

    opt = fnopt.presets.clstm(network["lr"], network["momentum"], network["gradient_clip"])
    step, state = fnopt.train_step(loss_fn, opt, has_aux=True), opt.init(params)
    for recorded in network["steps"]:
        params, state, (loss, _) = step(params, state, xs)
        assert_close((loss, params), (recorded["loss_before"], as_params(recorded["params_after"])))


@pytest.mark.parametrize("case", UPDATES, ids=lambda case: case["name"])
def test_the_update_matches_clstm(case):
    opt, w = fnopt.presets.clstm(1.0, case["momentum"], case["clip"]), jnp.array(case["W"])
    state = opt.init(w)
    for step in case["steps"]:
        w, state = opt.update(w, -np.float32(step["delta"]), opt.set_lr(state, step["lr"]))
        assert_close(w, np.array(step["W_after"]))


def test_a_limit_of_a_million_clips_nothing():
    def moved(clip):
        opt, w = fnopt.presets.clstm(1.0, clip=clip), jnp.zeros(())
        return opt.update(w, jnp.float32(-3e6), opt.init(w))[0]

    assert jax.vmap(moved)(jnp.array([999_999.0, 1e6])).tolist() == [999_999, 3e6]


@pytest.mark.parametrize("wrong", [{"clip": 0}, {"momentum": 1.5}, {"lr": -1}])
def test_hyperparameters_are_checked(wrong):
    with pytest.raises(ValueError, match=f"clstm needs {next(iter(wrong))}"):
        fnopt.presets.clstm(**{"lr": 0.1} | wrong)
