"""Warnings that point at the caller's own line."""

import inspect
import warnings

# Packages whose frames can lie between the caller and a warning, as when it is issued during a trace.
_BETWEEN = frozenset({"fnopt", "jax", "jaxlib", "optax", "flax", "equinox", "chex", "contextlib", "functools"})


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """As `warnings.warn`, for the innermost line outside fnopt and the libraries that it runs under."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
