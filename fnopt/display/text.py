"""The compact text forms. They compute nothing, so they are safe in a debugger or an error message."""

import itertools

from fnopt.display import facts
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.summary import format_bytes
from fnopt.params.tree import Params
from fnopt.sparse.rows import Rows

_MAX_LINES, _WIDTH = 20, 88


def render(value: object) -> str:
    if isinstance(value, Params):
        entries = [f"{path!r}: {facts.brief(leaf)}" for path, leaf in itertools.islice(value.items(), _MAX_LINES)]
        return _enclose("Params({", entries, len(value), "})")
    if isinstance(value, Rows):
        return f"Rows({facts.id_counts(value)}, values: {facts.brief(value.values)})"
    assert isinstance(value, State)
    return _state(value)


def _state(state: State) -> str:
    if not facts.has_state_layout(state):
        return _enclose("State(", [f"{key}={facts.brief(x)}" for key, x in state._asdict().items()], 0, ")")
    groups: dict[tuple[str, ...], list[str]] = {}
    for path, labels in facts.stages_by_path(state).items():
        groups.setdefault(labels, []).append(path)
    entries = [f"step {facts.scalar(state.step)}, {format_bytes(facts.stored_bytes(state))}"]
    entries += [
        f"{' + '.join(map(facts.name, labels))} on {paths.listing(group, 3)}" for labels, group in groups.items()
    ]
    return _enclose("State(", entries[:_MAX_LINES], len(entries), ")")


def _enclose(opening: str, entries: list[str], total: int, closing: str) -> str:
    entries = entries + [f"... {total - len(entries):,} more"] * (total > len(entries))
    line = opening + ", ".join(entries) + closing
    return line if len(line) <= _WIDTH else "\n".join([opening, *(f"    {entry}," for entry in entries), closing])
