"""Compiling a gradient once when it is called without `jit`, and again when what it captured changes."""

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax

from fnopt.params.static import Jitted, Static

_LIMIT = 32  # Each entry keeps a compiled program alive, and whatever its function captured.
_compiled: OrderedDict[Hashable, tuple[list[Any], Jitted]] = OrderedDict()


def call_compiled(
    loss: Callable[..., Any], options: Hashable, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function`, which depends on `loss` and `options` alone, under `jit`.

    Without `jit` the dense gradient would really be computed. `jax.grad` sees a global variable's new value
    at each call and `jax.jit` never does, so the program is traced again when a name that the loss refers
    to has been bound to another object.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
        return Jitted(lambda: function(*args, **kwargs), models=0)()
    key = (getattr(loss, "__code__", None) or Static(loss), options)
    before, jitted = _compiled.pop(key, ([], None))
    now = _captured(loss, set())
    if jitted is None or len(before) != len(now) or any(a is not b for a, b in zip(before, now)):
        jitted = Jitted(function, models=1)
    result = jitted(*args, **kwargs)
    _compiled[key] = (
        _captured(loss, set()),
        jitted,
    )  # Taken afterwards, as tracing may itself rebind a name.
    if len(_compiled) > _LIMIT:
        _compiled.popitem(last=False)
    return result


def _captured(function: Any, seen: set[int]) -> list[Any]:
    """The objects that a function refers to by name, and those of the functions beside it that it calls."""
    if id(function) in seen:
        return []
    seen.add(id(function))
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *_captured(function.func, seen)]
    if isinstance(function, types.MethodType):
        owner = function.__self__
        return [owner, *getattr(owner, "__dict__", {}).values(), *_captured(function.__func__, seen)]
    if not isinstance(function, types.FunctionType):
        return [function, *getattr(function, "__dict__", {}).values()]

    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    found += [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]
    found += [_contents(cell) for cell in function.__closure__ or ()]
    for item in list(found):
        if isinstance(item, types.FunctionType) and item.__globals__ is function.__globals__:
            found += _captured(item, seen)
    return found


def _names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return [*code.co_names, *inner]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The name is not bound yet.
        return None
