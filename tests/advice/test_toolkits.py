import jax
import numpy as np

import fnopt
from fnopt import Collection, ops, presets
from tests.advice.helpers import abstract, case, f32, following, mesh, ones

WEIGHTS = {name: ones(2, 6) for name in ("WGI", "WGF", "WGO", "WCI")}


def built(*args, key=0, under=None, **options):
    collection = Collection(key)
    (collection.sub(under) if under else collection).add(*args, **options)
    return collection.build()


def shapes(*args, **options):
    return jax.eval_shape(lambda: built(*args, **options))


def sharded(is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        return built("w", 2, jax.nn.initializers.ones, sharding=jax.NamedSharding(mesh(), jax.P("rows")))


def resumed_rate(opt):
    params = {"w": f32(1, 2)}
    fnopt.io.save_dynet_run("a.model", "a.state", opt, params, opt.init(params))
    opt, _, state = fnopt.io.load_dynet_run("a.model", "a.state")
    return opt.info(state)["adam/lr"]


def lstm_shape(weights, xs):
    return jax.tree.leaves(jax.eval_shape(ops.lstm, weights, xs))[0]


def average_of(average):
    return repr(presets.dynet("sgd", clip=None, average=average))


test_collection = following(
    case("or '' for an automatic one", lambda: built(3, 1, 0), lambda: built("", 1, 0), gives={"_0": [0]}),
    case("with .sub(name)", lambda: built("a/w", 1, 0), lambda: built("w", 1, 0, under="a"), gives={"a/w": [0]}),
    case(
        "such as jax.random.key(0)",
        lambda: built("w", 1, 0, key=None),
        lambda: built("w", 1, 0, key=jax.random.key(0)),
        gives={"w": [0]},
    ),
    case(
        "jax.nn.initializers.normal(0.1) with its brackets, or a number, or an array",
        lambda: shapes("w", 2, jax.nn.initializers.normal),
        lambda: shapes("w", 2, jax.nn.initializers.normal(0.1)),
        lambda: shapes("w", 2, 0.1),
        lambda: shapes("w", 2, ones(2)),
        gives={"w": [2]},
    ),
    case("needs jax_threefry_partitionable", lambda: sharded(False), lambda: sharded(True), gives={"w": [1, 1]}),
    case(
        "For zeros use init=0, and for what DyNet makes of a scale of 0 use fnopt.glorot()",
        lambda: fnopt.uniform(0),
        lambda: shapes("w", 2, init=0),
        lambda: shapes("w", 2, fnopt.glorot()),
        gives={"w": [2]},
    ),
)

test_dynet = following(
    *(
        case(
            f"{cause}. Use fnopt.presets.dynet",
            lambda opt=opt: resumed_rate(opt),
            lambda: resumed_rate(presets.dynet("adam", learning_rate=0.5)),
            gives=0.5,
        )
        for cause, opt in [
            ("max_norm(radius=1.0)", fnopt.chain(fnopt.adam(0.5), fnopt.max_norm(1.0))),
            ("no schedule", fnopt.chain(presets.dynet("adam"), fnopt.average(lambda step: 0.5))),
            ("eps=1e-08)", fnopt.adam(0.5)),
        ]
    ),
    case(
        "Write one with fnopt.io.save_dynet_run",
        lambda: fnopt.save("a.state", {"w": ones(2)}, "dynet-trainer"),
        lambda: resumed_rate(presets.dynet("adam")),
        gives=0.001,
    ),
    case(
        "{'kind': 'exponential', 'beta': ..., 'every': ...}",
        lambda: average_of(0.9),
        lambda: average_of({"kind": "exponential", "beta": 0.9, "every": 2}),
        lambda: average_of(fnopt.average(0.9, 2)),
        gives=repr(fnopt.chain(fnopt.sgd(0.1), fnopt.average(0.9, 2))),
    ),
)

test_operations = following(
    case(
        "use full1(w, x, sigmoid)",
        lambda: ops.softmax(ones(1, 2), f32(-1)),
        lambda: ops.full1(ones(1, 2), f32(-1), ops.sigmoid),
        gives=[0.5],
    ),
    case(
        "It needs shape (1, 3), with columns for the bias, then the input",
        lambda: ops.lin1(ones(1, 2), f32(1, 2)),
        lambda: ops.lin1(f32([10, 1, 1]), f32(1, 2)),
        gives=[13],
    ),
    case(
        "such as ops.tanh",
        lambda: ops.full1(ones(1, 2), f32(1), "tanh"),
        lambda: ops.full1(ones(1, 2), f32(1), ops.tanh),
        gives=[np.tanh(2)],
    ),
    case(
        "pass xs[:, None]",
        lambda: lstm_shape(WEIGHTS, ones(5, 3)),
        lambda: lstm_shape(WEIGHTS, ones(5, 3)[:, None]),
        gives=(5, 1, 2),
    ),
    case(
        "pass params.sub(prefix)",
        lambda: lstm_shape(fnopt.Params({"cell": WEIGHTS}), abstract(5, 1, 3)),
        lambda: lstm_shape(fnopt.Params({"cell": WEIGHTS}).sub("cell"), abstract(5, 1, 3)),
        gives=(5, 1, 2),
    ),
)
