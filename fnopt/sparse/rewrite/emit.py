"""Tracing the rewritten loss from its plan. Whole values are traced too, and pruned afterwards where unused."""

import contextlib
import functools
import math
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt import jax_internals
from fnopt.sparse import explicit
from fnopt.sparse.rewrite.cost import Meter
from fnopt.sparse.rewrite.demand import Request, Route
from fnopt.sparse.rewrite.graph import Body, Node, Value
from fnopt.sparse.rewrite.index import Index, extended, masked, pick, restored, take
from fnopt.sparse.rewrite.placement import by_example, mesh_context, replicated, typed_as, varying_alike
from fnopt.sparse.rewrite.plan import Plan
from fnopt.sparse.rewrite.touched import touched_rows
from fnopt.sparse.rewrite.windows import Mode, Window
from fnopt.sparse.rows import LARGEST_ID, as_ids

Read = tuple[Value, Request | None, Index]
Reading = Generator[Read, Any, jax.Array]
"""A coroutine that yields each read that it needs and is sent the rows. A long chain thus needs no recursion."""


class Emitter:
    """Evaluates a plan, and tells the `meter` what that costs."""

    def __init__(self, plan: Plan, meter: Meter, inputs: Sequence[jax.Array]) -> None:
        self._plan, self._meter, self._positions = plan, meter, {value: i for i, value in enumerate(plan.graph.inputs)}
        self._env: dict[Value, jax.Array] = dict(zip(plan.graph.inputs, inputs))
        self._lookup = plan.graph.body.outputs[0]  # The one whose rows are being read.
        self._indices: dict[Hashable, list[Index]] = {}
        self._rows: dict[Hashable, tuple[Index, jax.Array]] = {}  # The index keeps the `id`s in the key valid.

    def _run_in_subtrace(self, body: Body, *inputs: jax.Array) -> list[jax.Array]:
        with self._subtrace():
            return self.run(body, *inputs)

    @contextlib.contextmanager
    def _subtrace(self) -> Iterator[None]:
        """Start empty caches for the body of a loop or a branch, whose tracers must not be used outside it."""
        outer, self._indices, self._rows = (self._indices, self._rows), {}, {}
        yield
        self._indices, self._rows = outer

    def run(self, body: Body, *inputs: jax.Array) -> list[jax.Array]:
        self._env.update(zip(body.inputs, inputs))
        for node in body.nodes:
            self._env.update(zip(node.outputs, self._apply(node)))
            for value in filter(self._plan.lookups.__contains__, node.outputs):
                self._env[value] = self._look_up(value, node)
            for value in filter(self._plan.watched.__contains__, node.outputs):
                self._watch(value, node)
        return [self._whole(value) for value in body.outputs]

    def _watch(self, value: Value, node: Node) -> None:
        window, table = self._plan.demand.lookups[value].window, self._plan.watched[value]
        with _context(node):
            starts = window.starts(*(replicated(self._array(x), value.aval) for x in window.index_operands))
            for axis in window.strict_axes:
                ids, length = jnp.asarray(starts[axis]), window.spans[axis].length
                self._env[value] = explicit.watch_p.bind(self._env[value], ids, table=table, length=length)

    def _look_up(self, value: Value, node: Node) -> jax.Array:
        lookup, (*_, (table, request)) = self._plan.lookups[value], self._plan.passages[value].steps
        if value in self._plan.in_place:
            with _context(node):
                return self._in_place(value)
        if request.is_direct and lookup.window.is_plain and self._plan.tables.get(table) == 1:
            rows = self._plain_rows(node, lookup.window, table, request.gradient)
        else:
            self._lookup = value
            rows = self._run_reading(self._follow_route(value, lookup.route, Index({}, None, 0), lookup.key))
        with _context(node):
            return typed_as(rows, value.aval)

    def _in_place(self, value: Value) -> jax.Array:
        """A lookup as it was written, marked with the rows that it depends on."""
        result = self._env[value]
        for table, ids in touched_rows(self._plan, value, lambda x: replicated(self._array(x), value.aval)):
            result = explicit.touch_p.bind(result, ids, table=self._positions[table])
        return result

    def _plain_rows(self, gather: Node, window: Window, table: Value, is_trained: bool) -> jax.Array:
        """`table[ids]`, with no operation but the lookup. Out of range, JAX reads the nearest row or a filled one."""
        with _context(gather):
            ids = as_ids(self._array(gather.inputs[1]).squeeze(-1), "A lookup")
            if window.mode == Mode.CLIP:
                ids = ids.clip(0, table.shape[0] - 1)
            elif not window.strict_axes:
                ids = jnp.where(ids < table.shape[0], ids, -1)
            fill = window.fill if window.mode == Mode.FILL_OR_DROP else None
            with mesh_context(table.aval):
                return self._explicit(table, by_example(ids, table.aval), None, fill, is_trained)

    def _table_rows(self, table: Value, index: Index, is_trained: bool) -> jax.Array:
        """Read whole rows, whose ids count all the table's leading axes, since that is what backends do best."""
        leading = table.shape[: self._plan.tables[table]]
        missing = {axis: length for axis, length in enumerate(leading) if axis not in index.ids}
        full, depth = extended(index, missing), len(leading)
        flat = functools.reduce(lambda flat, axis: flat * leading[axis] + full.ids[axis], range(1, depth), full.ids[0])
        ids = jnp.asarray(flat) if full.found is None else jnp.where(full.found, flat, -1)
        touched = None if full.mask is None or not is_trained else jnp.where(full.mask, ids, -1)
        if full.excess is not None and is_trained:  # The gradient gets an id that is as far past the table's end.
            num_rows = math.prod(leading)
            past = num_rows + jnp.minimum(full.excess, LARGEST_ID - num_rows)
            touched = jnp.where(full.excess < 0, ids if touched is None else touched, past)
        ids = ids if touched is None else jnp.broadcast_to(ids, touched.shape)
        rows = self._explicit(table, ids, touched, None if full.found is None else full.fill, is_trained)
        if columns := {axis - depth + 1: ids for axis, ids in full.ids.items() if axis >= depth}:
            self._meter.count(self._lookup, rows.size)
        return restored(pick(rows, full._replace(ids={0: flat, **columns}), (0,)), index, missing)

    def _explicit(
        self, table: Value, ids: jax.Array, touched: jax.Array | None, fill: float | None, is_trained: bool
    ) -> jax.Array:
        row = jax.ShapeDtypeStruct(table.shape[self._plan.tables[table] :], table.aval.dtype)
        ids, *others = varying_alike(jax.tree.leaves((ids, touched)), table.aval)
        fill = None if fill is None else float(fill)
        return explicit.lookup(self._positions[table], row, ids, others[0] if others else None, fill, is_trained)

    def _whole(self, value: Value) -> jax.Array:
        return self._env[value] if value.constant is None else value.constant

    def _array(self, value: Value) -> jax.Array:
        return jnp.asarray(self._whole(value), value.aval.dtype)

    def _apply(self, node: Node) -> list[jax.Array]:
        operands = [self._whole(value) for value in node.inputs]
        with _context(node):
            if node not in self._plan.retraced:
                return node.apply(*operands)
            bodies = [functools.partial(self._run_in_subtrace, body) for body in node.bodies]
            if node.name == "scan":
                return self._scan(node, operands)
            if node.name == "cond":
                return lax.switch(operands[0], bodies)
            if node.name == "while":
                start = operands[len(operands) - len(node.outputs) :]
                return jax_internals.while_loop(node.eqn, lambda x: bodies[0](*x)[0], lambda x: bodies[1](*x), start)
            if (options := jax_internals.checkpoint_options(node.eqn)) and node not in self._plan.inlined:
                return jax.checkpoint(lambda: bodies[0](), **options)()
            return self.run(node.bodies[0])

    def _scan(self, node: Node, operands: list[jax.Array]) -> list[jax.Array]:
        num_consts, num_carry = jax_internals.scan_counts(node.eqn)

        def iteration(carry: list[jax.Array], xs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            results = self._run_in_subtrace(node.bodies[0], xs[0], *carry, *xs[1:])
            return results[:num_carry], results[num_carry:]

        xs = [jnp.arange(node.params["length"], dtype=np.int32), *operands[num_consts + num_carry :]]
        options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(iteration, operands[num_consts : num_consts + num_carry], xs, **options)
        return [*carry, *ys]

    def _run_reading(self, first: Reading) -> jax.Array:
        """Run a reading and those that it asks for. Rows that several operations need are read once."""
        stack: list[tuple[Hashable, Any, Reading]] = [(None, None, first)]
        rows: Any = None
        while True:
            try:
                value, request, index = stack[-1][2].send(rows)
            except StopIteration as stop:
                key, index, _ = stack.pop()
                if not stack:
                    return stop.value
                rows, self._rows[key] = stop.value, (index, stop.value)
                self._meter.count(self._lookup, rows.size)
                continue
            arrays = tuple((axis, id(ids)) for axis, ids in sorted(index.ids.items()))
            masks = tuple(map(id, (index.mask, index.fill, index.found, index.excess)))
            key = value, request and request.gradient, arrays, masks, index.rank
            rows = self._rows[key][1] if key in self._rows else None
            if rows is None:
                stack.append((key, index, self._read(value, request, index)))

    def _read(self, value: Value, request: Request | None, index: Index) -> Reading:
        """The rows of a value: by its route if it has one, and otherwise from the table or the whole array."""
        route = self._plan.demand.routes.get((value, request)) if request else None
        with mesh_context(value.aval):
            index = index._replace(**jax.tree.map(lambda x: replicated(x, value.aval), _arrays(index)))
            if route is None and request and value in self._plan.tables:
                return self._table_rows(value, index, request.gradient)
            if route is None:
                return replicated(take(self._array(value), index, value.perturbed), value.aval)
        return (yield from self._follow_route(value, route, index))

    def _follow_route(self, value: Value, route: Route, index: Index, key: Hashable = None) -> Reading:
        """Read the rows of a route's sources, and compute the value's rows from them.

        Lookups with the same `key` share their index. So two that read the halves of one table read its rows only once.
        """
        (row_map, requests), node = route, value.node
        assert node is not None
        if node.name == "cond":
            return self._from_branches(value, node, route, index)
        with _context(node):
            operands = [replicated(self._array(x), value.aval) for x in row_map.index_operands]
            indices, finish = row_map.locate(index, *operands)
        indices = indices if key is None else self._indices.setdefault(key, indices)
        rows = []
        for source, request, source_index in zip(row_map.sources, requests, indices):
            rows.append((yield source.value, request, source_index))
        with _context(node), mesh_context(value.aval):
            result = finish([replicated(part, value.aval) for part in rows])
            is_shared = any(source.value.perturbed and not source.axes for source in row_map.sources)
            return masked(result, index.mask) if is_shared and value.perturbed else result

    def _from_branches(self, value: Value, node: Node, route: Route, index: Index) -> jax.Array:
        def branch(body: Body, request: Request | None) -> jax.Array:
            with self._subtrace():
                lookup = self._lookup
                self.run(body)
                self._lookup = lookup
                rows = self._run_reading(self._read(body.outputs[value.position], request, index))
            return jnp.broadcast_to(rows, index.batch + rows.shape[index.rank :])

        branches = [functools.partial(branch, *pair) for pair in zip(node.bodies, route.requests)]
        with _context(node):
            return lax.switch(self._whole(node.inputs[0]), branches)


def _arrays(index: Index) -> dict[str, Any]:
    return {"ids": dict(index.ids), "mask": index.mask, "found": index.found, "excess": index.excess}


def _context(node: Node) -> contextlib.AbstractContextManager[None]:
    return jax_internals.context_of(node.eqn, node.origin)
