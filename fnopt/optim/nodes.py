"""The tree that the combinators build. It only describes: `plan` works out what it means for each leaf."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.optim.counts import incremented
from fnopt.optim.hyper import Scalar
from fnopt.optim.selection import Selector, describe
from fnopt.optim.stage import Metrics, Scope, Shared, Stage, brief
from fnopt.params.static import Static


@dataclasses.dataclass(frozen=True)
class Chain:
    parts: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class ByPath:
    routes: tuple[tuple[Selector, "Node"], ...]
    labels: Static | None = None
    """A tree of labels or a function that makes one. Each selector then holds one label."""


@dataclasses.dataclass(frozen=True)
class ScaleLr:
    inner: "Node"
    factors: tuple[tuple[Selector, Scalar], ...]
    labels: Static | None


@dataclasses.dataclass(frozen=True)
class Freeze:
    inner: "Node"
    pattern: Selector
    rows: Static | None


@dataclasses.dataclass(frozen=True)
class Exact:
    inner: "Node"
    warn: bool = True
    lag: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Guard(Stage):
    """The stage behind `skip_nonfinite`, which skips the step of the stages that it wraps if that is not finite."""

    phase: ClassVar = "guard"
    dry_runs: ClassVar[bool] = True
    """Whether it computes the step without writing it, to check the results. Checking the gradient alone is cheaper."""
    kind: str = "skip_nonfinite"

    def init_shared(self, scope: Scope) -> Shared:
        return {"skips": jnp.zeros((), jnp.int32)}

    def judge(self, shared: Shared, finite: jax.Array) -> tuple[jax.Array, Shared]:
        return finite, {"skips": incremented(shared["skips"], ~finite)}

    def info(self, shared: Shared, step: jax.Array) -> Metrics:
        return shared


@dataclasses.dataclass(frozen=True)
class Guarded:
    """A stage that decides when those in `inner` take a step: a guard, or the one behind `accumulate`."""

    guard: Stage
    inner: "Node"


Node = Stage | Chain | ByPath | ScaleLr | Freeze | Exact | Guarded


def _walk(node: Node, patterns: tuple[str, ...]) -> Iterator[tuple[Stage, tuple[str, ...]]]:
    """Every stage under `node`, with the patterns of the `by_path`s that lead to it."""
    match node:
        case Stage():
            yield node, patterns
        case Chain(parts):
            for part in parts:
                yield from _walk(part, patterns)
        case ByPath(routes):
            for place, (pattern, inner) in enumerate(routes):
                yield from _walk(inner, (*patterns, *([f"#{place}"] if callable(pattern) else map(str, pattern))))
        case Guarded(guard, inner):
            yield guard, patterns
            yield from _walk(inner, patterns)
        case _:
            yield from _walk(node.inner, patterns)


def labelled(node: Node) -> dict[str, Stage]:
    """Every stage, in order, by its label: its key in the state, which is its name plus its patterns if that recurs."""
    found = list(_walk(node, ()))
    counts = Counter(stage.name for stage, _ in found)
    stages: dict[str, Stage] = {}
    for stage, patterns in found:
        where = f"[{','.join(patterns)}]" if patterns and counts[stage.name] > 1 else ""
        label, numbers = stage.name + where, itertools.count(2)
        while label in stages and stage.name == "optax":  # A bare transformation has no name=.
            label = f"optax_{next(numbers)}{where}"
        if label in stages:
            raise ValueError(
                f"Two stages are called {label!r}: {stages[label]!r} and {stage!r}. If both are rules, a leaf "
                "would meet two rules: give each its own leaves with by_path. Otherwise pass name= to one."
            )
        stages[label] = stage
    return stages


def has_exact(node: Node) -> bool:
    match node:
        case Stage() | Exact():
            return isinstance(node, Exact)
        case Chain(parts):
            return any(map(has_exact, parts))
        case ByPath(routes):
            return any(has_exact(inner) for _, inner in routes)
        case _:
            return has_exact(node.inner)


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
        case ByPath(routes, labels):
            entries = [f"{describe(key)}: {render(inner)}" for key, inner in routes]
            return _call("by_path({", entries, f"}}, labels={brief(labels.value)})" if labels else "})")
        case ScaleLr(inner, factors, labels):
            entries = _call("{", [f"{describe(key)}: {brief(factor)}" for key, factor in factors], "}")
            return _call(
                "scale_lr(", [render(inner), entries, *([f"labels={brief(labels.value)}"] if labels else [])], ")"
            )
        case Freeze(inner, pattern, rows):
            mask = [f"rows={_rows(rows.value)}"] if rows else []
            return _call("freeze(", [render(inner), describe(pattern), *mask], ")")
        case Exact(inner, warn, lag):
            return _call("exact(", [render(inner), *["warn=False"] * (not warn), *["lag=True"] * lag], ")")
        case Guarded(guard, inner):
            return _call(f"{guard.kind}(", [render(inner), *guard.settings()], ")")


def _rows(rows: np.ndarray | slice) -> str:
    return repr(rows) if isinstance(rows, slice) else f"<{rows.sum():,} of {len(rows):,}>"


def _call(opening: str, arguments: list[str], closing: str) -> str:
    line = opening + ", ".join(arguments) + closing
    if len(line) <= 88 and "\n" not in line:
        return line
    body = "".join(f"{argument},\n" for argument in arguments)
    return f"{opening}\n{''.join('    ' + row for row in body.splitlines(keepends=True))}{closing}"
