"""A state that `vmap` or `pmap` has stacked, with a leading axis of runs on every array."""

import operator
from collections.abc import Callable

import jax
import numpy as np

from fnopt.optim.state import State


def refuse(state: State, call: str) -> None:
    if runs := np.shape(state.step):
        raise ValueError(
            f"{call} got a state that is stacked, as by `vmap` or `pmap`: its step has shape {runs}. Call it under the "
            "same transformation, or on one run: `jax.tree.map(lambda x: x[0], (params, state))`."
        )


def check_each(check: Callable[[State], None], state: State) -> None:
    """Check each run, or the only one."""
    for run in np.ndindex(np.shape(state.step)):
        try:
            check(jax.tree.map(operator.itemgetter(run), state) if run else state)
        except (FloatingPointError, IndexError) as error:
            error.args = (f"In run {list(run)} of the stacked state: {error}",) if run else error.args
            raise
