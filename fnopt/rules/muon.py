"""Muon: momentum, orthogonalized."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.optim import hyper, selection
from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, number
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Mask, Span
from fnopt.params.paths import Arrays, PyTree
from fnopt.params.static import Static
from fnopt.rules.adam import adam_formula, corrected_mean, with_decay
from fnopt.rules.formula import Updated
from fnopt.rules.roots import sqrt
from fnopt.rules.rule import Options, Rule, builtin_rule

Coefficients = tuple[float, float, float]
_Checked = tuple[Any, ...]
"""Three coefficients for all iterations, or a tuple of three for each."""
_Axes = tuple[tuple[int, ...], ...]
"""The input axes and the output axes of a leaf. It is empty for a leaf that gets AdamW."""

_LARGEST = 2.0**20  # Up to here a fourth power does not overflow, and from here `eps` does not matter.
_STANDARD = (3.4445, -4.7750, 2.0315)
_PRESETS = {
    "standard": _STANDARD,
    "dion": (  # Ahn et al., 2025
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def _norm(x: jax.Array) -> jax.Array:
    return sqrt(jnp.sum(x**2, (-2, -1), keepdims=True))


# What a wide matrix is divided by, so that no singular value is above 1.
_PRECONDITIONINGS: dict[str, Callable[[jax.Array, Scalar], jax.Array]] = {
    "frobenius": lambda x, eps: _norm(x) + eps,
    "spectral": lambda x, eps: jnp.linalg.matrix_norm(x, keepdims=True, ord=2) + eps,
    "aol": lambda x, eps: sqrt(jnp.maximum(abs(x @ x.mT).sum(-1, keepdims=True), 1e-8)),
    "schatten": lambda x, eps: sqrt(jnp.maximum(_norm(x @ x.mT), 1e-8)),
}


def _orthogonalize(x: jax.Array, coefficients: _Checked, steps: int, preconditioning: str, eps: Scalar) -> jax.Array:
    """Push the singular values of each matrix towards 1 by Newton-Schulz iteration."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalize(x.mT, coefficients, steps, preconditioning, eps).mT

    def iterate(x: jax.Array, of_this_step: jax.Array | None) -> tuple[jax.Array, None]:
        a, b, c = coefficients if of_this_step is None else of_this_step
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x, None

    per_step = jnp.asarray(coefficients, x.dtype) if isinstance(coefficients[0], tuple) else None
    largest = jax.lax.stop_gradient(jnp.max(abs(x), (-2, -1), keepdims=True, initial=0))
    x = x / jnp.maximum(largest / _LARGEST, 1)
    x = x / _PRECONDITIONINGS[preconditioning](x, eps)
    return jax.lax.scan(iterate, x, per_step, length=steps if per_step is None else None)[0]


def _as_matrices(
    x: jax.Array, inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """`x` as a batch of matrices with these axes merged into their two, and the function that undoes that."""
    batch = tuple(axis for axis in range(x.ndim) if axis not in inputs + outputs)
    moved = x.transpose(order := batch + inputs + outputs)
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, inputs, outputs)]
    return moved.reshape(shape), lambda y: y.reshape(moved.shape).transpose(np.argsort(order).tolist())


def _checked_coefficients(given: object, steps: int) -> _Checked:
    found: Any = _PRESETS.get(given, ()) if isinstance(given, str) else given
    shape = jax.eval_shape(jnp.asarray, found).shape
    if shape == (3,):
        return tuple(number("muon", "ns_coeffs", value) for value in found)
    if shape[1:] != (3,) or shape[0] > steps:
        raise ValueError(
            f"muon needs three ns_coeffs, three for each of at most ns_steps={steps} steps, or one of "
            f"{list(_PRESETS)}, but got {given!r}."
        )
    return tuple(_checked_coefficients(triple, steps) for triple in found)


@builtin_rule(
    init=lambda param, values: {"nu": None} if param.ndim > 1 and values["axes"] != () else {},
    span=lambda ndim: "leaf" if ndim > 1 else "element",
    idle=lambda values: "it is the AdamW inside Muon (fnopt.adamw has one)",
    rates=("lr", "adam_learning_rate"),
)
def _muon(
    param: jax.Array,
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array | None,
    *,
    lr: Scalar,
    count: jax.Array,
    ns_coeffs: _Checked,
    ns_steps: int,
    beta: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    nesterov: bool,
    adam_b1: Scalar,
    adam_b2: Scalar,
    adam_eps_root: Scalar,
    adam_weight_decay: Scalar,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_learning_rate: Scalar | None = None,
    consistent_rms: Scalar | None = None,
    axes: _Axes | None = None,
) -> Updated:
    if nu is not None:
        adam = {"b1": adam_b1, "b2": adam_b2, "eps_root": adam_eps_root, "weight_decay": adam_weight_decay}
        lr = lr if adam_learning_rate is None else adam_learning_rate
        return adam_formula.function(param, grad, mu, nu, lr=lr, count=count, eps=eps, nesterov=nesterov, **adam)
    mu = beta * mu + (1 - beta) * grad
    mean = corrected_mean(mu, grad, beta, count, nesterov)
    matrices, restored = (mean, lambda x: x) if axes is None else _as_matrices(mean, *axes)
    step = _orthogonalize(matrices, ns_coeffs, ns_steps, preconditioning, eps)
    if adaptive:
        step *= jnp.sum(matrices * step, (-2, -1) if axes is None else None, keepdims=True)
    inputs, outputs = matrices.shape[-2:]
    if consistent_rms is None:
        step *= math.sqrt(max(1, outputs / inputs))
    else:
        step *= math.sqrt(max(inputs, outputs)) * consistent_rms
    return param - lr * with_decay(restored(step), param, weight_decay), mu, None


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _WithAxes(Rule):
    """Muon with `muon_weight_dimension_numbers`, from which each leaf gets its own `axes`."""

    numbers: Static

    def _overrides_by_path(self, label: str, params: PyTree, leaves: Arrays) -> dict[str, dict[str, Hashable]]:
        masked, what = super()._overrides_by_path(label, params, leaves), f"muon_weight_dimension_numbers of {label}"
        found = selection.for_each_leaf(self.numbers.value, params, leaves, what, _is_dimension_numbers)
        return {p: masked.get(p, {}) | {"axes": _checked_axes(x, p, leaves[p].shape)} for p, x in found.items()}

    def span(self, ndim: int) -> Span:
        return "leaf" if self.hyperparameters["axes"] else "element"

    def arguments(self) -> Hyperparameters:
        return {**super().arguments(), "muon_weight_dimension_numbers": self.numbers.value}


def _is_dimension_numbers(node: object) -> bool:
    return node is None or hasattr(node, "reduction_axis")


def _checked_axes(numbers: Any, path: str, shape: tuple[int, ...]) -> _Axes:
    if numbers is None:
        return ()
    if _is_dimension_numbers(numbers):
        sides = [np.atleast_1d(side).tolist() for side in (numbers.reduction_axis, numbers.output_axis)]
        axes = [axis for side in sides for axis in side]
        if all(sides) and len({x % len(shape) for x in axes if -len(shape) <= x < len(shape)}) == len(axes):
            return tuple(tuple(axis % len(shape) for axis in side) for side in sides)
    raise ValueError(
        f"muon has the dimension numbers {numbers!r} for {path!r}, which has shape {shape}. Give an "
        "optax.contrib.MuonDimensionNumbers that names different axes of it, or None for AdamW."
    )


def muon(
    lr: Rate | None = None,
    ns_coeffs: Coefficients | Sequence[Coefficients] | str = _STANDARD,
    ns_steps: int = 5,
    beta: Rate = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: Rate = 0.9,
    adam_b2: Rate = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: Rate | None = None,
    muon_weight_dimension_numbers: PyTree = None,
    consistent_rms: Scalar | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Muon (Jordan et al., 2024) for matrices of shape `[..., inputs, outputs]`, as `optax.contrib.muon`.

        mu = beta * mu + (1 - beta) * grad
        step = orthogonalize(bias-corrected Nesterov mean) * sqrt(max(1, outputs / inputs))
        param = param - lr * (step + weight_decay * param)

    Leading axes are a batch of matrices, which Optax would give to AdamW. Vectors and scalars get AdamW
    with the `adam_` hyperparameters, as in Optax. Muon couples rows, so give tables another rule. For a weight
    stored as `[outputs, inputs]`, as Equinox's are, only the factor under the root differs.

    `muon_weight_dimension_numbers` names other axes. It is a tree, a prefix of one or a function from the parameters
    to either, with None for a leaf that gets AdamW and an `optax.contrib.MuonDimensionNumbers` for any other: for an
    attention kernel of shape `[inputs, heads, size]`, `MuonDimensionNumbers(0, (1, 2))`.

    `consistent_rms` replaces the root by `consistent_rms * sqrt(max(inputs, outputs))`, and `adaptive` multiplies
    the step by its inner product with the mean. `ns_coeffs` may be `"dion"`, or give three numbers for each iteration.

    >>> opt, w = muon(1.0), jnp.zeros((2, 2))
    >>> step = opt.update(w, jnp.diag(jnp.array([100.0, 10.0])), opt.init(w))[0]
    >>> bool(0.6 < step[1, 1] / step[0, 0] < 1.6)
    True
    """
    if preconditioning not in _PRECONDITIONINGS:
        raise ValueError(f"muon needs preconditioning to be one of {list(_PRECONDITIONINGS)}, not {preconditioning!r}.")
    steps = hyper.count("muon", "ns_steps", ns_steps)
    betas = {"beta": beta, "adam_b1": adam_b1, "adam_b2": adam_b2}
    others = {"eps": eps, "adam_eps_root": adam_eps_root}
    values = {
        "ns_coeffs": _checked_coefficients(ns_coeffs, steps),
        "ns_steps": steps,
        "preconditioning": preconditioning,
        "weight_decay": hyper.rate("muon", "weight_decay", weight_decay),
        **hyper.flags("muon", nesterov=nesterov, adaptive=adaptive),
        **{name: hyper.rate("muon", name, value, below=1) for name, value in betas.items()},
        **{name: number("muon", name, value, low=0) for name, value in others.items()},
        "adam_weight_decay": hyper.rate("muon", "adam_weight_decay", adam_weight_decay),
    }
    if adam_learning_rate is not None:
        values["adam_learning_rate"] = hyper.rate("muon", "adam_learning_rate", adam_learning_rate)
    if consistent_rms is not None:
        values["consistent_rms"] = hyper.positive("muon", "consistent_rms", consistent_rms)
    opt = _muon.build("muon", lr, values, weight_decay_mask, **options)
    if muon_weight_dimension_numbers is None:
        return opt
    return Optimizer(_WithAxes(**vars(opt._node), numbers=Static(muon_weight_dimension_numbers)))
