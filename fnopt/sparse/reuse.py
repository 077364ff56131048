"""Compiling a gradient that is called without `jit`, where the dense one would really be computed.

The loss is traced at every call, as by `jax.grad`, so it never sees an old value. Only compiled programs are kept.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from fnopt import compat
from fnopt.compat import Literal
from fnopt.params import casting
from fnopt.params.objects import Atom
from fnopt.params.paths import is_array
from fnopt.params.static import hide, reveal, trace_with
from fnopt.sparse.derive import Derivative
from fnopt.sparse.numbers import with_numbers_as_inputs

_NEEDS_ANOTHER_TYPE = (TypeError, AttributeError, jax.errors.JAXIndexError)


def call_compiled(function: Callable[..., Any], derivative: Derivative, args: Any, kwargs: Any) -> Any:
    """Call `function(derivative, *args, **kwargs)` under `jit`. It is compiled unless a recent call had its trace."""
    if compat.is_staging():
        return reveal(jax.jit(lambda: hide(function(derivative, *args, **kwargs)))())
    derivative = dataclasses.replace(derivative, loss=with_numbers_as_inputs(derivative.loss))

    def gradient(*args: Any, **kwargs: Any) -> Any:
        return hide(function(derivative, *args, **kwargs))

    program, types, leaves = _trace(gradient, args, kwargs)
    for where, array in casting.wide_integers(args, kwargs).items():
        casting.warn_of_wrapping(where, array)
    jaxpr, constants = compat.with_constants_as_arguments(program)
    inputs = [*constants, *leaves]
    run = _compiled(_Program(jaxpr, any(map(compat.may_be_differentiated, inputs))))
    return reveal(jax.tree.structure(types).unflatten(run(*inputs)))


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Trace the arrays, and pass all else as it is.

    Failing that, the loss may want NumPy's own arrays, as `jax.grad` passes them, or traced numbers, as `jit` does.
    """

    def tracing(is_traced: Callable[[Any], bool], args: Any = args, kwargs: Any = kwargs) -> Any:
        def is_known(leaf: Any) -> bool:
            return not isinstance(leaf, jax.Array) and (not is_traced(leaf) or casting.would_wrap(leaf))

        return trace_with(is_known, function, args, kwargs)

    try:
        return tracing(_has_axes)
    except OverflowError as error:  # JAX refuses `w / (n * n)` if the product needs 64 bits, unless it is a float.
        failure, retries = error, [(_has_axes, *_with_largest_int_as_float((args, kwargs)))]
    except _NEEDS_ANOTHER_TYPE as error:
        failure, retries = error, [(lambda leaf: False,), (lambda leaf: is_array(leaf) or type(leaf) in (int, float),)]
    for retry in retries:
        with contextlib.suppress(OverflowError, *_NEEDS_ANOTHER_TYPE):
            return tracing(*retry)
    raise failure


def _has_axes(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0


def _with_largest_int_as_float(tree: Any) -> Any:
    largest = max((abs(leaf) for leaf in jax.tree.leaves(tree) if type(leaf) is int), default=0)
    is_exact = largest <= 2**53
    return jax.tree.map(lambda x: float(x) if is_exact and type(x) is int and abs(x) == largest else x, tree)


class _Program:
    """A jaxpr that equals another only if they compute the same function of their inputs.

    Custom derivative rules are new objects in every trace, so they count only if it will be differentiated again.
    """

    def __init__(self, jaxpr: Any, with_rules: bool) -> None:
        self.jaxpr, self._with_rules = jaxpr, with_rules
        self._key = self._form(jaxpr)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._key == other._key

    def _form(self, jaxpr: Any) -> Hashable:
        numbers: dict[Any, Hashable] = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        form: list[Any] = [len(jaxpr.constvars), *(var.aval for var in numbers)]

        def atoms(found: list[Any]) -> Hashable:
            return tuple((x.aval, self._value_form(x.val)) if isinstance(x, Literal) else numbers[x] for x in found)

        for eqn in jaxpr.eqns:
            params = eqn.params if self._with_rules else compat.evaluated_params(eqn)
            form.append((eqn.primitive, atoms(eqn.invars), self._value_form(tuple(params.items())), repr(eqn.ctx)))
            numbers |= {var: (len(form), i) for i, var in enumerate(eqn.outvars)}
        return (*form, atoms(jaxpr.outvars))

    def _value_form(self, value: Any) -> Hashable:
        if compat.is_jaxpr(value):
            jaxpr, constants = compat.opened(value)
            return self._form(jaxpr), self._value_form(tuple(constants))
        if type(value) in (tuple, list):
            return tuple(map(self._value_form, value))
        if isinstance(value, jax.Array):  # It is immutable, and `self.jaxpr` keeps any other from its address.
            return jax.Array, id(value)
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
        return Atom(value)


@functools.lru_cache(maxsize=32)
def _compiled(program: _Program) -> Callable[..., Any]:
    def gradient(*inputs: Any) -> list[Any]:
        return compat.eval_jaxpr(program.jaxpr, [], *inputs)

    return jax.jit(gradient)
