from unittest import mock

import jax.numpy as jnp

import fnopt
from fnopt.engine.backends import choice
from tests.advice.helpers import abstract, case, f32, following, is_sparse, trained, with_backend


def step():
    return trained(fnopt.sgd(1.0, 0.5), f32(1, 2))[0]


def without_kernels():
    missing = mock.patch("fnopt.engine.backends.cpu.self_check", side_effect=ImportError("no llvmlite"))
    with missing, mock.patch.object(choice, "_checked", choice._checked.__wrapped__):
        return step()


def on_old_jax(dtype):
    with mock.patch("fnopt.jax_internals.widens_bfloat16", return_value=True):
        return with_backend("xla", lambda: is_sparse(fnopt.sgd(1.0), abstract(2**19, 8, dtype=dtype)))


test_backends = following(
    case(
        "must be 'native', 'cuda' or 'xla'",
        lambda: with_backend("cpu", step),
        lambda: with_backend("native", step),
        gives=[0, 2],
    ),
    case(
        "Check that llvmlite is installed, or set FNOPT_BACKEND=xla",
        without_kernels,
        step,
        lambda: with_backend("xla", without_kernels),
        gives=[0, 2],
    ),
    case(
        "store it in float32 or float16",
        lambda: on_old_jax(jnp.bfloat16),
        lambda: on_old_jax(jnp.float32),
        lambda: on_old_jax(jnp.float16),
        gives=True,
    ),
)
