"""How fnopt's objects print, and how they look in a notebook and in Treescope.

Start with `views`, which turns each object into an `outline`, a tree of table rows. `markup` renders that as HTML, and
`scope` for Treescope. `text` has the `repr`s, and `facts` describes single leaves for all of them.
"""

import importlib
from collections.abc import Callable

from fnopt.optim.optimizer import Optimizer
from fnopt.optim.state import State
from fnopt.params.packed import Packed
from fnopt.params.summary import Summary
from fnopt.params.tree import Params
from fnopt.params.vocabulary import Vocabulary
from fnopt.params.warning import warn
from fnopt.sparse.explain import Explanation
from fnopt.sparse.rows import Rows


def attach() -> None:
    """Give the classes their display methods. They lie below this package, so they cannot import it."""
    for cls in (Params, Packed, Rows, Optimizer, State, Summary, Explanation, Vocabulary):
        setattr(cls, "_repr_html_", _method("markup", lambda _: None))  # noqa: B010
        setattr(cls, "__treescope_repr__", _method("scope", lambda _: NotImplemented))  # noqa: B010
    for cls in (Params, Rows, State):
        setattr(cls, "__repr__", _method("text", object.__repr__))  # noqa: B010


def _method(module: str, fallback: Callable[[object], object]) -> Callable[..., object]:
    """A method that imports its renderer when first used. If that fails, it warns and gives `fallback`."""

    def display(self: object, *args: object) -> object:
        try:
            return importlib.import_module(f"{__name__}.{module}").render(self, *args)
        except Exception as error:
            warn(f"Could not display this {type(self).__name__}: {error!r}")
            return fallback(self)

    return display
