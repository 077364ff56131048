"""`rule`: from a formula for one array to an optimizer."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnopt.optim import hyper, probe
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle, Prepared, Scope, Span, Stage, StepInputs
from fnopt.params.paths import Arrays, is_trainable
from fnopt.params.static import Static

_TYPED_SLOTS = {"mu_dtype": "mu", "accumulator_dtype": "velocity"}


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
    slot_dtype: Any
    mu_dtype: Any
    accumulator_dtype: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """What `rule` returns. Calling it with hyperparameters gives an `Optimizer`."""

    function: Callable[..., Any]
    init: Callable[[jax.Array, Mapping[str, Any]], Mapping[str, Any]] | None = None
    span: Span | Callable[[int], Span] = "element"
    idle: Callable[[Mapping[str, Any]], Idle | str] | None = None
    linear: bool = False
    trusted: bool = False
    rates: tuple[str, ...] = ("lr",)
    """The hyperparameters that `set_lr` changes."""

    def __post_init__(self) -> None:
        self.__dict__.update(__doc__=self.function.__doc__, __name__=self.name, __module__=self.function.__module__)
        if len(self._positional) < 2 or "lr" not in self._keywords:
            raise TypeError(f"A rule is a function `(param, grad, *slots, *, lr, ...)`, but {self.name} is not.")
        if not callable(self.span) and self.span not in ("element", "row", "leaf"):
            raise ValueError(f"The span of {self.name} must be 'element', 'row' or 'leaf', but is {self.span!r}.")

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, which now stands for the formula."""
        name = getattr(self.function, "__name__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Formula, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        return {n: p for n, p in inspect.signature(self.function).parameters.items() if p.kind is p.KEYWORD_ONLY}

    @functools.cached_property
    def _positional(self) -> list[str]:
        return [name for name in inspect.signature(self.function).parameters if name not in self._keywords]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "rule").strip("_<>")

    def __call__(
        self,
        lr: hyper.Rate | None = None,
        *,
        name: str | None = None,
        rounding: str = "stochastic",
        slot_dtype: Any = None,
        **hyperparameters: Any,
    ) -> Optimizer:
        default: Any = self._keywords["lr"].default
        options = {"name": name, "rounding": rounding, "slot_dtype": slot_dtype}
        shared = (hyperparameters.keys() - self._keywords.keys()) & Options.__annotations__.keys()
        options |= {key: hyperparameters.pop(key) for key in shared}
        if lr is None and "learning_rate" not in options and default is not inspect.Parameter.empty:
            lr = default
        return self.build(self.name, lr, hyperparameters, **options)

    def build(
        self, kind: str, lr: Any, hyperparameters: Mapping[str, Any], decay_mask: Any = None, /, **options: Any
    ) -> Optimizer:
        """The optimizer that the function `kind` returns. Leaves that `decay_mask` leaves out get no `weight_decay`."""
        if lr is not None and options.get("learning_rate") is not None:
            raise TypeError(f"{kind} got both lr and learning_rate, which are two names for one rate. Pass one.")
        lr = options.get("learning_rate") if lr is None else lr
        known = {name: p.default for name, p in self._keywords.items() if name not in ("lr", "count")}
        unknown = (hyperparameters.keys() - known.keys()) | (options.keys() - Options.__annotations__.keys())
        unknown |= {key for key, slot in _TYPED_SLOTS.items() if key in options and slot not in self._positional}
        if unknown:
            raise TypeError(f"{kind} has no hyperparameter {sorted(unknown)[0]!r}. It has {['lr', *known]}.")
        values = {"lr": hyper.rate(kind, "lr", lr), **known, **hyperparameters}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise TypeError(f"{kind} needs a value for {missing[0]!r}.")
        rounding = options.get("rounding", "stochastic")
        if rounding not in ("stochastic", "nearest"):
            raise ValueError(f"{kind} needs rounding to be 'stochastic' or 'nearest', but got {rounding!r}.")
        stage = Rule(
            name=hyper.stage_name(kind, options.get("name")),
            made_by=kind,
            formula=self,
            values=tuple(values.items()),
            write=rounding,
            slot_dtype=_slot_dtype(kind, options.get("slot_dtype")),
            dtypes=tuple((key, _slot_dtype(kind, options[key])) for key in _TYPED_SLOTS if options.get(key)),
            decay_mask=None if decay_mask is None else Static(decay_mask),
        )
        return Optimizer(stage)

    def slots(self, param: jax.Array, values: Mapping[str, Any]) -> Arrays:
        given = self.init(param, values) if self.init else {}
        if unknown := given.keys() - self._positional[2:]:
            raise TypeError(
                f"The init of {self.name} gives {sorted(unknown)}, but its slots are {self._positional[2:]}."
            )
        slots = {}
        for name in self._positional[2:]:
            if (start := given.get(name, 0.0)) is not None:
                slots[name] = (
                    jnp.array(start, param.dtype) if jnp.ndim(start) else jnp.full(param.shape, start, param.dtype)
                )
        return slots

    def step(self, param: jax.Array, grad: jax.Array, slots: Arrays, values: Mapping[str, Any]) -> tuple[Any, Arrays]:
        names = self._positional[2:]
        own = {name: _typed(values[name], param.dtype) for name in self._keywords if name in values}
        result = self.function(param, grad, *(slots.get(name) for name in names), **own)
        result = result if isinstance(result, tuple | list) else (result,)
        if len(result) != 1 + len(names):
            raise TypeError(
                f"{self.name} must return ({', '.join(['param', *names])}), but returned {len(result)} values."
            )
        new = dict(zip(names, result[1:]))
        for name, before, after in (("param", param, result[0]), *((n, slots[n], new[n]) for n in slots)):
            if jnp.shape(after) != before.shape:
                raise ValueError(
                    f"{self.name} changed the shape of its {name} from {before.shape} to {jnp.shape(after)}."
                )
        return result[0].astype(param.dtype), {name: new[name].astype(slots[name].dtype) for name in slots}


def _slot_dtype(kind: str, dtype: Any) -> Any:
    if dtype is not None and jnp.dtype(dtype).name not in ("bfloat16", "float32", "float64"):
        raise ValueError(
            f"{kind} cannot keep slots in {jnp.dtype(dtype).name}. Use jnp.bfloat16 for 16 bits: in "
            "float16 the square of a gradient below 2e-4 is zero."
        )
    return dtype and jnp.dtype(dtype)


def _typed(value: Any, dtype: Any) -> Any:
    return value.astype(dtype) if is_trainable(value) else value


def rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    init: Callable[[jax.Array, Mapping[str, Any]], Mapping[str, Any]] | None = None,
    span: Span | Callable[[int], Span] = "element",
) -> Any:
    """Turn a formula for one array into an optimizer that is sparse, composable and saved like any other.

    The function is `(param, grad, *slots, *, lr, ...) -> (param, *slots)`, on arrays of at least float32.
    Its keyword-only arguments are the hyperparameters. One named `count` is given the number of this step,
    from 1, since the start or the last `restart`. The result is called as `my_rule(lr, **hyperparameters)`.

    Args:
        function: The formula.
        init: `init(param, hyperparameters)` gives, by name, the slots that do not start as zeros: a number,
            an array whose first axis is the parameter's, or None for a slot that is not needed.
        span: What the formula must see at once: `"element"`, `"row"` or the whole `"leaf"`, which makes a
            table's step dense. It may be a function of the leaf's number of axes. `init` tries the formula
            and refuses one that couples more than it says.

    >>> import fnopt
    >>> @rule
    ... def signum(param, grad, velocity, *, lr, beta=0.9):
    ...     velocity = beta * velocity + (1 - beta) * grad
    ...     return param - lr * jnp.sign(velocity), velocity
    >>> opt, table = signum(0.5), jnp.zeros(3)
    >>> opt.update(table, fnopt.Rows([1], [7.0], 3), opt.init(table))[0].tolist()
    [0.0, -0.5, 0.0]
    """
    return functools.partial(rule, init=init, span=span) if function is None else Formula(function, init, span)


def shipped(**traits: Any) -> Callable[[Callable[..., Any]], Formula]:
    """`rule`, with the traits that only the library's own formulas declare. Their span is not tried."""
    return lambda function: dataclasses.replace(rule(function), trusted=True, **traits)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Rule(Stage):
    """A formula with values for its hyperparameters."""

    made_by: str
    formula: Formula
    values: tuple[tuple[str, Any], ...]
    write: str
    slot_dtype: Any
    dtypes: tuple[tuple[str, Any], ...] = ()
    """The options that give one slot a type of its own."""
    decay_mask: Static | None = None
    one_count: bool = dataclasses.field(default=False, compare=False)
    """Whether a leaf that is added later is meant to join the count where it stands, as in DyNet."""
    phase: ClassVar = "rule"

    @property
    def kind(self) -> str:
        return self.made_by

    @property
    def rounding(self) -> str:
        return self.write

    @property
    def mask(self) -> Any:
        return self.decay_mask and self.decay_mask.value

    def masked(self) -> "Rule":
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["values"] = tuple((dict(self.values) | {"weight_decay": 0.0}).items())
        return _Undecayed(**fields)

    @property
    def is_linear(self) -> bool:
        return self.formula.linear and hyper.is_zero(dict(self.values).get("momentum"))

    @property
    def keeps_nonfinite(self) -> bool:
        """A user's slot may ignore the gradient, and a velocity may be absent or clipped."""
        slots = set(self.formula._positional[2:])
        return self.formula.trusted and bool(slots - {"velocity"})

    @property
    def corrects_bias(self) -> bool:
        return (
            "count" in self.formula._keywords and dict(self.values).get("bias_correction", True) and not self.one_count
        )

    def arguments(self) -> Mapping[str, Any]:
        """All but the hyperparameters that are off by default and still are."""
        maker = getattr(sys.modules[self.formula.__module__], self.kind) if self.formula.trusted else None
        keywords = inspect.signature(maker).parameters if maker else self.formula._keywords

        def is_off(key: str, value: Any) -> bool:
            return key != "lr" and hyper.is_zero(value) and (key not in keywords or value == keywords[key].default)

        shown = {key: value for key, value in self.values if not is_off(key, value)}
        shown |= {"rounding": self.write} if self.write != "stochastic" else {}
        shown |= {key: dtype.name for key, dtype in self.dtypes}
        shown |= {"mask" if "mask" in keywords else "weight_decay_mask": self.mask} if self.decay_mask else {}
        return shown | ({"slot_dtype": self.slot_dtype.name} if self.slot_dtype else {})

    def span(self, ndim: int) -> Span:
        return self.formula.span(ndim) if callable(self.formula.span) else self.formula.span

    def idle(self) -> Idle | str:
        return self.formula.idle(dict(self.values)) if self.formula.idle else "its idle steps depend on each other"

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        super().verify(path, param, packed)
        span = self.span(param.ndim)
        if span == "leaf" or not param.ndim or self.formula.trusted:
            return
        if not self._keeps_apart(span, param.shape[1:]):
            wider = "'row' if it couples only the entries of a row, or 'leaf'" if span == "element" else "'leaf'"
            raise ValueError(
                f"The rule {self.kind} has span={span!r}, but on {path!r} it does not treat each {span} on its own, so "
                f"a step on a few rows would give other numbers. Declare it with @fnopt.rule(span=...): {wider}."
            )

    @functools.cached_property
    def _keeps_apart(self) -> Callable[[Span, tuple[int, ...]], bool]:
        def two_steps(param: jax.Array, grad: jax.Array, slots: Arrays) -> Any:
            values = self._at(jnp.int32(1), jnp.float32(2)) | {"lr": jnp.float32(0.1)}
            param, slots = self.formula.step(param, jnp.cos(grad), slots, values)
            return self.formula.step(param, grad, slots, values)

        init = functools.partial(self.formula.slots, values=dict(self.values))
        return functools.cache(functools.partial(probe.keeps_apart, init, two_steps))

    def _at(self, step: jax.Array, count: jax.Array) -> dict[str, Any]:
        """The hyperparameters of a step. `count` has the float type that they are to have."""
        scheduled = (*self.formula.rates, "weight_decay")
        values = {k: hyper.at_step(value, step, count.dtype) if k in scheduled else value for k, value in self.values}
        return values | {"count": count}

    def init_shared(self, scope: Scope) -> Arrays:
        overrides = {"lr_fixed": jnp.full((), -1, jnp.float32), "lr_scale": jnp.ones((), jnp.float32)}
        return {"count": jnp.zeros((), jnp.int32), **overrides}

    def init(self, path: str, scope: Scope) -> Arrays:
        param = scope.params[path]
        slots = self.formula.slots(param, dict(self.values))
        for name, slot in slots.items():
            if slot.shape[:1] != param.shape[:1] and self.span(param.ndim) != "leaf":
                raise ValueError(
                    f"The slot {name!r} of {self.kind} has shape {slot.shape}, but must start with the rows of "
                    f"{path!r}, which has shape {param.shape}. Declare span='leaf' for a slot that rows share."
                )
        own = {_TYPED_SLOTS[key]: dtype for key, dtype in self.dtypes}
        return {name: slot.astype(own.get(name) or self.slot_dtype or slot.dtype) for name, slot in slots.items()}

    def prepare(self, shared: Arrays, inputs: StepInputs) -> Prepared:
        count, dtype = shared["count"] + 1, inputs.scope.dtype
        values = self._at(inputs.step, count.astype(dtype)) | self._rates(shared, inputs.step, dtype)
        return Prepared(values, shared | {"count": count})

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        param, slots = self.formula.step(param, grad, slots, context)
        return param, None, slots

    def info(self, shared: Arrays, step: jax.Array) -> Arrays:
        return self._rates(shared, step, float)

    def _rates(self, shared: Arrays, step: jax.Array, dtype: DTypeLike) -> Arrays:
        rates = {key: rate for key, rate in self.values if key in self.formula.rates and rate is not None}
        return {key: self._overridden(rate, shared, step, dtype) for key, rate in rates.items()}

    def _overridden(self, rate: hyper.Rate, shared: Arrays, step: jax.Array, dtype: DTypeLike) -> jax.Array:
        own = jnp.asarray(hyper.at_step(rate, step, dtype), dtype)
        if own.ndim:
            raise ValueError(f"The schedule of {self.name} must return one number, but returned shape {own.shape}.")
        fixed, scale = shared["lr_fixed"].astype(own.dtype), shared["lr_scale"].astype(own.dtype)
        return scale * jnp.where(fixed < 0, own, fixed)


class _Undecayed(Rule):
    """A rule as the leaves meet it that its mask leaves out."""

    def prepare_leaf(self, path: str, context: Any, scalars: Arrays) -> tuple[Any, Arrays]:
        return context | {"weight_decay": 0.0}, scalars
