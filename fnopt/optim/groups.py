"""The two ways in which leaves are stepped: one whole array, or the touched rows of a group of tables."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp

from fnopt.engine.fallback import xla_because
from fnopt.engine.indexing import in_range
from fnopt.engine.operations import update_rows
from fnopt.engine.placement import host
from fnopt.engine.program import Results, RowGradient, RowProgram
from fnopt.optim import leaf as leaves
from fnopt.optim import ledger as ledgers
from fnopt.optim import tracking
from fnopt.optim.gradients import DenseGradient, LeafGradient, with_idle_rows
from fnopt.optim.leaf import Contexts, GradientRows, Settings, Totals, computed_if, select
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.state import Block, LeafState, State, split_leaf
from fnopt.params.paths import Arrays, PyTree

T = TypeVar("T")
Part = tuple[Block, LeafState]
Total = Callable[[Leaf, Contexts, jax.Array, Settings, GradientRows], Totals]
"""A function of `leaf`, such as `dry_run`, that gives numbers for some rows."""


class SharedTraces:
    """Calls a function of a leaf under `jit`, so that leaves that are stepped alike share a trace and a lowering."""

    def __init__(self) -> None:
        self._jitted: dict[Hashable, Callable[..., PyTree]] = {}

    def call(self, function: Callable[..., T], leaf: Leaf, *fixed: object, key: Hashable = None) -> Callable[..., T]:
        """`function` with its first arguments given. Those in `fixed` must be the same wherever `key` is."""
        key = (function, leaf.trace_key, key)
        if key not in self._jitted:
            self._jitted[key] = jax.jit(functools.partial(function, leaf, *fixed))
        return self._jitted[key]


class Stepped(NamedTuple):
    """Some leaves after a step, how many rows their gradients named, and the squared norms if those must be checked."""

    parts: list[Part]
    rows: jax.Array
    square_sums: jax.Array | None
    tracked: Totals
    """See `tracking.square_sums`."""


@dataclasses.dataclass
class Group:
    """Leaves that are stepped together. All meet the same stages, so the first `leaf` can stand for them."""

    members: list[Leaf]
    traces: SharedTraces

    @property
    def leaf(self) -> Leaf:
        return self.members[0]

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(leaf.path for leaf in self.members)

    def square_sums(self, contexts: Contexts, step: jax.Array, *scales: float) -> Totals:
        """The squared norm of each scale times each gradient after the stages in `contexts`, repeated ids summed."""
        return self._totals(leaves.square_sums(*scales), contexts, step, leaves.reads_rows(self.leaf, contexts))

    def screened(self, step: jax.Array) -> jax.Array:
        """For each gradient, a number that is finite if the gradient is, and also its square if the rule takes that."""
        return self.square_sums({}, step, float(self.leaf.squares_gradient))[0]

    def dry_run(self, contexts: Contexts, step: jax.Array) -> jax.Array:
        return self._totals(leaves.dry_run, contexts, step, reads_rows=True)[0]

    def _totals(self, function: Total, contexts: Contexts, step: jax.Array, reads_rows: bool) -> Totals:
        raise NotImplementedError

    def step(self, contexts: Contexts, step: jax.Array, should_step: jax.Array | None) -> Stepped:
        """If `should_step` is given, nothing changes unless it is true."""
        raise NotImplementedError


@dataclasses.dataclass
class WholeLeaf(Group):
    part: Part
    grad: DenseGradient

    def transformed(self, contexts: Contexts) -> jax.Array:
        """The gradient after the stages in `contexts`."""
        stored, state = self.part
        return leaves.transformed(self.leaf, contexts, leaves.alone(state), _whole(stored, self.grad))

    def _totals(self, function: Total, contexts: Contexts, step: jax.Array, reads_rows: bool) -> Totals:
        (stored, state), shared = self.part, self.traces.call(function, self.leaf, contexts, key=len(contexts))
        return shared(step, leaves.alone(state), _whole(stored, self.grad))

    def step(self, contexts: Contexts, step: jax.Array, should_step: jax.Array | None) -> Stepped:
        stepped = self.traces.call(_step_whole, self.leaf, contexts)(*self.part, self.grad, step, should_step)
        return xla_because("its gradient is dense", self.paths, stepped)


def _whole(stored: Block, grad: DenseGradient) -> GradientRows:
    return GradientRows(stored, None, grad.values, grad.touched)


def _step_whole(
    leaf: Leaf,
    contexts: Contexts,
    stored: Block,
    state: LeafState,
    grad: DenseGradient,
    step: jax.Array,
    should_step: jax.Array | None,
) -> Stepped:
    stored, ledger = leaves.settle(leaf, stored, state, step, should_step)
    rows = _whole(stored, grad)
    new = computed_if(should_step, lambda: leaves.step_rows(leaf, contexts, step, leaves.alone(state), rows), stored)
    scalars = leaves.prepare(leaf, contexts, state.scalars)[1]
    count = jnp.int32(grad.named)
    scalars, count = select(should_step, (scalars, count), (state.scalars, jnp.int32(0)))
    squares = _unchecked_squares(leaf, rows)
    tracked = tracking.square_sums(leaf, leaves.alone(state), rows, new.param)
    tracked = select(should_step, tracked, list(map(jnp.zeros_like, tracked)))
    return Stepped([(new, state._replace(scalars=scalars, ledger=ledger))], count, squares, tracked)


def _is_unchecked(leaf: Leaf) -> bool:
    return leaf.needs_finite_check and not leaf.guards


def _unchecked_squares(leaf: Leaf, rows: GradientRows) -> jax.Array | None:
    """A number that is finite if the gradient is, unless a guard or the slots would show that anyway."""
    return rows.total(0 * rows.grad) if _is_unchecked(leaf) else None


@dataclasses.dataclass
class TableGroup(Group):
    """Tables that share a row program, so that it is traced once and one call runs it on all of them."""

    parts: list[Part]
    grads: list[RowGradient]

    @functools.cached_property
    def _settings(self) -> list[Settings]:
        return leaves.settings_of([state for _, state in self.parts])

    @functools.cached_property
    def _staged(self) -> list[RowGradient]:
        """The gradients for a pass that reads the rows. Those in host memory are fetched once for all passes."""
        if not self.leaf.is_on_host:
            return self.grads
        return [host.staged(jax.tree.leaves(block), grad) for (block, _), grad in zip(self.parts, self.grads)]

    def _run(
        self,
        function: Callable[[Settings, GradientRows], PyTree],
        stored: Sequence[Block | None],
        should_step: jax.Array | None = None,
        **options: PyTree,
    ) -> Results:
        structure = jax.tree.structure(stored[0])

        def flat(settings: Settings, *arrays: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(function(settings, GradientRows(structure.unflatten(arrays[:-3]), *arrays[-3:])))

        program = dataclasses.replace(RowProgram.over(flat, self._settings), **options)
        return update_rows(
            program, list(map(jax.tree.leaves, stored)), self.grads if stored[0] is None else self._staged, should_step
        )

    def _totals(self, function: Total, contexts: Contexts, step: jax.Array, reads_rows: bool) -> Totals:
        stored = [block if reads_rows else None for block, _ in self.parts]
        return self._run(functools.partial(function, self.leaf, contexts, step), stored, writes=False).totals

    def step(self, contexts: Contexts, step: jax.Array, should_step: jax.Array | None) -> Stepped:
        leaf, stored = self.leaf, [block for block, _ in self.parts]

        def function(settings: Settings, rows: GradientRows) -> PyTree:
            new = leaves.step_rows(leaf, contexts, step, settings, rows)
            tracked = tracking.square_sums(leaf, settings, rows, new.param)
            return new, jnp.int32(rows.touched), _unchecked_squares(leaf, rows), tracked

        tables, (counts, *totals) = self._run(function, stored, should_step, is_linear=leaf.is_linear, paths=self.paths)
        squares = totals.pop(0) if _is_unchecked(leaf) else None
        if leaf.is_linear:  # Not every backend finds its equal ids, so each one counts.
            found = [in_range(x.ids, grad.num_rows).sum(dtype=jnp.int32) for grad in self.grads for x in grad.terms]
            counts = select(should_step, jnp.stack(found), jnp.zeros(len(found), jnp.int32))
        states = [state for _, state in self.parts]
        if jax.tree.leaves(states[0].scalars):  # Then each table has contexts of its own.
            alone = (self.traces.call(_advanced, x, contexts) for x in self.members)
            states = [advanced([own], should_step)[0] for advanced, own in zip(alone, states)]
        elif leaf.has_ledger:
            states = _advanced(leaf, contexts, states, should_step)
        blocks = map(jax.tree.structure(stored[0]).unflatten, tables)
        return Stepped(list(zip(blocks, states)), counts.sum(dtype=jnp.int32), squares, totals)


def _advanced(
    leaf: Leaf, contexts: Contexts, states: list[LeafState], should_step: jax.Array | None
) -> list[LeafState]:
    """The scalars and ledgers of some tables after a step by rows. They have the same scalars."""
    contexts, scalars = leaves.prepare(leaf, contexts, states[0].scalars)
    kept = [state.ledger for state in states if state.ledger]
    advanced = ledgers.advance(leaf, kept, contexts, should_step) if kept else [None] * len(states)
    scalars = select(should_step, scalars, states[0].scalars)
    return [state._replace(scalars=scalars, ledger=own) for state, own in zip(states, advanced)]


def grouped(
    plan: Plan, params: Arrays, state: State, grads: Mapping[str, LeafGradient], apart: Collection[str] = ()
) -> list[Group]:
    """The leaves that have a gradient, in groups. Each of those in `apart` gets one of its own."""
    alike: dict[Hashable, list[Leaf]] = {}
    for path, grad in grads.items():
        leaf, key = plan.leaves[path], path
        if isinstance(grad, RowGradient) and path not in apart:
            key = leaf.program_key, leaf.has_ledger, grad.row_shape, grad.shard_axes
        alike.setdefault(key, []).append(leaf)
    traces = SharedTraces()

    def group(members: list[Leaf]) -> Group:
        parts, own = [split_leaf(leaf, params, state) for leaf in members], [grads[leaf.path] for leaf in members]
        if isinstance(own[0], DenseGradient):
            (stored, own_state), is_current = parts[0], members[0].ask_to_settle()
            part = (stored._replace(stamp=None), own_state._replace(ledger=None)) if is_current else parts[0]
            return WholeLeaf(members, traces, part, own[0])
        return TableGroup(members, traces, parts, with_idle_rows(members, cast(list[RowGradient], own), state))

    return list(map(group, alike.values()))
