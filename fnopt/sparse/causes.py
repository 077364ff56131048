"""The warnings and errors that say why a gradient is dense."""

import linecache
import math
import os
import sysconfig
from pathlib import Path

from fnopt.jax_internals import JaxprEqn
from fnopt.params.paths import Pattern
from fnopt.params.warning import warn
from fnopt.sparse.rewrite import AccessPattern

_LARGE_ROWS, _LARGE_SIZE = 2**13, 2**16  # A dense step on a smaller table costs about as much as a batch's rows.
_ADVICE = (
    "Apply that operation to the rows after they are looked up; in place of a penalty use weight decay, and in "
    "place of a full softmax, sampled rows"
)


def describe(access: AccessPattern | None) -> str:
    """The operation and the source line that made a gradient dense. The rewrite does not see a packed buffer."""
    if access is None:
        return "it is a packed buffer"
    if access.is_unused:
        return "the loss does not depend on it"
    return _operation(access.cause) if access.cause else "it is used whole"


def not_sparse_message(pattern: Pattern | None, path: str, access: AccessPattern | None) -> str:
    """The message for a path in `sparse=` whose gradient is dense."""
    return (
        f"sparse={pattern!r} matches {path!r}, but its gradient is dense: {describe(access)}. Only "
        f"lookups, and work on single rows before them, give rows. {_ADVICE}. Or leave the path out of sparse=."
    )


def on_host_message(path: str, cause: str, cure: str = "Use only lookups and work on single rows") -> str:
    return (
        f"{repr(path) if path else 'The table'} lies in host memory, where only its rows can be used, but all of it is "
        f"needed: {cause}. {cure}, or do not offload it."
    )


def is_large_table(rows: int, shape: tuple[int, ...]) -> bool:
    """Whether stepping all of a parameter with this many rows deserves a warning."""
    return rows >= _LARGE_ROWS and math.prod(shape) >= _LARGE_SIZE


def warn_of_dense(path: str, shape: tuple[int, ...], access: AccessPattern) -> None:
    """Warn that a table is looked up, yet its gradient is dense."""
    if access.is_unused:
        why, advice = "no gradient reaches it", "Freeze it, or name it in sparse= to have it rest"
    else:
        why, advice = f"of {describe(access)}", _ADVICE
    warn(
        f"{repr(path) if path else 'The parameter'} of shape {shape} is looked up, but its gradient is dense because "
        f"{why}. Each step then costs all {access.rows:,} rows, and a lazy rule moves the rows that the batch missed "
        f"too, by momentum and decay. {advice}. To accept this without a warning, pass dense={path!r}."
    )


def _operation(eqn: JaxprEqn) -> str:
    return str(eqn.params.get("name") or eqn.primitive.name).lstrip("_") + location(eqn)


def location(eqn: JaxprEqn) -> str:
    """An equation's source line: the innermost in the user's code or, failing that, in a library other than JAX."""
    package = str(Path(__file__).parents[1]) + os.sep
    libraries = (package, *(sysconfig.get_path(name) for name in ("purelib", "stdlib")))
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    user_frames = []  # The frames called by the gradient transformation, not those that called it.
    for frame in frames:
        if frame.file_name == package + os.path.join("sparse", "derivative.py"):
            break
        if not frame.file_name.startswith(package) and f"{os.sep}jax{os.sep}" not in frame.file_name:
            user_frames.append(frame)
    if not user_frames:
        return ""
    frame = next((frame for frame in user_frames if not frame.file_name.startswith(libraries)), user_frames[0])
    text = linecache.getline(frame.file_name, frame.line_num).strip()
    return f" at {os.path.basename(frame.file_name)}:{frame.line_num}" + (f" (`{text}`)" if text else "")
