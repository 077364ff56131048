"""What can be learned about an Optax transformation or a schedule, which say nothing about themselves."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.optim import coupling
from fnopt.params.paths import Arrays, PyTree, flatten

if TYPE_CHECKING:
    import optax

T = TypeVar("T")

# What scales the gradient at each step of a run long enough to get past a warm-up or an accumulation.
_FACTORS = np.array([0.5, 1.5, 1, 0.25, 1.75, 0.75, 1.25, 1], np.float32)
_ONLY_JOIN = ("chain", "named_chain", "with_extra_args_support")


def _evaluate(function: Callable[..., PyTree], *args: np.ndarray) -> PyTree | None:
    """The function's results on the host, even under a trace; None if it closes over a traced value."""
    with jax_internals.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
            return None
        results = jax.jit(functools.partial(jax_internals.eval_jaxpr, closed.jaxpr, closed.consts))(*args)
        return jax.tree.structure(shapes).unflatten(map(np.asarray, results))


def _samples(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A positive parameter and a gradient."""
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 1.5, shape).astype(np.float32), rng.normal(size=shape).astype(np.float32)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two results differ by no more than two compilations of one formula might."""
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=1e-5 * scale, equal_nan=True)


def of_schedule(schedule: Callable[[jax.Array], PyTree]) -> PyTree:
    """Enough of a schedule's values to tell it from another, in few enough digits to be the same on any device."""
    steps = np.array([0, *(3**n for n in range(15))], np.int32)
    return digits(attempt(lambda: _evaluate(jax.vmap(schedule), steps)))


def range_of(schedule: Callable[[jax.Array], PyTree]) -> tuple[float, float] | None:
    """The least and the greatest value at each of the first 131,072 steps, and at 8,192 later ones."""
    steps = np.append(np.arange(2**17), np.geomspace(2**17, 2**31 - 1, 2**13)).astype(np.int32)
    found = attempt(lambda: _evaluate(jax.vmap(schedule), steps))
    return None if found is None else (round(float(found.min()), 6), round(float(found.max()), 6))


def digits(values: PyTree) -> PyTree:
    return jax.tree.map(lambda array: [f"{x:.3g}" for x in array.ravel().tolist()], values)


def names_in(value: Any, depth: int = 8) -> list[str]:
    """For printing: the functions that made the transformations in `value`, which only their closures remember."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list) and not hasattr(value, "update"):
        return [name for part in value for name in names_in(part, depth)]
    if not isinstance(value, tuple) and not getattr(value, "__name__", "").startswith("update"):
        return []
    update: Any = getattr(value, "update", value)
    maker = getattr(update, "__qualname__", type(update).__name__).partition(".")[0]
    captured = (depth and attempt(lambda: inspect.getclosurevars(update).nonlocals)) or {}
    injected = getattr(captured.get("inner_factory"), "__name__", None)
    inner = [injected] if injected else names_in(captured, depth - 1)
    return inner if maker in _ONLY_JOIN else [f"{maker}({', '.join(inner)})" if inner else maker]


class OptaxProbe:
    """What small experiments show about an Optax transformation. Each is run once, when first needed.

    One that needs the real tree or unusual arguments cannot be tried, and the answer is then None.
    """

    def __init__(self, transformation: "optax.GradientTransformationExtraArgs") -> None:
        self._transformation = transformation

    @functools.cached_property
    def coupling(self) -> str | None:
        """Why it does not treat each row of a matrix on its own."""
        return attempt(lambda: self.coupling_on(lambda rows: rows, (3,)))

    def coupling_on(self, tree_of: Callable[[jax.Array], PyTree], row: tuple[int, ...]) -> str | None:
        """As `coupling`, on a tree made from some rows. Two steps show what goes through its state's scalars."""

        def steps(params: PyTree, grads: PyTree, state: PyTree, value: jax.Array) -> PyTree:
            _, state = self._transformation.update(grads, state, params, value=value)
            updates, state = self._transformation.update(grads, state, params, value=value)
            rows = jax.tree.leaves(params)[0].shape[:1]
            return updates, [x for x in jax.tree.leaves(state) if jnp.shape(x)[:1] == rows]

        def arguments(rows: jax.Array) -> list[PyTree]:
            return [tree := tree_of(rows), tree, self._transformation.init(tree), jnp.float32(1)]

        return coupling.find(steps, arguments, "row", row)

    @functools.cached_property
    def keeps_params(self) -> bool | None:
        """Whether its state starts from the parameters' values, as that of SAM or of a schedule-free rule does."""
        trace = attempt(lambda: jax.make_jaxpr(self._transformation.init)(_samples((2, 3))[0]))
        return None if trace is None else any(jax_internals.used_arguments(trace))

    @functools.cached_property
    def ignores_shapes(self) -> bool | None:
        """Whether one flat array gets the same updates as its entries split into a matrix and a vector."""

        def both(param: jax.Array, grad: jax.Array) -> tuple[jax.Array, ...]:
            split = self._updates(*({"a": x[:6].reshape(2, 3), "b": x[6:]} for x in (param, grad)))
            return self._updates({"a": param}, {"a": grad})["a"], split["a"].ravel(), split["b"]

        def compare() -> bool:
            results = _evaluate(both, *_samples((8,)))
            return results is None or _agree(results[0], np.concatenate(results[1:]))

        return attempt(compare)

    @functools.cached_property
    def accumulates(self) -> bool | None:
        """Whether `optax.MultiSteps` is a part of it."""
        state = attempt(lambda: jax.eval_shape(self._transformation.init, _samples((2, 3))[0]))
        return None if state is None else any("mini_step" in path.split("/") for path in flatten(state)[0])

    @functools.cached_property
    def gains(self) -> np.ndarray | None:
        """The nonzero outputs of some steps over their gradients: negative for a step downhill."""
        found = self._bare_gains
        return found[found != 0] if found is not None and found.any() else None

    def reversed_among(self, paths: Collection[str], as_tree: Callable[[Arrays], PyTree]) -> list[str]:
        """The leaves whose output points against their input. While a rate is 0, the sign of the zeros tells."""
        if self._bare_gains is None:  # It may have a mask, or ask for the loss.
            gains = functools.partial(self._gains_on, lambda array: as_tree(dict.fromkeys(paths, array)))
            found = gains("value_fn") or gains("obj_fn")
        else:
            found = dict.fromkeys(paths, self._bare_gains)
        weights = _samples((2, 3))[1] ** 2
        return [path for path, x in found.items() if (x * weights).sum() < 0 or np.signbit(x).all()]

    @functools.cached_property
    def _bare_gains(self) -> np.ndarray | None:
        return self._gains_on(lambda array: array).get("")

    def _gains_on(self, tree_of: Callable[[jax.Array], PyTree], loss_as: str = "") -> dict[str, np.ndarray]:
        """As `gains`, with zeros, for each leaf of a tree made from one array. It is given a loss as `loss_as`."""

        def ratios(param: jax.Array, grad: jax.Array) -> PyTree:
            params = tree_of(param)
            updates, _ = self._history(params, tree_of(grad), self._transformation.init(params), loss_as)
            return {path: x / (_FACTORS[:, None, None] * grad[None]) for path, x in flatten(updates)[0].items()}

        return attempt(lambda: _evaluate(ratios, *_samples((2, 3)))) or {}

    def _updates(self, params: PyTree, grads: PyTree) -> PyTree:
        """The mean update of a short run."""
        updates, _ = self._history(params, grads, self._transformation.init(params))
        return jax.tree.map(lambda update: update.mean(0), updates)

    def _history(self, params: PyTree, grads: PyTree, state: PyTree, loss_as: str = "") -> tuple[PyTree, PyTree]:
        """Every update of a short run, and its last state."""

        def one(carry: PyTree, factor: jax.Array) -> tuple[PyTree, PyTree]:
            scaled = jax.tree.map(lambda grad: grad * factor, grads)

            def loss(tree: PyTree) -> jax.Array:
                terms = jax.tree.map(lambda x, at, g: jnp.sum((x - at) * (g + (x - at) / 2)), tree, carry[0], scaled)
                return sum(jax.tree.leaves(terms), factor)

            extra = {loss_as: loss, "grad": scaled} if loss_as else {}
            updates, state = self._transformation.update(scaled, carry[1], carry[0], value=factor, **extra)
            new = jax.tree.map(jnp.add, carry[0], updates), state
            return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, carry), updates

        (_, state), updates = jax.lax.scan(one, jax.tree.map(jnp.asarray, (params, state)), jnp.asarray(_FACTORS))
        return updates, state


def attempt(experiment: Callable[[], T]) -> T | None:
    """The result of an experiment, or None if it raises."""
    try:
        return experiment()
    except Exception:  # The user's code may fail in any way on a tree that it was not written for.
        return None
