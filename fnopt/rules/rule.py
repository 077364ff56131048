"""`rule`: from a formula for one array to an optimizer."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fnopt.optim import hyper
from fnopt.optim.counts import incremented
from fnopt.optim.hyper import Hyperparameters
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle, Mask, Metrics, Prepared, Scope, Shared, Slots, StepInputs
from fnopt.params.static import Static
from fnopt.rules.formula import ArrayFunction, Formula, FormulaStage, InitSlots, SpanOption

_TYPED_SLOTS = {"mu_dtype": "mu", "accumulator_dtype": "velocity"}
"""Optax's options for the dtype of a single slot, and the slot that each means."""


class Options(TypedDict, total=False):
    """The keywords that every rule takes.

    Attributes:
        learning_rate: Optax's name for `lr`.
        name: Its key in the state and in `info`, to tell two alike apart.
        rounding: How results are written to 16-bit parameters and slots. `"stochastic"`, the default,
            keeps updates that are smaller than the spacing of the type; `"nearest"` loses them.
        slot_dtype: `jnp.bfloat16` halves the slots. By default they are at least float32.
        mu_dtype: As `slot_dtype`, for the first moment alone, in a rule that has one.
        accumulator_dtype: As `slot_dtype`, for the velocity alone, in a rule that has one.
    """

    learning_rate: hyper.Rate
    name: str
    rounding: Literal["stochastic", "nearest"]
    slot_dtype: DTypeLike | None
    mu_dtype: DTypeLike | None
    accumulator_dtype: DTypeLike | None


def rule(
    function: ArrayFunction | None = None, /, *, init: InitSlots | None = None, span: SpanOption = "element"
) -> Any:
    """Turn a formula for one array into an optimizer that is sparse, composable and saved like any other.

    The function is `(param, grad, *slots, *, lr, ...) -> (param, *slots)`, on arrays of at least float32.
    Its keyword-only arguments are the hyperparameters. One named `count` is given the number of this step,
    from 1, since the leaf's first or a `restart`. The result is called as `my_rule(lr, **hyperparameters)`.
    A function given for a hyperparameter is a schedule of the step, from 0, unless the formula itself calls it.

    Args:
        function: The formula.
        init: `init(param, hyperparameters)` gives, by name, the slots that do not start as zeros: a number,
            an array whose first axis is the parameter's, or None for a slot that is not needed.
        span: What the formula must see at once: `"element"`, `"row"` or the whole `"leaf"`, which makes a
            table's step dense. It may be a function of the leaf's number of axes. `init` reads the formula's
            jaxpr, and refuses one that couples more than it says or depends on a row's position, as noise does.

    >>> import fnopt
    >>> @rule
    ... def signum(param, grad, velocity, *, lr, beta=0.9):
    ...     velocity = beta * velocity + (1 - beta) * grad
    ...     return param - lr * jnp.sign(velocity), velocity
    >>> opt, table = signum(0.5), jnp.zeros(3)
    >>> opt.update(table, fnopt.Rows([1], [7.0], 3), opt.init(table))[0].tolist()
    [0.0, -0.5, 0.0]
    """
    if function is None:
        return functools.partial(rule, init=init, span=span)
    return RuleFormula(function, "rule", init, span)


def builtin_rule(
    init: InitSlots | None = None,
    span: SpanOption = "element",
    idle: Callable[[Hyperparameters], Idle | str] | None = None,
    linear: bool = False,
    rates: tuple[str, ...] = ("lr",),
) -> Callable[[ArrayFunction], "RuleFormula"]:
    """The decorator for fnopt's rules: `rule`, with the other fields of `RuleFormula`."""
    return lambda function: RuleFormula(function, "rule", init, span, idle, builtin=True, linear=linear, rates=rates)


@dataclasses.dataclass(frozen=True, eq=False)
class RuleFormula(Formula):
    """What `rule` returns. Calling it with hyperparameters gives an `Optimizer`."""

    linear: bool = False
    """Whether, without momentum, the step is a multiple of the gradient."""
    rates: tuple[str, ...] = ("lr",)
    """The hyperparameters that `set_lr` changes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.positional) < 2 or "lr" not in self.keywords:
            raise TypeError(f"A rule is a function `(param, grad, *slots, *, lr, ...)`, but {self.name} is not.")

    def __call__(
        self,
        lr: hyper.Rate | None = None,
        *,
        name: str | None = None,
        rounding: str = "stochastic",
        slot_dtype: DTypeLike | None = None,
        **hyperparameters: object,
    ) -> Optimizer:
        options = {"name": name, "rounding": rounding, "slot_dtype": slot_dtype}
        for key in (hyperparameters.keys() - self.keywords.keys()) & Options.__annotations__.keys():
            options[key] = hyperparameters.pop(key)
        default = self.keywords["lr"].default
        if lr is None and "learning_rate" not in options and default is not inspect.Parameter.empty:
            lr = default
        return self.build(self.name, lr, hyperparameters, **options)

    def build(
        self, kind: str, lr: hyper.Rate | None, given: Hyperparameters, decay_mask: Mask = None, /, **options: Any
    ) -> Optimizer:
        """The optimizer that the public function named `kind` returns, with its `Options` checked.

        Leaves that are False in `decay_mask` get no `weight_decay`.
        """
        if lr is not None and options.get("learning_rate") is not None:
            raise TypeError(f"{kind} got both lr and learning_rate, which are two names for one rate. Pass one.")
        lr = options.get("learning_rate") if lr is None else lr
        unknown = (given.keys() - self.keywords.keys()) | (options.keys() - Options.__annotations__.keys())
        unknown |= {key for key, slot in _TYPED_SLOTS.items() if key in options and slot not in self.slot_names}
        if unknown:
            raise self.unknown_keyword(kind, min(unknown))
        rate = {"lr": hyper.rate(kind, "lr", lr)}
        values = {**rate, **self.with_defaults(kind, {**given, **rate})}
        rounding = options.get("rounding", "stochastic")
        if rounding not in ("stochastic", "nearest"):
            raise ValueError(f"{kind} needs rounding to be 'stochastic' or 'nearest', but got {rounding!r}.")
        stage = Rule(
            name=hyper.stage_name(kind, options.get("name")),
            kind=kind,
            formula=self,
            values=tuple(values.items()),
            rounding=rounding,
            slot_dtype=None if options.get("slot_dtype") is None else _slot_dtype(kind, options["slot_dtype"]),
            dtypes=tuple((key, _slot_dtype(kind, options[key])) for key in _TYPED_SLOTS if options.get(key)),
            decay_mask=None if decay_mask is None else Static(decay_mask),
        )
        return Optimizer(stage)


def _slot_dtype(kind: str, dtype: DTypeLike) -> np.dtype:
    if jnp.dtype(dtype).name not in ("bfloat16", "float32", "float64"):
        raise ValueError(
            f"{kind} cannot keep slots in {jnp.dtype(dtype).name}. Use jnp.bfloat16 for 16 bits: in "
            "float16 the square of a gradient below 2e-4 is zero."
        )
    return jnp.dtype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Rule(FormulaStage):
    """The stage that updates the parameter. Its shared state is the step count and the overrides of `set_lr`."""

    formula: RuleFormula
    rounding: str = "stochastic"
    slot_dtype: np.dtype | None
    dtypes: tuple[tuple[str, np.dtype], ...] = ()
    """The options of `_TYPED_SLOTS` that were given."""
    one_count: bool = dataclasses.field(default=False, compare=False)
    """Whether a leaf that is added later is meant to join the count where it stands, as in DyNet."""
    phase: ClassVar = "rule"
    decay_key: ClassVar = "weight_decay"

    def init_shared(self, scope: Scope) -> Shared:
        overrides = {"lr_fixed": jnp.full((), -1, jnp.float32), "lr_scale": jnp.ones((), jnp.float32)}
        return {"count": jnp.zeros((), jnp.int32), **overrides}

    def init(self, path: str, scope: Scope) -> Slots:
        slots, dtypes = super().init(path, scope), {_TYPED_SLOTS[key]: dtype for key, dtype in self.dtypes}
        return {name: slot.astype(dtypes.get(name) or self.slot_dtype or slot.dtype) for name, slot in slots.items()}

    def prepare(self, shared: Shared, inputs: StepInputs) -> Prepared:
        count, dtype = incremented(shared["count"]), inputs.scope.dtype
        values = self._values_at(inputs.step, count, dtype) | self._rates(shared, inputs.step, dtype)
        return Prepared(values, shared | {"count": count})

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        return self._rates(shared, step, float)

    def idle(self) -> Idle | str:
        if self.formula.idle:
            return self.formula.idle(self.hyperparameters | self.schedules)
        return "its idle steps depend on each other"

    def at_rate(self, context: Hyperparameters, factor: hyper.Scalar) -> Hyperparameters:
        return {**context, **{key: factor * context[key] for key in self.formula.rates if context.get(key) is not None}}

    @property
    def is_linear(self) -> bool:
        return self.formula.linear and hyper.is_zero(self.hyperparameters.get("momentum"))

    @property
    def keeps_nonfinite(self) -> bool:
        """A user's slot may ignore the gradient, and a velocity may be absent or clipped."""
        return self.formula.builtin and bool(set(self.formula.slot_names) - {"velocity"})

    @property
    def may_square(self) -> bool:
        return self.keeps_nonfinite or not self.formula.builtin

    @property
    def corrects_bias(self) -> bool:
        uses_count = "count" in self.formula.keywords and self.hyperparameters.get("bias_correction", True)
        return uses_count and not self.one_count

    def arguments(self) -> Hyperparameters:
        """All but the hyperparameters that are off by default and still are."""
        public = getattr(sys.modules[self.formula.__module__], self.kind) if self.formula.builtin else None
        keywords = inspect.signature(public).parameters if public else self.formula.keywords

        def is_off(key: str, value: object) -> bool:
            return key != "lr" and hyper.is_zero(value) and (key not in keywords or value == keywords[key].default)

        shown = {key: value for key, value in self.values if not is_off(key, value)}
        shown |= {"rounding": self.rounding} if self.rounding != "stochastic" else {}
        shown |= {key: dtype.name for key, dtype in self.dtypes}
        shown |= (
            {"mask" if "mask" in keywords else "weight_decay_mask": self.decay_mask.value} if self.decay_mask else {}
        )
        return shown | ({"slot_dtype": self.slot_dtype.name} if self.slot_dtype else {})

    def _rates(self, shared: Shared, step: jax.Array, dtype: DTypeLike) -> Metrics:
        """The learning rates of one step, with the overrides of `set_lr`."""

        def overridden(schedule: object) -> jax.Array:
            rate = jnp.asarray(hyper.at_step(schedule, step, dtype), dtype)
            fixed, scale = shared["lr_fixed"].astype(rate.dtype), shared["lr_scale"].astype(rate.dtype)
            return scale * jnp.where(fixed < 0, rate, fixed)

        return {key: overridden(rate) for key, rate in self.values if key in self.formula.rates and rate is not None}
