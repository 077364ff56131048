import keras
import numpy as np
import optax
from keras import callbacks, layers

import fnopt
from fnopt.interop import compile_keras
from tests.advice.helpers import case, following

SGD = fnopt.sgd(1.0)
IDS, TARGETS = np.zeros(1, np.int32), np.zeros((1, 1), np.float32)


def table(rows=2, width=1, **options):
    embedding = layers.Embedding(rows, width, embeddings_initializer="ones", **options)
    return keras.Sequential([keras.Input((), dtype="int32"), embedding])


def fitted(model, opt=SGD, between=lambda model: None, **options):
    """The first entry after one step, whose gradient is 1 if the table has one column."""
    compile_keras(model, opt, loss="mae")
    between(model)
    model.fit(IDS, TARGETS, verbose=0, **options)
    return model.get_weights()[0].flat[0]


class OwnStep(keras.Sequential):
    def train_step(self, state, data):
        return super().train_step(state, data)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 3 * y_pred.sum()


def in_own_loop():
    model = table()
    others = [variable.value for variable in model.non_trainable_variables]
    step = fnopt.train_step(lambda params: model.stateless_call(params, others, IDS)[0].sum(), SGD)
    params = [variable.value for variable in model.trainable_variables]
    return step(params, SGD.init(params))[0][0][0, 0]


def by_hand(model):
    model.optimizer.apply([np.ones((2, 1), np.float32)], model.trainable_variables)


def with_frozen_bias(then=lambda model: None):
    model = keras.Sequential([*table().layers, layers.Dense(1, kernel_initializer="ones")])
    model.build((None,))
    fitted(model, fnopt.sgd(0.0))
    model.layers[-1].trainable = False
    then(model)
    model.fit(IDS, TARGETS, verbose=0)
    return model.get_weights()[0][0, 0]


def with_policy(name):
    dense = layers.Dense(1, kernel_initializer="ones", dtype=name)
    return fitted(keras.Sequential([keras.Input((), dtype="int32"), *table().layers, dense]))


HALF = {"callbacks": [callbacks.LearningRateScheduler(lambda epoch: 0.5)]}

test_keras = following(
    case("Use bfloat16", lambda: with_policy("float8_from_float32"), lambda: with_policy("mixed_bfloat16"), gives=0),
    case(
        "Move its loss to compute_loss",
        lambda: fitted(OwnStep(table().layers)),
        lambda: fitted(OwnLoss([keras.Input((), dtype="int32"), *table().layers])),
        gives=-2,
    ),
    case(
        "use fnopt.train_step on a loss that calls `model.stateless_call`",
        lambda: fitted(table(), between=by_hand),
        in_own_loop,
        gives=0,
    ),
    case(
        "Use one of fnopt's rules, such as fnopt.adam, or give Optax a schedule in place of the callback",
        lambda: fitted(table(), optax.adam(1.0), **HALF),
        lambda: fitted(table(), fnopt.adam(1.0), **HALF),
        lambda: fitted(table(), fnopt.from_optax(optax.adam(lambda step: 0.5), rowwise=True)),
        gives=0.5,
    ),
    case(
        "Call compile_keras again",
        with_frozen_bias,
        lambda: with_frozen_bias(lambda model: compile_keras(model, SGD, loss="mae")),
        gives=0,
    ),
    case(
        "chain the rule with one of fnopt's, such as fnopt.max_norm",
        lambda: fitted(table(2**16, embeddings_constraint="max_norm")),
        lambda: fitted(table(2**16), fnopt.chain(fnopt.sgd(5.0), fnopt.max_norm(2.0))),
        gives=-2,
    ),
)
