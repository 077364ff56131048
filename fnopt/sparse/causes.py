"""Saying in words why a gradient is dense."""

import linecache
import math
import os
import sysconfig
from pathlib import Path

from fnopt.compat import JaxprEqn
from fnopt.params.paths import Pattern
from fnopt.params.warning import warn
from fnopt.sparse.notes import Cause, Noted
from fnopt.sparse.rewrite import Use

_LARGE_ROWS, _LARGE_SIZE = 2**13, 2**16  # A dense step on a smaller table costs about as much as a batch's rows.
_CURE = (
    "Apply that operation to the rows after they are looked up; in place of a penalty use weight decay, and in "
    "place of a full softmax, sampled rows"
)


def describe(gradient: Noted, use: Use, packed: bool = False) -> str:
    """The operation and the source line that made a gradient dense."""
    if packed:
        return "it is a packed buffer"
    if use.is_unused:
        return "the loss does not depend on it"
    eqn = use.cause or (gradient.note.eqn if isinstance(gradient.note, Cause) else None)
    return _operation(eqn) if eqn else "it is used whole"


def refusal(pattern: Pattern | None, path: str, gradient: Noted, use: Use, packed: bool) -> str:
    """The message for a path in `sparse=` whose gradient is dense."""
    return (
        f"sparse={pattern!r} matches {path!r}, but its gradient is dense: {describe(gradient, use, packed)}. Only "
        f"lookups, and work on single rows before them, give rows. {_CURE}. Or leave the path out of sparse=."
    )


def is_large_table(rows: int, shape: tuple[int, ...]) -> bool:
    """Whether stepping all of a parameter with this many rows deserves a warning."""
    return rows >= _LARGE_ROWS and math.prod(shape) >= _LARGE_SIZE


def warn_of_dense(path: str, shape: tuple[int, ...], gradient: Noted, use: Use, can_name: bool) -> None:
    if use.is_unused:
        why, cure = "no gradient reaches it", "Freeze it, or name it in sparse= to have it rest"
    elif use.needs_naming and can_name:
        why, cure = f"of {_operation(use.needs_naming)}", "Name it in sparse= to get its rows, as train_step does"
    else:
        why, cure = f"of {describe(gradient, use)}", _CURE
    warn(
        f"{repr(path) if path else 'The parameter'} of shape {shape} is looked up, but its gradient is dense because "
        f"{why}. Each step then costs all {use.rows:,} rows, and a lazy rule moves the rows that the batch missed too, "
        f"by momentum and decay. {cure}. To accept this without a warning, pass dense={path!r}."
    )


def _operation(eqn: JaxprEqn) -> str:
    return str(eqn.params.get("name") or eqn.primitive.name).lstrip("_") + location(eqn)


def location(eqn: JaxprEqn) -> str:
    """The innermost line of the user's own code or, failing that, of a library other than JAX."""
    own = str(Path(__file__).parents[1]) + os.sep
    libraries = (own, *(sysconfig.get_path(name) for name in ("purelib", "stdlib")))
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    inside = []  # The frames called by the gradient transformation, not those that called it.
    for frame in frames:
        if frame.file_name == own + os.path.join("sparse", "derive.py"):
            break
        if not frame.file_name.startswith(own) and f"{os.sep}jax{os.sep}" not in frame.file_name:
            inside.append(frame)
    if not inside:
        return ""
    frame = next((frame for frame in inside if not frame.file_name.startswith(libraries)), inside[0])
    text = linecache.getline(frame.file_name, frame.line_num).strip()
    return f" at {os.path.basename(frame.file_name)}:{frame.line_num}" + (f" (`{text}`)" if text else "")
