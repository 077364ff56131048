"""`gradient_stage` and `parameter_stage`: from a function of one array to a stage before or after the rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from fnopt.optim import hyper
from fnopt.optim.counts import incremented
from fnopt.optim.hyper import Hyperparameters
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Applied, Idle, Mask, Prepared, Scope, Shared, Slots, StepInputs
from fnopt.params.static import Static
from fnopt.rules.formula import ArrayFunction, Formula, FormulaStage, InitSlots, SpanOption


def gradient_stage(
    function: ArrayFunction | None = None, /, *, init: InitSlots | None = None, span: SpanOption = "element"
) -> Any:
    """Turn a function of one array into a stage that changes the gradient or, after the rule, its update.

    The function is `(param, grad, *slots, *, ...) -> (grad, *slots)`, on arrays of at least float32. For a table
    it sees the touched rows, with repeated ids summed. Its keyword-only arguments are the hyperparameters, each of
    which may be given a schedule. One named `count` is given the number of this step, from 1. The result is called
    as `my_stage(name=None, **hyperparameters)`.

    Inside `exact` it runs on every row, so a table's step is dense, with a warning.

    Args:
        function: The formula.
        init: The slots' initial values, as for `rule`.
        span: What the formula must see at once, as for `rule`: `"element"`, `"row"` or the whole `"leaf"`.

    >>> import fnopt
    >>> @gradient_stage
    ... def l2(param, grad, *, strength):
    ...     return grad + strength * param
    >>> opt, table = fnopt.chain(l2(strength=0.5), fnopt.sgd(1.0)), jnp.ones(3)
    >>> opt.update(table, fnopt.Rows([1], [2.0], 3), opt.init(table))[0].tolist()
    [1.0, -1.5, 1.0]
    """
    if function is None:
        return functools.partial(gradient_stage, init=init, span=span)
    return StageFormula(function, "grad", init, span)


def parameter_stage(
    function: ArrayFunction | None = None, /, *, init: InitSlots | None = None, span: SpanOption = "element"
) -> Any:
    """Turn a function of one array into a stage that changes the parameter after the rule.

    The function is `(param, *slots, *, ...) -> (param, *slots)`. All else is as for `gradient_stage`.

    Args:
        function: The formula.
        init: The slots' initial values, as for `rule`.
        span: What the formula must see at once, as for `rule`: `"element"`, `"row"` or the whole `"leaf"`.

    >>> import fnopt
    >>> @parameter_stage
    ... def soft_threshold(param, *, by):
    ...     return param - jnp.clip(param, -by, by)
    >>> opt, table = fnopt.chain(fnopt.sgd(1.0), soft_threshold(by=0.5)), jnp.ones(3)
    >>> opt.update(table, fnopt.Rows([0, 1], [0.75, 3.0], 3), opt.init(table))[0].tolist()
    [0.0, -1.5, 1.0]
    """
    if function is None:
        return functools.partial(parameter_stage, init=init, span=span)
    return StageFormula(function, "param", init, span)


def builtin_stage(
    phase: Literal["grad", "param"],
    idle: Callable[[Hyperparameters], Idle | str],
    span: SpanOption = "element",
    check: Callable[[str, jax.ShapeDtypeStruct], None] | None = None,
) -> Callable[[ArrayFunction], "StageFormula"]:
    """The decorator for fnopt's stages, which can also say what they do under `exact`."""
    return functools.partial(StageFormula, phase=phase, span=span, idle=idle, builtin=True, check=check)


@dataclasses.dataclass(frozen=True, eq=False)
class StageFormula(Formula):
    """What the decorators return. Calling it with hyperparameters gives an `Optimizer`."""

    check: Callable[[str, jax.ShapeDtypeStruct], None] | None = None
    """Raises for a leaf that the formula does not suit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_plain = all(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in self.positional.values())
        is_mixed_up = list(self.positional)[:1] == ["grad"] or "grad" in self.slot_names
        if len(self.positional) < len(self.inputs) or not is_plain or is_mixed_up:
            raise TypeError(
                f"A {'gradient' if self.phase == 'grad' else 'parameter'} stage is a function "
                f"`({', '.join(self.inputs)}, *slots, *, ...)`, with its hyperparameters after the `*`, but "
                f"{self.name} takes {list(self.positional)} by position."
            )
        if "name" in self.keywords:
            raise TypeError(f"{self.name} cannot have a hyperparameter 'name', which is the stage's key in the state.")

    def __call__(self, *unexpected: object, name: str | None = None, **hyperparameters: object) -> Optimizer:
        if unexpected:
            keywords = ", ".join(f"{keyword}=..." for keyword in self.keywords if keyword != "count")
            raise TypeError(f"{self.name} takes its hyperparameters by keyword, as in {self.name}({keywords}).")
        return self.build(name, hyperparameters)

    def build(self, name: str | None, given: Hyperparameters, decay_mask: Mask | None = None) -> Optimizer:
        stage = (_GradientStage if self.phase == "grad" else _ParameterStage)(
            name=hyper.stage_name(self.name, name),
            kind=self.name,
            formula=self,
            values=tuple(self.with_defaults(self.name, given).items()),
            decay_mask=None if decay_mask is None else Static(decay_mask),
        )
        return Optimizer(stage)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _Stage(FormulaStage):
    formula: StageFormula

    def arguments(self) -> Hyperparameters:
        return self.hyperparameters | ({"mask": self.decay_mask.value} if self.decay_mask else {})

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        super().verify(path, param, packed)
        if self.formula.check:
            self.formula.check(path, param)

    def idle(self) -> Idle | str:
        if self.formula.idle:
            return self.formula.idle(self.hyperparameters)
        return "it may change rows whose gradient is zero (outside `exact` it acts on the touched rows alone)"

    @property
    def corrects_bias(self) -> bool:
        return "count" in self.formula.keywords

    def init_shared(self, scope: Scope) -> Shared:
        return {"count": jnp.zeros((), jnp.int32)} if "count" in self.formula.keywords else {}

    def prepare(self, shared: Shared, inputs: StepInputs) -> Prepared:
        count = incremented(shared.get("count", inputs.step))
        values = self._values_at(inputs.step, count, inputs.scope.dtype)
        return Prepared(values, shared and {"count": count})


class _GradientStage(_Stage):
    phase: ClassVar = "grad"

    @property
    def reads_rows(self) -> bool:
        return not self.formula.builtin

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Hyperparameters) -> Applied:
        return param, *self.formula.step(param, grad, slots, context)


class _ParameterStage(_Stage):
    phase: ClassVar = "param"
    decay_key: ClassVar = "d"
