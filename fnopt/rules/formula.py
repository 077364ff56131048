"""What `rule`, `gradient_stage` and `parameter_stage` share: turning a function of one array into a `Stage`."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fnopt.optim import coupling, hyper, probe, selection
from fnopt.optim.hyper import Hyperparameters
from fnopt.optim.stage import Applied, Idle, Scope, Slots, Span, Stage
from fnopt.params.paths import Arrays, PyTree, is_trainable
from fnopt.params.static import Static

Updated = tuple[jax.Array, *tuple[jax.Array | None, ...]]
"""The new array and then its slots, with None for a slot that is left out."""
ArrayFunction = Callable[..., Any]
"""Takes arrays by position and hyperparameters by keyword. Returns one array, followed by its slots if it has any."""
SlotValues = Mapping[str, ArrayLike | None]
"""The initial value of each slot that does not start as zeros. None leaves the slot out."""
InitSlots = Callable[[jax.Array, Hyperparameters], SlotValues]
SpanOption = Span | Callable[[int], Span]
"""A span, or a function from a leaf's number of axes to one."""

_WHOLE_COUNT = "count as int32"
_DECORATORS = {"grad": "gradient_stage", "rule": "rule", "param": "parameter_stage"}


@dataclasses.dataclass(frozen=True, eq=False)
class Scheduled:
    """A schedule, as `Formula.idle` sees it: a function from a step's hyperparameters to the one called `key`."""

    key: str
    schedule: Callable[[jax.Array], Any]

    def __call__(self, context: Hyperparameters) -> hyper.Scalar:
        return context[self.key]

    @functools.cached_property
    def range(self) -> tuple[float, float] | None:
        return probe.range_of(self.schedule)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A decorated function. The names of its slots and hyperparameters are read from its signature."""

    function: ArrayFunction
    phase: Literal["grad", "rule", "param"]
    init: InitSlots | None = None
    span: SpanOption = "element"
    idle: Callable[[Hyperparameters], Idle | str] | None = None
    """For `exact`: the closed form of a zero-gradient step, or the reason why there is none."""
    builtin: bool = False
    """Whether it is one of fnopt's, whose span needs no checking."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"fnopt.{_DECORATORS[self.phase]} decorates a function, but got {self.function!r}.")
        self.__dict__.update(__doc__=self.function.__doc__, __name__=self.name, __module__=self.function.__module__)
        if not callable(self.span) and self.span not in ("element", "row", "leaf"):
            raise ValueError(f"The span of {self.name} must be 'element', 'row' or 'leaf', but is {self.span!r}.")

    def __reduce__(self) -> tuple[object, ...]:
        """A decorated function's name now stands for the formula, so it is pickled through `_finder`."""
        is_named = getattr(sys.modules.get(self.__module__), getattr(self.function, "__name__", ""), None) is self
        return (self._finder, ()) if is_named else (type(self), self._fields)

    @property
    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _finder(self) -> Callable[[], "Formula"]:
        """A function of the formula's module. pickle sends its name, and cloudpickle its code if that is a script."""
        kind, fields, function, module = type(self), self._fields, self.function, self.__module__

        def find() -> Formula:
            found = getattr(sys.modules.get(module), function.__name__, None)
            return found if isinstance(found, Formula) and found.function is function else kind(*fields)

        find.__module__, find.__qualname__ = module, f"{function.__name__}._finder"
        return find

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", _DECORATORS[self.phase]).strip("_<>")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The arguments that come before the slots."""
        return ("param",) if self.phase == "param" else ("param", "grad")

    @functools.cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        return {n: p for n, p in inspect.signature(self.function).parameters.items() if p.kind is p.KEYWORD_ONLY}

    @functools.cached_property
    def positional(self) -> dict[str, inspect.Parameter]:
        return {n: p for n, p in inspect.signature(self.function).parameters.items() if n not in self.keywords}

    @functools.cached_property
    def slot_names(self) -> list[str]:
        return list(self.positional)[len(self.inputs) :]

    def with_defaults(self, kind: str, given: Hyperparameters) -> Hyperparameters:
        """A value for every hyperparameter. `kind` names the caller in errors."""
        defaults = {name: keyword.default for name, keyword in self.keywords.items() if name != "count"}
        if unknown := given.keys() - defaults.keys():
            raise self.unknown_keyword(kind, min(unknown))
        values = {**defaults, **given}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise TypeError(f"{kind} needs a value for {missing[0]!r}.")
        return values

    def unknown_keyword(self, kind: str, name: str) -> TypeError:
        known = [keyword for keyword in self.keywords if keyword != "count"]
        return TypeError(f"{kind} has no hyperparameter {name!r}. It has {known or 'none'}.")

    def init_slots(self, param: jax.Array, values: Hyperparameters) -> Slots:
        given = self.init(param, values) if self.init else {}
        if unknown := given.keys() - self.slot_names:
            raise TypeError(f"The init of {self.name} gives {sorted(unknown)}, but its slots are {self.slot_names}.")
        return {
            name: jnp.array(start, param.dtype) if jnp.ndim(start) else jnp.full(param.shape, start, param.dtype)
            for name in self.slot_names
            if (start := given.get(name, 0.0)) is not None
        }

    def calls(self, values: Hyperparameters, functions: Collection[str]) -> set[str]:
        """Which of the hyperparameters named in `functions` it calls, and does not use as numbers."""
        called = set()

        def either(key: str) -> float:
            class NumberOrFunction(float):
                def __call__(self, *args: object, **kwargs: object) -> object:
                    called.add(key)
                    return values[key](*args, **kwargs)

            return NumberOrFunction(0.5)

        def run(param: jax.Array) -> object:
            stand_ins = {**values, **{key: either(key) for key in functions}, "lr": param.sum(), "count": param.sum()}
            return self.step(param, param, self.init_slots(param, stand_ins), stand_ins)

        for shape in (2, 2), (2,):
            probe.attempt(functools.partial(jax.eval_shape, run, jax.ShapeDtypeStruct(shape, np.float32)))
        return called

    def step(self, param: jax.Array, grad: jax.Array, slots: Slots, values: Hyperparameters) -> tuple[jax.Array, Slots]:
        """Call the function and check its results: a gradient stage's gradient or else the parameter, and the slots."""
        arrays = (param, grad)[: len(self.inputs)]
        keywords = {name: values[name] for name in self.keywords if name in values}
        keywords = {name: x.astype(param.dtype) if is_trainable(x) else x for name, x in keywords.items()}
        results = self.function(*arrays, *(slots.get(name) for name in self.slot_names), **keywords)
        results = results if isinstance(results, tuple | list) else (results,)
        names = ["grad" if self.phase == "grad" else "param", *self.slot_names]
        if len(results) != len(names) or results[0] is None:
            returned = f"{len(results)} values" if len(results) != len(names) else "None"
            raise TypeError(
                f"{self.name} must return ({', '.join(names)}), but returned {returned}. Each positional argument "
                f"after {self.inputs[-1]} is a slot; hyperparameters come after a `*`."
            )

        def checked(name: str, new: ArrayLike, old: jax.Array) -> jax.Array:
            if jnp.shape(new) != old.shape:
                raise ValueError(f"{self.name} changed the shape of its {name} from {old.shape} to {jnp.shape(new)}.")
            return jnp.asarray(new).astype(old.dtype)

        new_slots = dict(zip(self.slot_names, results[1:]))
        return checked(names[0], results[0], param), {n: checked(n, new_slots[n], old) for n, old in slots.items()}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class FormulaStage(Stage):
    """A formula with values for its hyperparameters."""

    formula: Formula
    values: tuple[tuple[str, Any], ...]
    decay_mask: Static | None = None
    """The leaves that are False in it get 0 for the hyperparameter `decay_key`."""
    decay_key: ClassVar[str]
    overrides: tuple[tuple[str, Hashable], ...] = ()

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return dict(self.values)

    @functools.cached_property
    def schedules(self) -> dict[str, Scheduled]:
        """The hyperparameters that are functions of the step. One that the formula itself calls is passed as it is."""
        found = {key: Scheduled(key, x) for key, x in self.hyperparameters.items() if callable(x)}
        found = {key: x for key, x in found.items() if not isinstance(x.schedule, type)}
        is_in_doubt = not self.formula.builtin and found.keys() - {"lr"}
        called = self.formula.calls(self.hyperparameters, found) if is_in_doubt else ()
        return {key: x for key, x in found.items() if key not in called}

    def span(self, ndim: int) -> Span:
        return self.formula.span(ndim) if callable(self.formula.span) else self.formula.span

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        super().verify(path, param, packed)
        span = self.span(param.ndim)
        if span == "leaf" or not param.ndim or self.formula.builtin or not (fault := self._coupling(span, param)):
            return
        wider = "'row' if it couples only the entries of a row, or 'leaf'" if span == "element" else "'leaf'"
        decorator = _DECORATORS[self.formula.phase]
        raise ValueError(
            f"The {decorator.replace('_', ' ')} {self.kind} has span={span!r}, but on {path!r} it does not treat each "
            f"{span} on its own: {fault}. So a step on a few rows would give other numbers. Declare it with "
            f"@fnopt.{decorator}(span=...): {wider}."
        )

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Hyperparameters) -> Applied:
        param, slots = self.formula.step(param, grad, slots, context)
        return param, grad, slots

    def prepare_leaf(self, path: str, context: Hyperparameters, scalars: Slots) -> tuple[Hyperparameters, Slots]:
        context = {**context, **dict(self.overrides)}
        if "joined" not in scalars or not self.corrects_bias:
            return context, scalars
        count = jnp.maximum(context[_WHOLE_COUNT] - scalars["joined"], 1)
        return {**context, "count": count.astype(context["count"].dtype)}, scalars

    def variants(self, label: str, params: PyTree, leaves: Arrays) -> dict[str, Stage]:
        def variant(overrides: Hyperparameters) -> Stage:
            if (key := tuple(overrides.items())) not in self._variants:
                values = tuple({**self.hyperparameters, **overrides}.items())
                self._variants[key] = dataclasses.replace(self, values=values, overrides=key)
            return self._variants[key]

        return {path: variant(overrides) for path, overrides in self._overrides_by_path(label, params, leaves).items()}

    def _overrides_by_path(self, label: str, params: PyTree, leaves: Arrays) -> dict[str, dict[str, Hashable]]:
        left_out = selection.masked_out(self.decay_mask.value, params, leaves, label) if self.decay_mask else []
        return {path: {self.decay_key: 0.0} for path in left_out}

    @functools.cached_property
    def _variants(self) -> dict[Hashable, Stage]:
        return {}

    def fingerprint(self) -> object:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> object:
        return {k: probe.of_schedule(x) if k in self.schedules else x for k, x in self.values}

    def has_rowwise_slots(self, param: jax.Array) -> bool:
        init = functools.partial(self.formula.init_slots, values=self._initial_values())
        return self.formula.builtin or not coupling.find(init, lambda x: [x], "row", param.shape[1:])

    def _values_at(self, step: jax.Array, count: jax.Array, dtype: DTypeLike) -> dict[str, Any]:
        """The hyperparameters of one step, with the count and the schedules' values in `dtype`."""
        values = {k: hyper.at_step(x, step, dtype) if k in self.schedules else x for k, x in self.values}
        for key in self.schedules:
            if (self.formula.builtin or key == "lr") and (shape := jnp.shape(values[key])):
                raise ValueError(f"The schedule of {self.name} for {key} must return one number, not shape {shape}.")
        return values | {"count": count.astype(dtype), _WHOLE_COUNT: count}

    def _initial_values(self) -> Hyperparameters:
        """What a user's `init` is given: the hyperparameters of the first step."""
        if self.formula.builtin or not self.formula.init:
            return self.hyperparameters
        return {k: hyper.at_step(x, jnp.int32(0)) if k in self.schedules else x for k, x in self.values}

    def _coupling(self, span: Span, param: jax.ShapeDtypeStruct) -> str | None:
        def step(param: jax.Array, grad: jax.Array, slots: Slots, count: jax.Array) -> object:
            values = self._values_at(count - 1, count, np.float32)
            rate = {"lr": jnp.asarray(values["lr"], np.float32)} if self.phase == "rule" else {}
            return self.formula.step(param, grad, slots, values | rate)

        def arguments(rows: jax.Array) -> list[object]:
            return [rows, rows, self.formula.init_slots(rows, self._initial_values()), jnp.int32(1)]

        if (key := (span, param.shape[1:])) not in self._couplings:
            self._couplings[key] = coupling.find(step, arguments, *key)
        return self._couplings[key]

    @functools.cached_property
    def _couplings(self) -> dict[tuple[Span, tuple[int, ...]], str | None]:
        """A plain dict, since `functools.cache` would keep the optimizer from being pickled."""
        return {}

    def init(self, path: str, scope: Scope) -> Slots:
        param = scope.params[path]
        slots = self.formula.init_slots(param, self._initial_values())
        for name, slot in slots.items():
            if slot.shape[:1] != param.shape[:1] and self.span(param.ndim) != "leaf":
                raise ValueError(
                    f"The slot {name!r} of {self.kind} has shape {slot.shape}, but must start with the rows of "
                    f"{path!r}, which has shape {param.shape}. Declare span='leaf' for a slot that rows share."
                )
        return slots
