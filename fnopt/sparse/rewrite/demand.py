"""One pass from the loss back to its inputs, which finds what is needed of each value: some rows, or all of it."""

import collections
import enum
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from fnopt import compat
from fnopt.compat import jaxprs_in_params, primitives
from fnopt.sparse.rewrite.graph import Graph, Node, Value, stops_gradient
from fnopt.sparse.rewrite.moves import longest_source_axis
from fnopt.sparse.rewrite.released import keeps_rows
from fnopt.sparse.rewrite.rowwise import ANNOTATIONS
from fnopt.sparse.rewrite.step import Source, Step
from fnopt.sparse.rewrite.steps import step_for, window_step
from fnopt.sparse.rewrite.variation import expression
from fnopt.sparse.rewrite.windows import Window, window_of

_MOST_SHIFTS = 8  # In a stencil such as `x[1:] + x[:-1]`, each one doubles the rows that are read.
_RESIZING = ("broadcast_in_dim", "gather", "slice")
_PASSIVE = ANNOTATIONS | {"call", "convert_element_type", "scanned", "transpose"}
_KEEPING_ONE_HOT = _PASSIVE | {"reduce_sum", "reshape", "squeeze"}


class Need(enum.IntEnum):
    """How much is needed of a whole value."""

    NONE = 0
    VALUE = 1
    CUSTOM = 2
    """Its gradient comes from a `custom_vjp` with a lookup in it, so that may still be rows."""
    GRADIENT = 3


class Request(NamedTuple):
    """A lookup, as it arrives at some value on its way to the inputs."""

    axes: tuple[int, ...]
    main: int
    gradient: bool = False
    by_ids: bool = True
    """Whether it makes a table of what it reaches. Constant rows and slices do not."""
    is_direct: bool = False
    """Whether nothing has been computed on the way."""
    is_released: bool = False
    """Whether the gradient functions give rows for it even without `sparse=`."""
    picks_columns: bool = False
    """Whether it began on the last of several axes, as in picking the score of each example's label."""
    is_score: bool = False
    """Whether it also passed a product of which it picks one entry, which makes it a layer's output."""
    is_followed: bool = True
    """If not, it has met a value that is computed whole, and goes on only to tell what is looked up."""
    shifts: int = 0


class Route(NamedTuple):
    """A step, with the request to each of its sources. A source that the rows share gets None."""

    step: Step
    requests: list[Request | None]


class Lookup(NamedTuple):
    window: Window
    route: Route

    @property
    def key(self) -> Hashable:
        """Equal for two gathers only if they give their operands the same index."""
        window, axes = self.window, self.route.step.sources[0].axes
        if window.result.node is None or window.result.node.name != "gather":
            return None
        numbers = window.result.node.params["dimension_numbers"]
        if window.operand.node is None or any(axis not in axes for axis in numbers.start_index_map):
            return None
        spans = tuple((axis, window.spans[axis].length, window.spans[axis].size) for axis in axes)
        return expression(window.whole[0]), repr(numbers), spans, window.mode


class Demand:
    """What the first result of a graph, with its gradient, and the other results need of every value.

    Attributes:
        needs: How much is needed of whole values.
        causes: For a value whose whole gradient is needed, the node to blame.
        requests: The lookups that arrive at each value, with the node that each began at.
        routes: How each of those goes on, if it does.
        lookups: The gathers and slices that could be computed from rows.
        new_forms: A node on a lookup's way to the value that is not one of the forms in `released`.
    """

    def __init__(self, graph: Graph, differentiated: bool = True) -> None:
        self.needs: dict[Value, Need] = collections.defaultdict(lambda: Need.NONE)
        self.causes: dict[Value, Node | None] = {}
        self.requests: dict[Value, dict[Request, Node]] = collections.defaultdict(dict)
        self.routes: dict[tuple[Value, Request], Route] = {}
        self.lookups: dict[Value, Lookup] = {}
        self.new_forms: dict[Value, Node] = {}
        self.has_custom_lookup = False
        for position, value in enumerate(graph.body.outputs):
            self.need(value, Need.GRADIENT if differentiated and position == 0 else Need.VALUE, None)
        for node in reversed(graph.nodes):
            for value in node.outputs:
                if value in self.requests:
                    self._pass_requests(value, node)
            self._pass_needs(node)

    def need(self, value: Value, need: Need, cause: Node | None) -> None:
        need = need if value.perturbed else min(need, Need.VALUE)
        if need == Need.GRADIENT:
            self.causes[value] = cause  # The last to be seen is the first in the program.
        self.needs[value] = max(self.needs[value], need)

    def _pass_requests(self, value: Value, node: Node) -> None:
        requests = self.requests[value]
        steps = {own: step_for(value, *own) for own in {(request.axes, request.main) for request in requests}}
        for request in requests:
            step = steps[request.axes, request.main]
            if request.is_followed and (step is None or request.shifts + step.shifts > _MOST_SHIFTS):
                self.need(value, _need_of(request), node)
        for request, lookup in requests.items():
            step = steps[request.axes, request.main]
            if request.is_followed and step and self.needs[value] < _need_of(request):
                self.routes[value, request] = self._route(value, node, step, request, lookup)
            elif request.by_ids:
                for source in step.sources if step else _likely_sources(value, node, request.main):
                    self._tell(source, _onward(node, source, request), lookup)

    def _route(self, value: Value, node: Node, step: Step, request: Request, lookup: Node) -> Route:
        onward: list[Request | None] = []
        for source in step.sources:
            own = _onward(node, source, request)._replace(shifts=request.shifts + step.shifts)
            if request.axes:  # Otherwise the node is the lookup itself.
                is_same = node.name in ANNOTATIONS or node.name in ("call", "stop_gradient")
                is_released = request.main == source.main == 0 and keeps_rows(node, source.value)
                own = own._replace(is_direct=own.is_direct and is_same, is_released=own.is_released and is_released)
                if culprit := (self.new_forms.get(value) if is_released else node):
                    self.new_forms[source.value] = culprit
            if source.main is None:
                self.need(source.value, _need_of(own), node)
            else:
                self.requests[source.value].setdefault(own, lookup)
            onward.append(None if source.main is None else own)
        for operand in [*step.whole, *(node.inputs[:1] if node.name == "cond" else ())]:
            self.need(operand, Need.VALUE, node)
        return Route(step, onward)

    def _tell(self, source: Source, request: Request, lookup: Node) -> None:
        if source.main is not None and request.by_ids:
            own = Request(source.axes, source.main, is_followed=False)
            own = own._replace(picks_columns=request.picks_columns, is_score=request.is_score)
            self.requests[source.value].setdefault(own, lookup)

    def _pass_needs(self, node: Node) -> None:
        whole = [value for value in node.outputs if self.needs.get(value)]
        if node.name in ("call", "cond") and node.bodies:
            for value in whole:
                for body in node.bodies:
                    self.need(body.outputs[value.position], self.needs[value], self.causes.get(value))
            if node.name == "cond":
                self.need(node.inputs[0], Need.VALUE, node)
            return
        whole = [value for value in whole if not self._is_lookup(value, node)]
        if not whole and (not node.eqn.effects or node.name == "scanned"):
            return
        need = max((self.needs[value] for value in whole), default=Need.VALUE)
        need = Need.VALUE if stops_gradient(node) or (node.name in _RESIZING and not whole[0].size) else need
        if node.eqn.primitive is primitives.custom_vjp_call_p and (tables := self._custom_tables(node)):
            for value in node.inputs:
                self.need(value, min(need, Need.CUSTOM) if value in tables else need, node)
            return
        if node.name == "dot_general":
            self._note_one_hot(node)
        cause = self._cause(node, whole)
        for value in _operands(node):
            self.need(value, need, cause)

    def _cause(self, node: Node, whole: list[Value]) -> Node:
        """What a table is looked up through is not to blame, nor is a mere change of type or layout."""
        for value in whole:
            is_looked_up = any(own.by_ids and not own.picks_columns for own in self.requests.get(value, ()))
            if (is_looked_up or node.name in _PASSIVE) and (cause := self.causes.get(value)):
                return cause
        return node

    def _is_lookup(self, value: Value, node: Node) -> bool:
        """Whether a value that is needed whole needs only some rows of its operand, which are then requested."""
        window = window_of(value)
        if window is None or (main := window.main) is None:
            return False
        span, ndim, is_batch = window.spans[main], len(window.spans), window.num_ids > 1
        request = Request(
            axes=(),
            main=main,
            gradient=self.needs[value] > Need.VALUE,
            by_ids=(span.is_by_ids and node.name == "gather") or (span.is_data and (span.is_by_ids or is_batch)),
            is_direct=True,
            is_released=main == 0 and span.is_by_ids,
            picks_columns=0 < main == ndim - 1,
        )
        self.lookups[value] = Lookup(window, self._route(value, node, window_step(window, (), main), request, node))
        return True

    def _note_one_hot(self, node: Node) -> None:
        """`one_hot(ids) @ table` is a lookup to its author, who is to hear that it is dense."""
        contracted, (batch, _) = node.params["dimension_numbers"]
        for rows, table, axes in zip(node.inputs, node.inputs[::-1], contracted[::-1]):
            picks_a_score = bool(batch) and len(table.shape) == len(batch) + 1
            if len(axes) == 1 and not picks_a_score and _is_one_hot(rows):
                self._tell(Source(table, tuple(axes), axes[0]), Request((0,), 0), node)

    def _custom_tables(self, node: Node) -> list[Value]:
        """The operands that a `custom_vjp` seems to look up. Its rule may not be linear, so it stays as it is."""
        lengths = set(_indexed_lengths(compat.callee(node.eqn)))
        tables = [value for value in node.inputs if value.shape[:1] in lengths]
        for value in tables:
            self._tell(Source(value, (0,), 0), Request((0,), 0), node)
        self.has_custom_lookup |= bool(tables)
        return tables


def _need_of(request: Request) -> Need:
    return Need.GRADIENT if request.gradient else Need.VALUE


def _onward(node: Node, source: Source, request: Request) -> Request:
    is_score = request.picks_columns and node.name == "dot_general" and len(request.axes) > 1
    return request._replace(
        axes=source.axes,
        main=source.main or 0,
        gradient=request.gradient and source.value.perturbed and not stops_gradient(node),
        is_score=request.is_score or is_score,
    )


def _is_one_hot(value: Value) -> bool:
    """Whether it is a test for equality, as numbers that may have been summed into bags or rearranged."""
    while (node := value.node) and node.name in _KEEPING_ONE_HOT:
        value = node.bodies[0].outputs[value.position] if node.name == "call" else node.inputs[0]
    return node is not None and node.name == "eq"


def _likely_sources(value: Value, node: Node, main: int) -> list[Source]:
    """For a node that mixes rows, the operands that seem to be the table."""
    if node.name == "reshape":
        axis = longest_source_axis(node, main) if value.size else None
        return [] if axis is None else [Source(node.inputs[0], (axis,), axis)]
    if node.name.startswith("scatter") and main == 0 and node.inputs[2].shape:
        return [Source(node.inputs[0], (0,), 0), Source(node.inputs[2], (0,), 0)]
    length = value.shape[main : main + 1]
    is_window = window_of(value) is not None
    return [Source(x, (main,), main) for x in node.inputs if x.shape[main : main + 1] == length and not is_window]


def _operands(node: Node) -> list[Value]:
    """What must be whole for a node to run. A loop's constants and stacked operands are up to its body."""
    if node.name == "scan":
        fixed, carried = compat.scan_counts(node.eqn)
        return [*node.inputs[fixed : fixed + carried], *node.bodies[0].outputs]
    if node.name == "while":
        carry = node.inputs[len(node.inputs) - len(node.outputs) :]
        return [*carry, *(value for body in node.bodies for value in body.outputs)]
    return node.inputs


def _indexed_lengths(program: Any) -> Iterator[tuple[int, ...]]:
    for eqn in compat.opened(program)[0].eqns:
        if eqn.primitive.name in ("gather", "dynamic_slice"):
            yield eqn.invars[0].aval.shape[:1]
        for inner in jaxprs_in_params(eqn.params):
            yield from _indexed_lengths(inner)
