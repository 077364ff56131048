"""The forms of lookup that give `Rows` in `fnopt.grad` without `sparse=`. All others are opt-in.

The set must not grow: a caller's code may do arithmetic on a gradient that is an array today.
"""

from fnopt.sparse.rewrite.graph import Node, Value
from fnopt.sparse.rewrite.rowwise import ANNOTATIONS

_ALWAYS = ANNOTATIONS | {"add", "add_any", "sub", "neg", "convert_element_type", "name", "stop_gradient"}
_CALLS = ("call", "cond", "differentiated_as")


def allows(node: Node, operand: Value) -> bool:
    """Whether a lookup on axis 0 may move past this node to this operand without `sparse=`."""
    if node.name in ("mul", "div"):
        left, right = node.inputs
        other = right if operand is left else left if node.name == "mul" else operand
        return other.shape[:1] in ((), (1,))
    if node.name in ("broadcast_in_dim", "reshape", "squeeze"):
        return operand.shape[:1] == node.outputs[0].shape[:1]
    return node.name in _ALWAYS or node.name in _CALLS
