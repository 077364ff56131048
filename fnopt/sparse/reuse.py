"""Compiling a gradient once when it is called without `jit`, where the dense one would really be computed.

There are two caches. A loss is traced again only when something that it captured has changed, and a new
trace is compiled only if it differs from the earlier ones in more than the arrays that it captured.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import Literal

from fnopt import compat
from fnopt.params.paths import is_array
from fnopt.params.static import Jitted, Static
from fnopt.sparse.captured import Snapshot

_LIMIT = 32  # Each entry keeps a compiled program alive, or whatever its function captured.
_traces: OrderedDict[Hashable, tuple[Snapshot, "_Reused"]] = OrderedDict()
_programs: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()


def call_compiled(
    loss: Callable[..., Any], options: Hashable, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function`, which depends on `loss` and `options` alone, under `jit`."""
    if compat.is_staging():
        return Jitted(lambda: function(*args, **kwargs), models=0)()
    statics = [leaf for leaf in jax.tree.leaves((args, kwargs)) if _may_change(leaf)]
    code = getattr(loss.func if isinstance(loss, functools.partial) else loss, "__code__", None)
    key = (code or Static(loss), options)
    before, reused = _traces.pop(key, (None, None))
    now = Snapshot(loss, *statics)
    if reused is None or before != now:
        reused = _Reused()
    reused.pending, reused.was_traced = function, False
    result = reused(*args, **kwargs)
    if not reused.holds_tracers:  # Tracing may itself change what was captured, so look again after it.
        _remember(_traces, key, (Snapshot(loss, *statics) if reused.was_traced else now, reused))
    return result


def _may_change(leaf: Any) -> bool:
    return not (is_array(leaf) or isinstance(leaf, int | float | str))


def _remember(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > _LIMIT:
        cache.popitem(last=False)


class _Reused(Jitted):
    """Passes the arrays that the function captured as arguments, so that other functions can share its program."""

    pending: Callable[..., Any]
    """The latest function that computes the same thing. It is the one to trace if the arguments are new."""

    def __init__(self) -> None:
        self.was_traced = self.holds_tracers = False
        self._runners: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        super().__init__(self._gradient, models=1)

    def _gradient(self, *args: Any, **kwargs: Any) -> Any:
        self.was_traced = True
        return self.pending(*args, **kwargs)

    def _compile(self, function: Callable[..., Any]) -> Any:
        trace = jax.make_jaxpr(function, return_shape=True)

        def call(*args: Any, **kwargs: Any) -> Any:
            program, types = trace(*args, **kwargs)
            (jaxpr, constants), leaves = compat.opened(program), jax.tree.leaves((args, kwargs))
            self.holds_tracers |= _any_tracer(constants)
            # An outer transformation may use custom derivative rules, which cannot be compared.
            transformed = _any_tracer([*constants, *leaves])
            run = self._runners.pop((jaxpr, transformed), None) or (_runner if transformed else _shared_runner)(jaxpr)
            _remember(self._runners, (jaxpr, transformed), run)
            return jax.tree.structure(types).unflatten(run(list(constants), *leaves))

        return call


def _any_tracer(leaves: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def _runner(jaxpr: Any) -> Callable[..., Any]:
    def gradient(constants: list[Any], *args: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, constants, *args)

    return jax.jit(gradient)


def _shared_runner(jaxpr: Any) -> Callable[..., Any]:
    key = _form(jaxpr)
    runner = _programs.pop(key, None) or _runner(jaxpr)
    _remember(_programs, key, runner)
    return runner


def _form(jaxpr: Any) -> Hashable:
    """Equal for two jaxprs only if they compute the same function of their constants and arguments."""
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    form: list[Any] = [len(jaxpr.constvars), *(var.aval for var in numbers)]

    def atoms(found: list[Any]) -> Hashable:
        return tuple((x.aval, _value_form(x.val)) if isinstance(x, Literal) else numbers[x] for x in found)

    for eqn in jaxpr.eqns:
        params = tuple((name, _value_form(value)) for name, value in compat.evaluated_params(eqn).items())
        form.append((eqn.primitive, atoms(eqn.invars), params, repr(eqn.ctx)))
        numbers |= {var: (len(form), i) for i, var in enumerate(eqn.outvars)}
    return (*form, atoms(jaxpr.outvars))


def _value_form(value: Any) -> Hashable:
    if compat.is_jaxpr(value):
        jaxpr, constants = compat.opened(value)
        return _form(jaxpr), _value_form(tuple(constants))
    if type(value) in (tuple, list):
        return tuple(map(_value_form, value))
    if isinstance(value, float | np.generic) or (not isinstance(value, jax.Array) and hasattr(value, "__array__")):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return Static(value)
