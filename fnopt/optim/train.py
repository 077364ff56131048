"""`train_step`: loss, gradient and update in one program that works in place."""

import dataclasses
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView
from typing import Protocol, cast

import jax

from fnopt.optim.bad_ids import WATCHED
from fnopt.optim.gradients import DenseGradient, trained_part
from fnopt.optim.in_place import InPlace
from fnopt.optim.objective import OBJECTIVE
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.state import State
from fnopt.params import interrupts
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.sparse.derivative import Derivative, unpacked
from fnopt.sparse.microbatches import Carried


class TrainStep(Protocol):
    """What `train_step` returns. Like a function from `jax.jit`, it has `.trace` and `.lower`."""

    def __call__(self, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> PyTree: ...
    def trace(self, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Traced: ...
    def lower(self, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered: ...


class _Unlisted(dict[str, object]):
    """Attributes that `functools.wraps` and cloudpickle do not copy. Those of `jax.jit(step)` must be its own."""

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def keys(self) -> KeysView[str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return {}.keys()

    def items(self) -> ItemsView[str, object]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return {}.items()


class _Program(InPlace):
    """What a step runs. It is pickled as what it was made of, without its traces."""

    def __init__(self, step: Callable[..., PyTree], opt: Optimizer, donate: bool | None) -> None:
        super().__init__(step, donate, opt._handover, is_step=True)
        self._arguments = step, opt, donate

    def attach(self, wrapper: Callable[..., PyTree]) -> None:
        """Give the function that users call its attributes."""
        self._wrapper = weakref.ref(wrapper)
        wrapper.__dict__ = _Unlisted(trace=self.trace, lower=self.lower, _program=self)

    def __reduce__(self) -> tuple[object, ...]:
        return _Program, self._arguments, self._wrapper()

    __setstate__ = attach


def train_step(
    loss_fn: Callable[..., PyTree],
    opt: Optimizer,
    has_aux: bool = False,
    donate: bool | None = None,
    microbatches: int = 1,
    sparse: Pattern | None = None,
    dense: Pattern | None = None,
    carry: bool = False,
) -> TrainStep:
    """A jitted `step(params, state, *args) -> (params, state, loss)` that costs only the rows it touches.

    Args:
        loss_fn: A function `loss_fn(params, *args, **kwargs)` that returns a scalar.
        opt: The optimizer. Its Optax members are given the loss as `value`, or what else they ask for: `grad` and
            `value_fn` for a line search, `grad_fn` for SAM, `obj_fn` for Sophia.
        has_aux: The loss returns `(loss, aux)`, and so does the step, as its last result.
        donate: What to update in place, after which its old value cannot be read. By default, the tables that are
            stepped by rows, with their slots. True adds every other trained leaf. With False, each step
            copies every table.
        microbatches: Split the leading axis of each positional array into this many slices, and average
            their gradients. Keyword arguments are passed whole, and a positional random key is folded with
            the slice's number. Floating-point scalars in `aux` are averaged, and its other arrays stacked.
        sparse: Paths whose gradients must be `Rows`. A dense one raises and names the cause, and one that
            the loss does not use gets `Rows` with no ids.
        dense: Paths whose gradients are to be arrays in any case, without a warning.
        carry: The loss's `aux` is the new value of its first argument after `params`, such as batch
            statistics and random streams. Microbatches then hand it from one slice to the next.

    >>> import fnopt, jax.numpy as jnp
    >>> opt, table = fnopt.sgd(0.5), jnp.ones(4)
    >>> step = train_step(lambda w, ids: w[ids].sum(), opt)
    >>> table, state, loss = step(table, opt.init(table), jnp.array([2, 2]))
    >>> table.tolist(), loss.item()
    ([1.0, 1.0, 0.0, 1.0], 2.0)
    """
    if carry and not has_aux:
        raise ValueError("carry=True needs has_aux=True, and a loss that returns `(loss, new_carry)`.")
    if not isinstance(opt, Optimizer):
        raise TypeError(f"train_step needs an fnopt optimizer, but got {opt!r}. Wrap Optax's with from_optax.")

    def with_carry(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Carried]:
        loss, aux = unpacked(loss_fn(*args, **kwargs), has_aux)
        return loss, Carried(aux)

    derivative = Derivative(loss_fn, 0, has_aux, sparse, dense, microbatches)
    derivative = dataclasses.replace(derivative, loss=with_carry, carry=True) if carry else derivative

    def step(
        first: set[str] | None, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, ...]:
        planned = opt._plan_for_state(params, state, "A training step", first)
        setting = planned.setting(state)._replace(frozen=planned.plan.frozen, watches=True)
        output, grads, _, watched = derivative.checked((params, *args), kwargs, setting)
        output = (output[0], output[1].value) if carry else output

        def value_and_grad(arrays: Arrays) -> tuple[jax.Array, Arrays]:
            again, moved = dataclasses.replace(derivative, sparse=None, dense=tuple(arrays)), planned.moved(arrays, {})
            output, grads, *_ = again.gradients((moved, *args), kwargs, setting._replace(watches=False))
            own = {path: trained_part(planned.plan.leaves[path], grads[0][path], None) for path in arrays}
            return output[0] if has_aux else output, {path: cast(DenseGradient, x).values for path, x in own.items()}

        for_optax = {"value": output[0] if has_aux else output, OBJECTIVE: value_and_grad} if opt._has_optax else {}
        extra = {WATCHED: watched, **for_optax}
        params, state, writes = opt._step(planned, state, grads[0], extra)
        return params, state, output, writes

    program = _Program(step, opt, donate)
    call = interrupts.postponed(program.__call__)
    call.__name__, call.__qualname__ = "step", f"train_step({getattr(loss_fn, '__name__', 'loss_fn')}, {opt!r})"
    program.attach(call)
    return cast(TrainStep, call)
