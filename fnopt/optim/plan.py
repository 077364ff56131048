"""Working out which stages each leaf meets, and refusing what cannot work."""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.engine.placement import host
from fnopt.optim import followers, nodes, selection
from fnopt.optim.accumulator import Accumulator
from fnopt.optim.hyper import Scalar, is_known
from fnopt.optim.log import joined_key
from fnopt.optim.optax_stage import OptaxStage
from fnopt.optim.roles import LeafStage, check_order, check_sign, following, with_roles
from fnopt.optim.scaling import LossScale
from fnopt.optim.stage import AverageSlot, Idle, Scope, Stage
from fnopt.params import paths
from fnopt.params.packed import is_packed, packed_paths
from fnopt.params.paths import Arrays, PyTree, PyTreeDef
from fnopt.params.placement import is_on_host
from fnopt.params.static import Static

T = TypeVar("T")

# A smaller leaf is brought up to date at every step: putting that off would cost more than it saves.
_LARGE_SIZE, _LARGE_ROWS = 2**16, 256


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """Everything static about how one array is trained."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stages: tuple[LeafStage, ...]
    frozen_rows: np.ndarray | None
    """A mask that is True for each frozen row."""
    quiet: frozenset[str] = frozenset()
    """The labels inside `exact(..., warn=False)`, which may step densely without a warning."""
    lagging: frozenset[str] = frozenset()
    """The labels inside `exact(..., lag=True)`."""
    lr_factors: tuple[Scalar, ...] = ()
    """What `scale_lr` multiplies its rate by."""
    joined_late: tuple[str, ...] = ()
    """The labels of the stages that had counted steps before they got this leaf."""
    settled_first: set[str] | None = None
    """If the program's caller can settle tables before it runs, the paths of those that it must."""
    is_on_host: bool = False

    def ask_to_settle(self) -> bool:
        """Have the caller settle the table first, which spares work on all of it any catching up, if it can."""
        if self.settled_first is None or not self.has_ledger or self.may_lag:
            return False
        self.settled_first.add(self.path)
        return True

    @functools.cached_property
    def rule(self) -> LeafStage:
        return next(entry for entry in self.stages if entry.stage.phase == "rule")

    @functools.cached_property
    def followers(self) -> list[LeafStage]:
        """The stages that act on the rule's update."""
        return following(self.stages)

    @functools.cached_property
    def factors(self) -> list[str]:
        """The labels of the followers that only multiply it by their context."""
        return [entry.label for entry in self.followers if entry.stage.is_factor]

    @functools.cached_property
    def program_key(self) -> Hashable:
        """Equal for the leaves of one plan whose rows are stepped alike."""
        path = self.path if any(entry.stage.sees_paths for entry in self.stages) else None
        stages = tuple((entry.label, entry.stage.overrides) for entry in self.stages)
        factors = tuple(x if is_known(x) else id(x) for x in self.lr_factors)
        return self.dtype, len(self.shape), stages, path, self.joined_late, self.is_on_host, factors

    @functools.cached_property
    def trace_key(self) -> Hashable:
        """Equal for the leaves of one plan that are stepped alike as whole arrays, and so can share a trace."""
        return self.program_key, self.shape, None if self.frozen_rows is None else self.path

    @functools.cached_property
    def guards(self) -> tuple[str, ...]:
        return tuple(entry.label for entry in self.stages if entry.stage.phase == "guard")

    @functools.cached_property
    def needs_dry_run(self) -> bool:
        return any(isinstance(entry.stage, nodes.Guard) and entry.stage.dry_runs for entry in self.stages)

    @functools.cached_property
    def needs_finite_check(self) -> bool:
        """Whether each step must look for a non-finite gradient, because the slots might not show it later."""
        return not (self.stages[0] is self.rule and self.rule.stage.keeps_nonfinite)

    @functools.cached_property
    def squares_gradient(self) -> bool:
        """Whether the gradient, unclipped, meets a rule in whose slots its square may overflow."""
        is_first = sum(entry.stage.phase == "grad" for entry in self.stages) == len(self.followers)
        return is_first and self.rule.stage.may_square

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether a step only adds a multiple of the gradient, with no rounding."""
        alone = len(self.stages) == 1 + len(self.guards)
        return self.rule.stage.is_linear and alone and self.dtype == paths.wide_dtype(self.dtype)

    @functools.cached_property
    def average_slots(self) -> dict[str, AverageSlot]:
        return {entry.label: entry.stage.average_slot for entry in self.stages if entry.stage.average_slot}

    @functools.cached_property
    def couples_rows(self) -> LeafStage | None:
        """The stage that needs the whole gradient, if there is one."""
        return next((entry for entry in self.stages if entry.stage.span(len(self.shape)) == "leaf"), None)

    @functools.cached_property
    def idles(self) -> dict[str, Idle | str]:
        """By label, what each exact stage does to an untouched row, if anything. Text is why it has no closed form."""
        found = {entry.label: entry.stage.idle() for entry in self.stages if entry.exact}
        rule = found.get(self.rule.label)
        moves = isinstance(rule, Idle) and bool(rule.width or rule.shrink)
        for label, stage, exact in self.followers:
            if exact and rule and not stage.is_factor and (moves or isinstance(found[label], str)):
                found[label] = "it changes the rule's update by more than a scalar factor"
        return {label: idle for label, idle in found.items() if isinstance(idle, str) or idle.changes_anything}

    @functools.cached_property
    def is_large(self) -> bool:
        return math.prod(self.shape) >= _LARGE_SIZE and self.shape[0] >= _LARGE_ROWS

    @functools.cached_property
    def has_ledger(self) -> bool:
        """Whether idle steps are put off and recorded in a ledger, and not applied to every row at once."""
        has_closed_form = not self.couples_rows and not any(isinstance(idle, str) for idle in self.idles.values())
        return bool(self.idles) and self.is_large and has_closed_form

    @functools.cached_property
    def falls_behind(self) -> bool:
        """Whether a step by rows puts off the other rows' idle steps, or the samples of their average."""
        return self.has_ledger or (bool(self.average_slots) and self.is_large and not self.idles)

    @functools.cached_property
    def may_lag(self) -> bool:
        """Whether the user has taken on settling it."""
        return self.lagging.issuperset(self.idles or self.average_slots)

    @functools.cached_property
    def dense_cause(self) -> tuple[str, str] | None:
        """The stage that makes a step cost the whole table, and its reason, if the user is to be told."""
        if self.couples_rows:
            label, stage, *_ = self.couples_rows
            if isinstance(stage, OptaxStage) and self.couples_rows not in self.followers:
                return label, stage.why_dense()
            return label, "it couples the rows, so every row is updated"
        quiet = self.quiet.union(entry.label for entry in self.followers if self.rule.label in self.quiet)
        reasons = ((label, idle) for label, idle in self.idles.items() if isinstance(idle, str) and label not in quiet)
        return next(((label, f"`exact` has no closed form for it, as {why}") for label, why in reasons), None)


@dataclasses.dataclass(frozen=True)
class Plan:
    """An optimizer applied to one tree. `leaves` holds the trained arrays, sorted by path."""

    stages: dict[str, Stage]
    """By label, in order."""
    leaves: dict[str, Leaf]
    frozen: frozenset[str]
    order: tuple[str, ...]
    """The path of every leaf, trained or not, in the order in which the tree flattens."""
    structure: PyTreeDef
    outer: tuple[str, ...] = ()
    """Under `accumulate`, the labels of the guards outside it and then of itself. They are in no `Leaf.stages`."""

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        """The paths of the leaves that each stage applies to, by its label."""
        found: dict[str, list[str]] = {label: [] for label in self.stages}
        found |= {label: list(self.leaves) for label in self.outer}
        for path, leaf in self.leaves.items():
            for entry in leaf.stages:
                found[entry.label].append(path)
        return found

    @functools.cached_property
    def loss_scale_label(self) -> str | None:
        """The label of `loss_scale`, if there is one."""
        return next((label for label, stage in self.stages.items() if isinstance(stage, LossScale)), None)

    def with_history(self, log: Collection[str], settled_first: set[str] | None = None) -> "Plan":
        """The plan for a state whose log has these keys. See `Leaf.settled_first`."""

        def marked(leaf: Leaf) -> Leaf:
            late = tuple(entry.label for entry in leaf.stages if joined_key(entry.label, leaf.path) in log)
            return dataclasses.replace(leaf, joined_late=late, settled_first=settled_first)

        return dataclasses.replace(self, leaves={path: marked(leaf) for path, leaf in self.leaves.items()})

    def stage_on(self, label: str, path: str) -> Stage:
        """The variant of a stage that a leaf meets."""
        return next((entry.stage for entry in self.leaves[path].stages if entry.label == label), self.stages[label])

    def scope(self, label: str, params: Arrays) -> Scope:
        """The leaves among `params` that the stage `label` applies to."""
        members, as_tree = self.members[label], functools.partial(_as_tree, self.structure, self.order)
        upcast = {
            path: host.as_on_device(params[path]).astype(paths.wide_dtype(params[path].dtype)) for path in members
        }
        return Scope(upcast, as_tree, frozenset(path for path in members if self.leaves[path].rule.label == label))


def _as_tree(structure: PyTreeDef, order: Iterable[str], arrays: Arrays) -> PyTree:
    return paths.unflatten(structure, dict.fromkeys(order) | arrays)


def make_plan(node: nodes.Node, params: PyTree) -> Plan:
    """Assign the stages under `node` to the leaves of `params`. Only paths, shapes and dtypes matter."""
    everything, structure = paths.flatten(params)
    trainable = _trainable(everything)
    stages = nodes.labelled(node)
    outer = _outer(node, stages)
    builder = _Builder(params, trainable, iter(stages))
    builder.assign(node, [path for path, leaf in everything.items() if paths.is_array(leaf)], exact=None)
    if unmatched := [path for path in builder.unmatched if path in trainable and path not in builder.frozen]:
        raise ValueError(
            f"No pattern of by_path matches {paths.listing(unmatched)}. Add a last entry such as "
            "`'*': fnopt.adam(1e-3)`, or freeze those paths."
        )

    met = {path: builder.stages[path] for path in sorted(trainable.keys() - builder.frozen)}
    after_rules = {entry.label for entries in met.values() for entry in following(entries)}
    for label, stage in stages.items():
        if label in after_rules and isinstance(stage, OptaxStage):
            own = (path for path, entries in met.items() if any(entry.label == label for entry in entries))
            types = {path: trainable[path].update(dtype=paths.wide_dtype(trainable[path].dtype)) for path in own}
            as_tree = functools.partial(_as_tree, structure, everything)
            stages[label] = followers.fitted(label, stage, Scope(cast(Arrays, types), as_tree, frozenset()))

    leaves, packed, quiet, lagging = {}, packed_paths(params), frozenset(builder.quiet), frozenset(builder.lagging)
    for path, entries in met.items():
        entries = with_roles([entry for entry in entries if entry.label not in outer], stages, after_rules)
        check_order(path, entries)
        check_sign(path, [entry for entry in entries if entry.label not in after_rules])
        for entry in entries:
            entry.stage.verify(path, trainable[path], path in packed)
        array, frozen_rows, factors = trainable[path], builder.frozen_rows.get(path), builder.lr_factors.get(path, ())
        leaf = Leaf(path, array.shape, array.dtype, entries, frozen_rows, quiet, lagging, factors)
        leaves[path] = dataclasses.replace(leaf, is_on_host=is_on_host(everything[path]))
        if isinstance(leaf.rule.stage, OptaxStage):
            leaf.rule.stage.check_scale(leaf.rule.label, math.prod(factors), "scale_lr", "leave its leaves out")
    plan = Plan(stages, leaves, frozenset(builder.frozen), tuple(everything), structure, outer)
    if plan.loss_scale_label and (left_out := sorted(leaves.keys() - set(plan.members[plan.loss_scale_label]))):
        raise ValueError(
            f"{paths.listing(left_out)} is outside {plan.loss_scale_label!r}, but one loss gives every gradient, "
            "and any of them may overflow. Wrap the whole optimizer in loss_scale."
        )
    return plan


def _outer(node: nodes.Node, stages: dict[str, Stage]) -> tuple[str, ...]:
    """See `Plan.outer`."""
    for kind in "accumulate", "loss_scale":
        if len(found := [label for label, stage in stages.items() if stage.kind == kind]) > 1:
            raise ValueError(f"The optimizer has {paths.listing(found)}. Wrap all of it in one {kind}.")
    if not any(isinstance(stage, Accumulator) for stage in stages.values()):
        return ()
    count = 0
    while isinstance(node, nodes.Guarded | nodes.Freeze | nodes.ScaleLr | nodes.Exact):
        if isinstance(node, nodes.Guarded):
            count += 1
            if isinstance(node.guard, Accumulator):
                return tuple(stages)[:count]
        node = node.inner
    within = "chain" if isinstance(node, nodes.Chain) else "by_path"
    raise ValueError(
        f"accumulate is inside {within}, but it decides when all stages and leaves take a step. Put it outside, as "
        f"in `accumulate({within}(...), every)`."
    )


def _trainable(leaves: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes and dtypes of the floating-point leaves."""
    found = {}
    for path, leaf in leaves.items():
        if paths.is_sparse(leaf):
            raise TypeError(f"The parameters hold a gradient (Rows) at {path!r}. The order is (params, grads, state).")
        if paths.is_trainable(leaf):
            if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
                raise TypeError(f"{path!r} is {leaf.dtype}. Keep its real and imaginary parts as real arrays.")
            found[path] = jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    if not found:
        raise ValueError(
            "The parameters hold no floating-point array, so there is nothing to train. Python numbers are "
            "static and integer arrays are only carried: use jnp.asarray(value, float)."
        )
    return found


class _Builder:
    """Walks the tree in the order of `nodes.labelled`, handing each stage the paths in its scope."""

    def __init__(self, params: PyTree, trainable: dict[str, jax.ShapeDtypeStruct], labels: Iterator[str]) -> None:
        self.params, self.trainable, self.labels = params, trainable, labels
        self.stages: dict[str, list[LeafStage]] = {path: [] for path in trainable}
        self.frozen: set[str] = set()
        self.frozen_rows: dict[str, np.ndarray] = {}
        self.lr_factors: dict[str, tuple[Scalar, ...]] = {}
        self.unmatched: list[str] = []
        self.quiet: set[str] = set()
        self.lagging: set[str] = set()
        self.packed = {path: node for path, node in paths.flatten(params, is_packed)[0].items() if is_packed(node)}

    def assign(self, node: nodes.Node, scope: list[str], exact: nodes.Exact | None) -> None:
        match node:
            case Stage():
                entry = LeafStage(next(self.labels), node, bool(exact or node.average_slot))
                if exact and not exact.warn:
                    self.quiet.add(entry.label)
                if exact and exact.lag:
                    self.lagging.add(entry.label)
                variants = node.variants(entry.label, self.params, trained := self.trained(scope))
                for path in trained:
                    self.stages[path].append(entry._replace(stage=variants.get(path, node)))
            case nodes.Chain(parts):
                for part in parts:
                    self.assign(part, scope, exact)
            case nodes.ByPath(routes, labels):
                routed = self.route("by_path", routes, labels, scope)
                for inner, taken in routed:
                    self.assign(inner, taken, exact)
                self.unmatched += sorted(set(scope).difference(*(taken for _, taken in routed)))
            case nodes.ScaleLr(inner, factors, labels):
                for factor, taken in self.route("scale_lr", factors, labels, scope):
                    self.lr_factors |= {path: (*self.lr_factors.get(path, ()), factor) for path in taken}
                self.assign(inner, scope, exact)
            case nodes.Freeze(inner, pattern, rows):
                for path in self.match(pattern, scope):
                    self.freeze(path, rows and rows.value)
                self.assign(inner, scope, exact)
            case nodes.Exact(inner):
                self.assign(inner, scope, dataclasses.replace(node, lag=node.lag or bool(exact and exact.lag)))
            case nodes.Guarded(guard, inner):
                if isinstance(guard, Accumulator):
                    self.match(tuple(guard.patterns), scope)  # One that matches nothing raises.
                self.assign(guard, scope, exact)
                self.assign(inner, scope, exact)

    def trained(self, scope: list[str]) -> Arrays:
        return {path: self.trainable[path] for path in scope if path in self.trainable and path not in self.frozen}

    def route(
        self, owner: str, routes: Sequence[tuple[selection.Selector, T]], labels: Static | None, scope: list[str]
    ) -> list[tuple[T, list[str]]]:
        """The value of each route, with the paths that it gets."""
        if labels:
            found = selection.for_each_leaf(labels.value, self.params, self.trained(scope), f"The labels of {owner}")
            keys = [cast(tuple[object], key)[0] for key, _ in routes]
            if unknown := [path for path, label in found.items() if label not in keys]:
                raise ValueError(
                    f"{unknown[0]!r} has the label {found[unknown[0]]!r}, but the keys of {owner} are {keys}. Add it."
                )
            return [(value, [path for path in found if found[path] == key]) for key, (_, value) in zip(keys, routes)]
        left, routed = set(scope), []
        for pattern, value in routes:
            taken = [path for path in self.match(pattern, scope) if path in left]
            if not taken and pattern != ("*",):
                raise ValueError(
                    f"The pattern {selection.describe(pattern)} of {owner} gets no leaf, because the first "
                    "match wins and earlier patterns took all of them. Put the narrower pattern first."
                )
            left.difference_update(taken)
            routed.append((value, taken))
        return routed

    def match(self, pattern: selection.Selector, scope: list[str]) -> list[str]:
        if callable(pattern):
            leaves = {path: self.trainable[path] for path in scope if path in self.trainable}
            return selection.satisfying(pattern, leaves, self.packed)
        for prefix, packed in self.packed.items():
            buffers = [path for name in packed.buffers if (path := paths.join(prefix, name)) in scope]
            for glob in pattern:
                inside = fnmatch.filter((paths.join(prefix, path) for path in packed), glob)
                if inside and buffers and not fnmatch.filter(buffers, glob):
                    raise ValueError(
                        f"The pattern {glob!r} matches {inside[0]!r}, which lies inside the packed buffers "
                        f"{paths.listing(buffers)}. A buffer is trained as one array: pack only the subtree "
                        "whose arrays are all treated alike."
                    )
        return paths.match(pattern, scope)

    def freeze(self, path: str, rows: np.ndarray | slice | None) -> None:
        if rows is None:
            self.frozen.add(path)
        elif path in self.trainable:
            shape = self.trainable[path].shape
            if isinstance(rows, slice):
                chosen, rows = rows, np.zeros(shape[:1] or 1, bool)
                rows[chosen] = True
            if shape[:1] != rows.shape:
                raise ValueError(
                    f"freeze has a mask of {len(rows):,} rows, but {path!r} has shape {shape}. Give one flag "
                    "for each row; if the table grew, pad the mask with False."
                )
            self.frozen_rows[path] = rows | self.frozen_rows.get(path, False)
