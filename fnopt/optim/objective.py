"""The loss as Optax's line searches, SAM and Sophia ask for it: a function of the leaves that one member trains."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from fnopt.optim.stage import ExtraArgs, Scope
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree
from fnopt.sparse.arithmetic import to_dense

OBJECTIVE = "fnopt/objective"
"""The key, among a step's extra arguments, of the loss from `train_step` and then of the `Objective` that holds it."""
_OFFERS = "fnopt/offers"


@dataclasses.dataclass(frozen=True)
class Objective:
    """Fits a step's extra arguments to a member, whose trees have None for the leaves that it does not train.

    Attributes:
        whole: The present parameters, with some arrays replaced.
        value_and_grad: In `train_step`, the loss with some arrays replaced, and its gradient for those.
        accumulates: Whether the step is on several calls' mean, whose loss no call can compute.
    """

    whole: Callable[[Arrays], PyTree]
    value_and_grad: Callable[[Arrays], tuple[jax.Array, Arrays]] | None
    accumulates: bool

    def __call__(self, extra: ExtraArgs, scope: Scope) -> ExtraArgs:
        def own(tree: PyTree) -> PyTree:
            found = paths.flatten(tree)[0]
            return scope.as_tree({path: to_dense(found.get(path)) for path in scope.params})

        def on_whole(function: Callable[..., PyTree], result: Callable[[PyTree], PyTree]) -> Callable[..., PyTree]:
            @functools.wraps(function)  # A line search reads its signature.
            def call(tree: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
                return result(function(self.whole(paths.flatten(tree)[0]), *args, **kwargs))

            return call

        fitted = {key: own(x) if key == "grad" else x for key, x in extra.items()}
        for key in fitted.keys() & {"value_fn", "obj_fn", "grad_fn"}:
            fitted[key] = on_whole(fitted[key], own if key == "grad_fn" else lambda value: value)
        return fitted | {_OFFERS: functools.partial(self._offers, fitted, scope)}

    def _offers(self, given: ExtraArgs, scope: Scope, error: Exception) -> Iterator[ExtraArgs]:
        """The sets of arguments that Optax's transformations ask for. Most refuse any others."""
        if (value_and_grad := self.value_and_grad) is None:
            return
        if self.accumulates:
            error.add_note("Under accumulate a member cannot be given the loss as a function. Use microbatches=.")
            return

        def grad_fn(tree: PyTree, _: object = None) -> PyTree:
            return scope.as_tree(value_and_grad(paths.flatten(tree)[0])[1])

        @jax.custom_jvp  # So that microbatches and a loss scale apply to the member's own gradients too.
        def value_fn(tree: PyTree) -> jax.Array:
            return value_and_grad(paths.flatten(tree)[0])[0]

        @value_fn.defjvp
        def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[jax.Array, jax.Array]:
            (value, grads), directions = value_and_grad(paths.flatten(primals[0])[0]), paths.flatten(tangents[0])[0]
            return value, jnp.asarray(sum(jnp.sum(grads[path] * directions[path]) for path in grads), value.dtype)

        yield {"grad_fn": grad_fn}
        yield {**given, "grad": grad_fn(scope.as_tree(scope.params)), "value_fn": value_fn}
        yield {**given, "obj_fn": value_fn}


def for_member(extra: ExtraArgs, scope: Scope | None) -> ExtraArgs:
    """The extra arguments of the member with this scope, or of one that sees only a few rows at a time."""
    own = {key: value for key, value in extra.items() if key != OBJECTIVE}
    return extra[OBJECTIVE](own, scope) if scope and OBJECTIVE in extra else own


def with_what_it_takes(update: Callable[..., PyTree], *args: PyTree, **extra: PyTree) -> PyTree:
    """Call an Optax `update` with the first set of arguments that it accepts, or raise what it said to the first.

    A signature cannot tell, since `optax.chain` takes any keyword and passes it on.
    """
    offers = extra.pop(_OFFERS, lambda _: ())
    try:
        return update(*args, **extra)
    except (TypeError, ValueError) as error:
        without_value = [{key: x for key, x in extra.items() if key != "value"}] * ("value" in extra)
        for offer in itertools.chain(without_value, offers(error)):
            with contextlib.suppress(TypeError, ValueError):
                return update(*args, **offer)
        raise
