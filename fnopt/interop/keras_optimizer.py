"""An fnopt optimizer's state as Keras variables, which Keras's callbacks and files know how to handle."""

import operator
import re
import types
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import keras

from fnopt.optim.combinators import freeze
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.state import State
from fnopt.params import paths
from fnopt.params.paths import Arrays

Variable: Any = keras.Variable  # Keras chooses the class when it is imported.


def variables_by_path(model: keras.Model) -> dict[str, Any]:
    """The trainable variables and then the others. A second layer with the same path is called `layer#2`."""
    found: dict[str, Any] = {}
    for variable in [*model.trainable_variables, *model.non_trainable_variables]:
        path, count = variable.path, 1
        while path in found:
            count += 1
            path = f"{variable.path.rpartition('/')[0]}#{count}/{variable.name}"
        found[path] = variable
    return found


class _Rate(Variable):
    """A learning rate whose `assign` reaches the optimizer."""

    def __init__(self, value: jax.Array, optimizer: "KerasOptimizer") -> None:
        super().__init__(value, trainable=False, name="learning_rate")
        self._optimizer = optimizer

    def assign(self, value: Any) -> jax.Array:
        self._optimizer.learning_rate = value = super().assign(value)
        return value


class KerasOptimizer(keras.Optimizer):
    """What `compile_keras` makes `model.optimizer`."""

    def __init__(self, model: keras.Model, opt: Optimizer) -> None:
        super().__init__(learning_rate=lambda: self.learning_rate, name="fnopt")
        self._opt = opt
        self._model: Any = weakref.ref(model)  # Keras would load it as a part of its own optimizer, without end.
        self._tree = types.SimpleNamespace()  # It would also rebuild a list or a `State` that is an attribute.

    @property
    def opt(self) -> Optimizer:
        """The fnopt optimizer, with the model's non-trainable variables frozen."""
        if self.built:
            return self._opt
        frozen = list(variables_by_path(self._model()))[len(self._model().trainable_variables) :]
        return freeze(self._opt, frozen) if frozen else self._opt

    def get_state(self) -> tuple[Arrays, State]:
        """The model's variables by path and the optimizer's state, for the methods of `opt`."""
        model = self._synced_model()
        params = {path: variable.value for path, variable in variables_by_path(model).items()}
        return params, self.as_state([variable.value for variable in self.variables])

    def set_state(self, params: Arrays, state: State) -> None:
        """Assign what a method of `opt` returned, such as `reset_rows`."""
        for path, variable in variables_by_path(self._synced_model()).items():
            variable.assign(params[path])
        for variable, value in zip(self.variables, self.as_values(state), strict=True):
            variable.assign(value)

    @property
    def learning_rate(self) -> Any:
        """The rate of the first rule. Setting it scales every rule and schedule by one factor."""
        return _Rate(self._rate(self.get_state()[1]), self)

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        (params, state), learning_rate = self.get_state(), float(learning_rate)
        if configured := self._rate(state := self.opt.set_lr(state)):
            self.set_state(params, self.opt.set_lr(state, scale=learning_rate / configured))
        else:
            self.set_state(params, self.opt.set_lr(state, learning_rate))

    def build(self, variables: Sequence[Any]) -> None:
        opt, by_path = self.opt, variables_by_path(self._model())
        state = opt.init({path: variable.value for path, variable in by_path.items()})
        state.log["made_by"] *= 0  # Weights that are saved before the first step may be loaded under any rate.
        leaves, self._tree.structure = paths.flatten(state)

        # Keras stores variables by position, and the next model may have `dense_9` and `dense_10` in place of `dense`
        # and `dense_1`. So they follow the order of the weights, not of their names.
        places = {path: f"{place:09}" for place, path in enumerate(by_path)}
        pattern = re.compile("|".join(map(re.escape, sorted(places, key=len, reverse=True))))
        names = sorted(leaves, key=lambda name: (name != "step", pattern.sub(lambda found: places[found[0]], name)))
        positions = {name: position for position, name in enumerate(leaves)}
        self._tree.order = [positions[name] for name in names]
        self._tree.keys = {positions[name]: jax.random.key_impl(x) for name, x in leaves.items() if paths.is_key(x)}
        for name, leaf in zip(names[1:], self.as_values(state)[1:]):  # `step` is kept in Keras's `iterations`.
            layout = leaf.sharding if isinstance(leaf.sharding, jax.NamedSharding) else None
            self._track_variable(Variable(leaf, trainable=False, layout=layout, name=name.replace("/", ".")))
        self._opt = opt
        super().build(variables)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "opt": repr(self._opt)}

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) > 1:
            self._synced_model()
        if self.built:
            super().load_own_variables(store)

    def update_step(self, *_: Any) -> NoReturn:
        raise TypeError(
            "The optimizer from compile_keras takes its own gradients, in `fit` and `train_on_batch`. In a loop of "
            "your own, use fnopt.train_step on a loss that calls `model.stateless_call`."
        )

    def as_values(self, state: State) -> list[jax.Array]:
        """The state as the values of `variables`."""
        leaves = jax.tree.leaves(state)
        for position in self._tree.keys:  # Keras has no dtype for a random key.
            leaves[position] = jax.random.key_data(leaves[position])
        self._tree.state, self._tree.values = state, [leaves[position] for position in self._tree.order]
        return list(self._tree.values)

    def as_state(self, values: Sequence[jax.Array]) -> State:
        """The inverse of `as_values`. It gives back the very object if it can, which `opt` need not check again."""
        if all(map(operator.is_, values, self._tree.values)):
            return self._tree.state
        by_position = dict(zip(self._tree.order, values))
        by_position |= {i: jax.random.wrap_key_data(by_position[i], impl=impl) for i, impl in self._tree.keys.items()}
        return self._tree.structure.unflatten(by_position[position] for position in range(len(values)))

    def _synced_model(self) -> keras.Model:
        """The model, with this optimizer built for it. In mid-epoch Keras holds the values apart from the variables."""
        model = self._model()
        model.state_sync()
        if not self.built:
            self.build(model.trainable_variables)
        return model

    def _rate(self, state: State) -> jax.Array:
        info = self.opt.info(state, wait=False)
        for label in self.opt._stages:
            if "lr_fixed" in state.stages[label]:
                return info[f"{label}/lr"]
        raise ValueError(
            "Keras asked for the learning rate, which an Optax rule hides. Use one of fnopt's rules, such as "
            "fnopt.adam, or give Optax a schedule in place of the callback."
        )


@keras.saving.register_keras_serializable("fnopt", "SavedOptimizer")
class SavedOptimizer(keras.Optimizer):
    """Stands for the optimizer in a `.keras` file, since that may hold any Python function and a file must not."""

    def build(self, variables: Sequence[Any]) -> None:
        pass

    def save_own_variables(self, store: Any) -> None:
        pass

    load_own_variables = save_own_variables

    @property
    def variables(self) -> NoReturn:
        """`fit` asks for them just before it takes the weights out of the model, which a later error would lose."""
        raise ValueError(
            "This model was trained with fnopt, and its file holds the optimizer's state but not the optimizer. To "
            "go on, call `fnopt.interop.compile_keras(model, opt, ...)` and then `model.load_weights(file)`."
        )


# A program that has not imported this module then loads Keras's abstract optimizer in its place, and can evaluate.
SavedOptimizer.__module__, SavedOptimizer.__name__ = keras.Optimizer.__module__, keras.Optimizer.__name__
