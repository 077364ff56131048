"""Stages that follow the rule. They are gradient stages, given the rule's update in place of the gradient.

An Optax transformation does not say how it treats its input, so its jaxpr is read to find the cheapest way to run it.
"""

import functools
from collections.abc import Callable, Hashable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from fnopt import jax_internals
from fnopt.jax_internals import AnyJaxpr, Atom, Literal
from fnopt.optim import objective, probe
from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.stage import Applied, Context, ExtraArgs, Idle, Prepared, Scope, Slots, Span, Stage, StepInputs
from fnopt.params.paths import Arrays, PyTree

_SCALING = (lax.mul_p, lax.div_p, lax.neg_p, lax.convert_element_type_p, lax.copy_p)
_HOLDS_BACK = {"mini_step", "grad_acc"}
"""Fields of `MultiSteps` and `apply_every`, which would lose the update of a row that is idle when they emit it."""


def added_term(function: Callable[[jax.Array], jax.Array], param: jax.Array) -> jax.Array | None:
    """`x`, if the function's last operation is `param + x` or `param - -x`. A difference would lose it to rounding."""
    jaxpr, constants = jax_internals.opened(jax.make_jaxpr(function)(param))
    last = next((eqn for eqn in jaxpr.eqns if jaxpr.outvars[0] in eqn.outvars), None)
    if last is None or last.primitive not in (lax.add_p, lax.sub_p):
        return None
    is_sum, (left, right) = last.primitive is lax.add_p, last.invars
    if is_sum and left is not jaxpr.invars[0]:
        left, right = right, left
    if left is not jaxpr.invars[0]:
        return None
    [term] = jax_internals.eval_jaxpr(jaxpr.replace(outvars=[right]), constants, param)
    return term if is_sum else -term


def proposed(rule: Stage, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
    """As `rule.apply`, but the parameter is left as it is, and its update takes the place of the gradient."""
    update = added_term(lambda param: rule.apply(param, grad, slots, context)[0], param)
    new, _, slots = rule.apply(param, grad, slots, context)
    update = jnp.where(new == param, 0, new - param) if update is None else update
    return param, jnp.broadcast_to(update, param.shape), slots


class _Factors(OptaxStage):
    """A transformation that multiplies each leaf's update by a number, which is the context of that leaf."""

    is_factor: ClassVar = True

    def span(self, ndim: int) -> Span:
        return "element"

    def idle(self) -> Idle:
        return Idle()

    def prepare(self, shared: Arrays, inputs: StepInputs) -> Prepared:
        program, results = _traced(self, inputs.scope, shared["optax"], objective.for_member(inputs.extra, None))
        ones = {path: jnp.ones((), x.dtype) for path, x in inputs.scope.params.items()}
        flat = jax_internals.eval_jaxpr(*jax_internals.opened(program), *jax.tree.leaves((ones, ones, shared["optax"])))
        factors, state = jax.tree.structure(results).unflatten(flat)
        return Prepared(factors, {**shared, "optax": state})

    def prepare_leaf(self, path: str, context: Context, scalars: Slots) -> tuple[Context, Slots]:
        return context[path], scalars

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
        return param, context * grad, slots


class _Factor(_Factors):
    """The number is the same for all leaves, so they can share a trace and a kernel."""

    sees_paths: ClassVar = False


def fitted(label: str, stage: OptaxStage, scope: Scope) -> OptaxStage:
    """The stage as a scalar factor if it is one on these leaves, else row-wise if it can be, else as it is."""
    key = tuple((path, x.shape, x.dtype) for path, x in scope.params.items())
    if key not in stage.as_follower:
        with jax_internals.eval_context():
            _check_sign(label, stage, scope)
            if formulas := probe.attempt(lambda: _factor_formulas(stage, scope)):
                stage.as_follower[key] = stage.run_as(_Factor if len(formulas) == 1 else _Factors, rowwise=False)
            else:
                by_rows = stage.rowwise or probe.attempt(lambda: _is_rowwise(stage.run_as(OptaxStage, True), scope))
                stage.as_follower[key] = stage.run_as(OptaxStage, bool(by_rows))
    return stage.as_follower[key]


def _check_sign(label: str, stage: OptaxStage, scope: Scope) -> None:
    """A second rule shows in the sign or, like SAM, most of whose steps climb, by keeping the parameters."""
    found = stage._probe
    if faulty := list(scope.params) if found.keeps_params else found.reversed_among(scope.params, scope.as_tree):
        raise ValueError(
            f"{faulty[0]!r} meets more than one rule, or would move up its gradient: the Optax transformation "
            f"{label!r} is a whole optimizer, or reverses the update of the rule before it. Scale by a positive "
            "number, or give each rule its own leaves with by_path."
        )


def _traced(stage: OptaxStage, scope: Scope, state: Arrays, extra: ExtraArgs) -> tuple[AnyJaxpr, PyTree]:
    """The jaxpr from the parameters, the updates and the flat state to the last two, and the shapes of those."""
    types = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in scope.params.items()}
    update = functools.partial(stage._update, scope, extra=extra)
    program, results = jax.make_jaxpr(update, return_shape=True)(types, types, state)
    return jax_internals.pruned(program), results


def _factor_formulas(stage: OptaxStage, scope: Scope) -> set[Hashable] | None:
    """If it only multiplies each update by a number that depends on no update or parameter, their distinct formulas."""
    state, count = jax.eval_shape(lambda x: stage._fresh(scope.as_tree(x)), scope.params), len(scope.params)
    program = _traced(stage, scope, state, {"value": jnp.float32(1)})[0]
    jaxpr = jax_internals.opened(program)[0]
    updates = jaxpr.invars[count : 2 * count]
    leaf_of = {id(var): place for place, var in enumerate(updates)}
    formulas: dict[int, Hashable] = {id(var): jax_internals.array_type(var).dtype for var in updates}

    def formula(atom: Atom) -> Hashable:
        return float(atom.val) if isinstance(atom, Literal) else formulas.get(id(atom), atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive in _SCALING:
            formulas[id(eqn.outvars[0])] = (eqn.primitive, str(eqn.params), *map(formula, eqn.invars))
        if scaled := [var for var in eqn.invars if id(var) in leaf_of]:
            others = [jax_internals.array_type(var).shape for var in eqn.invars if var is not scaled[0]]
            is_linear = len(scaled) == 1 and (eqn.primitive is not lax.div_p or scaled[0] is eqn.invars[0])
            if not (eqn.primitive in _SCALING and is_linear) or any(others):
                return None
            if jax_internals.array_type(eqn.outvars[0]).dtype != jax_internals.array_type(scaled[0]).dtype:
                return None
            leaf_of[id(eqn.outvars[0])] = leaf_of[id(scaled[0])]
    is_apart = [leaf_of.get(id(var)) for var in jaxpr.outvars] == [*range(count), *[None] * len(state)]
    reads_params = any(jax_internals.used_arguments(program)[:count])
    return set(map(formula, jaxpr.outvars[:count])) if is_apart and not reads_params else None


def _is_rowwise(stage: OptaxStage, scope: Scope) -> bool:
    """Whether it treats each row of these leaves on its own. `init` raises if its state cannot be split by rows."""
    slots = jax.eval_shape(lambda x: [stage.init(path, scope._replace(params=x)) for path in x], scope.params)
    if any(_HOLDS_BACK.intersection(key.split("/")) for own in slots for key in own):
        return False

    def like(rows: jax.Array) -> PyTree:
        return scope.as_tree({p: jnp.zeros((len(rows), *x.shape[1:]), x.dtype) for p, x in scope.params.items()})

    lengths = tuple({length for x in scope.params.values() for length in x.shape[1:]})
    return not stage._probe.coupling and not stage._probe.coupling_on(like, lengths)
