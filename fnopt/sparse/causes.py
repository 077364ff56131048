"""Saying in words why a gradient is dense."""

import linecache
import os
import sysconfig
from pathlib import Path

from jax.extend.core import JaxprEqn

from fnopt.sparse.notes import Cause, Noted, Sparse

# The equation at fault is in the backward pass. These are the forward operations that users will know.
_FORWARD = {
    "pad": "slice",
    "scatter-add": "gather",
    "dynamic_update_slice": "dynamic_slice",
    "broadcast_in_dim": "reduce_sum",
    "reduce_sum": "broadcast",
    "split": "concatenate",
    "concatenate": "split",
}


def describe(gradient: Noted, packed: bool = False) -> str:
    """The operation and the source line that made a gradient dense."""
    note = gradient.note
    if packed:
        return "it is a packed buffer"
    if isinstance(note, Sparse) and note.product:
        return "the table is multiplied by a table before the lookup"
    if not isinstance(note, Cause):
        return "the loss does not depend on it" if isinstance(note, Sparse) else "it is used whole"
    name = note.eqn.params.get("name") or note.eqn.primitive.name
    return f"{_FORWARD.get(name, name)}{_location(note.eqn)}"


def _location(eqn: JaxprEqn) -> str:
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
