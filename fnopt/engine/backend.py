"""The operations on rows, and the choice of a backend for each.

An operation is a JAX primitive, because only its lowering rule knows the platform, the number of devices, and whether
the program is being exported. Its derivative and its batched form are those of the XLA backend.
"""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from fnopt import compat
from fnopt.engine import xla
from fnopt.engine.mesh import mesh_of
from fnopt.engine.program import RowGradient, RowProgram, TracedProgram, UnsupportedError

Operation = Literal["read", "reduce", "update", "update_linear"]

XLA_SCOPE = "xla because "
"""Starts the name of a scope round code that takes the XLA backend for a reason known while tracing."""


def read_rows(
    program: RowProgram, tables: Sequence[jax.Array], ids: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    """See `xla.read`."""
    return _apply("read", program, _one_row(tables), (list(tables), ids, weights))[0]


def reduce_rows(program: RowProgram, tables: Sequence[jax.Array], grad: RowGradient) -> list[jax.Array]:
    """See `xla.reduce`."""
    return _apply("reduce", program, _one_row(tables, grad), (list(tables), grad))


def update_rows(
    program: RowProgram, tables: Sequence[jax.Array], grad: RowGradient, should_step: jax.Array | None, linear: bool
) -> list[jax.Array]:
    """See `xla.update`, and `xla.update_linear` for what `linear` promises."""
    operation = "update_linear" if linear else "update"
    return _apply(operation, program, _one_row(tables, grad), (list(tables), grad, should_step))


def xla_because(reason: str) -> contextlib.AbstractContextManager[None]:
    """Leave the reason in the trace, where `fnopt.report` and profilers find it."""
    return jax.named_scope(XLA_SCOPE + reason)


def _one_row(tables: Sequence[jax.Array], grad: RowGradient | None = None) -> list[jax.ShapeDtypeStruct]:
    leading = 1 if grad is None else grad.leading_axes(tables)
    types = [jax.ShapeDtypeStruct((1, *table.shape[leading:]), table.dtype) for table in tables]
    integer = jax.ShapeDtypeStruct((1,), jnp.int32)
    return types if grad is None else [*types, integer, jax.ShapeDtypeStruct((1, *grad.row_shape), grad.dtype), integer]


def _apply(
    operation: Operation, program: RowProgram, row: list[jax.ShapeDtypeStruct], operands: Any
) -> list[jax.Array]:
    if mesh_of(operands) or not jax.sharding.get_abstract_mesh().empty:
        reason = "it lies on a mesh"
    else:
        jaxpr, constants = compat.with_constants_as_arguments(jax.make_jaxpr(program)(*row))
        if not jaxpr.effects:
            leaves, structure = jax.tree.flatten((list(constants), *operands))
            return rows_p.bind(*leaves, operation=operation, jaxpr=jaxpr, structure=structure)
        reason = "its rule has side effects"
    with xla_because(reason):
        return getattr(xla, operation)(program, *operands)


def _run_on(
    backend: ModuleType, *leaves: jax.Array, operation: Operation, jaxpr: Jaxpr, structure: Any
) -> list[jax.Array]:
    constants, *operands = structure.unflatten(leaves)
    return getattr(backend, operation)(TracedProgram(jaxpr, constants), *operands)


def _result_types(*avals: Any, operation: Operation, jaxpr: Jaxpr, structure: Any) -> list[jax.core.ShapedArray]:
    _, tables, ids, *_ = structure.unflatten(avals)
    results: list[Any] = [var.aval for var in jaxpr.outvars]
    written = [] if operation == "reduce" else [table.shape for table in tables]
    shapes = [(ids.shape[0], *results[0].shape[1:])] if operation == "read" else written
    arrays = [jax.core.ShapedArray(shape, row.dtype) for shape, row in zip(shapes, results)]
    return arrays + [jax.core.ShapedArray((), total.dtype) for total in results[len(shapes) :]]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run(*changed: jax.Array) -> list[jax.Array]:
        return _run_on(xla, *(dict(enumerate(primals)) | dict(zip(moving, changed))).values(), **params)

    with xla_because("it is differentiated"):
        results, slopes = jax.jvp(run, [primals[i] for i in moving], [tangents[i] for i in moving])
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in slopes]


def _batch(arguments: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    with xla_because("it is under vmap"):
        results = jax.vmap(functools.partial(_run_on, xla, **params), tuple(axes))(*arguments)
    return results, [0] * len(results)


@functools.cache
def _load_native() -> ModuleType | str:
    """The native backend, or why there is none. It is imported at the first compilation, not with fnopt."""
    try:
        if os.name != "posix":
            raise UnsupportedError("it needs Linux or macOS")
        native = importlib.import_module("fnopt.engine.native")
        native.self_check()
    except Exception as error:
        reason = f"the native backend cannot start ({type(error).__name__}: {error})"
        warnings.warn(
            f"fnopt uses XLA for steps on the CPU, which is several times slower, because {reason}. Check that "
            "llvmlite is installed, or set FNOPT_BACKEND=xla to accept this without a warning.",
            stacklevel=2,
        )
        return reason
    return native


def is_turned_off() -> bool:
    setting = os.environ.get("FNOPT_BACKEND") or "native"
    if setting not in ("native", "xla"):
        raise ValueError(f"FNOPT_BACKEND must be 'native' or 'xla', but is {setting!r}.")
    return setting == "xla"


def _native(platforms: Sequence[str], devices: int | None, exported: bool) -> ModuleType:
    obstacles = {
        "FNOPT_BACKEND=xla is set": is_turned_off(),
        f"it runs on {' or '.join(platforms)}": tuple(platforms) != ("cpu",),
        "it is exported": exported,
        "the step runs on several devices": devices != 1,  # A kernel would be sent all of a sharded table.
    }
    found = next((reason for reason, applies in obstacles.items() if applies), None) or _load_native()
    if isinstance(found, str):
        raise UnsupportedError(found)
    return found


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", None)
    with contextlib.suppress(UnsupportedError):  # It is raised while tracing, before anything is emitted.
        native = _native(module.platforms, devices, module.lowering_parameters.for_export)
        return mlir.lower_fun(functools.partial(_run_on, native))(context, *operands, **params)
    return mlir.lower_fun(functools.partial(_run_on, xla))(context, *operands, **params)


def obstacle(eqn: JaxprEqn, platform: str, devices: int) -> str | None:
    """Why an operation gets the XLA backend when it is compiled for these devices, if it does."""
    types: list[Any] = [var.aval for var in eqn.invars]
    try:
        run = functools.partial(_run_on, _native([platform], devices, exported=False), **eqn.params)
        jax.eval_shape(run, *(jax.ShapeDtypeStruct(x.shape, np.dtype(x.dtype)) for x in types))
    except UnsupportedError as error:
        return str(error)
    return None


rows_p = Primitive("fnopt_rows")
rows_p.multiple_results = True
rows_p.def_impl(functools.partial(_run_on, xla))
rows_p.def_abstract_eval(_result_types)
ad.primitive_jvps[rows_p] = _jvp
batching.primitive_batchers[rows_p] = _batch
mlir.register_lowering(rows_p, _lower)
