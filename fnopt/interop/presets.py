"""The trainers of other toolkits, built from fnopt's rules and stages."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from fnopt.ops.basic import clip_bound
from fnopt.optim import hyper
from fnopt.optim.combinators import chain, exact, skip_nonfinite
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle
from fnopt.rules import constraints
from fnopt.rules.adagrad import adagrad
from fnopt.rules.adam import adam, amsgrad
from fnopt.rules.average import average as moving_average
from fnopt.rules.clipping import clip_by_global_norm
from fnopt.rules.rmsprop import adadelta, rmsprop
from fnopt.rules.rule import Options, builtin_rule
from fnopt.rules.schedules import cyclical
from fnopt.rules.sgd import checked_momentum, exponentiated_gradient, sgd, velocity_slot, with_momentum

__all__ = ["clstm", "cslm", "dynet"]

_CYCLE = {"learning_rate_min": 0.01, "learning_rate_max": 0.1, "step_size": 2000, "gamma": 1.0}
_ADAM = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}


def _cycle(h: Mapping[str, Any], first: Any) -> Callable[[Any], Any]:
    """DyNet sets the rate after each step, so its cycle lags by one and the first step has its own rate."""
    schedule = cyclical(h["learning_rate_min"], h["learning_rate_max"], h["step_size"], h["gamma"])

    def lagging_cycle(step: Any) -> Any:
        return jnp.where(step == 0, first, schedule(jnp.maximum(step - 1, 0)))

    return lagging_cycle


def _eg(h: Mapping[str, Any]) -> Optimizer:
    if all(h[name] is None for name in _CYCLE):
        return exponentiated_gradient(h["learning_rate"], h["momentum"])
    cycle = _CYCLE | {"gamma": 0.0} | {name: h[name] for name in _CYCLE if h[name] is not None}
    return exponentiated_gradient(_cycle(cycle, h["learning_rate"]), h["momentum"])


def _adam_like(rule: Callable[..., Optimizer]) -> Callable[[Mapping[str, Any]], Optimizer]:
    def build(h: Mapping[str, Any]) -> Optimizer:
        stage: Any = rule(h["learning_rate"], h["beta1"], h["beta2"], h["eps"], eps_before_correction=True)._node
        return Optimizer(dataclasses.replace(stage, one_count=True))

    return build


_DYNET: dict[str, tuple[dict[str, Any], Callable[[Mapping[str, Any]], Optimizer]]] = {
    "sgd": ({"learning_rate": 0.1}, lambda h: sgd(h["learning_rate"])),
    "cyclical_sgd": (_CYCLE, lambda h: sgd(_cycle(h, h["learning_rate_min"]))),
    "momentum": (
        {"learning_rate": 0.01, "momentum": 0.9},
        lambda h: sgd(h["learning_rate"], h["momentum"], lr_in_velocity=True),
    ),
    "adagrad": ({"learning_rate": 0.1, "eps": 1e-20}, lambda h: adagrad(h["learning_rate"], 0.0, h["eps"])),
    "adadelta": (
        {"learning_rate": 1.0, "eps": 1e-6, "rho": 0.95},
        lambda h: adadelta(h["learning_rate"], h["rho"], h["eps"]),
    ),
    "rmsprop": (
        {"learning_rate": 0.001, "eps": 1e-8, "rho": 0.9},
        lambda h: rmsprop(h["learning_rate"], h["rho"], h["eps"]),
    ),
    "adam": (_ADAM, _adam_like(adam)),
    "amsgrad": (_ADAM, _adam_like(amsgrad)),
    "eg": ({"learning_rate": 0.1, "momentum": 0.9, **dict.fromkeys(_CYCLE)}, _eg),
}


def dynet(
    trainer: str,
    clip: float | None = 5.0,
    weight_decay: float = 0.0,
    sparse: bool = True,
    average: Any = None,
    **hyperparameters: Any,
) -> Optimizer:
    """One of DyNet's trainers, with the defaults of its Python interface.

    It is `chain(clip, rule, average, exact(weight_decay))`, so with decay or without `sparse`, call
    `opt.settle` before reading a table. With clipping, a non-finite gradient changes nothing, as in DyNet,
    and `opt.check` raises.

    Args:
        trainer: `sgd`, `cyclical_sgd`, `momentum`, `adagrad`, `adadelta`, `rmsprop`, `adam`, `amsgrad` or `eg`.
        clip: The limit on the global norm, or None.
        weight_decay: Every row is multiplied by `1 - weight_decay` at every step.
        sparse: Whether the rule leaves alone the rows that a step did not look up.
        average: `{"kind": "exponential", "beta": 0.99, "every": 1}`, `{"kind": "cumulative"}`, or a stage
            from `fnopt.average`. DyNet does not debias by default: read it with `debias=False` to match.
        **hyperparameters: By DyNet's names: `learning_rate`, `momentum`, `eps`, `rho`, `beta1`, `beta2`,
            `learning_rate_min`, `learning_rate_max`, `step_size` and `gamma`.

    >>> dynet("adagrad", clip=None, learning_rate=0.5)
    chain(adagrad(lr=0.5, initial_accumulator_value=0.0, eps=1e-20))
    """
    if trainer not in _DYNET:
        raise ValueError(f"DyNet has no trainer {trainer!r}. It has {', '.join(_DYNET)}.")
    defaults, build = _DYNET[trainer]
    if unknown := sorted(hyperparameters.keys() - defaults.keys()):
        raise TypeError(f"DyNet's {trainer} has no hyperparameter {unknown[0]!r}. It has {', '.join(defaults)}.")
    rule = build(defaults | hyperparameters)
    stages = [rule if sparse else exact(rule, warn=False)]
    if average is not None:
        stages.append(_dynet_average(average))
    if weight_decay != 0:
        stages.append(exact(constraints.weight_decay(weight_decay)))
    return chain(*stages) if clip is None else skip_nonfinite(chain(clip_by_global_norm(clip), *stages))


def _dynet_average(average: Any) -> Optimizer:
    if isinstance(average, Optimizer):
        return average
    keys = {"exponential": {"kind", "beta"}, "cumulative": {"kind"}}
    if not isinstance(average, Mapping) or average.keys() - {"every"} != keys.get(average.get("kind", "")):
        raise ValueError(
            "`average` is {'kind': 'exponential', 'beta': ..., 'every': ...}, {'kind': 'cumulative', "
            f"'every': ...}} or a stage from fnopt.average, but got {average!r}."
        )
    return moving_average(average.get("beta"), average.get("every", 1))


@builtin_rule(init=velocity_slot)
def _clstm(param: jax.Array, grad: jax.Array, velocity: Any, *, lr: Any, momentum: Any, clip: Any) -> Any:
    step, _ = with_momentum(grad, velocity, momentum, nesterov=False)
    if clip is not None:
        step = jnp.clip(step, -clip_bound(clip), clip_bound(clip))
    return param - lr * step, step


def clstm(
    lr: hyper.Rate, momentum: hyper.Scalar = 0.9, clip: hyper.Scalar | None = 100.0, **options: Unpack[Options]
) -> Optimizer:
    """CLSTM's update, which clips the velocity and not the fresh gradient.

        velocity = clip(momentum * velocity + grad, -clip, clip)
        param = param - lr * velocity

    A `clip` of None, or as in CLSTM of 1e6 or more, clips nothing. CLSTM's rates are for a loss that is
    summed over time and batch.

    >>> opt, w = clstm(1.0, momentum=0.5, clip=2.5), jnp.zeros(1)
    >>> w, state = opt.update(w, jnp.full(1, 2.0), opt.init(w))
    >>> opt.update(w, jnp.full(1, 2.0), state)[0].tolist()
    [-4.5]
    """
    clip = None if clip is None else hyper.positive("clstm", "clip", clip)
    return _clstm.build("clstm", lr, {"momentum": checked_momentum("clstm", momentum), "clip": clip}, **options)


@builtin_rule(idle=lambda values: Idle(), linear=True)
def _cslm(param: jax.Array, grad: jax.Array, *, lr: Any, batch_size: int, lr_coeff: Any) -> jax.Array:
    return param - lr_coeff * lr / batch_size**0.5 * grad


def cslm(lr: hyper.Rate, batch_size: int, lr_coeff: hyper.Scalar = 1.0, **options: Unpack[Options]) -> Optimizer:
    """CSLM's update of a lookup table, for a loss that is summed over the batch.

        param = param - lr_coeff * lr / sqrt(batch_size) * grad

    `batch_size` is the configured size, also when a batch is shorter. `info` and `set_lr` speak of `lr`
    before it is scaled. For a coefficient per slot, give `lookup` a `grad_scale`.

    >>> opt, w = cslm(1.0, batch_size=4, lr_coeff=0.5), jnp.zeros(1)
    >>> opt.update(w, jnp.ones(1), opt.init(w))[0].tolist()
    [-0.25]
    """
    values = {
        "batch_size": hyper.count("cslm", "batch_size", batch_size),
        "lr_coeff": hyper.number("cslm", "lr_coeff", lr_coeff, low=0),
    }
    return _cslm.build("cslm", lr, values, **options)
