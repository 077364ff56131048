"""Which lookups give `Rows` in `fnopt.grad` without `sparse=`.

Callers may do arithmetic on a gradient that has always been an array, so the set must not grow.
"""

from fnopt.sparse.rewrite.graph import Node, Value
from fnopt.sparse.rewrite.rowwise import ANNOTATIONS

_ALWAYS = ANNOTATIONS | {"add", "add_any", "sub", "neg", "convert_element_type", "name", "stop_gradient"}
_CALLS = ("call", "cond", "differentiated_as")


def keeps_rows(node: Node, operand: Value) -> bool:
    """Whether a lookup on axis 0 may have passed from the node to this operand."""
    if node.name in ("mul", "div"):
        left, right = node.inputs
        other = right if operand is left else left if node.name == "mul" else operand
        return other.shape[:1] in ((), (1,))
    if node.name in ("broadcast_in_dim", "reshape", "squeeze"):
        return operand.shape[:1] == node.outputs[0].shape[:1]
    return node.name in _ALWAYS or node.name in _CALLS
