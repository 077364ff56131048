"""Parameter stages that shrink or limit what the rule produced. Unless `exact`, they act on touched rows."""

import jax
import jax.numpy as jnp

from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, is_known, is_zero, positive, rate, scalar
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle, Mask
from fnopt.params.norms import safe_scale
from fnopt.rules.roots import inverse_sqrt
from fnopt.rules.stages import builtin_stage


@builtin_stage(
    "param", idle=lambda values: Idle() if is_zero(values["d"]) else Idle(shrink=lambda context: context["d"])
)
def _weight_decay(param: jax.Array, *, d: Scalar) -> jax.Array:
    return param - d * param


def weight_decay(d: Rate, mask: Mask | None = None, *, name: str | None = None) -> Optimizer:
    """Multiply the parameters by `1 - d` after the rule. Unlike AdamW's decay, it does not follow the rate.

    Leaves for which `mask` is False are left out. It is a tree of flags, a prefix of one, or a function from the
    parameters to either.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), weight_decay(0.25)), jnp.array([5.0])
    >>> opt.update(w, jnp.ones(1), opt.init(w))[0].tolist()
    [3.0]
    """
    return _weight_decay.build(name, {"d": rate("weight_decay", "d", d, below=1)}, mask)


def _not_linear(values: Hyperparameters) -> str:
    return "a constraint is not linear (leave it outside `exact`)"


def _scaled_rows(param: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A scale for each row that keeps its squares in range, and the squared norm of the scaled row."""
    axes = tuple(range(1, param.ndim))
    scale = safe_scale(jnp.sqrt(jnp.sum(jax.lax.stop_gradient(param) ** 2, axes, keepdims=True)))
    return scale, jnp.sum((param * scale) ** 2, axes, keepdims=True)


@builtin_stage("param", idle=_not_linear)
def _clip_params(param: jax.Array, *, low: Scalar, high: Scalar) -> jax.Array:
    return jnp.clip(param, low, high)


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
    return _clip_params(low=bottom, high=top, name=name)


@builtin_stage("param", idle=_not_linear, span="row")
def _max_norm(param: jax.Array, *, radius: Scalar) -> jax.Array:
    scale, square = _scaled_rows(param)
    too_long = square > (radius * scale) ** 2
    return jnp.where(too_long, param * scale * (radius / jnp.sqrt(jnp.where(too_long, square, 1))), param)


def max_norm(radius: Scalar, *, name: str | None = None) -> Optimizer:
    """Shorten each row whose norm exceeds `radius` after the rule. Each entry of a vector is a row.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), max_norm(2.5)), jnp.array([[3.0, 4.0], [1.0, 0.0]])
    >>> opt.update(w, jnp.zeros((2, 2)), opt.init(w))[0].tolist()
    [[1.5, 2.0], [1.0, 0.0]]
    """
    return _max_norm(radius=positive("max_norm", "radius", radius), name=name)


def _require_rows(path: str, param: jax.ShapeDtypeStruct) -> None:
    if param.ndim < 2:
        raise ValueError(
            f"unit_norm needs rows, but {path!r} has shape {param.shape}, so each entry would become 1 or -1. "
            "Give it to the tables alone, as in `by_path({'*table': chain(rule, unit_norm()), '*': rule})`."
        )


@builtin_stage("param", idle=_not_linear, span="row", check=_require_rows)
def _unit_norm(param: jax.Array) -> jax.Array:
    scale, square = _scaled_rows(param)
    return param * scale * inverse_sqrt(square)


def unit_norm(*, name: str | None = None) -> Optimizer:
    """Give each row norm 1 after the rule. A row of zeros stays zero.

    Rows keep their initial norm until they are first touched, so start from a table that is normalized.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), unit_norm()), jnp.array([[0.0, 4.0], [0.5, 0.0]])
    >>> opt.update(w, jnp.zeros((2, 2)), opt.init(w))[0].tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return _unit_norm(name=name)
