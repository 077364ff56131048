"""The trainers of other toolkits, built from fnopt's rules and stages."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp

from fnopt.optim.combinators import chain, exact, skip_nonfinite
from fnopt.optim.optimizer import Optimizer
from fnopt.rules import constraints
from fnopt.rules.adagrad import adagrad
from fnopt.rules.adam import adam, amsgrad
from fnopt.rules.average import average as moving_average
from fnopt.rules.clipping import clip_by_global_norm
from fnopt.rules.rmsprop import adadelta, rmsprop
from fnopt.rules.schedules import cyclical
from fnopt.rules.sgd import exponentiated_gradient, sgd

__all__ = ["dynet"]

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
    return lambda h: rule(h["learning_rate"], h["beta1"], h["beta2"], h["eps"], eps_before_correction=True)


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
    chain(adagrad(lr=0.5, eps=1e-20))
    """
    if trainer not in _DYNET:
        raise ValueError(f"DyNet has no trainer {trainer!r}. It has {', '.join(_DYNET)}.")
    defaults, build = _DYNET[trainer]
    if unknown := sorted(hyperparameters.keys() - defaults.keys()):
        raise TypeError(
            f"DyNet's {trainer} has no hyperparameter {unknown[0]!r}. It has {', '.join(defaults)}."
        )
    rule = build(defaults | hyperparameters)
    stages = [rule if sparse else exact(rule)]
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
