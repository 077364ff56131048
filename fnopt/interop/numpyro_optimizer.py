"""An optimizer for NumPyro's `SVI` whose tables stay sparse."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from numpyro.optim import _NumPyroOptim

from fnopt import jax_internals
from fnopt.interop.lag import with_lag
from fnopt.optim.combinators import OptimizerLike, node_of, skip_nonfinite
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.state import State
from fnopt.optim.train import train_step
from fnopt.params.paths import Pattern, PyTree, globs
from fnopt.sparse.reuse import TracedLoss

Objective = Callable[[PyTree], tuple[jax.Array, PyTree]]
OptimState = tuple[Any, tuple[PyTree, State]]
_GUARD = "stable_update"
_known_step = functools.lru_cache(maxsize=8)(train_step)


class NumPyroOptimizer(_NumPyroOptim):
    """An fnopt optimizer for NumPyro's `SVI`. A parameter that a subsampled plate reads is stepped by rows.

    Tables are updated in place by `svi.run(..., progress_bar=False)` and `jax.jit(svi.update, donate_argnums=0)`.
    NumPyro's progress bar and a bare `svi.update` donate nothing, so there each step copies each table.

    `svi_state.optim_state` is `(count, (params, state))`, with unconstrained parameters. Under `exact` their idle rows
    lag as with `lag=True`, and whatever `SVI` returns is up to date.

    Args:
        opt: The optimizer. Its patterns match the names of `param` sites, such as `"z_auto_loc"`.
        sparse: As for `train_step`.
        dense: As for `train_step`.

    Attributes:
        opt: The optimizer whose methods take that `params` and `state`.

    >>> import fnopt, numpyro
    >>> def model(rows):
    ...     numpyro.factor("reward", numpyro.param("w", jnp.zeros(3))[rows].sum())
    >>> svi = numpyro.infer.SVI(model, lambda rows: None, NumPyroOptimizer(fnopt.sgd(0.5)), numpyro.infer.Trace_ELBO())
    >>> svi.run(jax.random.key(0), 2, jnp.array([1]), progress_bar=False).params["w"].tolist()
    [0.0, 1.0, 0.0]
    """

    def __init__(self, opt: OptimizerLike, *, sparse: Pattern | None = None, dense: Pattern | None = None) -> None:
        self.opt = Optimizer(with_lag(node_of(opt, "NumPyroOptimizer"), True))  # `SVI` steps inside its own `jit`.
        self._options: dict[str, Any] = dict(has_aux=True, donate=False, sparse=globs(sparse), dense=globs(dense))

    def init(self, params: PyTree) -> OptimState:
        params = jax.tree.map(jnp.array, params)  # The guide keeps its initial values, so they must not be donated.
        return jnp.array(0), (params, self.opt.init(params))

    def get_params(self, state: OptimState) -> PyTree:
        params, own = state[1]
        return self.opt.settled(params, own) if own.ledgers else params

    def update(self, g: PyTree, state: OptimState, value: Any = None) -> OptimState:
        count, (params, own) = state
        extra = {"value": value} if value is not None and self.opt._programs.has_optax else {}
        return count + 1, self.opt.update(params, g, own, **extra)

    def eval_and_update(
        self, fn: Objective, state: OptimState, forward_mode_differentiation: bool = False
    ) -> tuple[PyTree, OptimState]:
        params, own, output = self._step(self.opt, fn, *state[1], forward_mode_differentiation)
        return output, (state[0] + 1, (params, own))

    def eval_and_stable_update(
        self, fn: Objective, state: OptimState, forward_mode_differentiation: bool = False
    ) -> tuple[PyTree, OptimState]:
        def strict(params: PyTree) -> tuple[jax.Array, PyTree]:
            loss, aux = fn(params)
            return loss * jnp.where(jnp.isfinite(loss), 1, jnp.nan), aux  # The guard sees only the gradient.

        # The guard's counter lives for one step, so that both kinds of update take the same state.
        count, (params, own) = state
        own = own._replace(stages=own.stages | {_GUARD: {"skips": jnp.int32(0)}}, slots=own.slots | {_GUARD: {}})
        guarded = skip_nonfinite(self.opt, name=_GUARD)
        params, own, (loss, aux) = self._step(guarded, strict, params, own, forward_mode_differentiation)
        skips, _ = own.stages.pop(_GUARD)["skips"], own.slots.pop(_GUARD)
        return (jnp.where(skips, jnp.nan, loss), aux), (count + 1 - skips, (params, own))

    def _step(self, opt: Optimizer, fn: Objective, params: PyTree, state: State, forward_mode: bool) -> PyTree:
        fn = _in_forward_mode(fn) if forward_mode else fn
        if jax_internals.is_staging():
            return train_step(fn, opt, **self._options)(params, state)
        loss, constants = TracedLoss.of(fn, params)  # `fn` is a new closure at every call, which would compile anew.
        return _known_step(loss, opt, **self._options)(params, state, constants)


def _in_forward_mode(fn: Objective) -> Objective:
    """A function with the value and gradient of `fn`, which itself is differentiated only in forward mode."""

    def linearized(params: PyTree) -> tuple[jax.Array, PyTree]:
        at = lax.stop_gradient(params)
        grads, (loss, aux) = jax.jacfwd(lambda at: ((output := fn(at))[0], output), has_aux=True)(at)
        return loss + sum(jax.tree.leaves(jax.tree.map(lambda g, x, a: jnp.vdot(g, x - a), grads, params, at))), aux

    return linearized
