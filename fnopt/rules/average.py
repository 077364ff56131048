"""Moving averages of the parameters."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.indexing import along_rows
from fnopt.optim import hyper
from fnopt.optim.counts import elapsed, ticked
from fnopt.optim.hyper import Rate, Scalar
from fnopt.optim.nodes import Exact
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import (
    SCALARS,
    Applied,
    AverageSlot,
    Averaging,
    Context,
    Prepared,
    Scope,
    Shared,
    Slots,
    StepInputs,
)
from fnopt.params.paths import Arrays

_CLOCK = ("fade", "residue")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Average(Averaging):
    """Keeps the debiased average, and for each row how many samples it has `seen`.

    The samples that an untouched row missed all equal its present value, so it can take them in one go.
    """

    decay: Scalar | None
    every: int
    phase: ClassVar = "param"
    average_slot: ClassVar = AverageSlot("value", lambda context: context["weight"])
    kind: str = "average"

    @property
    def terms(self) -> dict[str, str]:
        return {
            "decay": "traced" if isinstance(self.decay, jax.core.Tracer) else str(self.decay and f"{self.decay:.7g}")
        }

    def _total_weight(self, samples: jax.Array) -> jax.Array:
        """The total weight of the latest `samples` samples, which is given as a float."""
        if self.decay is None:
            return samples
        log = math.log(max(self.decay, 1e-30)) if hyper.is_known(self.decay) else jnp.log(self.decay + 1e-30)
        return -jnp.expm1(samples * log)

    def _weight(self, latest: jax.Array, samples: jax.Array) -> jax.Array:
        """The part of an average of `samples` samples that the `latest` of them make up."""
        return self._total_weight(latest) / self._total_weight(jnp.maximum(samples, 1).astype(latest.dtype))

    def init_shared(self, scope: Scope) -> Shared:
        return {"count": jnp.zeros((), jnp.int32)}

    def init(self, path: str, scope: Scope) -> Arrays:
        param = scope.params[path]
        slots = {"value": jnp.zeros(param.shape, param.dtype), "seen": jnp.zeros(param.shape[:1], jnp.int32)}
        return slots | {SCALARS: {"samples": jnp.zeros((), jnp.int32)}}

    def prepare(self, shared: Shared, inputs: StepInputs) -> Prepared:
        due = (shared["count"] % self.every == 0).astype(inputs.scope.dtype)
        return Prepared(due, {"count": ticked(shared["count"], self.every)})

    def prepare_leaf(self, path: str, context: Context, scalars: Slots) -> tuple[Context, Slots]:
        samples = jnp.where(context > 0, ticked(scalars["samples"]), scalars["samples"])
        return {"weight": self._weight(context, samples), SCALARS: {"samples": samples}}, {"samples": samples}

    def catch_up(self, param: jax.Array, slots: Slots, scalars: Slots) -> Slots:
        missed = elapsed(scalars["samples"], slots["seen"]).astype(param.dtype)
        weight = along_rows(self._weight(missed, scalars["samples"]), param.ndim)
        return _add_sample(param, slots, weight, scalars)

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
        return param, grad, _add_sample(param, slots, context["weight"], context[SCALARS])

    def read(self, param: jax.Array, slots: Slots, scalars: Slots, debias: bool) -> jax.Array:
        biased = not debias and self.decay is not None
        value = (
            slots["value"] * self._total_weight(scalars["samples"].astype(param.dtype)) if biased else slots["value"]
        )
        return jnp.where((scalars["samples"] > 0) & ~jnp.isinf(param), value, param)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _ScheduledAverage(Average):
    """Its clock is `fade`, the sum of `-log(decay)` over the samples. `residue` holds what rounding took from that."""

    decay: Any

    @property
    def terms(self) -> dict[str, str]:
        return {"decay": "scheduled"}

    def init(self, path: str, scope: Scope) -> Arrays:
        param, own = scope.params[path], super().init(path, scope)
        clock, rows = ({key: jnp.zeros(shape, param.dtype) for key in _CLOCK} for shape in ((), param.shape[:1]))
        return {"value": own["value"], **rows, SCALARS: own[SCALARS] | clock}

    def prepare(self, shared: Shared, inputs: StepInputs) -> Prepared:
        due, shared, _ = super().prepare(shared, inputs)
        decay = hyper.at_step(self.decay, inputs.step, due.dtype)
        if jnp.ndim(decay):
            raise ValueError(f"The schedule of {self.name} must return one number, not shape {jnp.shape(decay)}.")
        return Prepared((due, -due * jnp.log(jnp.asarray(decay, due.dtype) + 1e-30)), shared)

    def prepare_leaf(self, path: str, context: Context, scalars: Slots) -> tuple[Context, Slots]:
        due, step = context
        change = step.astype(scalars["fade"].dtype) + scalars["residue"]
        fade, samples = scalars["fade"] + change, jnp.where(due > 0, ticked(scalars["samples"]), scalars["samples"])
        scalars = {"samples": samples, "fade": fade, "residue": change - (fade - scalars["fade"])}
        return {"weight": _share(step, fade), SCALARS: scalars}, scalars

    def catch_up(self, param: jax.Array, slots: Slots, scalars: Slots) -> Slots:
        missed = (scalars["fade"] - slots["fade"]) + (scalars["residue"] - slots["residue"])
        return _add_sample(param, slots, along_rows(_share(missed, scalars["fade"]), param.ndim), scalars)

    def read(self, param: jax.Array, slots: Slots, scalars: Slots, debias: bool) -> jax.Array:
        value = slots["value"] if debias else slots["value"] * -jnp.expm1(-scalars["fade"])
        return jnp.where((scalars["fade"] > 0) & ~jnp.isinf(param), value, param)


def _share(latest: jax.Array, fade: jax.Array) -> jax.Array:
    """The part of an average that the samples make up during which its clock advanced by `latest`, to `fade`."""
    return jnp.expm1(-latest) / jnp.where(fade > 0, jnp.expm1(-fade), 1)


def _add_sample(param: jax.Array, slots: Slots, weight: jax.Array, scalars: Slots) -> Slots:
    """Move the average towards `param`. An infinite entry, such as a masked logit, is left out, lest it turn NaN."""
    old, weight = slots["value"], weight.astype(param.dtype)
    change = weight * jnp.where(jnp.isinf(param), 0, param - old)
    value = old + change
    if value.dtype == jnp.float32:
        value += _lost(*lax.stop_gradient((value, change - (value - old), weight)), scalars["samples"])
    now = scalars | {"seen": scalars["samples"]}
    return {"value": value} | {key: jnp.full_like(slots[key], now[key]) for key in ("seen", *_CLOCK) if key in slots}


def _lost(value: jax.Array, error: jax.Array, weight: jax.Array, samples: jax.Array) -> jax.Array:
    """Late in a run a sample's share is below float32's spacing. Adding a whole one now and then makes up for that."""
    exponent = lax.bitcast_convert_type(value, jnp.uint32) & 0x7F800000
    spacing = lax.bitcast_convert_type(exponent, jnp.float32) * 2.0**-23
    uniform = ((samples.astype(jnp.uint32) * np.uint32(0x9E3779B9)) >> 8).astype(
        jnp.float32
    ) * 2.0**-24  # Golden ratio.
    is_due = abs(error) > jnp.where(weight < 2.0**-12, uniform, 1) * spacing
    return jnp.where(is_due, jnp.where(error > 0, spacing, -spacing), 0)


def average(decay: Rate | None = None, every: int = 1, *, lag: bool = False, name: str | None = None) -> Optimizer:
    """Keep a moving average of the parameters, to be read with `opt.averaged(params, state)`.

        average = decay * average + (1 - decay) * param

    Without `decay` it is the plain mean of all samples. Steps 1, `1 + every`, and so on are sampled; the
    initial values are not. It costs only the touched rows, and still equals the average of the whole table.

    `decay` may be a schedule of the step, from 0. `averaged` then debiases by one minus the product of its values.

    The other rows of a large table take their samples when it is next read or edited. That cannot be seen from inside
    your own `jit`, so there they take them at every step, unless you pass `lag` and call `opt.settle` before an edit.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), average()), jnp.zeros(1)
    >>> w, state = opt.update(w, jnp.ones(1), opt.init(w))
    >>> w, state = opt.update(w, jnp.ones(1), state)
    >>> w.tolist(), opt.averaged(w, state).tolist()
    ([-2.0], [-1.5])
    """
    decay = None if decay is None else hyper.rate("average", "decay", decay, below=1)
    name = hyper.stage_name("average", name)
    fields = {"name": name, "decay": decay, "every": hyper.count("average", "every", every)}
    stage = _ScheduledAverage(**fields) if callable(decay) else Average(**fields)
    return Optimizer(Exact(stage, warn=True, lag=True) if lag else stage)
