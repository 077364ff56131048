"""What a process that runs many trials needs: few compilations, and no backend before its workers fork."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import fnopt


def test_building_does_not_start_the_backend():
    code = """
import jax, fnopt
fnopt.unigram_sampler([1, 2]), fnopt.log_uniform_sampler(4), fnopt.presets.dynet("adam")
for rule in fnopt.muon(0.1), fnopt.muon(0.1, "dion"), fnopt.exact(fnopt.adamw(0.1)):
    fnopt.train_step(sum, fnopt.chain(fnopt.clip_by_global_norm(1.0), rule))
jax.config.update("jax_num_cpu_devices", 3)  # This raises once it has started.
print(jax.device_count())
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "3\n"


def test_a_sampler_goes_to_the_device_once_wherever_it_is_first_used():
    sampler = fnopt.unigram_sampler([1, 3])
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        inside = jax.jit(jax.shard_map(lambda: sampler.log_q(1), in_specs=(), out_specs=P()))()
    with jax.transfer_guard("disallow_explicit"):
        outside = jax.jit(lambda sampler: sampler.log_q(1))(sampler)
    np.testing.assert_allclose(np.exp([inside, outside]), 0.75, rtol=1e-6)


def test_many_batch_lengths_get_one_warning():
    opt, w = fnopt.sgd(1.0), jnp.zeros(2)
    step, state = fnopt.train_step(lambda w, x, ids: w.sum() * x, opt), opt.init(w)

    def trace(lengths):
        for length in lengths:
            step.trace(w, state, 1.0, np.zeros(length, np.int32))

    trace([*range(1, 16)] * 2)
    with pytest.warns(UserWarning, match=r"16 shapes.*Argument 4 now has shape \(16,\).*Pad") as caught:
        trace(range(16, 20))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_table_that_keeps_growing_is_no_reason_to_pad():
    opt = fnopt.sgd(1.0)
    for rows in range(1, 18):
        w = jax.ShapeDtypeStruct((rows,), jnp.float32)
        assert jax.eval_shape(opt.update, w, w, jax.eval_shape(opt.init, w))[0].shape == (rows,)
