"""Steps, transformations and custom rules in the worker processes of a sweep."""

import pickle
import signal
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from tests.optim.helpers import assert_same_bits

SWEEP = """
import pickle, jax.numpy as jnp, joblib, fnopt

@fnopt.rule(init=lambda param, values: {"gain": 2.0})
def doubled(param, grad, gain, *, lr):
    return param - lr * gain * grad, gain

def trial(step, opt):
    return step(jnp.zeros(2), opt.init(jnp.zeros(2)), jnp.array([1]))[0].tolist()

opt = doubled(0.5)
step = fnopt.train_step(lambda w, ids: w[ids].sum(), opt)
assert pickle.loads(pickle.dumps(opt)) == opt
print(*joblib.Parallel(2)([joblib.delayed(trial)(step, opt)]))
"""


def test_a_step_with_a_rule_of_the_main_script_trains_in_a_worker():
    result = subprocess.run([sys.executable, "-c", SWEEP], capture_output=True, text=True, check=False)
    assert result.stdout == "[0.0, -1.0]\n", result.stderr


def test_a_step_that_has_run_arrives_as_a_step():
    opt, table, ids = fnopt.exact(fnopt.adam(0.1), lag=True), jnp.ones((8192, 8)), np.arange(3)
    step = fnopt.train_step(lambda w, ids: w[ids].sum(), opt, donate=False)
    expected = step(table, opt.init(table), ids)
    copy = pickle.loads(cloudpickle.dumps(step))
    assert_same_bits(copy(table, opt.init(table), ids), expected)
    assert fnopt.report(copy, table, opt.init(table), ids).backends
    assert not hasattr(jax.jit(copy), "_program")


def test_a_step_that_arrived_still_answers_ctrl_c():
    def loss(w):
        signal.raise_signal(signal.SIGINT)

    opt = fnopt.sgd(0.1)
    with pytest.raises(KeyboardInterrupt):
        pickle.loads(cloudpickle.dumps(fnopt.train_step(loss, opt)))(jnp.ones(1), opt.init(jnp.ones(1)))


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_a_transformation_that_has_run_arrives(dumps):
    tx, w = fnopt.to_optax(fnopt.adam(0.1)), jnp.ones(2)
    expected = tx.update(w, tx.init(w), w)
    copy = pickle.loads(dumps(tx))
    assert_same_bits(copy.update(w, copy.init(w), w), expected)
