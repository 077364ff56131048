"""The protocol that every rule and stage follows. None of them knows whether it sees a table or a few rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.core
import numpy as np

from fnopt.params.paths import Arrays, PyTree

Phase = Literal["accumulate", "guard", "grad", "rule", "param"]
Span = Literal["element", "row", "leaf"]
Slots = dict[str, jax.Array]
Shared = dict[str, jax.Array]
Metrics = dict[str, jax.Array]
Applied = tuple[jax.Array, jax.Array, Slots]
Mask = PyTree | Callable[[PyTree], PyTree]

SCALARS = "scalars"
"""The key, among a leaf's slots, of what a stage keeps for the leaf as a whole and not for each row."""


class Scope(NamedTuple):
    """What a stage may know about the leaves that it governs, all in at least float32."""

    params: Arrays
    as_tree: Callable[[Arrays], PyTree]
    """Arranges arrays as the user's parameters are arranged, with None for the leaves not given."""
    rules: frozenset[str]
    """The paths for which the stage is the rule."""

    @property
    def dtype(self) -> np.dtype:
        """The type for numbers that the leaves share: float64 only if one of them is."""
        return np.result_type(np.float32, *{param.dtype for param in self.params.values()})


class Incoming(NamedTuple):
    """A leaf's gradient as it reaches a stage, with repeated ids summed. Nothing is computed until it is asked for."""

    square_sum: Callable[[], jax.Array]
    array: Callable[[], jax.Array]
    """All of it. Only a stage whose span is the leaf may ask."""


class StepInputs(NamedTuple):
    """What a stage may know about the step being taken. Paused leaves have no gradient."""

    step: jax.Array
    scope: Scope
    grads: Mapping[str, Incoming]
    extra: Mapping[str, Any]


class Prepared(NamedTuple):
    """The `context` for `apply` in this step, the new shared state, and whether the stage's reduction was finite."""

    context: Any
    shared: Arrays
    finite: jax.Array | None = None


class Follower(NamedTuple):
    """A slot that moves at every step by `share(context)` of its distance from the parameter."""

    slot: str
    share: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Idle:
    """The closed form of what a stage does to a row whose gradient is zero.

    The idle step `age` steps after the row was last written, with the slots as they were then, must be

        param = (1 - shrink(context)) * param + drift(push(context, age, anchor), anchor, slots)

    and multiply each slot in `fade` by a constant. `push` gives `width` numbers for each age, and `drift`
    must be linear in them, so that the ledger can add up the pushes of many steps. `anchor(context)` is a
    number that both may need, fixed at the row's first idle step.
    """

    fade: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    shrink: Callable[[Any], Any] | None = None
    width: int = 0
    push: Callable[[Any, jax.Array, jax.Array], jax.Array] | None = None
    drift: Callable[[list[jax.Array], jax.Array, Arrays], jax.Array] | None = None
    anchor: Callable[[Any], Any] | None = None
    constants: tuple[Any, ...] = ()
    """The hyperparameters in `drift`, which cannot change while steps are pending."""

    @property
    def changes_anything(self) -> bool:
        return bool(self.fade or self.shrink or self.width)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stage:
    """One step of the way from a gradient to a new parameter. Every method has a default that does nothing.

    Once a step `prepare` sees all the stage's leaves, and may reduce over their gradients. `apply` is the stage's
    part of the row program: it sees any block of rows of one leaf.
    """

    name: str
    kind: str
    phase: ClassVar[Phase]
    reduces: ClassVar[bool] = False
    """Whether `prepare` looks at the gradients."""
    sees_paths: ClassVar[bool] = False
    """Whether it may treat two leaves of one shape differently, so that they cannot share a trace."""
    follower: ClassVar[Follower | None] = None
    """The slot that follows the parameter, in every row and at every step, whether or not the stage is `exact`."""

    rounding = "stochastic"

    def span(self, ndim: int) -> Span:
        """How much of a leaf with `ndim` axes `apply` must see at once."""
        return "element"

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        """Raise if the stage cannot work on this leaf."""
        if packed and (self.span(1), self.span(2)) != ("element", "element"):
            raise ValueError(
                f"{self.name} needs the shape of each array, but {path!r} is a packed buffer. Pack only a "
                "subtree, and give that an element-wise optimizer with by_path."
            )

    @property
    def mask(self) -> Any:
        """One of Optax's masks, or None. The leaves that it leaves out meet `masked()` in place of this stage."""
        return None

    def masked(self) -> "Stage":
        """A stage with the same state and the same `prepare`."""
        return self

    @property
    def doubt(self) -> str | None:
        """A warning, if the stage is probably a mistake."""
        return None

    def init_shared(self, scope: Scope) -> Arrays:
        """The state that all the stage's leaves share."""
        return {}

    def init(self, path: str, scope: Scope) -> Arrays:
        """The slots of one leaf. Each has the leaf's rows as its first axis, except those under `SCALARS`."""
        return {}

    def prepare(self, shared: Arrays, inputs: StepInputs) -> Prepared:
        """What is common to all rows in this step."""
        return Prepared(None, shared)

    def judge(self, shared: Arrays, finite: jax.Array) -> tuple[jax.Array, Arrays]:
        """For a guard: whether its leaves take a step that would or would not be finite, and its new shared state."""
        return finite, shared

    def restarted(self, shared: Arrays, fresh: Arrays) -> Arrays:
        """For a rule: its shared state after a restart, which keeps what `set_lr` set."""
        return fresh | {key: value for key, value in shared.items() if key.startswith("lr_")}

    def prepare_leaf(self, path: str, context: Any, scalars: Arrays) -> tuple[Any, Arrays]:
        """The context for one leaf, and that leaf's new scalars."""
        return context, scalars

    def catch_up(self, param: jax.Array, slots: Arrays, scalars: Arrays) -> Arrays:
        """The slots after the steps in which these rows rested."""
        return slots

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        """The new parameter, gradient and slots of a block of rows."""
        return param, grad, slots

    def idle(self) -> Idle | str:
        """The closed form of an idle step, or the reason why there is none."""
        return Idle()

    def info(self, shared: Arrays, step: jax.Array) -> Arrays:
        """What `Optimizer.info` reports."""
        return {}

    @property
    def is_linear(self) -> bool:
        """Whether the step is a multiple of the gradient alone, so that repeated ids need no merging."""
        return False

    @property
    def corrects_bias(self) -> bool:
        """Whether the shared `count` is to be the age of every leaf's slots."""
        return False

    @property
    def keeps_nonfinite(self) -> bool:
        """Whether a gradient that is not finite is sure to stay in the slots, where `check` can find it later."""
        return False

    @property
    def reads_rows(self) -> bool:
        """For a gradient stage: whether `apply` uses the parameter or slots, which a later norm must then read too."""
        return False

    def arguments(self) -> Mapping[str, Any]:
        """What the user passed, for printing."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in ("name", "kind")}

    def settings(self) -> list[str]:
        """The arguments as they would be written in the call."""
        arguments = {**self.arguments(), **({} if self.name == self.kind else {"name": self.name})}
        return [f"{key}={_brief(value)}" for key, value in arguments.items()]

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(self.settings())})"


class Averaging(Stage):
    """A stage that `Optimizer.averaged` can read."""

    def read(self, param: jax.Array, slots: Arrays, scalars: Arrays, debias: bool) -> jax.Array:
        """The average of rows that have caught up."""
        raise NotImplementedError


def _brief(value: Any) -> str:
    if callable(value) and not dataclasses.is_dataclass(value):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return "<traced>" if isinstance(value, jax.core.Tracer) else repr(value)
