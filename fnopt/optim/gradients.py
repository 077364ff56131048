"""Matching a tree of gradients to the parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from fnopt.optim.plan import Plan
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree


def by_leaf(plan: Plan, grads: PyTree) -> Arrays:
    """The gradient of each trained leaf that has one. `None`, for a leaf or a subtree, pauses it."""
    if isinstance(grads, State):
        raise TypeError(
            "The second argument is the state, as in Optax's `update(grads, state, params)`. The order here is "
            "`params, state = opt.update(params, grads, state)`."
        )
    given = paths.flatten(grads, lambda node: node is None or paths.is_sparse(node))[0]
    paused = tuple(f"{path}/" if path else "" for path, grad in given.items() if grad is None)
    missing = [path for path in plan.leaves if path not in given and not f"{path}/".startswith(paused)]
    known = set(plan.order)
    extra = [path for path, grad in given.items() if grad is not None and path not in known]
    if missing or extra:
        problems = [f"there is none for {paths.listing(missing)}"] * bool(missing)
        problems += [f"there is no parameter {paths.listing(extra)}"] * bool(extra)
        raise ValueError(
            f"The gradients do not have the structure of the parameters: {', and '.join(problems)}. Differentiate "
            "the same tree that you update, and give None for a leaf that sits this step out."
        )
    return {
        path: _checked(path, leaf.shape, given[path])
        for path, leaf in plan.leaves.items()
        if given.get(path) is not None
    }


def _checked(path: str, shape: tuple[int, ...], grad: Any) -> Any:
    grad = jnp.asarray(grad) if isinstance(grad, int | float) else grad
    if not (paths.is_array(grad) or paths.is_sparse(grad)):
        raise TypeError(f"The gradient of {path!r} must be an array, Rows or None, but is a {type(grad).__name__}.")
    if grad.dtype == jax.dtypes.float0 or jnp.issubdtype(grad.dtype, jnp.complexfloating):
        raise TypeError(f"The gradient of {path!r} must be real, as the parameter is, but is {grad.dtype}.")
    if grad.shape != shape:
        hint = (
            "If these are per-example gradients, average over the batch first."
            if len(grad.shape) > len(shape)
            else "For the gradient of some rows, pass Rows(ids, values, num_rows) with the table's row count."
        )
        raise ValueError(
            f"The gradient of {path!r} has shape {grad.shape}, but the parameter has shape {shape}. {hint}"
        )
    return grad
