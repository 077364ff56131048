"""Static analysis of index arrays: along which axes they vary, and whether they are constant.

JAX broadcasts all the indices of a gather to one shape. This recovers, say, that in `w[ids[:, None], jnp.arange(4)]`
only the first index is data.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from fnopt.sparse.rewrite.graph import Node, Value
from fnopt.sparse.rewrite.rowwise import ELEMENTWISE, ROW_WISE

_DEPTH = 10  # Enough for what JAX's indexing does to an index.
_MAX_RANGE = 2**12
_TYPES = (np.int32, np.int64, np.bool_)
_FOLLOWED = ELEMENTWISE | {"broadcast_in_dim", "concatenate", "iota", "reshape", "slice", "squeeze", "transpose"}
_ON_HOST: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "lt": np.less,
    "mul": np.multiply,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which, cases),
}


class Variation(NamedTuple):
    """The axes along which entries may differ, and whether they are made of literals and `arange` alone.

    If the entries are known, `values` has them, with length 1 on the other axes.
    """

    axes: frozenset[int]
    is_constant: bool
    values: np.ndarray | None = None


def variation_of(value: Value, column: int | None = None) -> Variation:
    """The variation of a value, or of one `column` along its last axis."""
    last = len(value.shape) - 1
    while column is not None and (node := value.node) and node.name == "concatenate":
        if node.params["dimension"] != last:
            break
        for part in node.inputs:
            value = part
            if column < part.shape[-1]:
                break
            column -= part.shape[-1]
    axes, is_constant, values = _variation(value, _DEPTH, {})
    if column is not None and values is not None:
        values = values[..., min(column, values.shape[-1] - 1)]
    return Variation(axes if column is None else axes - {last}, is_constant, values)


def _variation(value: Value, depth: int, cache: dict[Value, Variation]) -> Variation:
    node, varying = value.node, frozenset(axis for axis, length in enumerate(value.shape) if length != 1)
    if value in cache:
        return cache[value]
    if _is_number(value):
        return Variation(varying, True, np.asarray(value.constant))
    if node is None or not depth or node.name not in _FOLLOWED or node.name in ("concatenate", "slice"):
        return Variation(varying, False)
    if node.name == "iota":
        axis = node.params["dimension"]
        shape = [length if i == axis else 1 for i, length in enumerate(value.shape)]
        is_known = shape[axis] <= _MAX_RANGE and value.aval.dtype in _TYPES
        return Variation(varying & {axis}, True, np.arange(shape[axis]).reshape(shape) if is_known else None)
    operands = [_variation(operand, depth - 1, cache) for operand in node.inputs]
    if node.name in ROW_WISE:
        along = {axis: ROW_WISE[node.name](node, axis) or () for axis in varying}
        varying = frozenset(axis for axis in varying if any(i in x.axes for i, x in zip(along[axis], operands)))
    is_constant = all(operand.is_constant for operand in operands)
    cache[value] = Variation(varying, is_constant, _computed(value, node, operands))
    return cache[value]


def _is_number(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.Array) and value.size == 1


def _computed(value: Value, node: Node, operands: list[Variation]) -> np.ndarray | None:
    arrays = [operand.values for operand in operands if operand.values is not None]
    if len(arrays) < len(operands) or value.aval.dtype not in _TYPES:
        return None
    if node.name == "broadcast_in_dim":
        lengths = dict(zip(node.params["broadcast_dimensions"], arrays[0].shape))
        shape = [lengths.get(axis, 1) for axis in range(len(value.shape))]
        return arrays[0].reshape(shape) if list(lengths) == sorted(lengths) else None
    return np.asarray(_ON_HOST[node.name](*arrays), value.aval.dtype) if node.name in _ON_HOST else None


def expression_key(value: Value) -> Hashable:
    """Equal for two values only if they are computed alike, as the indices of `a[ids]` and `b[ids]` are."""

    @functools.cache
    def of(value: Value, depth: int) -> Hashable:
        node = value.node
        if _is_number(value):
            return value.aval, np.asarray(value.constant).item()
        if node and node.name == "call" and depth:
            return of(node.bodies[0].outputs[value.position], depth)
        if node is None or not depth or node.name not in _FOLLOWED:
            return value
        return node.name, repr(node.params), value.aval, *(of(operand, depth - 1) for operand in node.inputs)

    return of(value, _DEPTH)
