"""Compiling a gradient that is called without `jit`, and reusing the compiled program.

The loss is traced at every call, as by `jax.grad`, so it never sees a stale captured value. The cache is keyed by the
jaxpr.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from fnopt import jax_internals
from fnopt.jax_internals import Jaxpr, Literal, Var
from fnopt.params.objects import key_of
from fnopt.params.paths import PyTree, PyTreeDef
from fnopt.params.static import Jitted, reveal


class Retraced(Jitted):
    """A `Jitted` that is made for one call. Its program is compiled unless a recent call had the same trace."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax_internals.is_staging() or jax_internals.is_jit_disabled():
            return super().__call__(*args, **kwargs)
        return reveal(self._run(self._reusing, args, kwargs))

    def _reusing(self, *args: Any, **kwargs: Any) -> PyTree:
        program, types = jax.make_jaxpr(self._traceable, return_shape=True)(*args, **kwargs)
        jaxpr, constants = jax_internals.with_constants_as_arguments(program)
        inputs = [*constants, *jax.tree.leaves((args, kwargs))]
        run = _compiled(JaxprKey(jaxpr, any(map(jax_internals.may_be_differentiated, inputs))))
        return jax.tree.structure(types).unflatten(run(*inputs))


class JaxprKey:
    """A jaxpr that equals another only if they compute the same function of their inputs.

    Custom derivative rules are new objects in every trace. So they are compared only `with_rules`, which is for a
    gradient that may itself be differentiated.
    """

    def __init__(self, jaxpr: Jaxpr, with_rules: bool) -> None:
        self.jaxpr, self._with_rules = jaxpr, with_rules
        self._key = self._jaxpr_key(jaxpr)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JaxprKey) and self._key == other._key

    def _jaxpr_key(self, jaxpr: Jaxpr) -> Hashable:
        var_ids: dict[Var, Hashable] = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        key: list[Hashable] = [len(jaxpr.constvars), *(var.aval for var in var_ids)]

        def atoms(operands: Sequence[jax_internals.Atom]) -> Hashable:
            return tuple((x.aval, self._value_key(x.val)) if isinstance(x, Literal) else var_ids[x] for x in operands)

        for eqn in jaxpr.eqns:
            params = eqn.params if self._with_rules else jax_internals.evaluated_params(eqn)
            key.append((eqn.primitive, atoms(eqn.invars), self._value_key(tuple(params.items())), repr(eqn.ctx)))
            var_ids |= {var: (len(key), i) for i, var in enumerate(eqn.outvars)}
        return (*key, atoms(jaxpr.outvars))

    def _value_key(self, value: Any) -> Hashable:
        if jax_internals.is_jaxpr(value):
            jaxpr, constants = jax_internals.opened(value)
            return self._jaxpr_key(jaxpr), self._value_key(tuple(constants))
        if isinstance(value, tuple | list):
            return tuple(map(self._value_key, value))
        if isinstance(value, jax.Array):  # It is immutable, and `self.jaxpr` keeps it alive, so its id is not reused.
            return jax.Array, id(value)
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
        return key_of(value)


class TracedLoss(JaxprKey):
    """A closure `loss(params) -> (loss, aux)`, to be called as `(params, constants)` with the arrays that it captured.

    It equals another only if their gradients have the same trace too, which covers what a custom derivative captured.
    """

    def __init__(self, jaxpr: Jaxpr, structure: PyTreeDef, params: PyTree, constants: Sequence[jax.Array]) -> None:
        self.jaxpr, self._structure, self._with_rules = jaxpr, structure, False
        self._gradient = jax.make_jaxpr(jax.value_and_grad(self.__call__, has_aux=True))(params, constants)
        self._key = structure, self._value_key(self._gradient)

    @classmethod
    def of(cls, loss: Callable[[PyTree], PyTree], params: PyTree) -> tuple["TracedLoss", Sequence[jax.Array]]:
        """The traced loss and its constants."""
        program, types = jax.make_jaxpr(loss, return_shape=True)(params)
        jaxpr, constants = jax_internals.with_constants_as_arguments(program)
        return cls(jaxpr, jax.tree.structure(types), params, constants), constants

    def __call__(self, params: PyTree, constants: Sequence[jax.Array]) -> PyTree:
        return self._structure.unflatten(jax_internals.eval_jaxpr(self.jaxpr, [], *constants, *jax.tree.leaves(params)))


@functools.lru_cache(maxsize=32)
def _compiled(key: JaxprKey) -> Callable[..., list[jax.Array]]:
    def gradient(*inputs: jax.Array) -> list[jax.Array]:
        return jax_internals.eval_jaxpr(key.jaxpr, [], *inputs)

    return jax.jit(gradient)
