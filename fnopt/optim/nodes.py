"""The tree that the combinators build. It only describes: `plan` works out what it means for each leaf."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fnopt.optim.selection import Selector, describe
from fnopt.optim.stage import Stage
from fnopt.params.paths import Arrays
from fnopt.params.static import Static


@dataclasses.dataclass(frozen=True)
class Chain:
    parts: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class ByPath:
    routes: tuple[tuple[Selector, "Node"], ...]


@dataclasses.dataclass(frozen=True)
class Freeze:
    inner: "Node"
    pattern: Selector
    rows: Static | None


@dataclasses.dataclass(frozen=True)
class Exact:
    inner: "Node"
    warn: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Guard(Stage):
    """Stands before the stages that `skip_nonfinite` wraps, and judges a rehearsal of their step."""

    phase: ClassVar = "guard"
    rehearses: ClassVar[bool] = True
    """Otherwise it judges the gradient alone, which is cheaper."""
    kind: str = "skip_nonfinite"

    def init_shared(self, scope: Any) -> Arrays:
        return {"skips": jnp.zeros((), jnp.int32)}

    def judge(self, shared: Arrays, finite: jax.Array) -> tuple[jax.Array, Arrays]:
        return finite, {"skips": shared["skips"] + (~finite).astype(jnp.int32)}

    def info(self, shared: Arrays, step: Any) -> Arrays:
        return shared


@dataclasses.dataclass(frozen=True)
class Guarded:
    """A stage that decides when those in `inner` take a step: a guard, or the one behind `accumulate`."""

    guard: Stage
    inner: "Node"


Node = Stage | Chain | ByPath | Freeze | Exact | Guarded


def _walk(node: Node, trail: tuple[str, ...]) -> Iterator[tuple[Stage, tuple[str, ...]]]:
    match node:
        case Stage():
            yield node, trail
        case Chain(parts):
            for part in parts:
                yield from _walk(part, trail)
        case ByPath(routes):
            for place, (pattern, inner) in enumerate(routes):
                yield from _walk(inner, (*trail, *([f"#{place}"] if callable(pattern) else pattern)))
        case Guarded(guard, inner):
            yield guard, trail
            yield from _walk(inner, trail)
        case _:
            yield from _walk(node.inner, trail)


def labelled(node: Node) -> dict[str, Stage]:
    """Every stage, in order, by its key in the state: its name, plus its patterns if the name recurs."""
    found = list(_walk(node, ()))
    uses = Counter(stage.name for stage, _ in found)
    stages: dict[str, Stage] = {}
    for stage, trail in found:
        label = f"{stage.name}[{','.join(trail)}]" if trail and uses[stage.name] > 1 else stage.name
        if label in stages:
            raise ValueError(
                f"Two stages are called {label!r}: {stages[label]!r} and {stage!r}. If both are rules, a leaf "
                "would meet two rules: give each its own leaves with by_path. Otherwise pass name= to one."
            )
        stages[label] = stage
    return stages


def name_in(label: str) -> str:
    """A label without its patterns."""
    return label.partition("[")[0]


def render(node: Node) -> str:
    """The call that builds the node, on several lines if it is long."""
    match node:
        case Stage():
            return repr(node)
        case Chain(parts):
            return _call("chain(", list(map(render, parts)), ")")
        case ByPath(routes):
            return _call("by_path({", [f"{describe(key)}: {render(inner)}" for key, inner in routes], "})")
        case Freeze(inner, pattern, rows):
            mask = [f"rows={_rows(rows.value)}"] if rows else []
            return _call("freeze(", [render(inner), describe(pattern), *mask], ")")
        case Exact(inner, warn):
            return _call("exact(", [render(inner), *([] if warn else ["warn=False"])], ")")
        case Guarded(guard, inner):
            return _call(f"{guard.kind}(", [render(inner), *guard.settings()], ")")


def _rows(rows: Any) -> str:
    return repr(rows) if isinstance(rows, slice) else f"<{rows.sum():,} of {len(rows):,}>"


def _call(opening: str, arguments: list[str], closing: str) -> str:
    line = opening + ", ".join(arguments) + closing
    if len(line) <= 88 and "\n" not in line:
        return line
    body = "".join(f"{argument},\n" for argument in arguments)
    return f"{opening}\n{''.join('    ' + row for row in body.splitlines(keepends=True))}{closing}"
