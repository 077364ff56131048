"""Sums over large bags, which are added up as their rows are read."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt

POOLS = {
    "clamped": lambda w, ids: w[ids].sum(1),
    "first axis": lambda w, ids: jnp.take(w, ids.T, axis=0, mode="fill", fill_value=2.0).mean(0),
    "bag": lambda w, ids: fnopt.bag(w, ids, combine="sqrtn"),
}


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
def test_a_pooled_loss_equals_jax_and_reads_one_id_of_each_bag_at_a_time(pool):
    rng = np.random.default_rng(0)
    table, ids = jnp.asarray(rng.normal(size=(300, 64)), "float32"), jnp.asarray(rng.integers(-5, 305, (128, 12)))

    def loss(w, ids):
        return jnp.mean(jnp.sin(pool(w, ids)))

    value, grad = fnopt.value_and_grad(loss)(table, ids)
    expected = jax.jit(jax.value_and_grad(loss))(table, ids)
    np.testing.assert_allclose(value, expected[0], atol=1e-6)
    np.testing.assert_allclose(grad.to_dense(), expected[1], atol=1e-7)
    compiled = jax.jit(fnopt.value_and_grad(loss)).lower(table, ids).compile().as_text()
    assert set(re.findall(r"= f32\[(\d+),\S* gather\(", compiled)) == {"128"}
