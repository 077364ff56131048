import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.training import train_state

import fnopt
from fnopt import interop
from tests.advice.helpers import case, f32, following, trained

W, SGD = f32(1, 2), fnopt.sgd(1.0)


class Net(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.array(W))


def loss(model):
    return model.w[...][np.array([0])].sum()


def with_optimizer(make, first=lambda model: model):
    optimizer = make(model := Net(), SGD, wrt=nnx.Param)
    optimizer.update(first(model), nnx.grad(loss)(model))
    return model.w[...]


def with_train_state(kind):
    return kind.create(apply_fn=None, params={"w": W}, tx=SGD).apply_gradients(grads={"w": f32(1, 0)}).params["w"]


def split_and_merged():
    graphdef, params, rest = nnx.split(Net(), nnx.Param, ...)
    return trained(SGD, params, lambda params: loss(nnx.merge(graphdef, params, rest, copy=True)))[0]["w"][...]


test_flax = following(
    case(
        "Train it with fnopt.interop.NNXOptimizer. Or split it with",
        lambda: SGD.init(Net()),
        lambda: with_optimizer(interop.NNXOptimizer),
        split_and_merged,
        gives=[0, 2],
    ),
    case(
        "use fnopt.interop.NNXOptimizer in place of nnx.Optimizer",
        lambda: with_optimizer(nnx.Optimizer),
        lambda: with_optimizer(interop.NNXOptimizer),
        gives=[0, 2],
    ),
    case(
        "fnopt.interop.TrainState in place of Flax's",
        lambda: with_train_state(train_state.TrainState),
        lambda: with_train_state(interop.TrainState),
        gives=[0, 2],
    ),
    case(
        "Pass the module itself",
        lambda: with_optimizer(interop.NNXOptimizer, lambda model: nnx.Dropout(0.5)),
        lambda: with_optimizer(interop.NNXOptimizer),
        gives=[0, 2],
    ),
)
