"""A table of messages: for each, a call that provokes it, and calls that do as it says."""

import contextlib
import os
import re
from collections.abc import Mapping
from unittest import mock

import jax
import numpy as np
import pytest

import fnopt


def case(phrase, fails, *cured, gives):
    """`fails` raises or warns with `phrase`. Each of `cured` follows one part of the advice, and returns `gives`."""
    return pytest.param(phrase, fails, cured, gives, id=phrase)


def following(*cases):
    """The test of these cases. Each runs in an empty folder."""

    @pytest.mark.parametrize(("phrase", "fails", "cured", "gives"), cases)
    def test(tmp_path, phrase, fails, cured, gives):
        with contextlib.chdir(tmp_path):
            with pytest.raises(Exception, match=re.escape(phrase)):  # Warnings are errors.
                fails()
            found = [plain(call()) for call in cured]
        assert found and all(result == plain(gives, near=True) for result in found), found

    return test


def plain(value, near=False):
    """Nested lists and dicts, with a shape in place of an abstract array."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return list(value.shape)
    if isinstance(value, fnopt.Rows):
        return {"rows": plain(value.to_dense())}
    if isinstance(value, Mapping):
        return {key: plain(item, near) for key, item in value.items()}
    if isinstance(value, list | tuple | fnopt.Vocabulary):
        return [plain(item, near) for item in value]
    if hasattr(value, "dtype"):
        return plain(np.asarray(value).tolist(), near)
    return pytest.approx(value, rel=1e-4, abs=1e-6) if near and isinstance(value, int | float) else value


def f32(*values):
    return np.array(values, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def abstract(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def mesh():
    return jax.make_mesh((2,), ("rows",))


def with_backend(name, call):
    with mock.patch.dict(os.environ, FNOPT_BACKEND=name):
        return call()


def read(params):
    """A loss that looks up row 0 of every array."""
    return sum(leaf[np.array([0])].sum() for leaf in jax.tree.leaves(params))


def trained(opt, params, loss=read, steps=1, state=None, **options):
    """The parameters and the state after some steps."""
    step, state = fnopt.train_step(loss, opt, **options), opt.init(params) if state is None else state
    for _ in range(steps):
        params, state, _ = step(params, state)
    return params, state


def is_sparse(opt, params=None, loss=read, **options):
    """Whether a step on a large table does no work of the table's size. Nothing is run."""
    params = {"E": abstract(8192, 8)} if params is None else params
    return not fnopt.report(
        fnopt.train_step(loss, opt, **options), params, jax.eval_shape(opt.init, params)
    ).table_sized
