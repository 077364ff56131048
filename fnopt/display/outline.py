"""A tree of table rows: what every view builds and every renderer draws."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fnopt.display import facts

Item = TypeVar("Item")
_MAX_CHILDREN = 100


@dataclasses.dataclass(frozen=True)
class Line:
    """One row. `cells` is keyed by column, and `alert` marks a row that the user should look at."""

    name: str
    cells: Mapping[str, str] = dataclasses.field(default_factory=dict)
    children: Sequence["Line"] = ()
    folded: bool = False
    alert: bool = False


@dataclasses.dataclass(frozen=True)
class Outline:
    """A titled tree. Columns that no line fills are left out."""

    title: str
    caption: str
    columns: Sequence[str]
    lines: Sequence[Line]


def by_path(
    items: Mapping[str, Item],
    leaf: Callable[[Item], Line],
    group: Callable[[list[Item]], Mapping[str, str]],
) -> list[Line]:
    """Nest items by the parts of their paths. `leaf` draws one item, and `group` gives the cells over several."""
    branches: dict[str, dict[str, Item]] = {}
    for path, item in items.items():
        head, slash, rest = path.partition("/")
        branches.setdefault(head + slash, {})[rest] = item

    lines = []
    for head, members in branches.items():
        if len(members) == 1:
            ((rest, item),) = members.items()
            lines.append(dataclasses.replace(leaf(item), name=facts.name(head + rest)))
        else:
            children = by_path(members, leaf, group)
            alert = any(child.alert for child in children)
            lines.append(Line(facts.name(head), group(list(members.values())), children, len(items) > 24, alert))
    return _shortened(lines)


def _shortened(lines: list[Line]) -> list[Line]:
    """The first lines and a count of the rest, which is an alert if it hides one."""
    shown, hidden = lines[:_MAX_CHILDREN], lines[_MAX_CHILDREN:]
    return [*shown, Line(f"... {len(hidden):,} more", alert=any(line.alert for line in hidden))] if hidden else shown
