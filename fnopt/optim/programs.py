"""The programs behind an optimizer's methods: each checks the state against a plan, and runs a part of `step`."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from fnopt import jax_internals
from fnopt.engine.backends import choice
from fnopt.engine.mesh import ShardAxes, auto_partitioned, mesh_of, shard_axes
from fnopt.engine.program import RowGradient
from fnopt.optim import accumulation, bad_ids, gradients, members, nodes, stacked, step
from fnopt.optim.handover import Handover
from fnopt.optim.in_place import InPlace, Writes
from fnopt.optim.lagging import lagging
from fnopt.optim.objective import OBJECTIVE, Objective
from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.plan import Leaf, Plan, make_plan
from fnopt.optim.reset import ResetRows
from fnopt.optim.stage import ExtraArgs, Metrics, Shared, Stage
from fnopt.optim.state import State, check_layout, is_stepped_by_another, require_state, stepped_by
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.static import Jitted
from fnopt.params.warning import warn
from fnopt.sparse.derivative import Derivative, Setting
from fnopt.sparse.derive import Derived
from fnopt.sparse.grad import with_float_arrays
from fnopt.sparse.reading import Source
from fnopt.sparse.reuse import Retraced


class PlannedParams(NamedTuple):
    """Some parameters, flattened, with an optimizer's plan for them."""

    plan: Plan
    leaves: Arrays
    """Every leaf, by path."""
    arrays: Arrays
    """The leaves that are trained."""

    @property
    def axes(self) -> dict[str, ShardAxes]:
        return {path: shard_axes(array) for path, array in self.arrays.items()}

    def tree(self, arrays: Arrays) -> PyTree:
        """The parameters, with `arrays` in place of the trained ones."""
        return paths.unflatten(self.plan.structure, self.leaves | arrays)

    def setting(self, state: State) -> Setting:
        """How to read the parameters up to date, and the present loss scale if there is one."""
        label = self.plan.loss_scale_label
        return Setting(
            lagging(self.plan, self.arrays, state), (), None if label is None else state.stages[label]["scale"]
        )

    def moved(self, arrays: Arrays, lagging: Mapping[str, Source]) -> PyTree:
        """As `tree`, with each of `arrays` in its parameter's dtype, and the `lagging` tables up to date."""
        current = {path: table.whole() for path, table in lagging.items()}
        return self.tree(current | {path: x.astype(self.plan.leaves[path].dtype) for path, x in arrays.items()})

    def read(self, operation: Callable[..., Arrays], params: PyTree, state: State) -> PyTree:
        """Apply an operation of `step` that returns a new array for each in `params`, trained or not."""
        everything = paths.arrays(params)
        return self.tree(auto_partitioned(functools.partial(operation, self.plan), everything)(everything, state))

    def run(self, operation: Callable[..., tuple[Arrays, State]], state: State, *args: PyTree) -> tuple[PyTree, State]:
        """Apply an operation of `step` that returns new arrays and a new state."""
        arrays, state = auto_partitioned(functools.partial(operation, self.plan), (self.arrays, state))(
            self.arrays, state, *args
        )
        return self.tree(arrays), state


class Programs:
    """What one `Optimizer` compiles. Each program is traced when it is first called."""

    def __init__(self, node: nodes.Node, stages: dict[str, Stage]) -> None:
        self.stages, self.make_plan = stages, functools.partial(make_plan, node)
        self.has_optax = any(isinstance(stage, OptaxStage) for stage in self.stages.values())
        self.handover = handover = Handover(self.stages, self.make_plan)
        self._warned: set[Hashable] = set()

        self.update = InPlace(self._update, handover=handover)
        self.flush = {donate: InPlace(self._flush, donate, handover) for donate in (False, True)}
        self.settle = {donate: InPlace(self._running(step.settle), donate, handover) for donate in (False, True)}
        self.restart = InPlace(self._running(step.restart), False, handover)
        self.reset_rows = ResetRows(self.plan_for_state, handover)
        self.settled, self.averaged = Jitted(self._settled, models=2), Jitted(self._averaged, models=4)
        self.info = jax.jit(self._info)

    def plan(self, params: PyTree) -> PlannedParams:
        plan, leaves = self.make_plan(params), paths.flatten(params)[0]
        return PlannedParams(plan, leaves, {path: leaves[path] for path in plan.leaves})

    def plan_for_state(
        self, params: PyTree, state: State, call: str, settled_first: set[str] | None = None
    ) -> PlannedParams:
        """As `plan`, and raise unless `state` fits the plan. `call` names the caller in errors."""
        require_state(state, call)
        stacked.refuse(state, call)
        planned = self.plan(params)
        check_layout(planned.plan, planned.arrays, state)
        return planned._replace(plan=planned.plan.with_history(state.log, settled_first))

    def leaf_gradients(
        self, planned: PlannedParams, state: State, given: Mapping[str, Derived]
    ) -> dict[str, gradients.LeafGradient]:
        """The first half of `update`: give each gradient the form in which it is stepped."""
        sparse = [path for path, grad in given.items() if isinstance(grad, RowGradient)]
        self._warn_if_dense(planned.plan, sparse)
        _warn_if_bfloat16_is_slow(planned.plan, state, sparse)

        def converted(leaf: Leaf, grad: Derived, array: jax.Array) -> gradients.LeafGradient:
            if planned.plan.outer:  # How to step is chosen later, for the mean.
                return gradients.trained_part(leaf, grad, shard_axes(array))
            return gradients.leaf_gradient(leaf, grad, array, state, shard_axes(array))

        return {path: converted(planned.plan.leaves[path], grad, planned.arrays[path]) for path, grad in given.items()}

    def apply(self, planned: PlannedParams, state: State, given: Arrays, extra: ExtraArgs) -> tuple[PyTree, State]:
        """The second half of `update`. Functions among `extra` are closed over, since they cannot be traced."""
        statics = {key: value for key, value in extra.items() if callable(value)}
        if self.has_optax:
            whole = functools.partial(planned.moved, lagging=planned.setting(state).lagging)
            statics[OBJECTIVE] = Objective(whole, extra.get(OBJECTIVE), bool(planned.plan.outer))
        axes = planned.axes if planned.plan.outer else {}

        def update(plan: Plan, arrays: Arrays, state: State, given: Arrays, traced: ExtraArgs) -> tuple[Arrays, State]:
            if plan.outer:
                return accumulation.update(plan, arrays, state, given, {**traced, **statics}, axes)
            return step.update(plan, arrays, state, given, {**traced, **statics})

        params, new = planned.run(update, state, given, {key: extra[key] for key in extra.keys() - statics.keys()})
        return params, new._replace(log=stepped_by(self.stages, new.log, new.step != state.step))

    def take_step(
        self, planned: PlannedParams, state: State, grads: Mapping[str, Derived], extra: ExtraArgs
    ) -> tuple[PyTree, State, Writes]:
        """Both halves of `update`, and what they write."""
        given = self.leaf_gradients(planned, state, grads)
        by_rows = frozenset(path for path, grad in given.items() if isinstance(grad, RowGradient))
        if planned.plan.outer:  # Rows that an earlier call collected may be stepped now.
            by_rows |= planned.plan.leaves.keys() - given.keys()
        params, state = self.apply(planned, state, given, extra)
        return params, state, Writes(planned.plan, frozenset(planned.arrays), by_rows, True)

    def _warn_if_dense(self, plan: Plan, sparse: list[str]) -> None:
        causes = {path: cause for path in sparse if (cause := plan.leaves[path].dense_cause)}
        for cause in sorted(set(causes.values()).difference(self._warned)):
            self._warned.add(cause)
            warn(
                f"Each step on {paths.listing(path for path in causes if causes[path] == cause)} is dense and "
                f"costs the whole table because of {cause[0]!r}: {cause[1]}. You can give it other "
                "stages with by_path, or accept the cost without this warning by naming it in dense=."
            )

    def value_and_grad(self, derivative: Derivative) -> Callable[..., tuple[PyTree, PyTree]]:
        def compute(params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
            planned = self.plan_for_state(params, state, "The function from opt.value_and_grad")
            return derivative.value_and_grad((params, *args), kwargs, planned.setting(state))

        def wrapped(params: PyTree, state: State, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
            with self.handover.lending(params, state) as stored:
                params, *rest = with_float_arrays((stored[0], *args), derivative.positions)
                return Retraced(compute, max(derivative.positions) + 2)(params, stored[1], *rest, **kwargs)

        return wrapped

    def _update(
        self, first: set[str] | None, params: PyTree, state: State, grads: PyTree, /, **extra: object
    ) -> PyTree:
        planned = self.plan_for_state(params, state, "update", first)
        given = gradients.by_leaf(planned.plan, grads)
        return self.take_step(planned, state, given, extra | {bad_ids.WATCHED: bad_ids.carried_by(grads)})

    def _flush(self, first: set[str] | None, params: PyTree, state: State, /, **extra: object) -> PyTree:
        planned = self.plan_for_state(params, state, "flush", first)
        run, trained = (
            functools.partial(accumulation.flush, extra=extra, shard_axes=planned.axes),
            frozenset(planned.arrays),
        )
        return *planned.run(run, state), Writes(planned.plan, trained, trained, True)

    def _running(self, operation: Callable[..., tuple[Arrays, State]]) -> Callable[..., tuple[PyTree, State]]:
        def run(_: object, params: PyTree, state: State) -> tuple[PyTree, State]:
            return self.plan_for_state(params, state, operation.__name__).run(operation, state)

        return run

    def _settled(self, params: PyTree, state: State) -> PyTree:
        return self.plan_for_state(params, state, "settled").read(step.settled, params, state)

    def _averaged(self, params: PyTree, state: State, labels: tuple[str, ...], debias: bool) -> PyTree:
        def read(plan: Plan, arrays: Arrays, state: State) -> Arrays:
            weights = members.evaluation_weights(plan, arrays, state, labels)
            return step.averaged(plan, arrays, state, labels, debias) | weights

        return self.plan_for_state(params, state, "averaged").read(read, params, state)

    def _info(self, step: jax.Array, log: Metrics, shared: dict[str, Shared]) -> Metrics:
        if step.ndim:
            return jax.vmap(self._info)(step, log, shared)
        found = {"step": step} | {key: log[key] for key in ("rows_updated", "nonfinite", "bad_ids")}
        for label, stage in self.stages.items():
            found |= {f"{label}/{key}": value for key, value in stage.info(shared[label], step).items()}
        is_foreign = is_stepped_by_another(self.stages, log)
        found |= {key: jnp.where(is_foreign, jnp.nan, x) for key, x in found.items() if key.endswith("/lr")}
        return jax.tree.map(jnp.copy, found)


def _warn_if_bfloat16_is_slow(plan: Plan, state: State, sparse: list[str]) -> None:
    if not jax_internals.widens_bfloat16() or not (choice.setting() == "xla" or mesh_of(state)):
        return
    for path in sparse:
        leaf = plan.leaves[path]
        arrays = [leaf, *jax.tree.leaves([by_path.get(path) for by_path in state.slots.values()])]
        if math.prod(leaf.shape) >= 2**22 and any(array.dtype == jnp.bfloat16 for array in arrays):
            warn(
                f"On CPU, JAX 0.10 converts all of a bfloat16 array to write any row of it, so without the native "
                f"backend each step on {path!r} costs the whole table. Use JAX 0.11 or later, or store it in "
                "float32 or float16."
            )
