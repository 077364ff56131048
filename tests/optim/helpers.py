"""Shared by the tests of optimizers."""

import jax
import numpy as np

import fnopt

# Rows and ids: a table that is small beside the batch, one that is not, and a batch of several tasks.
SIZES = {"masked": (12, 7), "gather": (60, 7), "tasks": (10_000, 2000)}


def batches(rows, count, steps=6, width=3, seed=0):
    """Ids with repeats and filler, and their values. Filler holds NaN, and the third step is all filler."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, rows - 1, (steps, count)).astype(np.int32)
    ids[:, 1], ids[:, 2], ids[::2, 3], ids[1::2, 3] = ids[:, 0], 5, -1, rows
    ids[1, 4:] = ids[1, 4:] % 4 + 1
    ids[2] = -1
    values = rng.normal(size=(steps, count, width)).astype(np.float32)
    values[(ids < 0) | (ids >= rows)] = np.nan
    return ids, values


def run(opt, params, grads, state=None, watch=lambda params, state: None):
    """Scan `update` over the leading axis of `grads`: the last parameters and state, and what `watch` saw."""

    def one(carry, grad):
        carry = opt.update(carry[0], grad, carry[1])
        return carry, watch(*carry)

    def all_steps(params, grads, state):
        (params, state), seen = jax.lax.scan(one, (params, opt.init(params) if state is None else state), grads)
        return params, state, seen

    return jax.device_get(jax.jit(all_steps)(params, grads, state))


def stacked_rows(ids, values, rows):
    """`Rows` with a leading axis of steps."""
    return jax.vmap(lambda ids, values: fnopt.Rows(ids, values, rows))(np.asarray(ids), np.asarray(values, "f"))


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for (path, x), y in zip(jax.tree.leaves_with_path(a), jax.tree.leaves(b)):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes()), jax.tree_util.keystr(path)


def assert_close(a, b, atol=1e-5):
    def compare(x, y):
        np.testing.assert_allclose(np.asarray(x, float), y, rtol=0, atol=atol, equal_nan=False)

    jax.tree.map(compare, a, b)
