"""Rules that divide by the root of all squared gradients so far."""

from typing import Unpack

import jax
import jax.numpy as jnp

from fnopt.engine.indexing import along_rows
from fnopt.optim.hyper import Hyperparameters, Rate, Scalar, number
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.stage import Idle
from fnopt.rules.formula import SlotValues, Updated
from fnopt.rules.roots import inverse_sqrt, sqrt
from fnopt.rules.rule import Options, builtin_rule


def _at_least_zero(owner: str, **values: Scalar) -> dict[str, Scalar]:
    return {name: number(owner, name, value, low=0) for name, value in values.items()}


def _total(param: jax.Array, values: Hyperparameters) -> SlotValues:
    return {"total": values["initial_accumulator_value"]}


@builtin_rule(init=_total, idle=lambda values: Idle())
def _adagrad(
    param: jax.Array, grad: jax.Array, total: jax.Array, *, lr: Scalar, initial_accumulator_value: Scalar, eps: Scalar
) -> Updated:
    total = total + grad**2
    return param - lr * (grad * inverse_sqrt(total + eps)), total


def adagrad(
    lr: Rate | None = None, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7, **options: Unpack[Options]
) -> Optimizer:
    """Adagrad (Duchi et al., 2011), as `optax.adagrad`.

        total = total + grad**2
        param = param - lr * grad / sqrt(total + eps)

    A zero gradient changes nothing, so updating only the touched rows is already exact. PyTorch starts
    `total` at 0 and has `eps` outside the root.

    >>> opt, w = adagrad(0.5, initial_accumulator_value=0.0, eps=0.0), jnp.ones(2)
    >>> opt.update(w, jnp.array([4.0, 0.0]), opt.init(w))[0].tolist()
    [0.5, 1.0]
    """
    values = _at_least_zero("adagrad", initial_accumulator_value=initial_accumulator_value, eps=eps)
    return _adagrad.build("adagrad", lr, values, **options)


@builtin_rule(
    init=lambda param, values: {"total": jnp.full(param.shape[:1], values["initial_accumulator_value"])},
    span="row",
    idle=lambda values: Idle(),
)
def _rowwise_adagrad(
    param: jax.Array, grad: jax.Array, total: jax.Array, *, lr: Scalar, initial_accumulator_value: Scalar, eps: Scalar
) -> Updated:
    total = total + jnp.mean(grad**2, axis=tuple(range(1, grad.ndim)))
    return param - lr * (grad * along_rows(inverse_sqrt(total + eps), grad.ndim)), total


def rowwise_adagrad(
    lr: Rate | None = None, initial_accumulator_value: Scalar = 0.0, eps: Scalar = 1e-10, **options: Unpack[Options]
) -> Optimizer:
    """Adagrad with one number for each row, so that the slots are a small fraction of the table.

        total = total + mean(grad**2 over the row)
        param = param - lr * grad / sqrt(total + eps)

    `total` starts at 0, as in FBGEMM, which has `eps` outside the root. Each entry of a vector is a row.

    >>> opt, w = rowwise_adagrad(0.5), jnp.zeros((1, 2))
    >>> opt.update(w, jnp.array([[4.0, -4.0]]), opt.init(w))[0].tolist()
    [[-0.5, 0.5]]
    """
    values = _at_least_zero("rowwise_adagrad", initial_accumulator_value=initial_accumulator_value, eps=eps)
    return _rowwise_adagrad.build("rowwise_adagrad", lr, values, **options)


@builtin_rule(init=_total, idle=lambda values: "it recomputes every row from its slots and the present rate")
def _ftrl(
    param: jax.Array,
    grad: jax.Array,
    total: jax.Array,
    z: jax.Array,
    *,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    beta: Scalar,
    initial_accumulator_value: Scalar,
) -> Updated:
    before, total = total, total + grad**2
    safe_lr = jnp.where(lr == 0, 1, lr)
    new_z = z + grad - (sqrt(total) - sqrt(before)) / safe_lr * param
    shrunk = jnp.clip(new_z, -l1, l1) - new_z
    new_param = shrunk / jnp.where(shrunk == 0, 1, (beta + sqrt(total)) / safe_lr + l2)
    return jnp.where(lr == 0, param, new_param), total, jnp.where(lr == 0, z, new_z)


def ftrl(
    lr: Rate | None = None,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    beta: Scalar = 0.0,
    initial_accumulator_value: Scalar = 0.1,
    **options: Unpack[Options],
) -> Optimizer:
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` makes weights exactly zero.

        z = z + grad - (sqrt(total + grad**2) - sqrt(total)) / lr * param
        total = total + grad**2
        param = 0 if abs(z) <= l1 else -(z - sign(z) * l1) / ((beta + sqrt(total)) / lr + l2)

    A row is recomputed from its slots, so most of its initial value is lost when it is first touched. While
    the rate is 0 only `total` changes.

    >>> opt, w = ftrl(1.0, l1=1.0, initial_accumulator_value=0.0), jnp.zeros(2)
    >>> opt.update(w, jnp.array([4.0, 0.5]), opt.init(w))[0].tolist()
    [-0.75, 0.0]
    """
    values = _at_least_zero("ftrl", l1=l1, l2=l2, beta=beta, initial_accumulator_value=initial_accumulator_value)
    return _ftrl.build("ftrl", lr, values, **options)
