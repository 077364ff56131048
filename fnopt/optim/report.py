"""`report`: which backend each table of a jitted step gets, and what in the step costs a whole table."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import lax

from fnopt import jax_internals
from fnopt.engine.fallback import fallback_p
from fnopt.engine.placement.device import backend_of, rows_p
from fnopt.engine.placement.host import traffic_p
from fnopt.optim.step import STEP_SCOPE
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.params.placement import is_on_host
from fnopt.params.summary import format_bytes
from fnopt.sparse.causes import location

_SMALLEST_TABLE = 2**16  # Entries.
_LOOKUPS = (lax.gather_p, lax.dynamic_slice_p, rows_p)
_ROW_WRITES = (lax.scatter_p, lax.scatter_add_p, lax.dynamic_update_slice_p, rows_p)
_FREE = (
    fallback_p.name,
    traffic_p.name,
    "fnopt_retype",
    "reshape",
    "squeeze",
    "optimization_barrier",
    "sharding_constraint",
    "device_put",
    *jax_internals.SAME_VALUE,
)


class Backend(NamedTuple):
    """What steps a parameter: "native" code on a CPU, "cuda", or "xla" for some `reason`."""

    name: str
    reason: str = ""


class Cost(NamedTuple):
    """Something that costs all of the table at `path` in every step."""

    path: str
    cause: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report` returns. It prints as a few lines.

    Attributes:
        backends: For each parameter that an fnopt optimizer steps, its `name` and the `reason`.
        table_sized: The `path` and the `cause` of all that costs a whole table. Empty if the step is sparse.
        temporary_bytes: The memory that the compiled step needs on a device, beside its arguments and results.
        memories: Where each of those parameters, and each offloaded one, lives: "device" or "host".
        bytes_from_host: The most that a step reads from host memory, which it does if all its ids differ.
        bytes_to_host: The most that it writes there.
    """

    backends: Mapping[str, Backend]
    table_sized: tuple[Cost, ...]
    temporary_bytes: int
    memories: Mapping[str, str]
    bytes_from_host: int
    bytes_to_host: int

    def __repr__(self) -> str:
        groups: dict[Backend, list[str]] = {}
        for path, found in self.backends.items():
            groups.setdefault(found, []).append(path)
        lines = [
            f"{name}{reason and f' ({reason})'}: {paths.listing(group)}" for (name, reason), group in groups.items()
        ]
        if on_host := [path for path, memory in self.memories.items() if memory == "host"]:
            lines.append(
                f"In host memory: {paths.listing(on_host)}. A step reads at most {format_bytes(self.bytes_from_host)} "
                f"from there, and writes at most {format_bytes(self.bytes_to_host)}."
            )
        lines += [f"All of {path!r} {cause}." for path, cause in self.table_sized] or ["Nothing is table-sized."]
        return "\n".join([*lines, f"Temporaries take {self.temporary_bytes / 1e6:,.1f} MB."])


def report(step: Any, /, *args: PyTree, **kwargs: PyTree) -> Report:
    """Compile a jitted step, and say which backend each table gets and what is as large as a table.

    That finds a table that went through `jax.grad` or `to_optax`, or that is copied because the step does not donate
    it. A table is an argument with at least 65,536 entries that the step looks rows up in. Nothing is run or donated.

    Args:
        step: A function from `train_step` or `jax.jit`.
        *args: Its arguments, the parameters first. They may hold `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments.

    >>> import fnopt, jax.numpy as jnp
    >>> opt, params = fnopt.adam(0.1), {"table": jnp.zeros((10_000, 8))}
    >>> step = fnopt.train_step(lambda p, ids: p["table"][ids].sum(), opt, donate=False)
    >>> report(step, params, opt.init(params), jnp.arange(5)).table_sized
    (Cost(path='table', cause='is copied, because the step does not donate it'),)
    """
    if not hasattr(step, "trace"):
        raise TypeError(
            f"report needs a step from train_step or jax.jit, but got {step!r}. Wrap it as you would for training, as "
            "in `jax.jit(step, donate_argnums=(0, 1))`."
        )
    program = getattr(step, "_program", None)  # What a call runs, which unlike `trace` leaves tables behind.
    traced = program.traced(*args[:2], args[2:], kwargs, settles=False) if program else step.trace(*args, **kwargs)
    compiled = traced.lower().compile()
    devices = {device for sharding in jax.tree.leaves(compiled.output_shardings) for device in sharding.device_set}
    equations = list(_walk(jaxpr := jax_internals.pruned(traced.jaxpr)))
    backends = _backends(equations, _platform(next(iter(devices))), len(devices))
    on_host = [path for path, leaf in paths.arrays(args[0]).items() if is_on_host(leaf)] if args else []
    return Report(
        backends,
        tuple(_costs(traced, equations, backends)),
        compiled.memory_analysis().temp_size_in_bytes,
        dict.fromkeys(backends, "device") | dict.fromkeys(on_host, "host"),
        _traffic(jaxpr, "fetched"),
        _traffic(jaxpr, "stored"),
    )


class _Equation(NamedTuple):
    """An equation without an inner jaxpr, with the named scopes around it and the calls that lead to it."""

    eqn: jax_internals.JaxprEqn
    scopes: tuple[str, ...]
    calls: tuple[jax_internals.JaxprEqn, ...]


def _walk(
    program: Any, scopes: tuple[str, ...] = (), calls: tuple[jax_internals.JaxprEqn, ...] = ()
) -> Iterator[_Equation]:
    for eqn in jax_internals.opened(program)[0].eqns:
        inside = (*scopes, *(entry.name for entry in eqn.source_info.name_stack.stack))
        callees = [] if eqn.primitive in _ROW_WRITES else list(jax_internals.jaxprs_in_params(eqn.params))
        for callee in callees:
            yield from _walk(callee, inside, (eqn, *calls))
        if not callees:
            yield _Equation(eqn, inside, calls)


def _traffic(program: Any, direction: str) -> int:
    """The bytes that a jaxpr moves over the bus, in its costliest branches."""
    total = 0
    for eqn in jax_internals.opened(program)[0].eqns:
        inner = [_traffic(callee, direction) for callee in jax_internals.jaxprs_in_params(eqn.params)]
        total += eqn.params[direction] if eqn.primitive is traffic_p else 0
        total += max(inner) * eqn.params.get("length", 1) if inner else 0
    return total


def _platform(device: Any) -> str:
    """The name by which a lowering knows a device's platform."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version else "cuda"


def _backends(equations: list[_Equation], platform: str, devices: int) -> dict[str, Backend]:
    found: dict[str, Backend] = {}
    for eqn, *_ in equations:
        if eqn.primitive is fallback_p:
            found = dict.fromkeys(eqn.params["paths"], Backend("xla", eqn.params["reason"])) | found
        elif eqn.primitive is rows_p and (stepped := eqn.params["call"].paths):
            found = dict.fromkeys(stepped, Backend(*backend_of(eqn, platform, devices))) | found
    return dict(sorted(found.items()))


def _shapes(variables: Iterable[Any]) -> Iterator[tuple[int, ...]]:
    return (getattr(var.aval, "shape", ()) for var in variables)


def _costs(traced: jax.stages.Traced, equations: list[_Equation], backends: Mapping[str, Backend]) -> Iterator[Cost]:
    """All that costs a whole table. A table is recognized by its size, which a reshape or a cast keeps."""
    (first, *others), named = traced.args_info
    arguments = paths.flatten(first)[0] | paths.flatten({"args": [None, *others], "kwargs": named})[0]
    read = {math.prod(shape) for eqn, *_ in equations if eqn.primitive in _LOOKUPS for shape in _shapes(eqn.invars)}
    returned = {result.shape for result in jax.tree.leaves(traced.out_info)}
    tables: dict[int, list[str]] = {}
    for path, argument in arguments.items():
        if (size := math.prod(argument.shape)) >= _SMALLEST_TABLE and size in read and argument.shape in returned:
            tables.setdefault(size, []).append(path)

    for size, same_size in tables.items():
        if kept := [path for path in same_size if not arguments[path].donated]:
            yield Cost(kept[0], "is copied, because the step does not donate it")
        stepped = next((path for path in same_size if backends.get(path, ("xla",))[0] == "xla"), same_size[0])
        causes: dict[tuple[str, str], str] = {}
        for eqn, scopes, calls in equations:
            is_free = eqn.primitive in _ROW_WRITES or eqn.primitive.name in _FREE
            if not is_free and size in map(math.prod, _shapes(eqn.outvars)):
                verb = "gets a gradient" if "transpose" in scopes else "is computed"
                if (key := (stepped, "is stepped") if STEP_SCOPE in scopes else (same_size[0], verb)) not in causes:
                    causes[key] = next(filter(None, map(location, (eqn, *calls))), "")
        yield from (Cost(path, verb + where) for (path, verb), where in causes.items())
