"""`compile_keras`: Keras's own `fit`, with fnopt's `train_step` in place of its step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax import lax

from fnopt.interop.keras_optimizer import KerasOptimizer, SavedOptimizer, variables_by_path
from fnopt.interop.lag import with_lag
from fnopt.optim.combinators import OptimizerLike, loss_scale, node_of
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.train import TrainStep, train_step
from fnopt.params import interrupts, paths
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.params.warning import warn
from fnopt.sparse.causes import is_large_table

KerasState = tuple[list[jax.Array], list[jax.Array], list[jax.Array], list[jax.Array]]
"""The values of the trainable variables, of the other ones, of the optimizer's and of the metrics'."""


def compile_keras(
    model: keras.Model,
    opt: OptimizerLike,
    *,
    sparse: Pattern | None = None,
    dense: Pattern | None = None,
    **arguments: Any,
) -> None:
    """As `model.compile`, after which `fit` and `train_on_batch` cost only the table rows that a batch touches.

    Weights are up to date whenever they are read, under `exact` too. A step is always compiled, whatever `run_eagerly`
    says. `mixed_float16` adds `loss_scale`, unless `auto_scale_loss=False`.

    Files hold the optimizer's state, but not `opt`. So a loaded model predicts and evaluates as it is. To resume
    training, call `compile_keras` on it and then `load_weights` with the same file.

    Args:
        model: A Keras 3 model on the JAX backend. It may override `compute_loss`, but not `train_step`.
        opt: The optimizer. Its patterns match the `path` of each variable, such as `"users/embeddings"`.
        sparse: As for `train_step`.
        dense: As for `train_step`.
        **arguments: For `model.compile`, such as `loss` and `metrics`.

    >>> import fnopt, numpy as np
    >>> model = keras.Sequential([keras.layers.Embedding(3, 1, embeddings_initializer="zeros")])
    >>> compile_keras(model, fnopt.sgd(0.25), loss="mse")
    >>> _ = model.fit(np.int32([1]), np.float32([[1]]), verbose=0)
    >>> model.get_weights()[0].tolist()
    [[0.0], [0.5], [0.0]]
    """
    if keras.backend.backend() != "jax" or keras.config.is_nnx_enabled():
        raise ValueError(
            "compile_keras needs Keras's JAX backend, without NNX. Set the environment variables KERAS_BACKEND=jax "
            "and KERAS_NNX_ENABLED=false before Keras is imported."
        )
    if not isinstance(model, keras.Model):
        raise TypeError(f"compile_keras needs a keras.Model and then the optimizer, but got {type(model).__name__}.")
    if type(model).train_step is not keras.Model.train_step:
        raise TypeError(
            f"{type(model).__name__} overrides train_step, which compile_keras would pass over. Move its loss to "
            "compute_loss, and its metrics to compute_metrics."
        )
    opt = Optimizer(with_lag(node_of(opt, "compile_keras"), False))
    scales_loss = arguments.pop("auto_scale_loss", True) and model.dtype_policy.name == "mixed_float16"
    if scales_loss and not any(stage.kind == "loss_scale" for stage in opt._stages.values()):
        opt = loss_scale(opt)
    model.compile(optimizer=SavedOptimizer(0.0), auto_scale_loss=False, **arguments)  # This is what a file records.
    model.optimizer = KerasOptimizer(model, opt)
    make_step = functools.partial(train_step, has_aux=True, sparse=sparse, dense=dense)
    model.make_train_function = functools.partial(_make_train_function, model, make_step)


def _make_train_function(model: Any, make_step: Callable[..., TrainStep], force: bool = False) -> None:
    """Have Keras wrap the step as it does its own, but without `jit`, inside which `exact` could not lag unseen."""
    if not isinstance(model.optimizer, KerasOptimizer):  # It has been compiled again.
        return type(model).make_train_function(model, force)
    if list(map(id, model.trainable_variables)) != list(map(id, model.optimizer._trainable_variables)):
        raise ValueError("The trainable weights have changed since the optimizer was built. Call compile_keras again.")
    if model.train_function is None or force:
        model.train_step, was_eager, model.run_eagerly = _Step(model, make_step), model.run_eagerly, True
        type(model).make_train_function(model, force)
        model.run_eagerly = was_eager
        del model.train_step
        function: Any = model.train_function
        model.train_function = interrupts.postponed(function)  # Keras stores only the results of its last step.


class _Step:
    """As `keras.Model.train_step`. All variables are parameters, so that ids into a frozen table are checked too."""

    def __init__(self, model: keras.Model, make_step: Callable[..., TrainStep]) -> None:
        self._model, self._optimizer, self._variables = model, model.optimizer, variables_by_path(model)
        self._trainable = list(self._variables)[: len(model.trainable_variables)]
        self._others = list(self._variables)[len(self._trainable) :]
        self._step, self._constraints = make_step(self._loss, self._optimizer.opt), {}
        if float8 := [path for path in self._trainable if self._variables[path].overwrite_with_gradient]:
            raise ValueError(f"compile_keras cannot train the float8 scales {paths.listing(float8)}. Use bfloat16.")
        for path in self._trainable:
            if (variable := self._variables[path]).constraint:
                self._constraints[path] = jax.jit(variable.constraint)
                if variable.name == "embeddings" and is_large_table(variable.shape[0], variable.shape):
                    warn(
                        f"Each step on {path!r} costs the whole table because of its Keras constraint. In its place, "
                        "chain the rule with one of fnopt's, such as fnopt.max_norm, which acts on the touched rows."
                    )

    def __call__(self, values: KerasState, data: PyTree) -> tuple[Arrays, KerasState]:
        trainable, others, own, metrics = values
        params, state = dict(zip(self._variables, [*trainable, *others])), self._optimizer.as_state(own)
        try:
            params, state, (_, (changed, logs, metrics)) = self._step(params, state, metrics, data)
        except BaseException:  # `fit` has taken the values out of the variables, and would not put them back.
            self._model.state_sync()
            variables = [*self._variables.values(), *self._optimizer.variables, *self._model.metrics_variables]
            for variable, value in zip(variables, [*trainable, *others, *own, *metrics]):
                variable.assign(value)
            raise
        params = params | changed | {path: constrain(params[path]) for path, constrain in self._constraints.items()}
        return logs, (*self._lists(params), self._optimizer.as_values(state), metrics)

    def _lists(self, params: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        return [params[path] for path in self._trainable], [params[path] for path in self._others]

    def _loss(self, params: Arrays, metrics: list[jax.Array], data: PyTree) -> tuple[jax.Array, PyTree]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        loss, (_, predicted, others, metrics) = self._model.compute_loss_and_updates(
            *self._lists(params), metrics, x, y, weights, training=True, optimizer_variables=[]
        )
        value, predicted = lax.stop_gradient((loss, predicted))
        logs, metrics = self._model._update_metrics_variables(metrics, value, x, y, predicted, weights)
        # Returning a frozen table would copy it. And the NaN that a bad id reads must not reach the batch statistics.
        changed = {
            path: jnp.where(jnp.isfinite(value), new, params[path]) if paths.is_trainable(new) else new
            for path, new in zip(self._others, others)
            if new is not params[path]
        }
        return loss, (changed, logs, metrics)
