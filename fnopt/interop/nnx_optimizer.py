"""An optimizer for Flax NNX whose tables stay sparse."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax.typing import ArrayLike

from fnopt.optim.combinators import node_of
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.reset import NewValues
from fnopt.optim.sharding import laid_out, of_rows
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import Pattern, PyTree
from fnopt.params.vocabulary.vocabulary import Vocabulary
from fnopt.sparse.derivative import Derivative, Loss, unpacked
from fnopt.sparse.grad import gradient_only
from fnopt.sparse.microbatches import Carried

if TYPE_CHECKING:
    import optax

Model = TypeVar("Model")
_SPECS = ("out_sharding", "sharding_names")  # Older versions of Flax use the second.


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for an NNX object among a loss's arguments."""

    index: int


class NNXOptimizer(nnx.Pytree):
    """Used like `nnx.Optimizer`, with an fnopt optimizer.

    Take gradients with its `grad` or `value_and_grad`, not with `nnx.grad`, and donate the model and the optimizer
    to your `nnx.jit` step, so that tables are updated in place. It has the methods of `Optimizer`, with the model in
    place of `params` and `state`. Its slots carry their variable's sharding annotations.

    Args:
        model: The module to train.
        opt: An fnopt optimizer. Its patterns match paths such as `"encoder/embed/embedding"`.
        wrt: A filter for the variables to train.
        keep: An earlier `NNXOptimizer` or `nnx.Optimizer`, or its state, as for `Optimizer.init`. It may be what
            Orbax restores of an `NNXOptimizer` without a target.

    Attributes:
        step: How often `update` has been called.

    >>> import fnopt
    >>> model = nnx.Embed(3, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> optimizer = NNXOptimizer(model, fnopt.sgd(0.5))
    >>> optimizer.update(model, optimizer.grad(lambda model: model(jnp.array([1])).sum())(model))
    >>> model.embedding[:, 0].tolist()
    [1.0, 0.5, 1.0]
    """

    def __init__(
        self,
        model: object,
        opt: "Optimizer | optax.GradientTransformation",
        wrt: nnx.filterlib.Filter = nnx.Param,
        *,
        keep: PyTree = None,
    ) -> None:
        self.opt = nnx.static(opt if isinstance(opt, Optimizer) else Optimizer(node_of(opt, "NNXOptimizer")))
        self.wrt = nnx.static(wrt)
        params = self._params(model)
        state = self.opt.init(params, _kept(keep))
        self.step = nnx.OptState(state.step.astype(jnp.uint32))
        self.opt_state = nnx.data(_as_variables(params, state))

    @property
    def state(self) -> State:
        """The optimizer's state as plain arrays, for the methods of `opt`."""
        return _values(self.opt_state)

    def value_and_grad(
        self,
        f: Loss,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        sparse: Pattern | None = None,
        dense: Pattern | None = None,
        microbatches: int = 1,
    ) -> Callable[..., tuple[PyTree, PyTree]]:
        """As `nnx.value_and_grad` of `f(model, *args)`, but a table's gradient is `Rows`, and is read up to date.

        What `f` changes in the model or in its other arguments, such as batch statistics and random streams, stays
        changed. The options are those of `fnopt.value_and_grad`.
        """
        given = Derivative(f, argnums, has_aux, sparse, dense, microbatches)
        shifted = [i + bool(i) for i in given.positions]  # The variables that change come second.
        derivative = dataclasses.replace(
            given, argnums=shifted if isinstance(argnums, Sequence) else shifted[0], has_aux=True
        )
        is_trained = nnx.filterlib.to_predicate(self.wrt)

        def wrapped(model: object, /, *args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
            self._params(model)  # Raises if it is not a model.
            # The model is node 0. Other NNX objects among the arguments are split with it, since `f` may change them.
            leaves, structure = jax.tree.flatten((model, args, kwargs), is_leaf=lambda x: x is model or _is_stateful(x))
            nodes = {i: leaf for i, leaf in enumerate(leaves) if i == 0 or _is_stateful(leaf)}
            graph, trained, rest = nnx.split(nodes, lambda path, x: path[0] == 0 and is_trained(path[1:], x), ...)

            _, args, kwargs = structure.unflatten(_Node(i) if i in nodes else leaf for i, leaf in enumerate(leaves))

            def loss(params: PyTree, changing: PyTree, /, *args: Any, **kwargs: Any) -> tuple[jax.Array, Carried]:
                merged = nnx.merge(graph, nnx.State({0: params}), nnx.merge_state(rest, changing), copy=True)
                before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(merged))}
                args, kwargs = jax.tree.map(lambda x: merged[x.index] if isinstance(x, _Node) else x, (args, kwargs))
                value, *aux = unpacked(f(merged[0], *args, **kwargs), has_aux)
                return value, Carried(_changed_variables(merged, before), aux)

            changing = nnx.State({})
            if microbatches > 1:  # Each slice must get the variables as the one before left them.
                types = jax.eval_shape(lambda: loss(trained[0], nnx.State({}), *args, **kwargs)[1].value)
                written = {path for path, _ in nnx.to_flat_state(types)}
                changing = nnx.state(nodes, lambda path, _: path in written)
            value_and_grad_fn = self.opt._programs.value_and_grad(
                dataclasses.replace(derivative, loss=loss, carry=microbatches > 1)
            )
            (value, (changed, aux)), grads = value_and_grad_fn(trained[0], self.state, changing, *args, **kwargs)
            nnx.update(nodes, changed)
            return (value, *aux) if has_aux else value, grads

        return wrapped

    def grad(
        self,
        f: Loss,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        sparse: Pattern | None = None,
        dense: Pattern | None = None,
        microbatches: int = 1,
    ) -> Callable[..., PyTree]:
        """As `nnx.grad`. See `value_and_grad`."""
        return gradient_only(self.value_and_grad(f, argnums, has_aux, sparse, dense, microbatches), has_aux)

    def update(self, model: object, grads: PyTree, /, **extra: Any) -> None:
        """Take one step, changing the model and this optimizer. Keywords go to Optax members."""
        self._apply(lambda params, state: self.opt.update(params, grads, state, **extra), model)
        self.step[...] += 1

    def flush(self, model: object, *, donate: bool = False, **extra: Any) -> None:
        """As `Optimizer.flush`."""
        self._apply(self.opt.flush, model, donate=donate, **extra)

    def settle(self, model: object, *, donate: bool = False) -> None:
        """Apply all pending idle steps to the model, which `exact(..., lag=True)` leaves to you."""
        self._apply(self.opt.settle, model, donate=donate)

    def restart(self, model: object) -> None:
        """As `Optimizer.restart`."""
        self._apply(self.opt.restart, model)

    def reset_rows(
        self, model: object, path: Pattern, ids: ArrayLike, values: NewValues, key: jax.Array | None = None
    ) -> None:
        """As `Optimizer.reset_rows`."""
        self._apply(self.opt.reset_rows, model, path, ids, values, key)

    def assign_rows(
        self,
        model: object,
        vocabulary: Vocabulary,
        path: Pattern,
        keys: Any,
        values: NewValues,
        key: jax.Array | None = None,
    ) -> np.ndarray:
        """As `Optimizer.assign_rows`. Returns the keys' ids."""
        return self._apply(self.opt.assign_rows, model, vocabulary, path, keys, values, key)[0]

    def take_rows(self, model: object, path: Pattern, ids: ArrayLike) -> None:
        """As `Optimizer.take_rows`. A module's own record of the size, such as `num_embeddings`, is yours to set."""
        self._apply(self.opt.take_rows, model, path, ids)

    def settled(self, model: Model) -> Model:
        """A copy of the model that is up to date, and stays valid when the model is donated."""
        return self._copy(model, self.opt.settled(self._params(model), self.state))

    def averaged(self, model: Model, debias: bool = True, stage: str | None = None) -> Model:
        """A copy of the model with the weights of `Optimizer.averaged`."""
        return self._copy(model, self.opt.averaged(self._params(model), self.state, debias, stage))

    def optax_state(self, model: object, stage: str | None = None) -> PyTree:
        """As `Optimizer.optax_state`."""
        return self.opt.optax_state(self._params(model), self.state, stage)

    def info(self, *, wait: bool = True, **metrics: PyTree) -> dict[str, Any]:
        """As `Optimizer.info`."""
        return self.opt.info(self.state, wait=wait, **metrics)

    def check(self) -> None:
        """As `Optimizer.check`."""
        self.opt.check(self.state)

    def set_lr(self, lr: ArrayLike | None = None, scale: ArrayLike | None = None, stage: str | None = None) -> None:
        """As `Optimizer.set_lr`."""
        self._store(self.opt.set_lr(self.state, lr, scale, stage))

    def _params(self, model: object) -> PyTree:
        if isinstance(model, nnx.State) or not (params := nnx.state(model, self.wrt)):
            raise TypeError(
                f"NNXOptimizer needs a model with variables that match wrt={self.wrt!r} as the first argument, but got "
                f"{type(model).__name__}. Pass the module itself, as in `optimizer.update(model, grads)`."
            )
        return params

    def _apply(self, method: Callable[..., PyTree], model: object, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of `opt`, store the parameters and the state that it returns, and give back the rest."""
        params, state, *rest = method(self._params(model), self.state, *args, **kwargs)
        nnx.update(model, params)
        if jax.tree.structure(state) == jax.tree.structure(self.opt_state, _is_variable):
            self._store(state)
        else:  # Only a large table has a ledger, so another number of rows may change the layout.
            self.opt_state = nnx.data(_as_variables(params, state))
        return rest

    def _copy(self, model: Model, params: PyTree) -> Model:
        copy = nnx.clone(model)
        nnx.update(copy, jax.tree.map(jnp.copy, nnx.state(model, nnx.Not(self.wrt))), params)
        return copy

    def _store(self, state: State) -> None:
        jax.tree.map(lambda variable, array: variable.set_value(array), self.opt_state, state, is_leaf=_is_variable)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _values(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.get_value() if _is_variable(x) else x, tree, is_leaf=_is_variable)


def _kept(keep: PyTree) -> PyTree:
    """The argument `keep` without its variables, each of which Orbax restores as a dict of its `value`."""

    def was_variable(node: object) -> bool:
        return isinstance(node, dict) and node.keys() == {"value"} and paths.is_array(node["value"])

    keep = keep.get("opt_state", keep) if isinstance(keep, dict) else getattr(keep, "opt_state", keep)
    if isinstance(keep, dict) and was_variable(keep.get("step")):
        return jax.tree.map(lambda x: x["value"], keep, is_leaf=was_variable)
    return nnx.to_pure_dict(keep) if isinstance(keep, nnx.State) else _values(keep)


def _as_variables(params: PyTree, state: State) -> State:
    """The state's arrays in variables, which are annotated and sharded like their parameter."""

    def rows(annotations: dict[str, Any]) -> dict[str, Any]:
        return annotations | {key: _first_axis(annotations[key]) for key in _SPECS if key in annotations}

    def variable(array: jax.Array, annotations: dict[str, Any]) -> nnx.Variable:
        has_mesh = annotations.get("mesh") or not jax.sharding.get_abstract_mesh().empty
        return nnx.OptState(array, **annotations | ({} if has_mesh or not annotations else {"eager_sharding": False}))

    places = {path: _annotations(x) for path, x in paths.flatten(params, _is_variable)[0].items() if _is_variable(x)}
    return jax.tree.map(variable, state, laid_out(paths.arrays(params), state, places, rows, {}))


def _annotations(variable: nnx.Variable) -> dict[str, Any]:
    """The metadata that say how a variable's slots are sharded."""
    metadata = variable.get_metadata()
    specs = {key: metadata[key] for key in _SPECS if metadata.get(key)}
    specs |= {"out_sharding": metadata["optimizer_sharding"]} if "optimizer_sharding" in metadata else {}
    return specs and specs | {
        key: metadata[key] for key in ("mesh", "sharding_rules", "eager_sharding") if key in metadata
    }


def _first_axis(spec: Any) -> Any:
    return spec.update(spec=of_rows(spec.spec)) if isinstance(spec, jax.NamedSharding) else tuple(spec)[:1]


def _is_stateful(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _changed_variables(nodes: Mapping[int, object], before: Mapping[PathParts, list[jax.Array]]) -> PyTree:
    """The variables that the loss wrote to. Returning the others too would copy each frozen table."""

    def is_changed(path: PathParts, variable: object) -> bool:
        return path not in before or list(map(id, jax.tree.leaves(variable))) != list(map(id, before[path]))

    return nnx.from_flat_state([(path, x) for path, x in nnx.to_flat_state(nnx.state(nodes)) if is_changed(path, x)])
