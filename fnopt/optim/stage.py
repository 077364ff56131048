"""`Stage`: the protocol of every rule, gradient stage, parameter stage and guard.

A stage is given a block of rows, and cannot tell whether that is a whole array or the few rows that a batch touched.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.core
import numpy as np

from fnopt.optim.hyper import Hyperparameters, Scalar
from fnopt.params.paths import Arrays, PyTree

Phase = Literal["accumulate", "guard", "grad", "rule", "param"]
"""Where a stage stands in a step. A guard, such as `skip_nonfinite`, decides whether the step is taken."""
Span = Literal["element", "row", "leaf"]
"""How much of an array a stage must see at once."""
Slots = dict[str, jax.Array]
"""A stage's state for one leaf, by name, such as Adam's `mu` and `nu`."""
Shared = dict[str, jax.Array]
"""A stage's state for all its leaves together, by name, such as Adam's `count`."""
Metrics = dict[str, jax.Array]
"""Scalars for logging, by name."""
Context = Any
"""What a stage's `prepare` hands to its `apply`, such as this step's rate. Each stage chooses the type."""
Fade = Scalar | Callable[[Context], Scalar]
"""What an idle step multiplies a slot by: a constant, or a function of that step's context."""
Applied = tuple[jax.Array, jax.Array, Slots]
"""The parameter, gradient and slots of a block of rows after a stage."""
ExtraArgs = Mapping[str, PyTree]
"""The keyword arguments of `update`, which go to Optax transformations."""
Mask = PyTree | Callable[[PyTree], PyTree]
"""As in Optax: a tree of flags, a prefix of one, or a function from the parameters to either."""

SCALARS = "scalars"
"""The key, among a leaf's slots, of a dict of what a stage keeps for the leaf as a whole and not for each row."""


class Scope(NamedTuple):
    """The leaves that a stage applies to."""

    params: dict[str, jax.Array]
    """By path, upcast to at least float32."""
    as_tree: Callable[[Arrays], PyTree]
    """Arranges arrays as the user's parameters are arranged, with None for the leaves not given."""
    rules: frozenset[str]
    """The paths for which the stage is the rule."""

    @property
    def dtype(self) -> np.dtype:
        """The dtype for numbers that the leaves share: float64 only if one of them is."""
        return np.result_type(np.float32, *{param.dtype for param in self.params.values()})


class StepInputs(NamedTuple):
    """What `Stage.prepare` is told about the step. The gradients are those after the earlier stages."""

    step: jax.Array
    scope: Scope
    extra: ExtraArgs
    square_sum: Callable[[], tuple[jax.Array, jax.Array]]
    """Computes the squared norm of all the stage's gradients times a scale that keeps it finite, and that scale."""
    grads: Callable[[], Arrays]
    """Computes the dense gradients, without those that are None. Only a stage whose span is the leaf may call it."""


class Prepared(NamedTuple):
    """The result of `Stage.prepare`."""

    context: Context
    shared: Arrays
    finite: jax.Array | None = None
    """For a stage that reduces over the gradients: whether the result was finite."""


class AverageSlot(NamedTuple):
    """A slot that holds a moving average: each step does `slot += weight(context) * (param - slot)`."""

    name: str
    weight: Callable[[Context], jax.Array]


@dataclasses.dataclass(frozen=True)
class Idle:
    """The closed form of a stage's idle step, which is its step on a row whose gradient is zero.

    `exact` uses it to apply many idle steps at once. The one that comes `age` steps after the row was last written,
    with `slots` as they were then, must be

        param = (1 - shrink(context)) * param + drift(push(context, faded, anchor), anchor, slots)

    `faded[name]` is what is left of a slot before that step, `fade[name]**(age - 1)` for a constant. For SGD, `push`
    is `lr * momentum * faded["velocity"]` and `drift` is `-push * velocity`. `Idle()` changes nothing.
    """

    fade: Mapping[str, Fade] = dataclasses.field(default_factory=dict)
    """By the slot's name."""
    shrink: Callable[[Context], Scalar] | None = None
    """The weight decay of a step."""
    width: int = 0
    """How many coefficients `push` gives for each age."""
    push: Callable[[Context, Slots, jax.Array], jax.Array] | None = None
    """The coefficients of a step, of shape `[ages, width]`, which do not depend on the row."""
    drift: Callable[[list[jax.Array], jax.Array, Slots], jax.Array] | None = None
    """How far a row moves. It is linear in the coefficients, so the ledger can add up those of many steps."""
    anchor: Callable[[Context], Scalar] | None = None
    """A number that `push` and `drift` both need, fixed at the row's first idle step."""
    constants: tuple[Scalar, ...] = ()
    """The hyperparameters in `drift`, which cannot change while steps are pending."""

    @property
    def changes_anything(self) -> bool:
        return bool(self.fade or self.shrink or self.width)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stage:
    """One transformation on the way from a gradient to a new parameter. Every method has a default that does nothing.

    A step calls `prepare` once, with all the stage's leaves, then `prepare_leaf` once for each leaf, and then `apply`
    on blocks of that leaf's rows. A subclass's dataclass fields are its hyperparameters.
    """

    name: str
    """The stage's key in the state."""
    kind: str
    """The public function that makes the stage, which is also its default name."""
    phase: ClassVar[Phase]
    reduces: ClassVar[bool] = False
    """Whether `prepare` looks at the gradients."""
    sees_paths: ClassVar[bool] = False
    """Whether it may treat two leaves of one shape differently, so that they cannot share a trace."""
    average_slot: ClassVar[AverageSlot | None] = None
    """The slot that averages the parameter, in every row and at every step, whether or not the stage is `exact`."""
    is_factor: ClassVar[bool] = False
    """Whether `apply` only multiplies the gradient by the leaf's context, which is a number."""
    overrides = ()
    """For one of the `variants`: the hyperparameters in which it differs, as pairs."""
    rounding = "stochastic"
    """How a rule's results are written to 16-bit arrays."""

    def init_shared(self, scope: Scope) -> Shared:
        """The state that all the stage's leaves share."""
        return {}

    def init(self, path: str, scope: Scope) -> Arrays:
        """The slots of one leaf. Each has the leaf's rows as its first axis, except those under `SCALARS`."""
        return {}

    def prepare(self, shared: Shared, inputs: StepInputs) -> Prepared:
        """Compute what is common to all rows in this step, and advance the shared state."""
        return Prepared(None, shared)

    def prepare_leaf(self, path: str, context: Context, scalars: Slots) -> tuple[Context, Slots]:
        """The context for one leaf, and that leaf's new `SCALARS`."""
        return context, scalars

    def at_rate(self, context: Context, factor: Scalar) -> Context:
        """For a rule: the context with its rate multiplied."""
        raise NotImplementedError

    def catch_up(self, param: jax.Array, slots: Slots, scalars: Slots) -> Slots:
        """The slots of a block of rows, brought up to date with the steps that did not touch those rows."""
        return slots

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
        """Step a block of rows. The arrays are at least float32."""
        return param, grad, slots

    def judge(self, shared: Shared, finite: jax.Array) -> tuple[jax.Array, Shared]:
        """For a guard: whether to take the step, given whether it is finite, and the new shared state."""
        return finite, shared

    def restarted(self, shared: Shared, fresh: Shared) -> Shared:
        """The shared state after a restart: `fresh`, with the overrides of `set_lr` kept."""
        return fresh | {key: value for key, value in shared.items() if key.startswith("lr_")}

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        """What `Optimizer.info` reports."""
        return {}

    # What the plan needs to know about a stage.

    def span(self, ndim: int) -> Span:
        """How much of a leaf with `ndim` axes `apply` must see at once."""
        return "element"

    def idle(self) -> Idle | str:
        """The closed form of an idle step, or the reason why there is none."""
        return Idle()

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        """Raise if the stage cannot work on this leaf."""
        if packed and (self.span(1), self.span(2)) != ("element", "element"):
            raise ValueError(
                f"{self.name} needs the shape of each array, but {path!r} is a packed buffer. Pack only a "
                "subtree, and give that an element-wise optimizer with by_path."
            )

    def has_rowwise_slots(self, param: jax.Array) -> bool:
        """Whether `init` gives some rows alone the slots that it gives them in the whole leaf."""
        return True

    def fingerprint(self) -> object:
        """The numbers that tell it from a stage with other hyperparameters."""
        return self.arguments()

    @property
    def terms(self) -> dict[str, str]:
        """The hyperparameters without which its slots mean something else, as text."""
        return {}

    def variants(self, label: str, params: PyTree, leaves: Arrays) -> dict[str, "Stage"]:
        """The stage that some of its `leaves` meet in its place, as under a mask. All share this one's `prepare`."""
        return {}

    @property
    def is_linear(self) -> bool:
        """Whether the step is a multiple of the gradient alone, so that repeated ids need no deduplication."""
        return False

    @property
    def reads_rows(self) -> bool:
        """For a gradient stage: whether `apply` uses the parameter or slots, which a later norm must then read too."""
        return False

    @property
    def corrects_bias(self) -> bool:
        """Whether `count` must be the number of a leaf's own updates, as for Adam, also for a leaf that is added."""
        return False

    @property
    def keeps_nonfinite(self) -> bool:
        """Whether a gradient that is not finite is sure to stay in the slots, where `check` can find it later."""
        return False

    @property
    def may_square(self) -> bool:
        """For a rule: whether a gradient whose square overflows may ruin its slots."""
        return True

    # Printing.

    def arguments(self) -> Hyperparameters:
        """What the user passed."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in ("name", "kind")}

    def settings(self) -> list[str]:
        """The arguments as they would be written in the call."""
        arguments = {**self.arguments(), **({} if self.name == self.kind else {"name": self.name})}
        return [f"{key}={brief(value)}" for key, value in arguments.items()]

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(self.settings())})"


class Averaging(Stage):
    """A stage that `Optimizer.averaged` can read."""

    def read(self, param: jax.Array, slots: Slots, scalars: Slots, debias: bool) -> jax.Array:
        """The average of rows that are up to date."""
        raise NotImplementedError


def brief(value: object) -> str:
    """An argument as it is printed."""
    if callable(value) and not dataclasses.is_dataclass(value):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return "<traced>" if isinstance(value, jax.core.Tracer) else repr(value)
