"""Tracing a loss again as its plan says. Whole values are traced too, and removed afterwards where unused."""

import contextlib
import functools
import math
from collections.abc import Generator, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt import compat
from fnopt.compat import primitives
from fnopt.sparse.rewrite.demand import Request, Route
from fnopt.sparse.rewrite.graph import Body, Node, Value
from fnopt.sparse.rewrite.index import Index, extended, masked, pick, restored, take
from fnopt.sparse.rewrite.placement import mesh_context, replicated, typed_as
from fnopt.sparse.rewrite.plan import Plan

Read = tuple[Value, Request | None, Index]
Reading = Generator[Read, Any, jax.Array]
"""Yields the reads that it needs and is sent their rows, so that a long chain of operations needs no recursion."""


class Emitter:
    """Evaluates a plan. A table whose row is that of several axes is given with those merged."""

    def __init__(self, plan: Plan, inputs: Sequence[jax.Array]) -> None:
        self._plan = plan
        self._merged = dict(zip(plan.graph.inputs, inputs))
        self._known: dict[Value, Any] = {value: array.reshape(value.shape) for value, array in self._merged.items()}
        self._indices: dict[Hashable, list[Index]] = {}
        self._rows: dict[Hashable, tuple[Index, jax.Array]] = {}  # It keeps alive the arrays whose ids are in the key.

    def _run_apart(self, body: Body, *inputs: Any) -> list[Any]:
        with self._own_trace():
            return self.run(body, *inputs)

    @contextlib.contextmanager
    def _own_trace(self) -> Iterator[None]:
        """Rows that are read in a loop or a branch are of no use outside it."""
        outer, self._indices, self._rows = (self._indices, self._rows), {}, {}
        yield
        self._indices, self._rows = outer

    def run(self, body: Body, *inputs: Any) -> list[Any]:
        self._known.update(zip(body.inputs, inputs))
        for node in body.nodes:
            self._known.update(zip(node.outputs, self._apply(node)))
            for value in node.outputs:
                if lookup := self._plan.lookups.get(value):
                    rows = self._drive(self._along(value, lookup.route, Index({}, None, 0), lookup.key))
                    with _context(node):
                        self._known[value] = typed_as(rows, value.aval)
        return [self._whole(value) for value in body.outputs]

    def _whole(self, value: Value) -> Any:
        return self._known[value] if value.constant is None else value.constant

    def _array(self, value: Value) -> jax.Array:
        return jnp.asarray(self._whole(value), value.aval.dtype)

    def _apply(self, node: Node) -> list[Any]:
        operands = [self._whole(value) for value in node.inputs]
        with _context(node):
            if node not in self._plan.opened:
                return node.apply(*operands)
            bodies = [functools.partial(self._run_apart, body) for body in node.bodies]
            if node.name == "scan":
                return self._scan(node, operands)
            if node.name == "cond":
                return lax.switch(operands[0], bodies)
            if node.name == "while":
                start = operands[len(operands) - len(node.outputs) :]
                return lax.while_loop(lambda carry: bodies[0](*carry)[0], lambda carry: bodies[1](*carry), start)
            if node.eqn.primitive is primitives.remat_p and node not in self._plan.inlined:
                prevent_cse = bool(np.any(node.params["prevent_cse"]))
                return jax.checkpoint(lambda: bodies[0](), prevent_cse=prevent_cse, policy=node.params["policy"])()
            return self.run(node.bodies[0])

    def _scan(self, node: Node, operands: list[Any]) -> list[Any]:
        fixed, carried = compat.scan_counts(node.eqn)

        def iteration(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self._run_apart(node.bodies[0], xs[0], *carry, *xs[1:])
            return results[:carried], results[carried:]

        xs = [jnp.arange(node.params["length"], dtype=np.int32), *operands[fixed + carried :]]
        options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(iteration, operands[fixed : fixed + carried], xs, **options)
        return [*carry, *ys]

    def _drive(self, first: Reading) -> jax.Array:
        """Run a reading and those that it asks for. Rows that several operations need are read once."""
        stack: list[tuple[Any, Any, Reading]] = [(None, None, first)]
        rows: Any = None
        while True:
            try:
                value, request, index = stack[-1][2].send(rows)
            except StopIteration as stop:
                key, index, _ = stack.pop()
                if not stack:
                    return stop.value
                rows, self._rows[key] = stop.value, (index, stop.value)
                continue
            arrays = tuple((axis, id(ids)) for axis, ids in sorted(index.ids.items()))
            masks = tuple(map(id, (index.mask, index.fill, index.found)))
            key = value, request and request.gradient, arrays, masks, index.rank
            rows = self._rows[key][1] if key in self._rows else None
            if rows is None:
                stack.append((key, index, self._read(value, request, index)))

    def _read(self, value: Value, request: Request | None, index: Index) -> Reading:
        route = self._plan.demand.routes.get((value, request)) if request else None
        with mesh_context(value.aval):
            index = index._replace(**jax.tree.map(lambda x: replicated(x, value.aval), _arrays(index)))
            if route is None and request and value in self._plan.tables:
                return _table_rows(self._merged[value], value.shape[: self._plan.tables[value]], index)
            if route is None:
                return replicated(take(self._array(value), index, value.perturbed), value.aval)
        return (yield from self._along(value, route, index))

    def _along(self, value: Value, route: Route, index: Index, key: Hashable = None) -> Reading:
        """Lookups with the same `key` share their index, and so the rows that both need, as of a table's halves."""
        (step, requests), node = route, value.node
        assert node is not None
        if node.name == "cond":
            return self._from_branches(value, node, route, index)
        with _context(node):
            indices, finish = step.locate(index, *(replicated(self._array(x), value.aval) for x in step.whole))
        indices = indices if key is None else self._indices.setdefault(key, indices)
        rows = []
        for source, request, own in zip(step.sources, requests, indices):
            rows.append((yield source.value, request, own))
        with _context(node), mesh_context(value.aval):
            result = finish([replicated(own, value.aval) for own in rows])
            is_shared = any(source.value.perturbed and not source.axes for source in step.sources)
            return masked(result, index.mask) if is_shared and value.perturbed else result

    def _from_branches(self, value: Value, node: Node, route: Route, index: Index) -> jax.Array:
        def branch(body: Body, request: Request | None) -> jax.Array:
            with self._own_trace():
                self.run(body)
                rows = self._drive(self._read(body.outputs[value.position], request, index))
            return jnp.broadcast_to(rows, index.batch + rows.shape[index.rank :])

        branches = [functools.partial(branch, *own) for own in zip(node.bodies, route.requests)]
        with _context(node):
            return lax.switch(self._whole(node.inputs[0]), branches)


def _arrays(index: Index) -> dict[str, Any]:
    return {"ids": dict(index.ids), "mask": index.mask, "found": index.found}


def _table_rows(table: jax.Array, leading: tuple[int, ...], index: Index) -> jax.Array:
    """Read whole rows on axis 0 of a table whose `leading` axes are merged, which is what backends do best."""
    missing = {axis: length for axis, length in enumerate(leading) if axis not in index.ids}
    full, depth = extended(index, missing), len(leading)
    flat = functools.reduce(lambda flat, axis: flat * leading[axis] + full.ids[axis], range(1, depth), full.ids[0])
    columns = {axis - depth + 1: ids for axis, ids in full.ids.items() if axis >= depth}
    rows, entries = full._replace(ids={0: flat}), full._replace(ids={0: flat, **columns})
    if columns and math.prod(rows.batch) > len(table):  # Whole rows would be more than the table.
        return restored(take(table, entries, True), index, missing)
    return restored(pick(take(table, rows, True), entries, (0,)), index, missing)


def _context(node: Node) -> contextlib.AbstractContextManager[None]:
    return compat.context_of(node.eqn, node.origin)
