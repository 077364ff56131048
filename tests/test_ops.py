import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnopt import ops

RECORDED = json.loads((Path(__file__).parent / "data/clstm/ops.json").read_text())


def ours(arrays):
    """CLSTM keeps the batch last; its weights are as ours."""
    return {k.lower(): np.array(x) if k == "W" else np.swapaxes(x, -1, -2) for k, x in arrays.items()}


def operation(case):
    args = {k: getattr(ops, v) if k == "nonlin" else v for k, v in case["args"].items()}
    return args["nonlin"] if case["op"] in ("nonlin", "nonlin0") else partial(getattr(ops, case["op"]), **args)


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_values_and_gradients_match_clstm(case):
    # CLSTM's softmax clamps its logits and skips its Jacobian; the exact results are recorded beside it.
    derived = case.get("derived", {})
    expected = ours({"y": derived.get("exact_softmax", case["output"]), "dy": case["d_output"]})

    @jax.jit
    def both_ways(inputs):
        output, backward = jax.vjp(lambda inputs: operation(case)(**inputs), inputs)
        return output, backward(jnp.asarray(expected["dy"]))[0]

    output, grads = both_ways(ours(case["inputs"]))
    np.testing.assert_allclose(output, expected["y"], atol=1e-5, rtol=1e-6)
    for name, grad in ours(derived.get("exact_vjp", case["d_inputs"])).items():
        np.testing.assert_allclose(grads[name], grad, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("case", RECORDED["clip_gradient"], ids=lambda case: str(case["clip"]))
def test_clip_gradient_matches_clstm(case):
    def clipped(limit):
        output, backward = jax.vjp(lambda x: ops.clip_gradient(x, limit), jnp.full((3, 3), 9.0))
        return output, backward(jnp.array(case["d"], jnp.float32))[0]

    for output, cotangent in (clipped(case["clip"]), jax.jit(clipped)(case["clip"])):
        np.testing.assert_array_equal(output, 9)
        np.testing.assert_allclose(cotangent, case["d_after"], rtol=1e-6)


def test_clip_gradient_clips_each_example_of_a_tree_and_keeps_its_dtype():
    def loss(x, scale):
        tree = ops.clip_gradient({"x": x, "count": 1}, jnp.float32(2))
        return tree["x"] * scale * tree["count"]

    grads = jax.vmap(jax.grad(loss), (None, 0))(jnp.bfloat16(1), jnp.array([-5.0, 1, 5]))
    assert (grads.dtype, grads.tolist()) == (jnp.bfloat16, [-2, 1, 2])


@given(st.floats(2.0**-60, 2.0**60, width=32), st.sampled_from([-1, 1]))
def test_logmag_keeps_small_and_large_inputs(size, sign):
    found = jax.value_and_grad(ops.logmag)(sign * size)
    np.testing.assert_allclose(found, [sign * np.log1p(size), 1 / (1 + size)], rtol=1e-5)


def test_a_traced_last_neither_wraps_nor_clamps():
    ys, x, last = jnp.array([[5.0], [6.0]]), jnp.ones(1), jnp.array([-1, 0, 1, 2])
    np.testing.assert_array_equal(jax.vmap(partial(ops.stack_delay, x, ys))(last)[:, 1], [0, 5, 6, np.nan])
    states = jax.vmap(lambda last: ops.statemem(x, x, ys, last, 2 * x))(last)
    np.testing.assert_array_equal(states[:, 0], [1, 11, 13, np.nan])


def test_dtypes_are_kept_under_strict_promotion():
    x, w = jnp.ones((2, 3), jnp.bfloat16), jnp.ones((2, 4), jnp.bfloat16)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(lambda: ops.softmax(w, ops.logmag(x))).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("name", "shapes", "rest"),
    [
        ("lin1", [(3, 4), (2, 4)], []),
        ("lin1", [(5,), (2, 4)], []),
        ("full1", [(3, 9), (2, 4)], [ops.tanh]),
        ("softmax", [(3, 4), (2, 4)], []),
        ("softmax", [(1, 5)], [np.ones(4)]),
        ("stack", [(2, 3), (1, 3)], []),
        ("stack_delay", [(2, 3), (4, 1, 3)], [0]),
        ("stack_delay", [(2, 3), (2, 3)], [0]),
        ("gate", [(2, 3), (3,)], []),
        ("nonlingate", [(2, 3), (2, 1)], [ops.tanh]),
        ("statemem", [(2, 3), (2, 3), (4, 1, 3)], [0, np.ones((2, 3))]),
        ("statemem", [(2, 3), (1, 3)], [np.ones((4, 2, 3)), 0, np.ones((2, 3))]),
        ("btswitch", [(2, 3)], []),
        ("batchstack", [(2, 3)], [1, 1]),
    ],
)
def test_a_misfit_names_the_operation_and_the_shapes(name, shapes, rest):
    with pytest.raises(ValueError, match=f"^{name}: ") as error:
        getattr(ops, name)(*map(np.ones, shapes), *rest)
    assert all(str(shape) in str(error.value) for shape in shapes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.lin1(x, x), r"needs shape \(2, 4\).* forget the bias column"),
        (lambda x: ops.nonlingate(x, x, "tanh"), "is a function"),
        (lambda x: ops.stack_delay(x[0], x, 2), "past the end"),
        (lambda x: ops.stack_delay(x[0], x, 0.5), "one integer"),
        (lambda x: ops.batchstack(x[None], -1, 0), "at least 0"),
        (lambda x: ops.clip_gradient(x, 0), "positive number"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((2, 3)))
