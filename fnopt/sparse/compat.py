"""Everything that the interpreter needs from a jaxpr and that differs between versions of JAX."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, primitives

# JAX does not export these primitives, so they are matched by name.
SAME_VALUE = frozenset({"reshard", "mesh_cast", "layout_constraint", "pvary", "stop_gradient"})
DEVICE_SUMS = frozenset({"psum_invariant", "psum"})

_CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that an equation simply calls, or None."""
    if eqn.primitive not in _CALLS:
        return None
    return eqn.params.get(_CALLS[eqn.primitive]) or eqn.params.get("jaxpr")


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, as the open jaxpr and its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many the carry."""
    if "num_carry" in eqn.params:  # JAX 0.10
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def bind(eqn: JaxprEqn, *operands: Any, **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other operands, with `changes` to its parameters."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(results) if eqn.primitive.multiple_results else [results]
