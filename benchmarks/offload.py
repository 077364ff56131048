"""Tables in host memory: `python -m benchmarks.offload`. `nvidia`, `beyond` and `transformer` are meant for a GPU."""

import argparse
import os
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from benchmarks.interleave import median_seconds
from benchmarks.loop import stepper
from benchmarks.problems import Table, Unpooled, draw_ids
from fnopt.engine.placement import host

RULES = {"Adam": fnopt.adam(1e-3), "row-wise Adagrad": fnopt.rowwise_adagrad(1e-2)}


def squares(params, ids):
    return sum(jnp.mean((table[own] - 1) ** 2) for table, own in zip(params, ids))


def tables(count, rows, width, on_host=True):
    shapes = [jax.ShapeDtypeStruct((rows, width), jnp.float32)] * count
    return fnopt.offload(shapes, "*", values=0.1) if on_host else [jnp.full(x.shape, 0.1, x.dtype) for x in shapes]


def batches(distribution, rows, *shape):
    return [(jnp.asarray(x),) for x in draw_ids(np.random.default_rng(0), distribution, rows, (8, *shape))]


def run(opt, params, given, loss=squares):
    return stepper(fnopt.train_step(loss, opt), params, opt.init(params), given)


def host_bytes():
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def step(scale, rounds):
    """The standard workload, offloaded over plain. The target on a CPU is at most 1.1."""
    problem = Table()
    rows, ids = max(1024, int(problem.rows * scale)), max(8, int(problem.ids * scale))
    for name, opt in (RULES | {"exact AdamW": fnopt.exact(fnopt.adamw(1e-3))}).items():
        runs = {x: run(opt, tables(1, rows, problem.width, x), batches("zipf", rows, 1, ids)) for x in (False, True)}
        plain, offloaded = median_seconds(runs, rounds, calls=16).values()
        yield name, f"{plain * 1e3:.2f} ms plain, {offloaded * 1e3:.2f} offloaded: {offloaded / plain:.2f}"


def memory(scale, rounds):
    """Peak memory above that at the start, over the table and its state, on Linux. The target is at most 1.1."""

    def resident(key):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])

    def phases(rows):
        opt, like = fnopt.exact(fnopt.adamw(1e-3)), [jax.ShapeDtypeStruct((rows, 64), jnp.float32)]
        params = fnopt.offload(like, "*", jax.nn.initializers.normal(), jax.random.key(0))
        state, step = opt.init(params), fnopt.train_step(squares, opt)
        jax.block_until_ready((params, state))
        yield "create"
        for batch in batches("zipf", rows, 1, 8192):
            params, state, _ = step(params, state, *batch)
        jax.block_until_ready((params, state))
        yield "step"
        params, state = opt.settle(params, state, donate=True)
        jax.block_until_ready((params, state))
        yield "settle"
        with tempfile.TemporaryDirectory() as folder:
            fnopt.save(file := Path(folder, "run.safetensors"), (params, state), sync=False)
            yield "save"
            del params, state
            Path("/proc/self/clear_refs").write_text("5")
            fnopt.load(file, like=fnopt.offload((like, jax.eval_shape(opt.init, like)), "0/0"))
            yield "load"

    list(phases(2048))  # This loads the compilers, which belong to no table.
    rows, before = max(2048, int(4_000_000 * scale)), resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    for name in phases(rows):
        yield name, f"{(resident('VmHWM') - before) / (rows * (3 * 64 + 1) * 4):.2f}"
        Path("/proc/self/clear_refs").write_text("5")


def bus(scale, rounds):
    """Moving distinct rows at random, as a share of a plain copy's speed. The target on a GPU is 0.7 each way."""
    rows, count = max(1024, int(2**22 * scale)), max(8, int(2**19 * scale))
    (table,), (block,) = tables(1, rows, 128), tables(1, count, 128, on_host=False)
    ids, pinned = jnp.sort(jax.random.permutation(jax.random.key(0), rows)[:count]), fnopt.offload(block, "*")
    take, put = jax.jit(host.take), jax.jit(host.put, donate_argnums=0)

    def store():
        nonlocal table
        return (table := put(table, ids, block))

    runs = {
        "fetch": lambda: take(table, ids),
        "copy in": lambda: jax.device_put(pinned, block.sharding, may_alias=False),
        "store": store,
        "copy out": lambda: jax.device_put(block, pinned.sharding, may_alias=False),
    }
    speeds = {name: block.nbytes / seconds / 1e9 for name, seconds in median_seconds(runs, rounds).items()}
    for ours, plain in ("fetch", "copy in"), ("store", "copy out"):
        yield ours, f"{speeds[ours]:.1f} GB/s, a copy {speeds[plain]:.1f}: {speeds[ours] / speeds[plain]:.2f}"


def nvidia(scale, rounds):
    """NVIDIA's ten tables, cut to half the host if need be. FBGEMM publishes 24 ms for Adam in host memory."""
    problem = Unpooled()
    rows = max(1024, int(scale * min(problem.rows, host_bytes() // 2 // (problem.tables * problem.width * 12))))
    given = batches("power", rows, problem.tables, max(8, int(problem.ids * scale)))
    for name, opt in RULES.items():
        seconds = median_seconds({name: run(opt, tables(problem.tables, rows, problem.width), given)}, rounds)[name]
        yield name, f"{seconds * 1e3:.1f} ms with {rows:,} rows each"


def beyond(scale, rounds):
    """Adam on a table whose rows and state are a tenth larger than the card."""
    card = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", host_bytes() // 4)
    rows = max(1024, int(1.1 * card * scale) // (128 * 12))
    step = run(RULES["Adam"], tables(1, rows, 128), batches("zipf", rows, 1, max(8, int(65_536 * scale))))
    yield f"{rows * 128 * 12 / 1e9:.1f} GB", f"{median_seconds({0: step}, rounds)[0] * 1e3:.1f} ms"


def transformer(scale, rounds):
    """A transformer's step with an offloaded n-gram table over that without. The target is 1.05 from 100 ms on."""
    width, rows, tokens = (
        max(16, int(2048 * scale) // 16 * 16),
        max(1024, int(2**24 * scale)),
        (16, 8 + int(1016 * scale)),
    )
    shapes = {"qkv": (12, width, 3 * width), "up": (12, width, 4 * width), "down": (12, 4 * width, width)}

    def layer(x, w):
        heads = (y.reshape(*tokens, 16, -1) for y in jnp.split(jax.nn.standardize(x) @ w["qkv"], 3, -1))
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], None

    def loss(params, ids):
        x = params["words"][ids[0] % 1024]
        if "ngrams" in params:
            x += jnp.tile(params["ngrams"][0][ids].sum(0), width // 16)[..., :width]
        return jnp.mean(jax.lax.scan(jax.checkpoint(layer), x, params["layers"])[0] ** 2)

    def model():
        layers = {name: jax.random.normal(jax.random.key(0), shape) / shape[1] for name, shape in shapes.items()}
        return {"words": jax.random.normal(jax.random.key(1), (1024, width)), "layers": layers}

    models, given = (model(), model() | {"ngrams": tables(1, rows, 128)}), batches("zipf", rows, 2, *tokens)
    plain, offloaded = median_seconds(
        {i: run(RULES["Adam"], x, given, loss) for i, x in enumerate(models)}, rounds
    ).values()
    yield "Adam", f"{plain * 1e3:.1f} ms without, {offloaded * 1e3:.1f} with: {offloaded / plain:.2f}"


PARTS = {part.__name__: part for part in (step, memory, bus, nvidia, beyond, transformer)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "memory"], help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor for all sizes")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    for name in options.parts:
        print(f"{name}: {PARTS[name].__doc__}")
        for label, figures in PARTS[name](options.scale, options.rounds):
            print(f"  {label:20}{figures}", flush=True)


if __name__ == "__main__":
    main()
