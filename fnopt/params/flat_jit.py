"""`jax.jit` for a function from leaves to leaves that donates and returns only some of them.

JAX donates whole arguments, so the leaves cross into `jit` as two lists, which it also takes more quickly than a tree.
Which leaf goes where is known only from the trace.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from fnopt import jax_internals
from fnopt.params import static
from fnopt.params.paths import PyTree, PyTreeDef, is_array
from fnopt.params.static import Args, Jitted, Kwargs
from fnopt.params.warning import warn

_MANY_SHAPES = 16  # More than padding to powers of two gives.


class Split(NamedTuple):
    """The positions of the leaves that are donated, and of the results that are new. The others are handed back.

    Those at `prepared` need some work from the caller first.
    """

    donated: tuple[int, ...] = ()
    returned: tuple[int, ...] = ()
    prepared: tuple[int, ...] = ()


@jax.tree_util.register_static
class Outcome:
    """What a trace found: the structure of the results, the split that it needs, and a note for the caller."""

    def __init__(self, structure: PyTreeDef, split: Split, note: Any) -> None:
        self.structure, self.split, self.note = structure, split, note
        self.others_have_static = True


class SplitTooSmall(Exception):
    """Nothing ran. The split has grown, and the call can be repeated without a second trace."""


class FlatJitted(Jitted):
    """A jitted `function(leaves, *args)` that returns new leaves, an `Outcome`, and a list of other results.

    Args:
        function: What to jit.
        named_like: The function whose name the program takes.
        structure: The structure of the leaves, which stand for two arguments.
        shardings: The sharding of each leaf and of its result.
    """

    def __init__(
        self,
        function: Callable[..., tuple[list[Any], Outcome, list[PyTree]]],
        named_like: Callable[..., Any],
        structure: PyTreeDef,
        shardings: Sequence[Any] | None,
    ) -> None:
        def on_trees(first: PyTree, second: PyTree, /, *args: Any, **kwargs: Any) -> PyTree:
            leaves = structure.flatten_up_to((first, second))
            self._count_shapes(leaves, (None, None, *args), kwargs)
            return function(leaves, *args, **kwargs)

        on_trees.__name__ = getattr(named_like, "__name__", "function")
        super().__init__(on_trees, models=2, inline=True)
        self.structure, self.shardings = structure, shardings
        self._batches: dict[Hashable, set[frozenset[tuple[str, tuple[int, ...]]]]] = {}
        self._use(Split())

    def inline(self, leaves: list[Any], args: Args, kwargs: Kwargs) -> tuple[list[Any], Outcome, list[PyTree]]:
        """The function, as a part of another that is being traced."""
        return self(*self.structure.unflatten(leaves), *args, **kwargs)

    def call(self, leaves: list[Any], args: Args, kwargs: Kwargs) -> tuple[list[Any], Outcome, list[PyTree]]:
        """`leaves` are passed in place of the first two of `args`, which serve to name them in errors."""
        try:
            rest, named = self._prepared(args, kwargs, 2)
            hidden = static.hidden(leaves)
            new, outcome, others = self._flat(self._donated(hidden), self._kept(hidden), *rest, **named)
        except (TypeError, IndexError) as error:
            self._explain(error, args, kwargs)
            raise
        others = static.reveal(others) if outcome.others_have_static else others
        return list(self._merged(new + leaves))[: outcome.structure.num_leaves], outcome, others

    def _count_shapes(self, leaves: list[Any], args: Args, kwargs: Kwargs) -> None:
        """Warn, once, when the same leaves have been traced with many shapes of the other arguments."""
        seen = self._batches.setdefault(tuple(x.shape for x in leaves if is_array(x)), set())
        if len(seen) == _MANY_SHAPES or jax_internals.is_jit_disabled():
            return
        seen.add(batch := frozenset((name, x.shape) for name, x in static.named_arguments(args, kwargs) if is_array(x)))
        if len(seen) == _MANY_SHAPES:
            name, shape = min(batch.difference(frozenset.intersection(*seen)) or {("The batch", ())})
            warn(
                f"This call has been compiled for {_MANY_SHAPES} shapes of its batch. {name} now has shape {shape}. "
                "Each new shape compiles again and keeps its program, and after some hundreds XLA can crash. Pad "
                "batches to a few lengths, such as powers of two. Pad ids with -1, which fnopt.lookup, fnopt.bag, "
                "Rows and reset_rows skip."
            )

    def _use(self, split: Split) -> None:
        count = self.structure.num_leaves
        kept = sorted(set(range(count)).difference(split.donated))
        places = {position: i for i, position in enumerate([*split.donated, *kept])}
        sources = {position: i for i, position in enumerate(split.returned)}

        def flat(donated: Sequence[Any], kept: Sequence[Any], /, *args: Any, **kwargs: Any) -> PyTree:
            given = [*donated, *kept]
            trees = self.structure.unflatten(given[places[position]] for position in range(count))
            results, outcome, others = self._jit(*trees, *args, **kwargs)
            grown = Split(*(tuple(sorted({*known, *found})) for known, found in zip(split, outcome.split)))
            if grown != split:
                self._use(grown)
                raise SplitTooSmall
            outcome.others_have_static = static.has_hidden(others)
            return [results[position] for position in split.returned], outcome, others

        flat.__name__ = flat.__qualname__ = self._traceable.__name__
        options: dict[str, Any] = {"donate_argnums": 0}
        if self.shardings:
            options["out_shardings"] = [self.shardings[position] for position in split.returned], None, None
        self.split, self._flat = split, jax.jit(flat, **options)
        self._donated, self._kept = _taker(split.donated), _taker(kept)
        self._merged = _taker([sources.get(position, len(sources) + position) for position in range(count)])


def _taker(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda leaves: [leaves[i] for i in positions]
