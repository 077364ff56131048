"""A framework's loop, and not its user, decides whether tables under `exact` may lag."""

import dataclasses

from fnopt.optim import nodes
from fnopt.optim.stage import Stage


def with_lag(node: nodes.Node, lag: bool) -> nodes.Node:
    """The tree with this value of `lag` on every `exact` and `average`."""
    match node:
        case Stage():
            return nodes.Exact(node, lag=True) if lag and node.average_slot else node
        case nodes.Chain(parts):
            return dataclasses.replace(node, parts=tuple(with_lag(part, lag) for part in parts))
        case nodes.ByPath(routes):
            return dataclasses.replace(node, routes=tuple((key, with_lag(inner, lag)) for key, inner in routes))
        case nodes.Exact(inner):
            return dataclasses.replace(node, inner=with_lag(inner, lag), lag=lag)
        case _:
            return dataclasses.replace(node, inner=with_lag(node.inner, lag))
