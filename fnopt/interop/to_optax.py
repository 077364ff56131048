"""An fnopt optimizer as an Optax transformation."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from fnopt.interop.updates import updates_of
from fnopt.optim.in_place import InPlace
from fnopt.optim.nodes import has_exact
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.plan import Plan
from fnopt.optim.state import State, fresh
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

    adapter = _Adapter(opt)
    return optax.GradientTransformationExtraArgs(adapter.init, adapter.update)


class _Adapter:
    """Its methods are Optax's pair of functions, and are pickled as the optimizer alone."""

    def __init__(self, opt: Optimizer) -> None:
        self._opt, self._step = opt, InPlace(functools.partial(updates_of, opt))

    def init(self, params: PyTree) -> PyTree:
        if type(params).__name__ == "_ParamsPlaceholder":  # From `optax.tree_map_params`.
            return _placeholder_state(self._opt, params)
        return _empty_state(self._opt) if _is_empty(params) else self._opt.init(params)

    def update(self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, State]:
        if params is None:
            raise ValueError(
                "A transformation from to_optax needs the parameters: call `tx.update(grads, state, params)`."
            )
        if isinstance(state, State) and not any(state.slots.values()) and _is_empty(params):
            return jax.tree.map(jnp.zeros_like, params), state
        return self._step(params, state, to_dense(updates), **(extra if self._opt._programs.has_optax else {}))

    def __reduce__(self) -> tuple[object, ...]:
        return _Adapter, (self._opt,)


def _is_empty(params: PyTree) -> bool:
    """Whether there is nothing to train, as for a label that `optax.partition` gives to no leaf."""
    return all(paths.is_array(leaf) and not paths.is_trainable(leaf) for leaf in jax.tree.leaves(params))


def _empty_state(opt: Optimizer) -> State:
    outer = tuple(label for label, stage in opt._stages.items() if stage.phase == "accumulate")
    return fresh(Plan(opt._stages, {}, frozenset(), (), jax.tree.structure(None), outer), {})


def _placeholder_state(opt: Optimizer, placeholder: Any) -> State:
    """The state as `optax.tree_map_params` asks for it, with its placeholder for all that depends on the parameters."""
    state = _empty_state(opt)
    stages = {label: placeholder if opt._stages[label].sees_paths else shared for label, shared in state.stages.items()}
    log = 0 if has_exact(opt._node) else state.log  # Ledgers add keys to it, so it then stands as one leaf.
    return state._replace(stages=stages, slots=placeholder, ledgers=placeholder, log=log)
