"""An outline as HTML. It has no script, and takes its colours from the page, so it suits any theme."""

import html
from collections.abc import Iterator, Sequence

from fnopt.display.outline import Line
from fnopt.display.views import outline

_NUMBERS = {"size", "offset", "norm", "rms", "min", "max"}
_TAGS = {"stages", "gradient", "paths"}
_WIDEST = 56  # Characters. Longer text wraps.
_STYLE = (
    ".fnopt{font:12px/1.7 ui-monospace,Menlo,Consolas,monospace;width:fit-content;max-width:100%;overflow-x:auto;"
    "border:1px solid #8886;border-radius:6px;padding:4px 8px;box-sizing:border-box}"
    ".fnopt summary{cursor:pointer}"
    ".fnopt .r{display:grid;grid-template-columns:var(--columns);column-gap:2ch;overflow-wrap:anywhere;list-style:none}"
    ".fnopt .r::-webkit-details-marker{display:none}"
    ".fnopt .r:hover{background:#8882}"
    ".fnopt .r>:first-child::before{content:'';display:inline-block;width:2ch;opacity:.6}"
    ".fnopt summary.r>:first-child::before{content:'\\25B8'}"
    ".fnopt details[open]>summary.r>:first-child::before{content:'\\25BE'}"
    ".fnopt .h{opacity:.7;border-bottom:1px solid #8886}"
    ".fnopt .n{text-align:right}"
    ".fnopt .t{background:#4a90e233;border-radius:3px;box-shadow:0 0 0 2px #4a90e233}"
    ".fnopt .a{background:#e5484d38}"
)


def render(value: object) -> str:
    view = outline(value)
    placed = list(_walk(view.lines, 0))
    columns = [column for column in view.columns if any(line.cells.get(column) for _, line in placed)]
    widths = [max((2 * depth + 2 + len(line.name) for depth, line in placed), default=0)]
    widths += [max(len(column), *(len(line.cells.get(column, "")) for _, line in placed)) for column in columns]
    # The spare quarter keeps rounding from wrapping the widest cell.
    grid = " ".join(f"minmax({min(width, 16)}.25ch,{min(width, _WIDEST)}.25ch)" for width in widths)
    heads = "".join(_cell(column, column, plain=True) for column in columns)
    header = f'<div class="r h"><span></span>{heads}</div>' if columns else ""
    return (
        f'<div class="fnopt" style="--columns:{grid}"><style>{_STYLE}</style><details open>'
        f"<summary><b>{html.escape(view.title)}</b> {html.escape(view.caption)}</summary>"
        f"{header}{''.join(_line(line, columns, 0) for line in view.lines)}</details></div>"
    )


def _walk(lines: Sequence[Line], depth: int) -> Iterator[tuple[int, Line]]:
    for line in lines:
        yield depth, line
        yield from _walk(line.children, depth + 1)


def _line(line: Line, columns: list[str], depth: int) -> str:
    name = f'<span style="padding-left:{2 * depth}ch">{html.escape(line.name)}</span>'
    row = name + "".join(_cell(column, line.cells.get(column, "")) for column in columns)
    classes = "r a" if line.alert else "r"
    if not line.children:
        return f'<div class="{classes}">{row}</div>'
    children = "".join(_line(child, columns, depth + 1) for child in line.children)
    return f'<details{"" if line.folded else " open"}><summary class="{classes}">{row}</summary>{children}</details>'


def _cell(column: str, text: str, plain: bool = False) -> str:
    """A cell, after a space that keeps it readable where a viewer strips the style."""
    content = html.escape(text)
    if column in _TAGS and text not in ("", "dense") and not plain:
        content = f'<span class="t">{content}</span>'
    return f' <span class="n">{content}</span>' if column in _NUMBERS else f" <span>{content}</span>"
