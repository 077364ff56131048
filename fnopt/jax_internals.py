"""Everything that differs between versions of JAX, or that JAX does not promise to keep.

No other module imports `jax.extend`, `jax.interpreters` or `jax.experimental`, uses more of `jax.core` than `Tracer`,
or asks for JAX's version. A test checks that.
"""

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.core
import jax.custom_derivatives
import jax.extend.random
import numpy as np
from jax._src import config, dtypes
from jax._src import core as jax_core
from jax._src.interpreters import pxla
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core, source_info_util
from jax.extend.core import primitives
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.typing import ArrayLike

Jaxpr = core.Jaxpr
ClosedJaxpr = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]
AnyJaxpr = Jaxpr | ClosedJaxpr
"""A jaxpr with or without the values of its constants. Newer versions of JAX have one class for both."""
JaxprEqn = core.JaxprEqn
Literal = core.Literal
Var = core.Var
Atom = Var | Literal
Primitive = core.Primitive
ShapedArray = jax.core.ShapedArray
LoweringRuleContext = mlir.LoweringRuleContext
Zero = ad.Zero
_Rule = Callable[..., Any]

define_prng_impl = jax.extend.random.define_prng_impl
eval_context = jax.core.eval_context
eval_jaxpr = jax.core.eval_jaxpr
jaxprs_in_params = core.jaxprs_in_params
lower_fun = mlir.lower_fun
zero_from_primal = jax.custom_derivatives.zero_from_primal

# JAX does not export these primitives, so they are matched by name.
SAME_VALUE = frozenset({"reshard", "mesh_cast", "layout_constraint", "pvary", "stop_gradient"})

CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)

_CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}
_ended_traces: weakref.WeakSet[Any] = weakref.WeakSet()


def array_type(var: Atom) -> ShapedArray:
    """The type of a jaxpr's variable or literal that holds an array."""
    return cast(ShapedArray, var.aval)


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that an equation simply calls, or None."""
    if eqn.primitive not in _CALLS:
        return _checkpoint_params(eqn).get("jaxpr")
    return eqn.params.get(_CALLS[eqn.primitive]) or eqn.params.get("jaxpr")


def is_from_jax(eqn: JaxprEqn) -> bool:
    """Whether a call is to one of JAX's own functions, whose cached trace has no line of the present caller."""
    return f"{os.sep}jax{os.sep}_src{os.sep}" in opened(callee(eqn))[0].debug_info.func_src_info


def opened(program: AnyJaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr, closed or not, as the open jaxpr and its constants."""
    return cast(Jaxpr, getattr(program, "jaxpr", program)), getattr(program, "consts", ())


def with_constants_as_arguments(program: AnyJaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr that takes the constants of a closed one as its first arguments, and those constants."""
    jaxpr, constants = opened(program)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]), constants


def sliced(jaxpr: Jaxpr, arguments: Sequence[Var], eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> ClosedJaxpr:
    """A jaxpr with other arguments and results, made of those of `eqns` that it needs."""
    effects = set().union(*(eqn.effects for eqn in eqns))
    changes = {"constvars": [], "invars": list(arguments), "outvars": list(results), "eqns": list(eqns)}
    return pruned(jaxpr.replace(**changes, effects=effects, debug_info=jaxpr.debug_info.with_unknown_names()))


def inlined(program: AnyJaxpr) -> AnyJaxpr:
    """A closed jaxpr without its calls to `jit`."""

    def run(program: AnyJaxpr, *arguments: Any) -> list[Any]:
        jaxpr, constants = opened(program)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]))

        def read(atoms: Sequence[Atom]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            is_call = eqn.primitive is primitives.jit_p
            with context_of(eqn):
                env.update(
                    zip(eqn.outvars, run(callee(eqn), *read(eqn.invars)) if is_call else bind(eqn, *read(eqn.invars)))
                )
        return read(jaxpr.outvars)

    return jax.make_jaxpr(functools.partial(run, program))(
        *(type_of(array_type(var)) for var in opened(program)[0].invars)
    )


@contextlib.contextmanager
def known_primitives() -> Iterator[None]:
    """Trace loops, checkpoints and custom derivatives as the primitives that fnopt knows, whatever JAX's flags say."""
    with contextlib.ExitStack() as stack:
        for name in ("scan3", "remat3", "custom_jvp3", "custom_vjp3"):
            if hasattr(config, name):
                stack.enter_context(getattr(config, name)(False))
        yield


def trace(function: Callable[[Any], Any], arrays: Any, hoists: bool) -> tuple[AnyJaxpr, Any]:
    """A function's jaxpr, and the types of its results.

    With `hoists`, what does not depend on `arrays` is computed outside the jaxpr. It thus outlives the trace, as a
    value must that a custom derivative closes over.
    """
    outer = _current_trace()

    def run(arrays: Any) -> Any:
        inner = _current_trace()
        with core.set_current_trace(_Hoisting(inner, outer)) if hoists else contextlib.nullcontext():
            results = function(arrays)
        _ended_traces.add(inner)
        return results

    return jax.make_jaxpr(run, return_shape=True)(arrays)


def leaks(function: Callable[[], Any]) -> bool:
    """Whether a jitted function uses a value after the `trace` that made it has ended."""
    try:
        constants = opened(jax.make_jaxpr(function)())[1]
    except jax.errors.UnexpectedTracerError:
        return True
    traces = (getattr(constant, "_trace", None) for constant in constants)
    return any(found in _ended_traces for found in traces)


def _current_trace() -> Any:
    with core.take_current_trace() as current:
        return current


class _Hoisting(jax.core.Trace):
    """Hands a primitive to the `inner` trace if it has an effect or an operand from there, and else to the `outer`."""

    def __init__(self, inner: Any, outer: Any) -> None:
        super().__init__()
        self._inner, self._outer, self.requires_low = inner, outer, inner.requires_low
        for name in dir(inner):
            if name.startswith(("process_", "stage_")) and name != "process_primitive":
                setattr(self, name, getattr(inner, name))

    def process_primitive(self, primitive: Primitive, operands: Sequence[Any], params: Any, /) -> Any:  # pyright: ignore
        stays = any(getattr(operand, "_trace", None) is self._inner for operand in operands)
        stays = stays or primitive.abstract_eval(*map(jax.typeof, operands), **params)[1]
        with core.set_current_trace(target := self._inner if stays else self._outer):
            return target.process_primitive(primitive, operands, params)


def checkpoint_options(eqn: JaxprEqn) -> dict[str, Any] | None:
    """The arguments of the `jax.checkpoint` that made an equation, if one did."""
    if params := (eqn.params if eqn.primitive is primitives.remat_p else _checkpoint_params(eqn)):
        return {"prevent_cse": bool(np.any(params.get("prevent_cse", True))), "policy": params["policy"]}
    return None


def _checkpoint_params(eqn: JaxprEqn) -> dict[str, Any]:
    """JAX 0.10 reads the flag `jax_remat3` when a function is decorated, which `known_primitives` cannot undo."""
    found: Any = eqn.params.get("_prim")
    return found.params if type(found).__name__ == "RematTraced" else {}


def call(program: AnyJaxpr, *arguments: jax.Array) -> list[jax.Array]:
    """Evaluate a closed jaxpr."""
    jaxpr, constants = opened(program)
    return eval_jaxpr(jaxpr, constants, *arguments)


def pruned(program: AnyJaxpr) -> ClosedJaxpr:
    """A closed jaxpr without the equations, at any depth, that neither its results nor its effects need."""
    jaxpr, constants = opened(program)
    return ClosedJaxpr(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], constants)


def used_arguments(program: AnyJaxpr) -> list[bool]:
    """For each argument of a jaxpr, whether its results or its effects depend on it."""
    jaxpr = opened(program)[0]
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def is_counter_based(key_type: ShapedArray) -> bool:
    """Whether `random_bits_at` agrees with `jax.random.bits` for keys of this type."""
    return str(key_type.dtype) == "key<fry>" and is_threefry_partitionable()


def is_threefry_partitionable() -> bool:
    """Whether each shard of a random array can be drawn without the others."""
    return jax.threefry_partitionable.value


def key_impl_name(keys: jax.Array) -> str:
    """The name of the keys' PRNG implementation. For one that JAX did not define, only the `repr` has it."""
    return repr(jax.random.key_impl(keys)).removeprefix("PRNGSpec(").strip("')")


def with_errors_from(refuse: Callable[..., Any], keys: Any) -> Any:
    """Make concrete keys call `refuse` for the methods of an array that they lack, where JAX says only "abstract"."""
    if type(keys).__name__ == "PRNGKeyArray" and not hasattr(keys, "refuses"):
        keys.__class__ = _refusing(type(keys), refuse)
    return keys


@functools.cache
def _refusing(keys: type, refuse: Callable[..., Any]) -> type:
    methods = dict.fromkeys(("astype", "clip", "conj", "conjugate", "max", "mean", "min", "std", "sum", "var"), refuse)
    # `jit` has a fast path for classes of this name.
    subclass = type(
        keys.__name__, (keys,), methods | {"real": property(refuse), "imag": property(refuse), "refuses": True}
    )
    _handle_like(subclass, keys)
    return subclass


def _handle_like(subclass: type, base: type) -> None:
    jax_core.pytype_aval_mappings[subclass] = jax_core.pytype_aval_mappings[base]
    pxla.shard_arg_handlers[subclass] = pxla.shard_arg_handlers[base]
    _register_canonical(subclass, lambda value: value)


def _register_canonical(kind: type, handler: Callable[[Any], Any]) -> None:
    if hasattr(dtypes, "register_canonicalize_value_handler"):
        dtypes.register_canonicalize_value_handler(kind, handler)
    else:
        dtypes.canonicalize_value_handlers[kind] = handler  # pyright: ignore[reportAttributeAccessIssue]


def register_stand_in(kind: type, read: Callable[[Any], jax.Array], typed_like: Callable[[Any], jax.Array]) -> None:
    """Make JAX take an object of this class for the array that `read` gives, as it does with its own random keys."""
    jax_core.pytype_aval_mappings[kind] = lambda value: jax.typeof(typed_like(value))
    _register_canonical(kind, read)
    pxla.shard_arg_handlers[kind] = lambda values, *how: pxla.shard_args(*how, list(map(read, values)))


class HostShape(jax.ShapeDtypeStruct):
    """The shape of an array in host memory. JAX's own class has that in its type only with a `NamedSharding`."""


jax_core.pytype_aval_mappings[HostShape] = lambda shape: ShapedArray(
    shape.shape, jax.dtypes.canonicalize_dtype(shape.dtype), memory_space=jax.memory.Space.Host
)


def is_tracing() -> bool:
    """Whether any transformation is active, be it `jit`, `vmap` or `grad`."""
    return not jax_core.trace_state_clean()


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Run operations at once, whatever transformation or mesh is active."""
    axes = jax_core.trace_ctx.axis_env
    jax_core.trace_ctx.set_axis_env(jax_core.top_axis_env)  # `shard_map` and `vmap` name axes.
    try:
        with jax_core.eval_context(), jax.set_mesh(None):
            yield
    finally:
        jax_core.trace_ctx.set_axis_env(axes)


def random_bits_at(key: jax.Array, places: jax.Array) -> jax.Array:
    """`jax.random.bits(key, shape, uint32).ravel()[places]` for any shape, without making the other entries."""
    operands = jax.numpy.broadcast_arrays(*jax.random.key_data(key), np.uint32(0), places)
    first, second = primitives.threefry2x32_p.bind(*operands)
    return first ^ second


def type_of(aval: ShapedArray) -> jax.ShapeDtypeStruct:
    """An argument with which to trace for exactly this type."""
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    options = {"sharding": sharding, "weak_type": aval.weak_type, "manual_axis_type": aval.manual_axis_type}
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, **options)


def varying_axes(value: jax.Array | jax.ShapeDtypeStruct | ShapedArray) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which a value differs between devices."""
    manual = (value if isinstance(value, jax.ShapeDtypeStruct | ShapedArray) else jax.typeof(value)).manual_axis_type
    return manual.varying if manual else frozenset()


def varying_beyond(value: jax.Array, other: jax.Array) -> tuple[str, ...]:
    """The axes along which `value` differs between devices and `other` does not, in a fixed order."""
    return tuple(sorted(varying_axes(value) - varying_axes(other), key=str))


def is_exporting(context: LoweringRuleContext) -> bool:
    """Whether the code being lowered is for `jax.export`."""
    return context.module_context.lowering_parameters.for_export


def platforms(context: LoweringRuleContext) -> Sequence[str]:
    """The platforms that the code is being lowered for."""
    return context.module_context.platforms


def not_inlined(results: Any) -> Any:
    """Stop XLA from inlining the jitted call that made these results."""
    return set_xla_metadata(results, inlineable="false")


def widens_bfloat16() -> bool:
    """Whether XLA converts all of a bfloat16 array in order to write a row of it."""
    return jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"


def devices_sharing(context: LoweringRuleContext) -> int | None:
    """Among how many devices the code being lowered will be partitioned. Inside a whole `shard_map` that is one."""
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return math.prod(size for name, size in axis_context.mesh.shape.items() if name not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", None)


def launch_ptx(
    ptx: str, name: str, blocks: int, threads: int, operands: Sequence[Any], results: Sequence[Any], in_place: int
) -> list[jax.Array]:
    """Run a kernel whose parameters are the operands and then the results, the last `in_place` of which share memory.

    The target is XLA's own, so XLA loads the code, reports the driver's errors, and puts the launch in its CUDA graphs.
    """
    aliases = {len(operands) - i: len(results) - i for i in range(in_place, 0, -1)}
    grid = {"grid_x": blocks, "grid_y": 1, "grid_z": 1, "block_x": threads, "block_y": 1, "block_z": 1}
    sizes = {key: np.int32(size) for key, size in (grid | {"shared_mem_bytes": 0}).items()}
    launch = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", results, input_output_aliases=aliases)
    return list(launch(*operands, name=name, kernel_type="ptx", kernel_data=ptx, **sizes))


def is_jaxpr(value: object) -> bool:
    return hasattr(value, "eqns")


def evaluated_params(eqn: JaxprEqn) -> dict[str, Any]:
    """An equation's parameters, less the functions that only differentiation calls."""
    if eqn.primitive in CUSTOM_DERIVATIVES:
        return {"call_jaxpr": callee(eqn)}
    return {**eqn.params, "policy": None} if eqn.primitive is primitives.remat_p else eqn.params


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, rather than run."""
    return isinstance(jax.device_put(np.float32(0)), jax.core.Tracer)


def is_jit_disabled() -> bool:
    return config.disable_jit.value


def may_be_differentiated(value: Any) -> bool:
    """Whether a value is traced by anything but `vmap`."""
    while type(value).__name__ == "BatchTracer":
        value = value.val
    return isinstance(value, jax.core.Tracer)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many the carry."""
    if "num_carry" in eqn.params:  # JAX 0.10
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def bind(eqn: JaxprEqn, *operands: ArrayLike, **changes: object) -> list[jax.Array]:
    """Apply an equation's primitive to other operands, with `changes` to its parameters."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(results) if eqn.primitive.multiple_results else [results]


def has_lanes(eqn: JaxprEqn) -> bool:
    """Whether it is a `while` whose test has a result for each lane of a `vmap`."""
    return eqn.primitive is primitives.while_p and bool(eqn.params["cond_jaxpr"].out_avals[0].shape)


def while_loop(eqn: JaxprEqn, test: Callable[[Any], jax.Array], body: Callable[[Any], Any], start: Any) -> Any:
    """A loop like that of `eqn`. A lane that is done goes on, but keeps its carry."""

    def turn(old: Any) -> Any:
        def kept(new: jax.Array, old: jax.Array) -> jax.Array:
            return jax.lax.select(jax.lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)), new, old)

        goes_on = test(old)
        return jax.tree.map(kept, body(old), old)

    def run_pruned(function: Callable[[Any], Any], carry: Any) -> Any:  # JAX 0.10 prunes nothing inside a `while`.
        program, types = trace(function, carry, hoists=False)
        return jax.tree.structure(types).unflatten(eval_jaxpr(*opened(pruned(program)), *jax.tree.leaves(carry)))

    functions = (lambda carry: test(carry).any(), turn) if has_lanes(eqn) else (test, body)
    pruned_test, pruned_body = (functools.partial(run_pruned, function) for function in functions)
    return jax.lax.while_loop(pruned_test, pruned_body, start)


@contextlib.contextmanager
def context_of(eqn: JaxprEqn, source: JaxprEqn | None = None) -> Iterator[None]:
    """Give new operations the name scope and mesh of `eqn`, and its source line or that of `source`."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context((source or eqn).source_info.traceback, name_stack=stack), eqn.ctx.manager:
        yield


def with_weak_type(array: jax.Array, weak_type: bool) -> jax.Array:
    """The same array, weakly typed or not."""
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=weak_type, sharding=None)


def define_primitive(
    name: str, *, impl: _Rule, abstract_eval: _Rule, jvp: _Rule, batch: _Rule, lower: _Rule
) -> Primitive:
    """A primitive with several results, and its rules for JAX's transformations."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(impl)
    primitive.def_abstract_eval(abstract_eval)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, lower)
    return primitive


def define_placeholder(name: str, abstract_eval: _Rule) -> Primitive:
    """A primitive that can only be traced, for an interpreter to replace."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(abstract_eval)
    return primitive


def propagation_barrier(array: jax.Array) -> jax.Array:
    """The same array, but the partitioner carries no sharding across. JAX does not offer this operation of Shardy's."""
    return _barrier_p.bind(array)


def _lower_barrier(context: LoweringRuleContext, array: Any) -> list[Any]:
    is_partitioned = config.use_shardy_partitioner.value and devices_sharing(context) != 1
    if not is_partitioned or is_exporting(context):
        return [array]
    return [sdy.PropagationBarrierOp(array, mlir.i32_attr(int(sdy.PropagationDirection.NONE))).result]


def define_identity(name: str, lower: _Rule = lambda context, array, **params: [array]) -> Primitive:
    """A primitive that returns its operand, under every transformation. Its parameters stay in the jaxpr."""
    primitive = Primitive(name)
    primitive.def_impl(lambda array, **params: array)
    primitive.def_abstract_eval(lambda array, **params: array)
    ad.deflinear2(primitive, lambda cotangent, _, **params: [primitive.bind(cotangent, **params)])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lower)
    return primitive


_barrier_p = define_identity("fnopt_propagation_barrier", _lower_barrier)


def in_memory_space(array: jax.Array, on_host: bool, platform: str) -> jax.Array:
    """The same buffer, typed as host memory or as the device's. `device_put` would copy it, except on a CPU."""
    space = jax.memory.Space.Host if on_host else jax.memory.Space.Device
    return _retype_p.bind(array, space=space, platform=platform)


def _lower_retype(context: LoweringRuleContext, array: Any, space: object, platform: str) -> list[Any]:
    if tuple(platforms(context)) != (platform,) or is_exporting(context):
        raise ValueError(
            f"A table in host memory takes fnopt's kernels for this machine's {platform}, but the program is being "
            f"exported, or compiled for {' or '.join(platforms(context))}. Give it tables that are not offloaded."
        )
    return [array]


def _refuse_tangent(*_: object, **params: object) -> None:
    raise ValueError(
        "JAX's own derivative of a table in host memory would be all of the table. Take Rows from fnopt.grad, or "
        "differentiate only the other arrays."
    )


_retype_p = define_identity("fnopt_retype", _lower_retype)
ad.primitive_jvps[_retype_p] = _refuse_tangent
_retype_p.def_abstract_eval(lambda array, space, platform: array.update(memory_space=space))
_retype_p.def_impl(lambda array, space, platform: jax.device_put(array, space))
