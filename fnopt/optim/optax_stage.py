"""An Optax transformation as a stage."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.optim import objective, probe
from fnopt.optim.hyper import Hyperparameters, Scalar, is_known
from fnopt.optim.stage import (
    SCALARS,
    Applied,
    Context,
    ExtraArgs,
    Idle,
    Metrics,
    Prepared,
    Scope,
    Slots,
    Span,
    Stage,
    StepInputs,
)
from fnopt.params import paths
from fnopt.params.paths import Arrays, PyTree

if TYPE_CHECKING:
    import optax

_RATE = "hyperparams/learning_rate"


def transformation_of(value: Any) -> "optax.GradientTransformation | None":
    """The Optax transformation that `value` is or, like `optax.MultiSteps`, wraps. Otherwise None."""
    if hasattr(value, "gradient_transformation") and not isinstance(value, type):
        value = value.gradient_transformation()
    is_transformation = getattr(type(value), "_fields", ()) == ("init", "update")
    return cast("optax.GradientTransformation", value) if is_transformation else None


_ROWWISE = "`fnopt.from_optax(tx, rowwise=True)`"
_USE_ACCUMULATE = "Use `fnopt.accumulate(opt, every, max_ids=...)`"


def _coupling_error(path: str) -> ValueError:
    return ValueError(
        f"from_optax(..., rowwise=True) governs {path!r}, but the transformation does not treat each row on its "
        "own, so a step on a few rows would give other numbers. Drop rowwise=True."
    )


def owner_of(key: str, candidates: Iterable[str]) -> str | None:
    """The parameter to which an entry of an Optax state belongs: the longest path that ends its key."""
    return max((path for path in candidates if not path or f"/{key}".endswith(f"/{path}")), key=len, default=None)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class OptaxStage(Stage):
    """Optax transformations as a gradient stage. Their state is stored flat, by path.

    Unless `rowwise`, it runs in `prepare` on all its leaves at once. If `rowwise`, it runs in `apply`, and
    the parts of its state that have the rows of a leaf are that leaf's slots.
    """

    parts: tuple["optax.GradientTransformation", ...]
    rowwise: bool
    phase: ClassVar = "grad"
    sees_paths: ClassVar = True
    kind: str = "from_optax"

    @functools.cached_property
    def _joined(self) -> "optax.GradientTransformationExtraArgs":
        """The parts as one transformation that takes extra arguments."""
        import optax

        parts = [optax.with_extra_args_support(part) for part in self.parts]
        parts = [part._replace(update=functools.partial(objective.with_what_it_takes, part.update)) for part in parts]
        return parts[0] if len(parts) == 1 else optax.chain(*parts)

    @functools.cached_property
    def _probe(self) -> probe.OptaxProbe:
        return probe.OptaxProbe(self._joined)

    @functools.cached_property
    def as_rule(self) -> "OptaxStage":
        return self.run_as(OptaxRule, self.rowwise)

    @functools.cached_property
    def as_follower(self) -> dict[Hashable, "OptaxStage"]:
        """What `followers.fitted` has chosen for each set of leaves."""
        return {}

    def run_as(self, kind: type["OptaxStage"], rowwise: bool) -> "OptaxStage":
        """The same transformations in another role. What has been found out about them is shared."""
        stage = kind(name=self.name, parts=self.parts, rowwise=rowwise)
        vars(stage)["_probe"] = self._probe
        return stage

    def settings(self) -> list[str]:
        return [f"<{', '.join(probe.names_in(self.parts))}>", *super().settings()]

    def info(self, shared: Arrays, step: jax.Array) -> Metrics:
        """The rates that `inject_hyperparams` has stored, which are those of the last step."""
        rates = {key.removesuffix(_RATE): x for key, x in shared.get("optax", {}).items() if key.endswith(_RATE)}
        scale = shared.get("lr_scale", 1)
        return {"lr" if len(rates) == 1 else f"{where}lr": scale * rate for where, rate in rates.items()}

    def arguments(self) -> Hyperparameters:
        return {"rowwise": self.rowwise}

    def span(self, ndim: int) -> Span:
        return "element" if self.rowwise else "leaf"

    def fingerprint(self) -> object:
        return probe.digits(self._probe.gains)

    def check_scale(
        self, label: str, scale: Scalar, call: str = "set_lr", cure: str = "name a rule with stage="
    ) -> None:
        """Raise unless scaling its updates is the same as scaling its rate."""
        if not (is_known(scale) and scale == 1) and self._probe.keeps_params:
            raise ValueError(
                f"{call} can only scale the updates of {label!r}, which is from Optax. It keeps parameters in its "
                f"state, so that is not the same as scaling its rate. Give it a schedule, or {cure}."
            )

    def idle(self) -> Idle | str:
        return "an Optax transformation is opaque"

    def why_dense(self) -> str:
        """Why it needs the whole gradient, with a cure that `verify` accepts."""
        if self._probe.accumulates:
            return f"optax.MultiSteps keeps the whole gradient. {_USE_ACCUMULATE}, and wrap `opt` in {_ROWWISE}"
        if self._probe.coupling:
            return (
                "this Optax transformation couples the rows. If optax.clip_by_global_norm is what does, use "
                f"fnopt.clip_by_global_norm in its place, and wrap any other Optax member in {_ROWWISE}"
            )
        return (
            "an Optax transformation is given the whole gradient. One that treats each row on its own, as optax.adamw "
            f"does, steps only the touched rows if it is wrapped in {_ROWWISE}"
        )

    def verify(self, path: str, param: jax.ShapeDtypeStruct, packed: bool) -> None:
        if self.rowwise and self._probe.accumulates:
            raise ValueError(
                f"optax.MultiSteps with rowwise=True governs {path!r}, so a row's gradient would be held back until "
                f"the row is touched in a call that steps. {_USE_ACCUMULATE}."
            )
        if self.rowwise and self._probe.coupling:
            raise _coupling_error(path)
        if packed and not self._probe.ignores_shapes:
            raise ValueError(
                f"An Optax transformation that depends on the shapes or paths of the arrays governs the packed "
                f"buffer {path!r}. Pack only a subtree, and give that an element-wise optimizer with by_path."
            )

    @property
    def descends(self) -> bool:
        """Whether it is known to be a whole optimizer. A bare change of sign is not: that is how one maximizes."""
        gains = self._probe.gains
        return gains is not None and bool((gains < 0).all()) and not np.allclose(gains, -1)

    def sign_error(self) -> str | None:
        """What is wrong if the transformation, where it stands, would make the parameters climb the loss."""
        gains = self._probe.gains
        if self.phase == "rule" and gains is not None and (gains > 0).all():
            return "is the rule, but has no learning rate. End it with optax.scale_by_learning_rate, or add a rule"
        if self.phase == "grad" and self.descends:
            return "is a whole optimizer, but a rule follows it. Give each its own leaves with by_path"
        return None

    def _fresh(self, tree: PyTree) -> Arrays:
        """A new state, flat. It is copied, because some transformations keep the parameters themselves."""
        state = paths.flatten(self._joined.init(tree))[0]
        return {key: jnp.array(value, jnp.asarray(value).dtype) for key, value in state.items()}

    def _update(
        self, scope: Scope, params: Arrays, grads: Arrays, flat: Arrays, extra: ExtraArgs
    ) -> tuple[Arrays, Arrays]:
        """Optax's `update`, with every tree given and returned as a dict by path."""
        transformation, tree = self._joined, scope.as_tree(params)
        keys, structure = paths.flatten(jax.eval_shape(transformation.init, tree))
        state = paths.unflatten(structure, {key: flat[key] for key in keys})
        updates, state = transformation.update(scope.as_tree(grads), state, tree, **extra)
        updates, new = paths.flatten(updates)[0], paths.flatten(state)[0]
        for path, grad in grads.items():
            if updates[path].shape != grad.shape:
                raise ValueError(
                    f"The Optax transformation {self.name!r} changed the shape of the gradient of {path!r}. If it "
                    "takes per-example gradients, as dpsgd does, run it first and pass its result to `update`."
                )
        return updates, {key: jnp.asarray(new[key], flat[key].dtype) for key in keys}

    def init_shared(self, scope: Scope) -> Arrays:
        rate = {"lr_scale": jnp.ones((), jnp.float32)} if scope.rules else {}
        return rate if self.rowwise else {**rate, "optax": self._fresh(scope.as_tree(scope.params))}

    def init(self, path: str, scope: Scope) -> Arrays:
        if not self.rowwise:
            return {}
        param = scope.params[path]
        state = self._fresh(scope.as_tree({path: param}))
        if not param.ndim:
            return state
        # What grows with the parameter is a slot, and what does not is a scalar.
        longer = jax.ShapeDtypeStruct((len(param) + 1, *param.shape[1:]), param.dtype)
        other = jax.eval_shape(self._fresh, scope.as_tree({path: longer}))
        scalars = {key: value for key, value in state.items() if other[key].shape == value.shape}
        slots = {key: value for key, value in state.items() if key not in scalars}
        shared = any(paths.is_trainable(value) and value.size > 1 for value in scalars.values())
        if shared or any(other[key].shape != (len(param) + 1, *value.shape[1:]) for key, value in slots.items()):
            raise _coupling_error(path)
        return slots | {SCALARS: scalars}

    def prepare(self, shared: Arrays, inputs: StepInputs) -> Prepared:
        scope = inputs.scope
        extra = objective.for_member(inputs.extra, None if self.rowwise else scope)
        context = {"scope": scope, "extra": extra, "lr_scale": shared.get("lr_scale")}
        if self.rowwise or not scope.params:
            return Prepared(context, shared)
        given = inputs.grads()
        grads = {path: given[path] if path in given else jnp.zeros_like(x) for path, x in scope.params.items()}
        updates, state = self._update(scope, scope.params, grads, shared["optax"], extra)
        if paused := scope.params.keys() - given.keys():
            state |= {key: old for key, old in shared["optax"].items() if owner_of(key, scope.params) in paused}
        return Prepared(context | {"updates": updates}, {**shared, "optax": state})

    def prepare_leaf(self, path: str, context: Context, scalars: Slots) -> tuple[Context, Slots]:
        context = {**context, "path": path, SCALARS: scalars}
        if not scalars:
            return context, scalars
        # Counts and rates do not depend on the rows, so one row of ones advances them, whatever the batch.
        scope = context["scope"]
        row = {path: jnp.ones((1, *scope.params[path].shape[1:]), scope.params[path].dtype)}
        _, state = self._update(scope, row, row, self._fresh(scope.as_tree(row)) | scalars, context["extra"])
        return context, {key: state[key] for key in scalars}

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
        path = context["path"]
        if not self.rowwise:
            return param, context["updates"][path], slots
        flat = slots | context[SCALARS]
        updates, state = self._update(context["scope"], {path: param}, {path: grad}, flat, context["extra"])
        return param, updates[path], {key: state[key] for key in slots}


class OptaxRule(OptaxStage):
    """The transformation whose output is added to the parameter."""

    phase: ClassVar = "rule"

    def at_rate(self, context: Context, factor: Scalar) -> Context:
        return context | {"lr_scale": factor * context["lr_scale"]}

    def apply(self, param: jax.Array, grad: jax.Array, slots: Slots, context: Context) -> Applied:
        param, update, slots = super().apply(param, grad, slots, context)
        return (param + context["lr_scale"] * update).astype(param.dtype), grad, slots
