"""Building one optimizer from others."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fnopt.optim import hyper, nodes
from fnopt.optim.accumulator import Accumulator
from fnopt.optim.hyper import stage_name
from fnopt.optim.optax_stage import OptaxStage, transformation_of
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.scaling import LossScale
from fnopt.optim.selection import Predicate, Selector, selector
from fnopt.params.paths import Pattern, PyTree, globs
from fnopt.params.static import Static

if TYPE_CHECKING:
    import optax

T = TypeVar("T")
OptimizerLike: TypeAlias = "Optimizer | optax.GradientTransformation | optax.MultiSteps"


def node_of(value: object, owner: str) -> nodes.Node:
    """The tree of an optimizer or Optax transformation that was passed to the function `owner`."""
    if isinstance(value, Optimizer):
        return value._node
    if transformation := transformation_of(value):
        return OptaxStage(name="optax", parts=(transformation,), rowwise=False)
    hint = f" Call it, as in {value.__name__}(...)." if callable(value) and hasattr(value, "__name__") else ""
    raise TypeError(f"{owner} needs an fnopt optimizer or an Optax transformation, but got {value!r}.{hint}")


def chain(*stages: OptimizerLike) -> Optimizer:
    """Apply stages in order: gradient stages, exactly one rule for each leaf, stages on its update, parameter stages.

    Optax transformations are taken as they are, and adjacent ones merge. They are a leaf's rule if it has none of
    fnopt's. After the rule, they and gradient stages act on its update, and under `exact` if the rule does. There a
    transformation is sparse if it treats each row on its own, and under `exact` if it is a scalar factor.

    >>> import fnopt
    >>> chain(fnopt.clip_by_global_norm(5.0), fnopt.sgd(0.1))
    chain(clip_by_global_norm(max_norm=5.0), sgd(lr=0.1))
    """
    parts: list[nodes.Node] = []
    for stage in stages:
        node = node_of(stage, "chain")
        for part in node.parts if isinstance(node, nodes.Chain) else (node,):
            last = parts[-1] if parts else None
            if isinstance(last, OptaxStage) and isinstance(part, OptaxStage) and last.name == part.name:
                parts[-1] = OptaxStage(
                    name=last.name, parts=last.parts + part.parts, rowwise=last.rowwise and part.rowwise
                )
            else:
                parts.append(part)
    return Optimizer(nodes.Chain(tuple(parts)))


def by_path(routes: Mapping[Any, OptimizerLike], labels: PyTree = None) -> Optimizer:
    """Give each leaf the optimizer of the first pattern that matches its path, or that of its label.

    A leaf that no pattern matches raises at `init`, and so does a pattern that gets no leaf. Two stages with one name
    are told apart by their patterns or labels, as `adam[*bias]`, or by a predicate's place, as `adam[#0]`.

    Args:
        routes: A key is a glob, a tuple of globs, or a predicate such as `lambda path, leaf: leaf.ndim < 2`, which
            sees a leaf's shape and dtype.
        labels: As in `optax.partition`: a tree of labels, a prefix of one, or a function from the parameters to
            either. The keys of `routes` are then labels, and need not all be used.
    """
    if not isinstance(routes, Mapping) or not routes:
        raise TypeError(f"by_path needs a dict from pattern to optimizer, but got {routes!r}.")
    inner = {key: node_of(opt, f"by_path[{key!r}]") for key, opt in routes.items()}
    return Optimizer(nodes.ByPath(*_routes(inner, labels)))


def scale_lr(opt: OptimizerLike, factors: Mapping[Any, hyper.Scalar], labels: PyTree = None) -> Optimizer:
    """Multiply the rate of some leaves, as layer-wise decay does. The state is that of `opt`.

    Schedules, `set_lr` and AdamW's decay are multiplied too, and `info` gives the rate before the factor.

    Args:
        opt: The optimizer. Of an Optax rule, the updates are multiplied.
        factors: By pattern, predicate or label, as for `by_path`. A leaf that no pattern matches keeps its rate.
        labels: As for `by_path`.

    >>> import fnopt, jax.numpy as jnp
    >>> opt, w = scale_lr(fnopt.sgd(1.0), {"0": 0.25, "1": 0.5}), [jnp.zeros(())] * 3
    >>> [x.item() for x in opt.update(w, [1.0, 1.0, 1.0], opt.init(w))[0]]
    [-0.25, -0.5, -1.0]
    """
    if not isinstance(factors, Mapping):
        raise TypeError(f"scale_lr needs a dict from pattern to factor, such as {{'*': 0.5}}, but got {factors!r}.")
    checked = {key: hyper.number("scale_lr", f"the factor of {key!r}", x, low=0) for key, x in factors.items()}
    return Optimizer(nodes.ScaleLr(node_of(opt, "scale_lr"), *_routes(checked, labels)))


def _routes(given: Mapping[Any, T], labels: PyTree) -> tuple[tuple[tuple[Selector, T], ...], Static | None]:
    routes = tuple((selector(key) if labels is None else (key,), value) for key, value in given.items())
    return routes, None if labels is None else Static(labels)


def freeze(opt: OptimizerLike, pattern: Pattern | Predicate, rows: ArrayLike | slice | None = None) -> Optimizer:
    """Leave the matching leaves alone: they have no slots, do not decay, and have no share in any norm.

    Args:
        opt: The optimizer for everything else.
        pattern: The paths to freeze, or a predicate as for `by_path`.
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
    return Optimizer(nodes.Freeze(node_of(opt, "freeze"), selector(pattern), None if rows is None else Static(rows)))


def skip_nonfinite(opt: OptimizerLike, *, name: str | None = None) -> Optimizer:
    """Skip a step in which a gradient is NaN or infinite, or which would make a parameter or a slot so.

    A skipped step changes nothing but the counter `skip_nonfinite/skips`. Inside `by_path`, only the leaves
    that it wraps are checked and skipped.
    """
    guard = nodes.Guard(name=stage_name("skip_nonfinite", name))
    return Optimizer(nodes.Guarded(guard, node_of(opt, "skip_nonfinite")))


def loss_scale(
    opt: OptimizerLike,
    initial: float = 2**15,
    growth_interval: int = 2000,
    *,
    min_scale: float = 1.0,
    name: str | None = None,
) -> Optimizer:
    """Dynamic loss scaling (Micikevicius et al., 2018), which keeps float16 gradients from underflowing.

    `train_step` and `opt.value_and_grad` differentiate `scale * loss`, and divide the gradients by `scale` in float32.
    So the stages of `opt` see true gradients. One that is not finite skips the step and halves the scale, which
    `info` reports as `loss_scale/scale`.

    Args:
        opt: The whole optimizer.
        initial: The first scale. A power of two adds no rounding error.
        growth_interval: The scale doubles after this many steps in a row without an overflow.
        min_scale: It falls no lower than this or `initial`. Only an overflow there is a fault for `opt.check`.
        name: Its key in the state.

    >>> import fnopt, jax.numpy as jnp
    >>> opt, w = loss_scale(fnopt.sgd(1.0)), jnp.zeros(1)
    >>> step = fnopt.train_step(lambda w: 2.0**-30 * w.astype(jnp.float16).astype(jnp.float32).sum(), opt)
    >>> step(w, opt.init(w))[0].item() == -(2.0**-30)  # The smallest float16 is 2**-24.
    True
    """
    first, lowest = (
        hyper.positive("loss_scale", key, hyper.number("loss_scale", key, value, low=0, below=2.0**126))
        for key, value in (("initial", initial), ("min_scale", min_scale))
    )
    guard = LossScale(
        name=stage_name("loss_scale", name),
        initial=first,
        growth_interval=hyper.count("loss_scale", "growth_interval", growth_interval),
        min_scale=min(first, lowest),
    )
    return Optimizer(nodes.Guarded(guard, node_of(opt, "loss_scale")))


def accumulate(
    opt: OptimizerLike, every: int, max_ids: Mapping[Any, int] | None = None, *, name: str | None = None
) -> Optimizer:
    """Step `opt` on the mean gradient of `every` calls. In between, the parameters do not change.

    Schedules and `info`'s `step` count steps, not calls. A guard outside it, as in `loss_scale(accumulate(...))`,
    drops a bad call, which then does not count. One inside it skips the step, and so drops all `every` calls.
    `skip_nonfinite` does that from outside too, if the step itself would overflow.

    Args:
        opt: The whole optimizer.
        every: Calls to a step.
        max_ids: `{pattern: n}` names the tables, which keep up to `n` ids a call, repeats and padding included.
            Any other leaf keeps a sum of its own size.
        name: Its key in the state.

    >>> import fnopt, jax.numpy as jnp
    >>> opt, params = accumulate(fnopt.sgd(1.0), 2, max_ids={"w": 1}), {"w": jnp.zeros(3)}
    >>> state = opt.init(params)
    >>> for row in 0, 2:
    ...     params, state = opt.update(params, {"w": fnopt.Rows([row], [1.0], 3)}, state)
    ...     print(params["w"].tolist())
    [0.0, 0.0, 0.0]
    [-0.5, 0.0, -0.5]
    """
    if not isinstance(max_ids, Mapping | None):
        raise TypeError(f"accumulate needs max_ids to be a dict such as {{'embedding': 8192}}, but got {max_ids!r}.")
    limits = ((globs(key), hyper.count("accumulate", f"max_ids[{key!r}]", n)) for key, n in (max_ids or {}).items())
    stage = Accumulator(
        name=stage_name("accumulate", name), every=hyper.count("accumulate", "every", every), max_ids=tuple(limits)
    )
    return Optimizer(nodes.Guarded(stage, node_of(opt, "accumulate")))


def exact(opt: OptimizerLike, *, warn: bool = True, lag: bool = False) -> Optimizer:
    """Make stages act on every row at every step, as a dense optimizer does, at the cost of the rows touched.

    What they would have done to the other rows is applied when those are next read. Take gradients with `train_step`
    or `opt.value_and_grad`, which read only the rows that they need. Any other read brings the whole table up to date.

    Args:
        opt: The stages.
        warn: Warn of a stage that has no closed form, and so is run densely.
        lag: Let tables stay behind, so that a step inside your own `jit` does not cost the whole table. You must then
            read `opt.settled`, and call `opt.settle` before you edit a table.

    >>> import fnopt, jax.numpy as jnp
    >>> opt = exact(fnopt.sgd(1.0, momentum=0.5))
    >>> w = jnp.zeros(2)
    >>> w, state = opt.update(w, fnopt.Rows([0], [1.0], 2), opt.init(w))
    >>> w, state = opt.update(w, fnopt.Rows([1], [1.0], 2), state)
    >>> w.tolist()  # Row 0 has coasted on.
    [-1.5, -1.0]
    """
    return Optimizer(nodes.Exact(node_of(opt, "exact"), bool(warn), bool(lag)))


def from_optax(
    tx: "optax.GradientTransformation | optax.MultiSteps", rowwise: bool = False, *, name: str | None = None
) -> Optimizer:
    """An Optax transformation as an optimizer. `chain` and `by_path` do this themselves.

    Args:
        tx: The transformation. It sees the parameters' own tree, with None for leaves that other stages train.
        rowwise: Promise that it treats each row independently, as Optax's element-wise optimizers do. It then
            runs on the touched rows only. Otherwise a table's gradient is made dense, with a warning.
        name: Its key in the state.
    """
    if not (transformation := transformation_of(tx)):
        raise TypeError(f"from_optax needs an Optax transformation such as optax.adam(1e-3), but got {tx!r}.")
    return Optimizer(OptaxStage(name=stage_name("optax", name), parts=(transformation,), rowwise=bool(rowwise)))
