"""What is shown of each kind of object."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from fnopt.compat import eval_context
from fnopt.display import facts
from fnopt.display.outline import Line, Outline, by_path
from fnopt.optim import nodes, selection
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Stage
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.packed import Packed, is_store
from fnopt.params.summary import ArraySummary, Summary, format_bytes, summary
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
def outline(value: Any) -> Outline:
    raise TypeError(f"There is no view of {type(value).__name__}.")


@outline.register
def _params(params: Params) -> Outline:
    return _arrays("Params", _entries(params), _ARRAY_COLUMNS)


@outline.register
def _packed(packed: Packed) -> Outline:
    view = _arrays("Packed", _entries(packed), ("shape", "dtype", "offset", "size", "norm", "note"))
    return dataclasses.replace(view, caption=f"{view.caption}, in {facts.count(len(packed.buffers), 'buffer')}")


@outline.register
def _summary(table: Summary) -> Outline:
    rows = (dict[str, str](zip(table.columns, cells)) for cells in table.cells())
    entries = {path: _Entry(table[path], cells) for path, cells in zip(table, rows)}
    return _arrays("Summary", entries, ("shape", "dtype", "size", "norm", "rms", "min", "max", "note"))


@outline.register
def _rows(rows: Rows) -> Outline:
    ids, values = facts.parts(rows)
    if not facts.has_shape(rows):
        lines = [Line("ids", {"note": facts.brief(ids)}), Line("values", {"note": facts.brief(values)})]
        return Outline("Rows", facts.reach(rows), _ARRAY_COLUMNS, lines)
    id_cells = {"shape": str(ids.shape), "dtype": "int32", "size": format_bytes(facts.stored_bytes(ids))}
    dense = format_bytes(math.prod(rows.shape) * rows.dtype.itemsize)
    whole = _array_line(_entry(rows))
    note = whole.cells["note"].removeprefix("rows").removeprefix(", ")
    lines = [
        Line("ids", id_cells | {"note": _touched(rows)}),
        Line("values", {"shape": str(values.shape), "dtype": str(rows.dtype), "size": _bytes(values)}),
        dataclasses.replace(whole, name="as a table", cells={**whole.cells, "size": dense, "note": note}),
    ]
    return Outline("Rows", f"{facts.reach(rows)}, {_bytes(rows)}", _ARRAY_COLUMNS, lines)


def _touched(rows: Rows) -> str:
    ids = facts.parts(rows)[0]
    if not all(map(facts.is_readable, (ids, rows.values))) or ids.ndim != 1:
        return ""
    with eval_context():
        return facts.count(facts.distinct_rows(rows).item(), "distinct row")


@outline.register
def _explanation(explanation: Explanation) -> Outline:
    def leaf(found: Finding) -> Line:
        return Line("", {"shape": str(found.shape), "gradient": found.kind, "why": found.detail})

    def tally(findings: list[Finding]) -> str:
        sparse = sum(found.kind == "rows" for found in findings)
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
    caption = f"{len(vocabulary):,} of {facts.count(vocabulary.capacity, 'row')}, {format_bytes(int(info['bytes']))}"
    return Outline("Vocabulary", caption, ("value",), [*lines, Line("first rows", children=first, folded=True)])


@outline.register
def _optimizer(opt: Optimizer) -> Outline:
    line = _node(opt._node)
    return Outline("Optimizer", facts.count(len(opt._stages), "stage"), ("paths", "role", "settings"), [line])


def _node(node: nodes.Node) -> Line:
    match node:
        case Stage():
            settings = repr(node).removeprefix(node.kind)[1:-1]
            role = {"grad": "gradient stage", "rule": "rule", "param": "parameter stage"}.get(node.phase, "")
            known = node.kind != "from_optax"  # What an Optax member is depends on what follows it.
            return Line(facts.name(node.kind), {"role": role if known else "Optax", "settings": settings})
        case nodes.Chain(parts):
            return Line("chain", children=[_node(part) for part in parts])
        case nodes.ByPath(routes):
            routed = [(_node(inner), _patterns(pattern)) for pattern, inner in routes]
            children = [dataclasses.replace(line, cells={**line.cells, "paths": text}) for line, text in routed]
            return Line("by_path", {"settings": "the first match wins"}, children)
        case nodes.Freeze(inner, pattern, rows):
            some = f"{facts.count(int(rows.value.sum()), 'row')} of " if rows else ""
            return Line("freeze", {"settings": f"frozen: {some}{_patterns(pattern)}"}, [_node(inner)])
        case nodes.Exact(inner):
            return Line("exact", {"settings": "acts on every row at every step"}, [_node(inner)])
        case nodes.Guarded(guard, inner):
            return Line(guard.kind, {"settings": ", ".join(guard.settings())}, [_node(inner)])


def _patterns(chooser: selection.Selector) -> str:
    return selection.describe(chooser) if callable(chooser) else ", ".join(map(facts.name, chooser))


@outline.register
def _state(state: State) -> Outline:
    if not facts.is_laid_out(state):
        return _arrays("State", _entries(state), _ARRAY_COLUMNS)
    governed = facts.governors(state)

    def kept(path: str) -> dict[str, Any]:
        slots = {label: state.slots[label][path] for label in governed[path]}
        return {"slots": slots, "ledger": state.ledgers.get(path)}

    def leaf(path: str) -> Line:
        own = kept(path)
        children = [_named_line(key, entry) for key, entry in _entries(own["slots"]).items()]
        if own["ledger"] is not None:
            children.append(Line("ledger", {"size": _bytes(own["ledger"]), "note": _pending(own["ledger"])}))
        cells = {"stages": " + ".join(map(facts.name, governed[path])), "size": _bytes(own)}
        return Line("", cells, children, folded=True, alert=any(child.alert for child in children))

    def group(members: list[str]) -> dict[str, str]:
        rules = sorted({facts.name(governed[path][0]) for path in members})
        return {"stages": ", ".join(rules), "size": _bytes([kept(path) for path in members])}

    shared = [_shared(facts.name(label), own) for label, own in state.stages.items() if own]
    lines = by_path({path: path for path in governed}, leaf, group)
    lines.append(Line("(shared)", children=[*shared, _shared("log", state.log)], folded=True))
    return Outline("State", f"step {facts.scalar(state.step)}, {_bytes(state)}", ("stages", *_ARRAY_COLUMNS), lines)


def _pending(ledger: Mapping[str, Any]) -> str:
    clock, settled = ledger["clock"], ledger["settled"]
    if not all(facts.is_readable(x) and not x.shape for x in (clock, settled)):
        return ""
    return "settled" if clock.item() == settled.item() else "idle steps pending"


def _shared(name: str, tree: Any) -> Line:
    leaves = paths.flatten(tree)[0]
    lines = by_path(leaves, lambda leaf: Line("", {"note": facts.scalar(leaf)}), lambda own: {"size": _bytes(own)})
    return Line(name, {"size": _bytes(tree)}, lines)


def _bytes(tree: Any) -> str:
    return format_bytes(facts.stored_bytes(tree))


def _entries(tree: Any) -> dict[str, _Entry]:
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
    note = {"note": "donated or deleted"} if any(map(facts.is_donated, buffers)) else {}
    with eval_context() if all(map(facts.is_readable, buffers)) else contextlib.nullcontext():
        arrays = summary(facts.measurable(packed))
    return {path: _Entry(arrays[path], {"offset": f"{offset:,}", **note}) for path, offset in packed.offsets.items()}


def _entry(leaf: Any) -> _Entry:
    if not facts.has_shape(leaf):
        return _Entry(None, {"note": facts.brief(leaf)})
    array = summary(facts.measurable(leaf))[""]
    return _Entry(array, {"note": ", ".join(filter(None, [array.note, facts.placement(leaf)]))})


def _arrays(title: str, entries: Mapping[str, _Entry], columns: tuple[str, ...]) -> Outline:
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
