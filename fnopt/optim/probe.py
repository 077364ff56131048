"""Checking by experiment that a user's function does not couple what it claims to keep apart."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnopt.optim.stage import Span


def evaluate(function: Callable[..., Any], *args: Any) -> list[np.ndarray] | None:
    """The function's results on the host, even under a trace; None if it closes over a traced value."""
    with jax.core.eval_context():
        closed = jax.make_jaxpr(function)(*args)
        if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
            return None
        return [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(function)(*args))]


def samples(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A positive parameter and a gradient."""
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 1.5, shape).astype(np.float32), rng.normal(size=shape).astype(np.float32)


def keeps_apart(step: Callable[[Any, Any], Any], span: Span, row_shape: tuple[int, ...]) -> bool:
    """Whether changing one entry, or one row, leaves the results of `step(param, grad)` alone elsewhere."""
    param, grad = samples((4, *row_shape))
    changed = np.zeros(param.shape, bool)
    changed[(0,) * (param.ndim if span == "element" else 1)] = True
    params, grads = np.stack([param, param + 100 * changed]), np.stack([grad, grad - 1e4 * changed])
    results = evaluate(lambda *pair: jax.lax.map(lambda one: step(*one), pair), params.astype("f"), grads.astype("f"))
    for first, second in results or ():
        if first.shape[:1] != (4,):
            continue
        rest = ~changed if first.shape == changed.shape else slice(1, None)
        if not np.allclose(first[rest], second[rest], rtol=1e-6, atol=0, equal_nan=True):
            return False
    return True
