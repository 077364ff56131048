"""`train_step`: loss, gradient and update in one program that works in place."""

import functools
from collections.abc import Callable

from fnopt.optim import hyper
from fnopt.optim.microbatches import averaged_over
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.sharding import InPlace
from fnopt.optim.state import State
from fnopt.optim.step import lagging
from fnopt.params.paths import Pattern, PyTree
from fnopt.sparse.derive import Derivative


class TrainStep(InPlace):
    """What `train_step` returns. Like a function from `jax.jit`, it has `.trace` and `.lower`."""

    def __init__(self, step: Callable[..., PyTree], donate: bool, description: str, check: Callable[..., None]) -> None:
        super().__init__(step, models=2, results=3, donate=donate, check=check)
        self._description = description

    def __repr__(self) -> str:
        return self._description


def train_step(
    loss_fn: Callable[..., PyTree],
    opt: Optimizer,
    has_aux: bool = False,
    donate: bool = True,
    microbatches: int = 1,
    sparse: Pattern | None = None,
    dense: Pattern | None = None,
    carry: bool = False,
) -> TrainStep:
    """A jitted `step(params, state, *args) -> (params, state, loss)` that costs only the rows it touches.

    Args:
        loss_fn: A function `loss_fn(params, *args, **kwargs)` that returns a scalar.
        opt: The optimizer. Its Optax members are given the loss as `value`.
        has_aux: The loss returns `(loss, aux)`, and so does the step, as its last result.
        donate: Update `params` and `state` in place, after which the old ones cannot be read. Without
            this, every step copies every table.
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
    derivative = Derivative(loss_fn, has_aux, sparse, dense, any_form=True)
    count = hyper.count("train_step", "microbatches", microbatches)
    if carry and not has_aux:
        raise ValueError("carry=True needs has_aux=True, and a loss that returns `(loss, new_carry)`.")
    if not isinstance(opt, Optimizer):
        raise TypeError(f"train_step needs an fnopt optimizer, but got {opt!r}. Wrap Optax's with from_optax.")

    def step(params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, State, PyTree]:
        planned = opt._plan_for_state(params, state, "A training step")
        scaled = planned.scaled(derivative, state)
        if count == 1:
            program = scaled.program(params, args, kwargs)
        else:
            program = averaged_over(count, args, carry, lambda piece: scaled.program(params, piece, kwargs))
        lagging_tables = lagging(planned.plan, planned.arrays, state)
        to_leaf_gradients = functools.partial(opt._leaf_gradients, planned, state)
        output, grads = scaled.evaluate(program, params, lagging_tables, planned.plan.frozen, then=to_leaf_gradients)
        extra = {"value": output[0] if has_aux else output} if opt._has_optax else {}
        return *opt._apply(planned, state, grads, extra), output

    description = f"train_step({getattr(loss_fn, '__name__', 'loss_fn')}, {opt!r})"
    return TrainStep(step, donate, description, opt._check_pending)
