"""What lasts across slices and sizes: a carried argument under microbatches, and a frozen slice of rows."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnopt


def test_each_slice_gets_the_aux_of_the_one_before():
    def loss(table, seen, ids):
        return seen["calls"] * table[ids].sum(), {"calls": seen["calls"] + 1, "last": ids, "name": seen["name"]}

    opt, table = fnopt.sgd(1.0), jnp.ones(6)
    step = fnopt.train_step(loss, opt, has_aux=True, microbatches=2, carry=True, sparse="*")
    seen = {"calls": jnp.int32(1), "last": jnp.zeros(2, int), "name": "kept"}
    table, _, (value, seen) = step(table, opt.init(table), seen, jnp.array([0, 1, 1, 2]))
    assert table.tolist() == [0.5, -0.5, 0, 1, 1, 1]
    assert (value, seen["calls"], seen["last"].tolist(), seen["name"]) == (3, 3, [1, 2], "kept")
    with pytest.raises(ValueError, match="has_aux=True"):
        fnopt.train_step(loss, opt, carry=True)


def test_a_frozen_slice_outlasts_growth():
    opt = fnopt.freeze(fnopt.sgd(1.0, momentum=0.5), "*", rows=slice(2))
    table, state = opt.update(jnp.zeros(3), jnp.ones(3), opt.init(jnp.zeros(3)))
    table = jnp.pad(table, (0, 1))
    table, _ = opt.update(table, fnopt.Rows(np.arange(4), np.ones(4), 4), opt.init(table, keep=state))
    assert table.tolist() == [0, 0, -2.5, -1]
    assert "rows=slice(None, 2, None)" in repr(opt)
