"""How the rows of one value come from the rows of others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from fnopt.sparse.rewrite.graph import Value
from fnopt.sparse.rewrite.index import Index, extended, restored

Finish = Callable[[list[Any]], jax.Array]
Located = tuple[list[Index], Finish]


class Source(NamedTuple):
    """A value that is indexed on `axes`.

    `main` is the one among them that tells a table's rows apart. The others pick a feature, an example or a
    column. Without a `main` the rows share the value, so it is computed whole.
    """

    value: Value
    axes: tuple[int, ...] = ()
    main: int | None = None


class Step(NamedTuple):
    """`locate(index, *whole)` gives an index into each source, and the function that finishes their rows."""

    sources: list[Source]
    locate: Callable[..., Located]
    whole: Sequence[Value] = ()
    """The values that `locate` is given, such as ids."""
    shifts: bool = False
    """Whether it reads other rows than those asked for."""


def enumerating(step: Step, lengths: Mapping[int, int]) -> Step:
    """From a step that needs ids for the axes in `lengths`, one that returns all of those axes."""

    def locate(index: Index, *whole: Any) -> Located:
        indices, finish = step.locate(extended(index, lengths), *whole)
        return indices, lambda rows: restored(finish(rows), index, lengths)

    return step._replace(locate=locate) if lengths else step
