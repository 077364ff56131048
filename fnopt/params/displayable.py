"""The methods by which `repr`, notebooks and Treescope show fnopt's classes.

The renderers are in `fnopt.display`, which imports those classes. So each function here imports its renderer when it is
called. These are the only imports in fnopt that point up to a higher layer.
"""

import contextlib
from collections.abc import Callable, Iterator

from fnopt.params.warning import warn


def as_text(value: object) -> str:
    """A `__repr__` that gives the shapes and dtypes of arrays in place of their entries."""
    with _failure_as_warning(value):
        from fnopt.display import text

        return text.render(value)
    return object.__repr__(value)


def as_html(value: object) -> str | None:
    """IPython's `_repr_html_`."""
    with _failure_as_warning(value):
        from fnopt.display import markup

        return markup.render(value)
    return None


def as_treescope(value: object, path: str | None, subtree_renderer: Callable[..., object]) -> object:
    """Treescope's `__treescope_repr__`."""
    with _failure_as_warning(value):
        from fnopt.display import scope

        return scope.render(value, path, subtree_renderer)
    return NotImplemented


class Displayable:
    """A mixin for a class that has a view in `fnopt.display.views`."""

    __slots__ = ()
    _repr_html_ = as_html
    __treescope_repr__ = as_treescope


@contextlib.contextmanager
def _failure_as_warning(value: object) -> Iterator[None]:
    """A display that fails must not break a notebook or a debugger."""
    try:
        yield
    except Exception as error:
        warn(f"Could not display this {type(value).__name__}: {error!r}")
