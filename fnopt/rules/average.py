"""Moving averages of the parameters."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt.engine.indexing import along_rows
from fnopt.optim import hyper
from fnopt.optim.counts import elapsed, ticked
from fnopt.optim.hyper import Scalar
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
        return {"weight": self._weight(context, samples), "samples": samples}, {"samples": samples}

    def catch_up(self, param: jax.Array, slots: Slots, scalars: Slots) -> Slots:
        missed = elapsed(scalars["samples"], slots["seen"]).astype(param.dtype)
        weight = along_rows(self._weight(missed, scalars["samples"]), param.ndim)
        return _add_sample(param, slots, weight, scalars["samples"])

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
        return param, grad, _add_sample(param, slots, context["weight"], context["samples"])

    def read(self, param: jax.Array, slots: Slots, scalars: Slots, debias: bool) -> jax.Array:
        biased = not debias and self.decay is not None
        value = (
            slots["value"] * self._total_weight(scalars["samples"].astype(param.dtype)) if biased else slots["value"]
        )
        return jnp.where((scalars["samples"] > 0) & ~jnp.isinf(param), value, param)


def _add_sample(param: jax.Array, slots: Slots, weight: jax.Array, samples: jax.Array) -> Slots:
    """Move the average towards `param`. An infinite entry, such as a masked logit, is left out, lest it turn NaN."""
    old, weight = slots["value"], weight.astype(param.dtype)
    change = weight * jnp.where(jnp.isinf(param), 0, param - old)
    value = old + change
    if value.dtype == jnp.float32:
        value += _lost(*lax.stop_gradient((value, change - (value - old), weight)), samples)
    return {"value": value, "seen": jnp.full_like(slots["seen"], samples)}


def _lost(value: jax.Array, error: jax.Array, weight: jax.Array, samples: jax.Array) -> jax.Array:
    """Late in a run a sample's share is below float32's spacing. Adding a whole one now and then makes up for that."""
    exponent = lax.bitcast_convert_type(value, jnp.uint32) & 0x7F800000
    spacing = lax.bitcast_convert_type(exponent, jnp.float32) * 2.0**-23
    uniform = ((samples.astype(jnp.uint32) * np.uint32(0x9E3779B9)) >> 8).astype(
        jnp.float32
    ) * 2.0**-24  # Golden ratio.
    is_due = abs(error) > jnp.where(weight < 2.0**-12, uniform, 1) * spacing
    return jnp.where(is_due, jnp.where(error > 0, spacing, -spacing), 0)


def average(decay: Scalar | None = None, every: int = 1, *, lag: bool = False, name: str | None = None) -> Optimizer:
    """Keep a moving average of the parameters, to be read with `opt.averaged(params, state)`.

        average = decay * average + (1 - decay) * param

    Without `decay` it is the plain mean of all samples. Steps 1, `1 + every`, and so on are sampled; the
    initial values are not. It costs only the touched rows, and still equals the average of the whole table.

    The other rows of a large table take their samples when it is next read or edited. That cannot be seen from inside
    your own `jit`, so there they take them at every step, unless you pass `lag` and call `opt.settle` before an edit.

    >>> import fnopt
    >>> opt, w = fnopt.chain(fnopt.sgd(1.0), average()), jnp.zeros(1)
    >>> w, state = opt.update(w, jnp.ones(1), opt.init(w))
    >>> w, state = opt.update(w, jnp.ones(1), state)
    >>> w.tolist(), opt.averaged(w, state).tolist()
    ([-2.0], [-1.5])
    """
    decay = None if decay is None else hyper.number("average", "decay", decay, low=0, below=1)
    name = hyper.stage_name("average", name)
    stage = Average(name=name, decay=decay, every=hyper.count("average", "every", every))
    return Optimizer(Exact(stage, warn=True, lag=True) if lag else stage)
