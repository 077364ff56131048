"""Saying in words why a gradient is dense."""

import linecache
import os
import sysconfig
from pathlib import Path

import jax
import numpy as np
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
_CHAIN_RULE = ("mul", "div", "select_n")  # These stand for whichever function of each entry was applied.


def describe(gradient: Noted, packed: bool = False) -> str:
    """The operation and the source line that made a gradient dense."""
    note = gradient.note
    if packed:
        return "it is a packed buffer"
    if isinstance(note, Sparse) and note.product:
        return "the table is multiplied by a table before the lookup" + _location(note.product)
    is_zero = not isinstance(gradient.value, jax.Array) and not np.any(gradient.value)
    if is_zero or isinstance(note, Sparse) or (isinstance(note, Cause) and note.zero):
        return "the loss does not depend on it"
    if not isinstance(note, Cause):
        return "it is used whole"
    location = _location(note.eqn)
    return _operation(note, np.shape(gradient.value), location) + location


def _operation(cause: Cause, shape: tuple[int, ...], location: str) -> str:
    """The name of the forward operation of which the equation at fault is a derivative."""
    if called := cause.eqn.params.get("name"):
        return str(called).lstrip("_")
    name = cause.eqn.primitive.name
    if name in _CHAIN_RULE:
        for use in cause.whole_uses:
            if getattr(use.outvars[0].aval, "shape", None) == shape and _location(use) == location:
                return use.primitive.name
    return _FORWARD.get(name, name)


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
