import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from fnopt import accumulate, by_path, offload, sgd
from tests.advice.helpers import case, f32, following, mesh, read, trained, with_backend

TABLE, MOVED, SGD = f32([1], [2]), [[0], [2]], sgd(1.0)


def on_host(table=TABLE, **options):
    return offload({"E": table}, "E", **options)


def moved(opt, params, **options):
    return jax.device_get(trained(opt, params, **options)[0]["E"])


def updated(params, grads):
    return jax.device_get(SGD.update(params, grads, SGD.init(params))[0]["E"])


def penalized(params):
    return read(params) + 0 * (params["E"] ** 2).sum()


def state_of(opt, *shape, dtype=np.float32):
    return opt.init(on_host(np.zeros(shape, dtype))).step


def with_one_megabyte(call):
    sizes, sysconf = {"SC_PHYS_PAGES": 2**8, "SC_PAGE_SIZE": 2**12}, os.sysconf
    with mock.patch("os.sysconf", lambda name: sizes.get(name) or sysconf(name)):
        return call()


def grown(before, after):
    opt = sgd(1.0, 0.5)
    state = opt.init(on_host(np.zeros(after, np.float32)), keep=opt.init(on_host(np.zeros(before, np.float32))))
    return state.slots["sgd"]["E"]["velocity"].size


def stepped(params):
    opt = sgd(1.0, 0.5)
    return jax.device_get(fnopt.train_step(read, opt)(params, opt.init(on_host()))[0]["E"])


def exported(params):
    step, state = jax.jit(fnopt.train_step(read, SGD)), SGD.init(params)
    return jax.export.export(step)(params, state).call(params, state)[0]["E"]


test_offload = following(
    case(
        "needs key= if values= is an initializer",
        lambda: on_host(values=jax.nn.initializers.ones),
        lambda: jax.device_get(on_host(values=jax.nn.initializers.ones, key=jax.random.key(0))),
        gives={"E": [[1], [1]]},
    ),
    case(
        "Name the tables",
        lambda: offload({"E": TABLE, "n": np.int32(1)}, "n"),
        lambda: moved(SGD, on_host()),
        gives=MOVED,
    ),
    case(
        "Do not shard it",
        lambda: offload(fnopt.shard({"E": TABLE}, mesh(), {"E": jax.P("rows")}), "E"),
        lambda: moved(SGD, on_host()),
        gives=MOVED,
    ),
    case(
        "Use only lookups and work on single rows, or do not offload it",
        lambda: moved(SGD, on_host(), loss=penalized),
        lambda: moved(SGD, on_host(), loss=lambda params: (2 * params["E"])[np.array([0])].sum() / 2),
        lambda: moved(SGD, {"E": TABLE}, loss=penalized),
        gives=MOVED,
    ),
    case(
        "Take Rows from fnopt.grad",
        lambda: updated(on_host(), {"E": f32([1], [0])}),
        lambda: updated(on_host(), fnopt.grad(read)(on_host())),
        gives=MOVED,
    ),
    case(
        "Give it other stages with by_path",
        lambda: moved(fnopt.muon(1.0), on_host()),
        lambda: moved(by_path({"E": SGD, "*": fnopt.muon(1.0)}), on_host()),
        gives=MOVED,
    ),
    case(
        "Pass max_ids={'E': n}",
        lambda: state_of(accumulate(SGD, 2), 8192, 8),
        lambda: moved(accumulate(SGD, 2, max_ids={"E": 1}), on_host(np.ones((8192, 8), np.float32)), steps=2)[:2, 0],
        gives=[0, 1],
    ),
    case(
        "Store the stack as one table and reshape that in the loss",
        lambda: moved(
            fnopt.rowwise_adagrad(1.0),
            on_host(TABLE[None]),
            loss=lambda p: p["E"][jnp.array([0]), jnp.array([0])].sum(),
        ),
        lambda: moved(
            fnopt.rowwise_adagrad(1.0, 0.0),
            on_host(),
            loss=lambda p: p["E"].reshape(1, 2, 1)[jnp.array([0]), jnp.array([0])].sum(),
        ),
        gives=MOVED,
    ),
    case(
        "Store the stack as one table, and reshape it in the loss",
        lambda: grown((2, 2, 1), (2, 3, 1)),
        lambda: grown((4, 1), (6, 1)),
        gives=6,
    ),
    case(
        "Use fewer rows, 16-bit tables, or a row-wise rule such as fnopt.rowwise_adagrad",
        lambda: with_one_megabyte(lambda: state_of(fnopt.adam(1.0), 1000, 100)),
        lambda: with_one_megabyte(lambda: state_of(fnopt.adam(1.0), 500, 100)),
        lambda: with_one_megabyte(lambda: state_of(fnopt.adam(1.0), 1000, 100, dtype=jnp.bfloat16)),
        lambda: with_one_megabyte(lambda: state_of(fnopt.rowwise_adagrad(1.0), 1000, 100)),
        gives=0,
    ),
    case(
        "unset FNOPT_BACKEND=xla if it is set, or leave the table on the device",
        lambda: with_backend("xla", on_host),
        lambda: with_backend("", lambda: moved(SGD, on_host())),
        lambda: with_backend("xla", lambda: moved(SGD, {"E": TABLE})),
        gives=MOVED,
    ),
    case(
        "Give it tables that are not offloaded",
        lambda: exported(on_host()),
        lambda: exported({"E": TABLE}),
        gives=MOVED,
    ),
    case(
        "Take Rows from fnopt.grad, or differentiate only the other arrays",
        lambda: jax.grad(fnopt.offloaded(read))(on_host()),
        lambda: fnopt.grad(read)(on_host())["E"].to_dense()[0, 0],
        lambda: jax.grad(lambda w: w * fnopt.offloaded(read)(on_host()))(1.0),
        gives=1,
    ),
    case(
        "Offload it again",
        lambda: stepped({"E": TABLE}),
        lambda: stepped(on_host()),
        gives=MOVED,
    ),
    case(
        "Pack only the other arrays",
        lambda: fnopt.pack(on_host() | {"w": f32(1)}),
        lambda: moved(SGD, on_host() | {"rest": fnopt.pack({"w": f32(1)})}),
        gives=MOVED,
    ),
    case(
        "Shard it instead of offloading it",
        lambda: fnopt.shard(on_host(), mesh(), {"E": jax.P("rows")}),
        lambda: fnopt.shard({"E": TABLE}, mesh(), {"E": jax.P("rows")}),
        gives={"E": TABLE},
    ),
    case(
        "Leave it out, or read its norm from fnopt.summary",
        lambda: fnopt.global_norm(on_host(f32([3], [4]))),
        lambda: fnopt.summary(on_host(f32([3], [4])))["E"].norm,
        gives=5,
    ),
)
