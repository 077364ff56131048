"""The trainers of other toolkits, built from fnopt's rules and stages."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp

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
from fnopt.toolkits.ops.basic import clip_bound

__all__ = ["clstm", "cslm", "dynet"]

_Config = dict[str, Any]
"""The hyperparameters of a DyNet trainer, by DyNet's names."""

_CYCLE = {"learning_rate_min": 0.01, "learning_rate_max": 0.1, "step_size": 2000, "gamma": 1.0}
_ADAM = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}


def _dynet_cycle(config: _Config, first_rate: float) -> Callable[[jax.Array], jax.Array]:
    """DyNet sets the rate after each step, so its cycle lags by one and the first step has its own rate."""
    schedule = cyclical(config["learning_rate_min"], config["learning_rate_max"], config["step_size"], config["gamma"])

    def lagging_cycle(step: jax.Array) -> jax.Array:
        return jnp.where(step == 0, first_rate, schedule(jnp.maximum(step - 1, 0)))

    return lagging_cycle


def _dynet_eg(config: _Config) -> Optimizer:
    """Exponentiated gradient. Its rate is cyclical if any of the settings of a cycle is given."""
    if all(config[name] is None for name in _CYCLE):
        return exponentiated_gradient(config["learning_rate"], config["momentum"])
    cycle = _CYCLE | {"gamma": 0.0} | {name: config[name] for name in _CYCLE if config[name] is not None}
    return exponentiated_gradient(_dynet_cycle(cycle, config["learning_rate"]), config["momentum"])


def _adam_like(rule: Callable[..., Optimizer]) -> Callable[[_Config], Optimizer]:
    """DyNet's Adam and AMSGrad add `eps` before the bias correction, and all parameters share one step count."""

    def build(config: _Config) -> Optimizer:
        lr, b1, b2, eps = (config[name] for name in ("learning_rate", "beta1", "beta2", "eps"))
        stage: Any = rule(lr, b1, b2, eps, eps_before_correction=True)._node
        return Optimizer(dataclasses.replace(stage, one_count=True))

    return build


_DYNET: dict[str, tuple[_Config, Callable[[_Config], Optimizer]]] = {
    "sgd": ({"learning_rate": 0.1}, lambda config: sgd(config["learning_rate"])),
    "cyclical_sgd": (_CYCLE, lambda config: sgd(_dynet_cycle(config, config["learning_rate_min"]))),
    "momentum": (
        {"learning_rate": 0.01, "momentum": 0.9},
        lambda config: sgd(config["learning_rate"], config["momentum"], lr_in_velocity=True),
    ),
    "adagrad": (
        {"learning_rate": 0.1, "eps": 1e-20},
        lambda config: adagrad(config["learning_rate"], 0.0, config["eps"]),
    ),
    "adadelta": (
        {"learning_rate": 1.0, "eps": 1e-6, "rho": 0.95},
        lambda config: adadelta(config["learning_rate"], config["rho"], config["eps"]),
    ),
    "rmsprop": (
        {"learning_rate": 0.001, "eps": 1e-8, "rho": 0.9},
        lambda config: rmsprop(config["learning_rate"], config["rho"], config["eps"]),
    ),
    "adam": (_ADAM, _adam_like(adam)),
    "amsgrad": (_ADAM, _adam_like(amsgrad)),
    "eg": ({"learning_rate": 0.1, "momentum": 0.9, **dict.fromkeys(_CYCLE)}, _dynet_eg),
}


def dynet(
    trainer: str,
    clip: float | None = 5.0,
    weight_decay: float = 0.0,
    sparse: bool = True,
    average: Optimizer | Mapping[str, Any] | None = None,
    *,
    lag: bool = False,
    **hyperparameters: Any,
) -> Optimizer:
    """One of DyNet's trainers, with the defaults of its Python interface.

    It is `chain(clip, rule, average, exact(weight_decay))`. With clipping, a non-finite gradient changes nothing, as in
    DyNet, and `opt.check` raises.

    Args:
        trainer: `sgd`, `cyclical_sgd`, `momentum`, `adagrad`, `adadelta`, `rmsprop`, `adam`, `amsgrad` or `eg`.
        clip: The limit on the global norm, or None.
        weight_decay: Every row is multiplied by `1 - weight_decay` at every step.
        sparse: Whether the rule leaves alone the rows that a step did not look up.
        average: `{"kind": "exponential", "beta": 0.99, "every": 1}`, `{"kind": "cumulative"}`, or a stage
            from `fnopt.average`. DyNet does not debias by default: read it with `debias=False` to match.
        lag: As for `exact`, which decay and `sparse=False` use, and for the average.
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
    stages = [rule if sparse else exact(rule, warn=False, lag=lag)]
    if average is not None:
        stages.append(exact(_dynet_average(average), lag=True) if lag else _dynet_average(average))
    if weight_decay != 0:
        stages.append(exact(constraints.weight_decay(weight_decay), lag=lag))
    return chain(*stages) if clip is None else skip_nonfinite(chain(clip_by_global_norm(clip), *stages))


def _dynet_average(average: Optimizer | Mapping[str, Any]) -> Optimizer:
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

    `batch_size` is the configured size, also when a batch is shorter. `info` and `set_lr` refer to `lr`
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
