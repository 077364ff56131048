"""Taking over a state from outside: the checks that need its values, and so are made before a program runs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.core
import numpy as np

from fnopt.optim import ledger as ledgers
from fnopt.optim.log import Log
from fnopt.optim.pending import Owner
from fnopt.optim.plan import Plan
from fnopt.optim.stage import Stage
from fnopt.optim.state import State, made_by
from fnopt.params.paths import PyTree, is_deleted

SETTLE_FIRST = "Call `params, state = old_opt.settle(params, state)` first."


def on_host(array: Any) -> np.ndarray | None:
    """The value of an array that every device has. None if it is traced or was donated."""
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct) or is_deleted(array):
        return None
    return np.asarray(jax.device_get(array))


def is_behind(ledger: Mapping[str, Any]) -> bool | None:
    """Whether steps are pending, if that can be known."""
    clock, settled = on_host(ledger["clock"]), on_host(ledger["settled"])
    return None if clock is None or settled is None else bool((clock != settled).any())


def check_pending(plan: Plan, state: State) -> None:
    """Raise if steps are pending that `plan` would complete with other hyperparameters than they were taken with."""
    if (recorded := on_host(state.log.get("idle_under", ()))) is None or recorded.ndim > 1:
        return
    for path, before in zip(sorted(state.ledgers), recorded.tolist()):
        now = ledgers.signature(plan.leaves[path]) if path in plan.leaves else 0
        if before and now and before != now and is_behind(state.ledgers[path]):
            raise ValueError(
                f"{path!r} has idle steps pending under `exact` that were taken with other hyperparameters, such as "
                f"a momentum, beta or eps, and its idle rows would catch up with the new ones. {SETTLE_FIRST}"
            )


class Handover:
    """What an optimizer does on the host around each program. It reads no array of a state that it returned itself."""

    def __init__(self, stages: Mapping[str, Stage], plan: Callable[[PyTree], Plan]) -> None:
        self._stages, self._plan, self.owner = stages, plan, Owner()
        self.has_average = any(stage.average_slot for stage in stages.values())

    def accept(self, params: PyTree, state: State, is_step: bool = False) -> State:
        """The state to run on. A step holds its optimizer out of sight, so it refuses another one's new state."""
        if not isinstance(state, State):
            return state
        if not self.returned(state):
            if is_step and state.stages.keys() == self._stages.keys():
                self._check_maker(state)
            if state.ledgers and not isinstance(state.step, jax.core.Tracer):
                check_pending(self._plan(params), state)
        return state

    def returned(self, state: State) -> bool:
        """Whether the state is a result of this optimizer."""
        return getattr(state.log, "source", None) is self

    def lending(self, params: PyTree, state: State) -> AbstractContextManager[tuple[PyTree, State]]:
        """The parameters and the accepted state as they are stored, for a program that only reads them."""
        if not (self.has_average or getattr(state, "ledgers", None)):
            return nullcontext((params, state))
        return self.owner.lending(params, self.accept(params, state))

    def release(self, state: State) -> None:
        """Mark a result as this optimizer's own."""
        if isinstance(state.log, Log) and not isinstance(state.step, jax.core.Tracer):
            state.log.source = self

    def _check_maker(self, state: State) -> None:
        recorded = on_host(state.log.get("made_by", 0))
        if recorded is not None and (recorded > 0).all() and (own := made_by(self._stages)) and (recorded != own).any():
            raise ValueError(
                f"The state comes from the `init` of an optimizer with other hyperparameters than this step's, which "
                f"has {', '.join(map(repr, self._stages.values()))}. A step keeps the optimizer that it was made with: "
                "call train_step again with the new one, or use `opt.init(params, keep=state)` with the step's."
            )
