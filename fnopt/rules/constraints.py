"""Parameter stages that shrink or limit what the rule produced. Unless `exact`, they act on touched rows."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Rate, Scalar, at_step, is_known, is_zero, positive, rate, scalar, stage_name
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle, Prepared, Span, Stage, StepInputs
from fnopt.params.paths import Arrays
from fnopt.rules.roots import inverse_sqrt


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _WeightDecay(Stage):
    d: Any
    phase: ClassVar = "param"

    @property
    def kind(self) -> str:
        return "weight_decay"

    def prepare(self, shared: Arrays, inputs: StepInputs) -> Prepared:
        return Prepared(at_step(self.d, inputs.step, inputs.scope.dtype), shared)

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        return (param - context * param).astype(param.dtype), grad, slots

    def idle(self) -> Idle:
        return Idle() if is_zero(self.d) else Idle(shrink=lambda d: d)


def weight_decay(d: Rate, *, name: str | None = None) -> Optimizer:
    """Multiply the parameters by `1 - d` after the rule. Unlike AdamW's decay, it does not follow the rate.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), weight_decay(0.25)), jnp.array([5.0])
    >>> opt.update(w, jnp.ones(1), opt.init(w))[0].tolist()
    [3.0]
    """
    return Optimizer(_WeightDecay(name=stage_name("weight_decay", name), d=rate("weight_decay", "d", d, below=1)))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _Constraint(Stage):
    phase: ClassVar = "param"

    def idle(self) -> str:
        return "a constraint is not linear (leave it outside `exact`)"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _ClipParams(_Constraint):
    low: Any
    high: Any

    @property
    def kind(self) -> str:
        return "clip_params"

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        return jnp.clip(param, self.low, self.high).astype(param.dtype), grad, slots


def clip_params(low: Scalar | None, high: Scalar | None, *, name: str | None = None) -> Optimizer:
    """Limit each parameter to `[low, high]` after the rule. Either end may be None.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), clip_params(0.0, None)), jnp.ones(2)
    >>> opt.update(w, jnp.array([3.0, -3.0]), opt.init(w))[0].tolist()
    [0.0, 4.0]
    """
    bottom = -jnp.inf if low is None else scalar("clip_params", "low", low)
    top = jnp.inf if high is None else scalar("clip_params", "high", high)
    if is_known(bottom) and is_known(top) and not bottom <= top:
        raise ValueError(f"clip_params needs two numbers with low at most high, but got {low} and {high}.")
    return Optimizer(_ClipParams(name=stage_name("clip_params", name), low=bottom, high=top))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _MaxNorm(_Constraint):
    radius: Any

    @property
    def kind(self) -> str:
        return "max_norm"

    def span(self, ndim: int) -> Span:
        return "row"

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        square = jnp.sum(param**2, axis=tuple(range(1, param.ndim)), keepdims=True)
        long = square > self.radius**2
        shortened = param * (self.radius / jnp.sqrt(jnp.where(long, square, 1)))
        return jnp.where(long, shortened, param).astype(param.dtype), grad, slots


def max_norm(radius: Scalar, *, name: str | None = None) -> Optimizer:
    """Shorten each row whose norm exceeds `radius` after the rule. Each entry of a vector is a row.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), max_norm(2.5)), jnp.array([[3.0, 4.0], [1.0, 0.0]])
    >>> opt.update(w, jnp.zeros((2, 2)), opt.init(w))[0].tolist()
    [[1.5, 2.0], [1.0, 0.0]]
    """
    return Optimizer(_MaxNorm(name=stage_name("max_norm", name), radius=positive("max_norm", "radius", radius)))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _UnitNorm(_Constraint):
    @property
    def kind(self) -> str:
        return "unit_norm"

    def span(self, ndim: int) -> Span:
        return "row"

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        super().verify(path, param, packed)
        if param.ndim < 2:
            raise ValueError(
                f"unit_norm needs rows, but {path!r} has shape {param.shape}, so each entry would become 1 or -1. "
                "Give it to the tables alone, with by_path."
            )

    def apply(self, param: jax.Array, grad: Any, slots: Arrays, context: Any) -> tuple[jax.Array, Any, Arrays]:
        return param * inverse_sqrt(jnp.sum(param**2, axis=tuple(range(1, param.ndim)), keepdims=True)), grad, slots


def unit_norm(*, name: str | None = None) -> Optimizer:
    """Give each row norm 1 after the rule. A row of zeros stays zero.

    Rows keep their initial norm until they are first touched, so start from a table that is normalized.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), unit_norm()), jnp.array([[0.0, 4.0], [0.5, 0.0]])
    >>> opt.update(w, jnp.zeros((2, 2)), opt.init(w))[0].tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return Optimizer(_UnitNorm(name=stage_name("unit_norm", name)))
