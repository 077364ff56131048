"""`train_step`: loss, gradient and update in one program that works in place."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, ItemsView, Iterator, KeysView
from typing import Protocol, cast

import jax

from fnopt.optim.bad_ids import WATCHED
from fnopt.optim.gradients import DenseGradient, trained_part
from fnopt.optim.in_place import InPlace
from fnopt.optim.objective import OBJECTIVE
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.programs import PlannedParams
from fnopt.optim.state import State
from fnopt.params import interrupts, paths
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.params.static import Args, Kwargs
from fnopt.sparse.derivative import Derivative, Setting, unpacked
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
        super().__init__(step, donate, opt._programs.handover, is_step=True)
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
    return_grads: Pattern | int | tuple[Pattern | int, ...] | None = None,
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
        return_grads: Make the step's last result `(loss, grads)`, as from `value_and_grad`. A pattern gives the
            gradients of those trained paths as a dict, and a number gives that of the loss's argument at this
            position. A tuple with a number in it gives a tuple. They are not clipped, and a table's is `Rows`.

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

    is_several = isinstance(return_grads, tuple) and any(isinstance(x, int) for x in return_grads)
    wanted = cast(tuple[Pattern | int, ...], return_grads if is_several else (return_grads,))
    positions = tuple(sorted({0, *(x for x in wanted if isinstance(x, int))}))
    if any(isinstance(x, bool) for x in wanted) or (carry and 1 in positions):
        raise ValueError(
            f"return_grads needs a pattern such as '*', or the position of an argument that is not the carry, but is "
            f"{return_grads!r}."
        )
    derivative = Derivative(loss_fn, positions, has_aux, sparse, dense, microbatches)
    derivative = dataclasses.replace(derivative, loss=with_carry, carry=True) if carry else derivative

    def step(
        first: set[str] | None, params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, ...]:
        planned = opt._programs.plan_for_state(params, state, "A training step", first)
        setting = planned.setting(state)._replace(frozen=planned.plan.frozen, watches=True)
        output, grads, _, watched = derivative.checked((params, *args), kwargs, setting)
        output = (output[0], output[1].value) if carry else output

        extra: dict[str, PyTree] = {WATCHED: watched}
        if opt._programs.has_optax:
            again = functools.partial(_value_and_grad, derivative, planned, setting, args, kwargs)
            extra |= {"value": output[0] if has_aux else output, OBJECTIVE: again}

        def handed_back(choice: Pattern | int) -> PyTree:
            if isinstance(choice, int):
                return setting.for_users((params, *args)[choice], grads[choice])
            chosen = {path: grads[0][path] for path in paths.match(choice, grads[0])}
            return setting.for_users({path: planned.arrays[path] for path in chosen}, chosen)

        if return_grads is not None:
            output = output, tuple(map(handed_back, wanted)) if is_several else handed_back(wanted[0])
        params, state, writes = opt._programs.take_step(planned, state, grads[0], extra)
        return params, state, output, writes

    program = _Program(step, opt, donate)
    call = interrupts.postponed(program.__call__)
    call.__name__, call.__qualname__ = "step", f"train_step({getattr(loss_fn, '__name__', 'loss_fn')}, {opt!r})"
    program.attach(call)
    return cast(TrainStep, call)


def _value_and_grad(
    derivative: Derivative, planned: PlannedParams, setting: Setting, args: Args, kwargs: Kwargs, arrays: Arrays
) -> tuple[jax.Array, Arrays]:
    """The loss on the step's batch with some parameters replaced by `arrays`, and its dense gradient for those."""
    derivative = dataclasses.replace(derivative, sparse=None, dense=tuple(arrays))
    output, grads, *_ = derivative.gradients(
        (planned.moved(arrays, {}), *args), kwargs, setting._replace(watches=False)
    )
    own = {path: cast(DenseGradient, trained_part(planned.plan.leaves[path], grads[0][path], None)) for path in arrays}
    return output[0] if derivative.has_aux else output, {path: grad.values for path, grad in own.items()}
