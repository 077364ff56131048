"""What is shown of each kind of object: `outline(value)` turns it into a tree of table rows, for any renderer."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from fnopt.display import facts
from fnopt.display.outline import Line, Outline, by_path
from fnopt.jax_internals import eval_context
from fnopt.optim import nodes, selection
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Stage, brief
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.packed import Packed, is_store
from fnopt.params.paths import PyTree
from fnopt.params.summary import ArraySummary, Summary, counted, format_bytes, summary
from fnopt.params.tree import Params
from fnopt.params.vocabulary import Vocabulary
from fnopt.sparse.explain import Explanation, Finding
from fnopt.sparse.rows import Rows

_ARRAY_COLUMNS = ("shape", "dtype", "size", "norm", "note")


class _Entry(NamedTuple):
    """A leaf as it is shown: its summary, if it is an array, and any further cells."""

    array: ArraySummary | None
    cells: Mapping[str, str]


@functools.singledispatch
def outline(value: object) -> Outline:
    raise TypeError(f"There is no view of {type(value).__name__}.")


@outline.register
def _params(params: Params) -> Outline:
    return _array_outline("Params", _entries(params), _ARRAY_COLUMNS)


@outline.register
def _packed(packed: Packed) -> Outline:
    view = _array_outline("Packed", _entries(packed), ("shape", "dtype", "offset", "size", "norm", "note"))
    return dataclasses.replace(view, caption=f"{view.caption}, in {counted(len(packed.buffers), 'buffer')}")


@outline.register
def _summary(table: Summary) -> Outline:
    rows = (dict[str, str](zip(table.columns, cells)) for cells in table.cells())
    entries = {path: _Entry(table[path], cells) for path, cells in zip(table, rows)}
    return _array_outline("Summary", entries, ("shape", "dtype", "size", "norm", "rms", "min", "max", "note"))


@outline.register
def _rows(rows: Rows) -> Outline:
    if not facts.has_shape(rows):
        lines = [Line(name, {"note": facts.brief(part)}) for name, part in zip(("ids", "values"), facts.parts(rows))]
        return Outline("Rows", facts.id_counts(rows), _ARRAY_COLUMNS, lines)
    shape, row = (*rows.batch_shape, rows.num_ids), rows.shape[len(rows.batch_shape) + len(rows.leading_shape) :]
    id_cells = {"shape": str(shape), "dtype": "int32", "size": format_bytes(4 * math.prod(shape))}
    value_size = format_bytes(facts.stored_bytes(rows) - 4 * math.prod(shape))
    dense_size = format_bytes(math.prod(rows.shape) * rows.dtype.itemsize)
    table = _array_line(_entry(rows))
    note = table.cells["note"].removeprefix("rows").removeprefix(", ")
    lines = [
        Line("ids", id_cells | {"note": _distinct_rows_note(rows)}),
        Line("values", {"shape": str(shape + row), "dtype": str(rows.dtype), "size": value_size}),
        dataclasses.replace(table, name="as a table", cells={**table.cells, "size": dense_size, "note": note}),
    ]
    return Outline("Rows", f"{facts.id_counts(rows)}, {_bytes(rows)}", _ARRAY_COLUMNS, lines)


def _distinct_rows_note(rows: Rows) -> str:
    if not all(map(facts.is_readable, facts.parts(rows))) or rows.batch_shape:
        return ""
    with eval_context():
        return counted(facts.distinct_rows(rows).item(), "distinct row")


@outline.register
def _explanation(explanation: Explanation) -> Outline:
    def leaf(finding: Finding) -> Line:
        return Line("", {"shape": str(finding.shape), "gradient": finding.kind, "why": finding.detail})

    def tally(findings: list[Finding]) -> str:
        sparse = sum(finding.kind == "rows" for finding in findings)
        return f"{sparse:,} as rows, {len(findings) - sparse:,} dense"

    lines = by_path(explanation, leaf, lambda findings: {"why": tally(findings)})
    return Outline("Gradients", tally(list(explanation.values())), ("shape", "gradient", "why"), lines)


@outline.register
def _vocabulary(vocabulary: Vocabulary) -> Outline:
    info = vocabulary.info()
    notes = {"min_count": f"{vocabulary.min_count:,}", "evict": str(vocabulary.evict)}
    notes |= {name: f"{info[name]:,}" for name in ("admissions", "evictions")}
    first = [Line(str(row), {"value": f"{key!r:.80}"}) for row, key in zip(range(20), vocabulary)]
    lines = [Line(name, {"value": note}) for name, note in notes.items()]
    caption = f"{len(vocabulary):,} of {counted(vocabulary.capacity, 'row')}, {format_bytes(int(info['bytes']))}"
    return Outline("Vocabulary", caption, ("value",), [*lines, Line("first rows", children=first, folded=True)])


@outline.register
def _optimizer(opt: Optimizer) -> Outline:
    line = _node_line(opt._node)
    return Outline("Optimizer", counted(len(opt._stages), "stage"), ("paths", "role", "settings"), [line])


def _node_line(node: nodes.Node) -> Line:
    """A node of an optimizer's tree of combinators, with those below it."""
    match node:
        case Stage():
            settings = repr(node).removeprefix(node.kind)[1:-1]
            role = {"grad": "gradient stage", "rule": "rule", "param": "parameter stage"}.get(node.phase, "")
            known = node.kind != "from_optax"  # What an Optax member is depends on what follows it.
            return Line(facts.name(node.kind), {"role": role if known else "Optax", "settings": settings})
        case nodes.Chain(parts):
            return Line("chain", children=[_node_line(part) for part in parts])
        case nodes.ByPath(routes, labels):
            routed = [(_node_line(inner), _patterns(pattern)) for pattern, inner in routes]
            children = [dataclasses.replace(line, cells={**line.cells, "paths": text}) for line, text in routed]
            return Line("by_path", {"settings": "by labels" if labels else "the first match wins"}, children)
        case nodes.ScaleLr(inner, factors):
            settings = ", ".join(f"{_patterns(pattern)}: {brief(factor)}" for pattern, factor in factors)
            return Line("scale_lr", {"settings": settings}, [_node_line(inner)])
        case nodes.Freeze(inner, pattern, rows):
            some = f"{_frozen_rows(rows.value)} of " if rows else ""
            return Line("freeze", {"settings": f"frozen: {some}{_patterns(pattern)}"}, [_node_line(inner)])
        case nodes.Exact(inner):
            return Line("exact", {"settings": "acts on every row at every step"}, [_node_line(inner)])
        case nodes.Guarded(guard, inner):
            return Line(guard.kind, {"settings": ", ".join(guard.settings())}, [_node_line(inner)])


def _frozen_rows(rows: np.ndarray | slice) -> str:
    return f"rows {rows!r}" if isinstance(rows, slice) else counted(int(rows.sum()), "row")


def _patterns(selector: selection.Selector) -> str:
    return selection.describe(selector) if callable(selector) else ", ".join(facts.name(str(x)) for x in selector)


@outline.register
def _state(state: State) -> Outline:
    """A line for each parameter's slots and ledger, and a folded one for what the stages share."""
    if not facts.has_state_layout(state):
        return _array_outline("State", _entries(state), _ARRAY_COLUMNS)
    stages_of = facts.stages_by_path(state)

    def state_of(path: str) -> dict[str, PyTree]:
        slots = {label: state.slots[label][path] for label in stages_of[path]}
        return {"slots": slots, "ledger": state.ledgers.get(path)}

    def leaf(path: str) -> Line:
        parts = state_of(path)
        children = [_named_line(key, entry) for key, entry in _entries(parts["slots"]).items()]
        if parts["ledger"] is not None:
            children.append(Line("ledger", {"size": _bytes(parts["ledger"]), "note": _ledger_note(parts["ledger"])}))
        cells = {"stages": " + ".join(map(facts.name, stages_of[path])), "size": _bytes(parts)}
        return Line("", cells, children, folded=True, alert=any(child.alert for child in children))

    def group(members: list[str]) -> dict[str, str]:
        rules = sorted({facts.name(stages_of[path][0]) for path in members})
        return {"stages": ", ".join(rules), "size": _bytes([state_of(path) for path in members])}

    shared = [_scalars_line(facts.name(label), arrays) for label, arrays in state.stages.items() if arrays]
    lines = by_path({path: path for path in stages_of}, leaf, group)
    lines.append(Line("(shared)", children=[*shared, _scalars_line("log", state.log)], folded=True))
    return Outline("State", f"step {facts.scalar(state.step)}, {_bytes(state)}", ("stages", *_ARRAY_COLUMNS), lines)


def _ledger_note(ledger: Mapping[str, jax.Array]) -> str:
    clock, settled = ledger["clock"], ledger["settled"]
    if not all(facts.is_readable(x) and not x.shape for x in (clock, settled)):
        return ""
    return "settled" if clock.item() == settled.item() else "idle steps pending"


def _scalars_line(name: str, tree: PyTree) -> Line:
    leaves = paths.flatten(tree)[0]
    lines = by_path(leaves, lambda leaf: Line("", {"note": facts.scalar(leaf)}), lambda group: {"size": _bytes(group)})
    return Line(name, {"size": _bytes(tree)}, lines)


def _bytes(tree: PyTree) -> str:
    return format_bytes(facts.stored_bytes(tree))


def _entries(tree: PyTree) -> dict[str, _Entry]:
    """Every leaf by its path, and the arrays inside a packed tree by theirs."""
    found = {}
    for path, leaf in paths.flatten(tree, stop=lambda x: x is None or paths.is_sparse(x) or is_store(x))[0].items():
        inside = _packed_entries(leaf) if is_store(leaf) else {"": _entry(leaf)}
        found |= {paths.join(path, inner): entry for inner, entry in inside.items()}
    return found


def _packed_entries(packed: Packed) -> dict[str, _Entry]:
    buffers = jax.tree.leaves(packed, is_leaf=lambda x: x is None)
    if not all(map(paths.is_array, buffers)):
        return {path: _Entry(None, {"offset": f"{offset:,}"}) for path, offset in packed.offsets.items()}
    note = {"note": "donated or deleted"} if any(map(paths.is_deleted, buffers)) else {}
    with eval_context() if all(map(facts.is_readable, buffers)) else contextlib.nullcontext():
        arrays = summary(facts.measurable(packed))
    return {path: _Entry(arrays[path], {"offset": f"{offset:,}", **note}) for path, offset in packed.offsets.items()}


def _entry(leaf: object) -> _Entry:
    if not facts.has_shape(leaf):
        return _Entry(None, {"note": facts.brief(leaf)})
    array = summary(facts.measurable(leaf))[""]
    return _Entry(array, {"note": ", ".join(filter(None, [array.note, facts.placement(leaf)]))})


def _array_outline(title: str, entries: Mapping[str, _Entry], columns: tuple[str, ...]) -> Outline:
    arrays = {path: entry.array for path, entry in entries.items() if entry.array}
    return Outline(title, Summary(arrays).totals(), columns, by_path(entries, _array_line, _group_cells))


def _named_line(name: str, entry: _Entry) -> Line:
    return dataclasses.replace(_array_line(entry), name=facts.name(name))


def _array_line(entry: _Entry) -> Line:
    if (array := entry.array) is None:
        return Line("", entry.cells)
    cells = {"shape": str(array.shape), "dtype": array.dtype, "note": array.note, **_group_cells([entry])}
    return Line("", cells | dict(entry.cells), alert=array.nonfinite > 0)


def _group_cells(entries: list[_Entry]) -> dict[str, str]:
    arrays = [entry.array for entry in entries if entry.array]
    norms = [array.norm for array in arrays if array.norm is not None]
    norm = f"{math.hypot(*norms):.4g}" if norms and len(norms) == len(arrays) else ""
    return {"size": format_bytes(sum(array.bytes for array in arrays)), "norm": norm}
