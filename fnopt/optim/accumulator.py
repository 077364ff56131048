"""The stage behind `accumulate`, and the two forms in which it collects a leaf's mean gradient."""

import dataclasses
import fnmatch
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnopt.engine.indexing import at, in_range
from fnopt.engine.mesh import replicate
from fnopt.optim.hyper import Hyperparameters
from fnopt.optim.stage import Metrics, Scope, Shared, Slots, Stage
from fnopt.params.warning import warn
from fnopt.sparse.rows import Rows, real_values
from fnopt.sparse.stacked import unstacked

Gradient = jax.Array | Rows

_LARGE = 2**16  # Entries. A dense sum of fewer costs too little to mention.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Accumulator(Stage):
    """A table in `max_ids` keeps each call's `ids` and `values`, unless those would outgrow it.

    Any other leaf keeps a dense `sum`, and a mask of the rows that were `named`, so that lazy rules skip the others.
    """

    every: int
    max_ids: tuple[tuple[tuple[str, ...], int], ...]
    phase: ClassVar = "accumulate"
    kind: str = "accumulate"

    @property
    def patterns(self) -> list[str]:
        return [glob for globs, _ in self.max_ids for glob in globs]

    def arguments(self) -> Hyperparameters:
        limits = {globs[0] if len(globs) == 1 else globs: limit for globs, limit in self.max_ids}
        return {"every": self.every} | ({"max_ids": limits} if limits else {})

    def limit(self, path: str) -> int | None:
        found = (n for globs, n in self.max_ids for glob in globs if path == glob or fnmatch.fnmatchcase(path, glob))
        return next(found, None)

    def init_shared(self, scope: Scope) -> Shared:
        return {"calls": jnp.zeros((), jnp.int32), "loss": jnp.zeros((), jnp.float32)}

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        return {"calls": shared["calls"]}

    def init(self, path: str, scope: Scope) -> Slots:
        param, limit = scope.params[path], self.limit(path)
        if limit and param.ndim and self.every * limit < len(param):
            ids = jnp.full((self.every, limit), -1, jnp.int32)
            return {"ids": ids, "values": jnp.zeros(ids.shape + param.shape[1:], param.dtype)}
        return {"sum": jnp.zeros(param.shape, param.dtype), "named": jnp.zeros(param.shape[:-1] or param.shape, bool)}

    def divisor(self, shared: Shared, recorded: jax.Array) -> jax.Array:
        """What this call's gradient is divided by: the `every` under which the collecting began."""
        return jnp.where((shared["calls"] > 0) & (recorded > 0), recorded, self.every)

    def count(
        self, shared: Shared, loss: ArrayLike, accepted: jax.Array, divisor: jax.Array
    ) -> tuple[jax.Array, jax.Array, Shared]:
        """Whether this call makes a step due, the sum of the losses' shares, and the new shared state."""
        calls = shared["calls"] + accepted.astype(jnp.int32)
        mean = shared["loss"] + jnp.where(accepted, jnp.asarray(loss, jnp.float32) / divisor.astype(jnp.float32), 0)
        due = accepted & (calls >= self.every)
        return due, mean, {"calls": jnp.where(due, 0, calls), "loss": jnp.where(due, 0, mean)}

    def collect(
        self, path: str, slots: Slots, grad: Gradient, shared: Shared, accepted: jax.Array, divisor: jax.Array
    ) -> Slots:
        """A leaf's slots with this call's share of the mean in them, if the guards have accepted the call."""
        self._check(path, slots, grad)
        dtype = slots["values" if "ids" in slots else "sum"].dtype
        if not isinstance(grad, Rows):
            share = jnp.where(accepted, jnp.asarray(grad, dtype) / divisor.astype(dtype), 0)
            return {"sum": slots["sum"] + share, "named": slots["named"] | accepted}
        grad = _unstacked_if_needed(grad, slots)
        ids = jnp.where(accepted & in_range(grad.ids, grad.num_rows), grad.ids, -1)
        values = jnp.where(accepted, real_values(grad).astype(dtype) / divisor.astype(dtype), 0)
        ids, values = replicate(ids), replicate(values)
        if "ids" in slots:  # A shorter batch leaves the rest of its place as padding.
            new = {"ids": ids, "values": values}
            return {key: jax.lax.dynamic_update_index_in_dim(slots[key], new[key], shared["calls"], 0) for key in new}
        total, named = (_by_row(slots[key], grad.leading_shape) for key in ("sum", "named"))
        new = {"sum": at(total, ids, "add", values), "named": at(named, ids, "set", True)}
        return {key: array.reshape(slots[key].shape) for key, array in new.items()}

    def release(
        self, slots: Slots, shape: tuple[int, ...], grad: Gradient | None, factor: jax.Array
    ) -> tuple[Gradient, Slots]:
        """The mean, in the form of this call's gradient if there is one, and the emptied slots.

        `factor` makes up for another number of calls than the shares were divided by. That comes of a flush, which
        has no gradient, or of a change of `every`, which only a dense sum can outlast.
        """
        if "ids" in slots:  # The values of padding are ignored, and XLA would copy them at every call to clear them.
            values = slots["values"] * factor.astype(slots["values"].dtype) if grad is None else slots["values"]
            return Rows(slots["ids"], values, shape[0]), slots | {"ids": jnp.full_like(slots["ids"], -1)}
        total = slots["sum"] * factor.astype(slots["sum"].dtype)
        if isinstance(grad, Rows):
            leading = _unstacked_if_needed(grad, slots).leading_shape
            named = _by_row(slots["named"], leading)
            ids = jnp.where(named.any(tuple(range(1, named.ndim))), jnp.arange(len(named), dtype=jnp.int32), -1)
            total = Rows(ids, _by_row(total, leading), leading)
        return total, jax.tree.map(jnp.zeros_like, slots)

    def forget(self, slots: Slots, ids: jax.Array) -> Slots:
        """The slots without what has been collected for these rows."""
        if "ids" in slots:
            return slots | {"ids": jnp.where(jnp.isin(slots["ids"], ids, method="binary_search"), -1, slots["ids"])}
        return {key: at(array, ids, "set", jnp.zeros((), array.dtype)) for key, array in slots.items()}

    def holds_any(self, slots: Slots) -> jax.Array:
        """Whether any call since the last step had a gradient for the leaf."""
        return (slots["ids"] >= 0).any() if "ids" in slots else slots["named"].any()

    def _check(self, path: str, slots: Slots, grad: Gradient) -> None:
        limit = self.limit(path)
        if not isinstance(grad, Rows):
            if limit:
                raise ValueError(
                    f"max_ids of accumulate names {path!r}, but its gradient is dense. Take gradients with train_step "
                    "or `opt.value_and_grad`; fnopt.explain says which use makes one dense. Or leave it out of max_ids."
                )
            return
        count, is_stack = len(grad.ids), len(grad.leading_shape) > 1
        if limit and count > limit:
            raise ValueError(
                f"The gradient of {path!r} has {count:,} ids, repeats and padding included, but accumulate keeps at "
                f"most {limit:,} a call. Pass max_ids={{{path!r}: {count}}}."
            )
        is_wasteful = "sum" in slots and math.prod(grad.shape) >= _LARGE and self.every * count < grad.num_rows
        if is_stack and (is_wasteful or not _fits(grad, slots)):
            warn(
                f"accumulate keeps the stacked tables {path!r} whole, so a step costs whole tables. Store them with "
                f"shape {(grad.num_rows, *grad.values.shape[1:])}, name that in max_ids, and reshape it in the loss."
            )
        elif is_wasteful and not limit:
            warn(
                f"accumulate keeps a dense sum for {path!r}, so each step costs the whole table. Pass "
                f"max_ids={{{path!r}: {count}}} to keep its rows, or accept the cost by naming it in dense=."
            )


def _fits(grad: Rows, slots: Slots) -> bool:
    """Whether the slots can tell apart the rows of a stack of tables."""
    return len(grad.leading_shape) <= (slots["named"].ndim if "named" in slots else 1)


def _unstacked_if_needed(grad: Rows, slots: Slots) -> Rows:
    return grad if _fits(grad, slots) else unstacked(grad)


def _by_row(array: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    return array.reshape(math.prod(leading), *array.shape[len(leading) :])
