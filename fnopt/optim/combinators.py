"""Building one optimizer from others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnopt.optim import nodes
from fnopt.optim.foreign import Foreign, transformation_of
from fnopt.optim.hyper import stage_name
from fnopt.optim.optimizer import Optimizer
from fnopt.params.paths import Pattern, globs
from fnopt.params.static import Static


def node_of(value: Any, owner: str) -> nodes.Node:
    if isinstance(value, Optimizer):
        return value._node
    if transformation := transformation_of(value):
        return Foreign(name="optax", parts=(transformation,), rowwise=False)
    hint = f" Call it, as in {value.__name__}(1e-3)." if callable(value) and hasattr(value, "__name__") else ""
    raise TypeError(f"{owner} needs an fnopt optimizer or an Optax transformation, but got {value!r}.{hint}")


def chain(*stages: Any) -> Optimizer:
    """Apply stages in order: gradient stages, exactly one rule for each leaf, then parameter stages.

    Optax transformations are taken as they are. Adjacent ones merge, into a gradient stage if a rule
    follows and otherwise into the rule.

    >>> import fnopt
    >>> chain(fnopt.clip_by_global_norm(5.0), fnopt.sgd(0.1))
    chain(clip_by_global_norm(max_norm=5.0), sgd(lr=0.1))
    """
    parts: list[nodes.Node] = []
    for stage in stages:
        node = node_of(stage, "chain")
        for part in node.parts if isinstance(node, nodes.Chain) else (node,):
            last = parts[-1] if parts else None
            if isinstance(last, Foreign) and isinstance(part, Foreign) and last.name == part.name:
                parts[-1] = Foreign(
                    name=last.name, parts=last.parts + part.parts, rowwise=last.rowwise and part.rowwise
                )
            else:
                parts.append(part)
    return Optimizer(nodes.Chain(tuple(parts)))


def by_path(routes: Mapping[Any, Any]) -> Optimizer:
    """Give each leaf the optimizer of the first pattern that matches its path.

    A leaf that no pattern matches raises at `init`, and so does a pattern that matches no leaf. A key is a
    glob or a tuple of globs. Two stages with one name are told apart by their patterns, as `adam[*bias]`.
    """
    if not isinstance(routes, Mapping) or not routes:
        raise TypeError(f"by_path needs a dict from pattern to optimizer, but got {routes!r}.")
    return Optimizer(
        nodes.ByPath(tuple((globs(key), node_of(opt, f"by_path[{key!r}]")) for key, opt in routes.items()))
    )


def freeze(opt: Any, pattern: Pattern, rows: Any = None) -> Optimizer:
    """Leave the matching leaves alone: they have no slots, do not decay, and have no share in any norm.

    Args:
        opt: The optimizer for everything else.
        pattern: The paths to freeze.
        rows: A boolean mask, True for each row to freeze, or a slice, which also suits a table that will grow.
            The other rows are trained, so the slots keep their full size.
    """
    if rows is not None and not isinstance(rows, slice):
        rows = np.array(rows)
        if rows.dtype != bool or rows.ndim != 1:
            raise TypeError(
                f"freeze needs `rows` to be a slice, or a boolean vector with one flag for each row, but got "
                f"{rows.dtype}{list(rows.shape)}. From ids, make one with np.isin(np.arange(num_rows), ids)."
            )
    return Optimizer(nodes.Freeze(node_of(opt, "freeze"), globs(pattern), None if rows is None else Static(rows)))


def skip_nonfinite(opt: Any, *, name: str | None = None) -> Optimizer:
    """Skip a step in which a gradient is NaN, infinite, or too large to square in float32.

    A skipped step changes nothing but the counter `skip_nonfinite/skips`. Inside `by_path`, only the leaves
    that it governs are watched and held back.
    """
    guard = nodes.Guard(name=stage_name("skip_nonfinite", name))
    return Optimizer(nodes.Guarded(guard, node_of(opt, "skip_nonfinite")))


def exact(opt: Any, *, warn: bool = True) -> Optimizer:
    """Make stages act on every row at every step, as a dense optimizer does, at the cost of the rows touched.

    What they would have done to the other rows is applied when those are next read. So stored tables lag:
    take gradients with `train_step` or `opt.value_and_grad`, and call `opt.settle` before evaluating,
    exporting or editing. A stage that has no closed form is run densely, with a warning unless `warn` is off.

    >>> import fnopt, jax.numpy as jnp
    >>> opt = exact(fnopt.sgd(1.0, momentum=0.5))
    >>> w = jnp.zeros(2)
    >>> w, state = opt.update(w, fnopt.Rows([0], [1.0], 2), opt.init(w))
    >>> w, state = opt.update(w, fnopt.Rows([1], [1.0], 2), state)
    >>> opt.settle(w, state)[0].tolist()  # Row 0 has coasted on.
    [-1.5, -1.0]
    """
    return Optimizer(nodes.Exact(node_of(opt, "exact"), bool(warn)))


def from_optax(tx: Any, rowwise: bool = False, *, name: str | None = None) -> Optimizer:
    """An Optax transformation as an optimizer. `chain` and `by_path` do this themselves.

    Args:
        tx: The transformation. It sees the parameters' own tree, with None for leaves it does not govern.
        rowwise: Promise that it treats each row on its own, as Optax's element-wise optimizers do. It then
            runs on the touched rows only. Otherwise a table's gradient is made dense, with a warning.
        name: Its key in the state.
    """
    if not (transformation := transformation_of(tx)):
        raise TypeError(f"from_optax needs an Optax transformation such as optax.adam(1e-3), but got {tx!r}.")
    return Optimizer(Foreign(name=stage_name("optax", name), parts=(transformation,), rowwise=bool(rowwise)))
