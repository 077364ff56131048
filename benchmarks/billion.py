"""What each of 64 devices holds and exchanges for a table of a billion rows, read from the compiled steps.

Run with `python -m benchmarks.billion`. The devices are virtual, and no array is made and no step is run.
"""

import math
import os
import re

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fnopt

DEVICES, ROWS, WIDTH, IDS = 64, 10**9, 128, 65_536


def bytes_exchanged(text):
    """The size of the results of a compiled program's collectives, whose entries all have four bytes."""
    results = re.findall(r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(", text)
    shapes = [shape for types in results for shape in re.findall(r"\[([\d,]*)\]", types)]
    return sum(4 * math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def compiled_step(opt, mesh):
    def described(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    table = described((ROWS, WIDTH), "float32", P("x"))
    shapes, shardings = jax.eval_shape(opt.init, table), opt.state_shardings(table, table.sharding)
    state = jax.tree.map(lambda x, sharding: described(x.shape, x.dtype, sharding.spec), shapes, shardings)
    step = fnopt.train_step(lambda table, ids: jnp.mean((fnopt.lookup(table, ids) - 1) ** 2), opt)
    with jax.set_mesh(mesh):
        return step.lower(table, state, described((IDS,), "int32", P("x"))).compile()


def main():
    os.environ["FNOPT_BACKEND"] = "xla"  # As on an accelerator.
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.make_mesh((DEVICES,), ("x",), devices=jax.devices("cpu"))
    print(f"{'For each device, in MB':24}{'state':>10}{'temporaries':>13}{'exchanged':>11}")
    rules = {"rowwise_adagrad": fnopt.rowwise_adagrad(0.1), "adam": fnopt.adam(0.1)}
    for name, opt in (rules | {"exact adamw": fnopt.exact(fnopt.adamw(0.1), lag=True)}).items():
        step = compiled_step(opt, mesh)
        memory = step.memory_analysis()
        state = memory.argument_size_in_bytes - 4 * ROWS * WIDTH // DEVICES
        sizes = state / 1e6, memory.temp_size_in_bytes / 1e6, bytes_exchanged(step.as_text()) / 1e6
        print("{:24}{:10,.0f}{:13.1f}{:11.2f}".format(name, *sizes))


if __name__ == "__main__":
    main()
