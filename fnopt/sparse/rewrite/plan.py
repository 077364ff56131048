"""Deciding which inputs are tables, what their rows are, and which lookups to rewrite."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from fnopt import jax_internals
from fnopt.jax_internals import AnyJaxpr, JaxprEqn
from fnopt.sparse.rewrite.demand import Demand, Lookup, Need, Request
from fnopt.sparse.rewrite.graph import Graph, Node, Value
from fnopt.sparse.rewrite.rowwise import ANNOTATIONS
from fnopt.sparse.rewrite.windows import Mode

_MIN_CONSTANT_SIZE = 2**12  # Entries of a frozen or captured table that is worth reading by rows.
_MIN_SCORES = 2**12  # An output layer of which each example picks one score is a table from this size on.
_SAME_ROWS = ANNOTATIONS | {"convert_element_type", "stop_gradient", "stop_inner_gradient"}


class Role(NamedTuple):
    """What the rewrite may do to the gradient of one input."""

    may_be_rows: bool = True
    """If not, its gradient stays an array."""
    may_stack: bool = True
    """Whether it may be taken as a stack of tables, whose leading axes are merged."""
    on_host: str | None = None
    """Its path, if it lies in host memory, where only its rows can be read."""


@dataclasses.dataclass(frozen=True)
class AccessPattern:
    """How the loss reads one input.

    Attributes:
        rows: How many rows it has as a table, or 0 if it is not looked up by ids.
        leading_axes: How many leading axes the rewritten loss merges into one. A stack of tables has several.
        is_unused: No gradient reaches it.
        may_be_rows: As in its `Role`.
        has_empty_batch: The loss seems to look up an empty array of ids, in some table.
        cause: The equation that needs all of it.
    """

    rows: int = 0
    leading_axes: int = 1
    is_unused: bool = False
    may_be_rows: bool = False
    has_empty_batch: bool = False
    cause: JaxprEqn | None = None


class Passage(NamedTuple):
    """The values that a lookup passes or ends at, each with the request to it, from the last computed to the first."""

    steps: list[tuple[Value, Request]]
    can_stay: bool
    """Whether it may stay in place. `touched` cannot see into a branch, and no table in host memory is read whole."""

    @property
    def values(self) -> list[Value]:
        return [value for value, _ in self.steps]


class Plan:
    """The rewrite of a closed jaxpr, with a role for each input.

    Attributes:
        tables: The inputs that are read by rows, with the number of leading axes that make a row.
        lookups: The values to compute from rows.
        passages: The way of each of those to its tables.
        in_place: Those that are computed as they were written after all.
        retraced: The calls, loops and branches that have to be traced again.
        inlined: Those of them whose results are looked up.
        watched: The lookups whose ids no `Rows` will hold, with their table's place among the inputs and `constants`.
            Without `constants`, only those that give `Rows`.
    """

    def __init__(self, program: AnyJaxpr, roles: Sequence[Role], constants: Sequence[object] | None = None) -> None:
        self._constants, expanded = constants, set[int]()
        while True:  # Tracing a `custom_jvp` rule takes time, so do it only for those that a lookup passes.
            self.graph = Graph(program, expanded)
            self.demand = Demand(self.graph)
            self._has_empty_batch = any(map(_is_empty_lookup, self.graph.nodes))
            self._decide(roles)
            if not (unexpanded := {id(node.eqn) for node in self.retraced if node.omits_rule}):
                break
            expanded |= unexpanded
        self.in_place: set[Value] = set()
        for node in self.graph.nodes:
            _refuse_symbolic_lookup(node)
        for node in self.retraced:
            _refuse_diverging_sums(node)

    def _watch(self, lookup: Value) -> None:
        """Watch a lookup that reaches a table, a parameter or a cast of one."""
        window = self.demand.lookups[lookup].window
        assert lookup.node is not None
        if not window.strict_axes:
            return
        if any(jax_internals.has_lanes(node.eqn) for node in lookup.node.enclosing()):
            return  # The ids of a lane that is done mean nothing.
        passed = self.passages[lookup].values if lookup in self.passages else []
        table = next(filter(self.tables.__contains__, passed), window.operand)
        while table.node and table.node.name in _SAME_ROWS:
            table = table.node.inputs[0]
        for place, known in enumerate([*self.graph.inputs, *(self._constants or ())]):
            if known is table or known is table.constant:
                self.watched[lookup] = place
                self.retraced.update(lookup.node.enclosing())

    def leave_in_place(self, lookups: Sequence[Value]) -> None:
        """The lookups among the values that these pass stay too, since they were rewritten to need no gradient."""
        self.in_place.update(
            lookups, (x for lookup in lookups for x in self.passages[lookup].values if x in self.lookups)
        )
        for lookup in self.in_place:
            self._watch(lookup)

    def _decide(self, roles: Sequence[Role]) -> None:
        self.tables: dict[Value, int] = {}
        self.lookups: dict[Value, Lookup] = {}
        self.retraced: set[Node] = set()
        self.inlined: set[Node] = set()
        self.accesses = [self._access(value, role) for value, role in zip(self.graph.inputs, roles, strict=True)]
        self.passages: dict[Value, Passage] = {}
        on_host = {value for value, role in zip(self.graph.inputs, roles) if role.on_host is not None}
        order: dict[Node | None, int] = {node: place for place, node in enumerate(self.graph.nodes)}
        for value, lookup in self.demand.lookups.items():
            steps, ends = self._trace_back(lookup)
            if any(self._is_worth_rewriting(lookup, *end) for end in ends):
                assert value.node is not None
                calls = [x.node for x, request in steps if (x, request) not in ends and x.node and x.node.bodies]
                steps.sort(key=lambda step: order.get(step[0].node, -1), reverse=True)
                can_stay = all(x.name != "cond" for x in calls) and on_host.isdisjoint(x for x, _ in ends)
                self.lookups[value], self.passages[value] = lookup, Passage(steps, can_stay)
                self.inlined.update(calls)
                self.retraced.update(value.node.enclosing(), calls)
        self.watched: dict[Value, int] = {}
        for value, lookup in self.demand.lookups.items():
            is_trained = value in self.lookups and any(request.gradient for _, request in self.passages[value].steps)
            # The gradient of a slice has the nearest row's id.
            if lookup.window.mode == Mode.CLIP if is_trained else self._constants is not None:
                self._watch(value)

    def _access(self, value: Value, role: Role) -> AccessPattern:
        """How the loss reads an input. If that makes it a table, it is added to `tables`."""
        demand, shape = self.demand, value.shape
        requests = demand.requests.get(value, {})
        for request, lookup in requests.items():
            if request.gradient and not _leading_axes(shape, request):
                demand.need(value, Need.GRADIENT, lookup)
        need, cause = demand.needs[value], demand.causes.get(value)
        may_score = need < Need.GRADIENT and max(shape, default=0) >= _MIN_SCORES
        may_lack_ids = self._has_empty_batch  # JAX may have dropped the lookup by ids.
        by_ids = [r for r in requests if (r.by_ids or may_lack_ids) and (may_score or not _is_score(shape, r))]
        depth = max((_leading_axes(shape, request) for request in by_ids), default=0)
        if not depth:  # Constant rows and slices alone leave a parameter dense.
            cause = cause or next((lookup for r, lookup in requests.items() if r.gradient), None)
        if depth and need < Need.GRADIENT and role.may_be_rows:
            self.tables[value] = depth if role.may_stack and _can_merge(value, depth) else 1
        return AccessPattern(
            rows=math.prod(shape[:depth]) if depth else max((shape[r.row_axis] for r in by_ids), default=0),
            leading_axes=self.tables.get(value, 1),
            is_unused=need < Need.GRADIENT and not any(request.gradient for request in requests),
            may_be_rows=role.may_be_rows,
            has_empty_batch=self._has_empty_batch,
            cause=cause.origin if cause else None,
        )

    def _trace_back(self, lookup: Lookup) -> tuple[list[tuple[Value, Request]], list[tuple[Value, Request]]]:
        """The values that a lookup reaches, and those of them at which it ends."""
        seen, routes = {}, [lookup.route]
        while routes:
            row_map, requests = routes.pop()
            for source, request in zip(row_map.sources, requests):
                if request is not None and (key := (source.value, request)) not in seen:
                    seen[key] = self.demand.routes.get(key)
                    routes += filter(None, [seen[key]])
        return list(seen), [key for key, route in seen.items() if route is None]

    def _is_worth_rewriting(self, lookup: Lookup, value: Value, request: Request) -> bool:
        """Whether the lookup reads rows of a table, or rewriting it spares a pass over a constant."""
        if value in self.tables:
            return _leading_axes(value.shape, request) > 0
        if value.constant is None or request.is_direct or value.size < _MIN_CONSTANT_SIZE:
            return False
        is_table = any(r.by_ids for r in self.demand.requests[value])
        return is_table and value.shape[request.row_axis] >= 2 * lookup.window.num_ids


def _refuse_symbolic_lookup(node: Node) -> None:
    if node.name == "gather" and node.inputs[0].perturbed and not all(type(n) is int for n in node.inputs[1].shape):
        raise ValueError(
            f"The loss looks up ids of shape {node.inputs[1].shape}, but a sparse step is planned for a known number "
            "of ids. Export it for each batch size that you need, or pad every batch to one size."
        )


def _refuse_diverging_sums(cond: Node) -> None:
    """JAX sums a replicated value's gradient inside the branch that uses it, where not all devices would arrive."""
    varying = jax_internals.varying_axes(cond.inputs[0].aval) if cond.name == "cond" else ()
    nodes = [node for body in cond.bodies for node in body.nodes] if varying else []
    for node in nodes:
        nodes += [inner for body in node.bodies for inner in body.nodes]
        if node.name == "pvary" and node.inputs[0].perturbed and any(axis in varying for axis in node.params["axes"]):
            raise ValueError(
                f"Inside shard_map, a gradient is summed over {node.params['axes']} within a `cond` whose condition "
                "differs between those devices. Mark the parameters as varying first, with "
                "`jax.lax.pcast(params, axis, to='varying')`, and merge the gradients with fnopt.pmean."
            )


def _is_empty_lookup(node: Node) -> bool:
    """For a lookup of no ids, JAX may make an empty array without reading the table."""
    is_lookup = node.name == "gather" or (node.name == "broadcast_in_dim" and not node.inputs[0].shape)
    return is_lookup and 0 in node.outputs[0].shape and node.outputs[0].is_inexact


def _is_score(shape: tuple[int, ...], request: Request) -> bool:
    """Whether a lookup reached a layer's weights or bias from its output, as that of each example's label does."""
    return request.is_score or (request.picks_columns and len(shape) == 1)


def _leading_axes(shape: tuple[int, ...], request: Request) -> int:
    """How many leading axes of a parameter a lookup takes as its row, or 0 if it picks columns."""
    row_axis, last = request.row_axis, len(shape) - 1
    spanned = math.prod(shape[axis] for axis in range(row_axis) if axis not in request.axes)
    if row_axis == last > 0:
        return last + 1 if spanned == 1 and shape[row_axis] > math.prod(shape[:row_axis]) else 0
    if spanned > shape[row_axis]:
        return 0
    return max(axis for axis in request.axes if axis < last or axis == row_axis) + 1


def _can_merge(value: Value, depth: int) -> bool:
    return math.prod(value.shape[:depth]) < 2**31 - 1 and not any(value.aval.sharding.spec[1:depth])
