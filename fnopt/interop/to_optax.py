"""An fnopt optimizer as an Optax transformation."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from fnopt.optim.optimizer import Optimizer
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.sparse.arithmetic import to_dense

if TYPE_CHECKING:
    import optax


def to_optax(opt: Optimizer) -> "optax.GradientTransformationExtraArgs":
    """`opt` with Optax's interface, for code that insists on it, such as `nnx.Optimizer`.

    Optax's updates are as large as the parameters, so this is always dense: every row counts as touched.

    >>> import fnopt
    >>> tx, w = to_optax(fnopt.sgd(0.5)), jnp.ones(2)
    >>> tx.update(jnp.array([1.0, 2.0]), tx.init(w), w)[0].tolist()
    [-0.5, -1.0]
    """
    import optax

    if not isinstance(opt, Optimizer):
        raise TypeError(f"to_optax needs an fnopt optimizer, but got {opt!r}.")

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[PyTree, State]:
        if params is None:
            raise ValueError(
                "A transformation from to_optax needs the parameters: call `tx.update(grads, state, params)`."
            )
        new, state = opt.update(params, to_dense(updates), state, **(extra if opt._has_optax else {}))
        (before, structure), after = paths.flatten(params), paths.flatten(new)[0]
        return paths.unflatten(structure, {path: _difference(after[path], old) for path, old in before.items()}), state

    return optax.GradientTransformationExtraArgs(opt.init, update)


def _difference(new: Any, old: Any) -> Any:
    """In float32, so that adding it to a 16-bit parameter gives back the rounded result."""
    if not paths.is_trainable(old):
        return jnp.zeros_like(old) if paths.is_array(old) else None
    wide = paths.wide_dtype(old.dtype)
    return new.astype(wide) - old.astype(wide)
