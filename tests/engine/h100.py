"""Compile families of steps for an H100, with no GPU, and print what XLA made of them as JSON.

It is a program of its own because XLA reads the flags once. Run it with `python -m tests.engine.h100`,
and with `FNOPT_BACKEND=cuda` for the CUDA backend.
"""

import importlib.util
import json
import math
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.compiler import get_compile_options
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib.xla_client import DeviceList

import fnopt
from benchmarks.jax_peers import launches

ROWS, WIDTH = 1_000_000, 64


def squares(w, ids):
    return jnp.mean((w[ids] - 1) ** 2)


def scanned(step):
    def steps(w, state, ids):
        return jax.lax.scan(lambda carry, own: (step(*carry, own)[:2], None), (w, state), ids.reshape(4, -1))[0]

    return jax.jit(steps, donate_argnums=(0, 1))


def normalized(w, ids):
    return squares(w / jnp.linalg.norm(w, axis=1, keepdims=True), ids)


def each(tables, ids):
    return sum(squares(w, own) for w, own in zip(tables, ids.reshape(len(tables), -1)))


def facts(
    devices, opt, loss=squares, wrap=lambda step: step, dtype="float32", rows=ROWS, tables=1, ids=8192, **options
):
    mesh = Mesh(np.array(devices), ("x",))

    def placed(x):
        spec = P("x") if x.shape[:1] == (rows,) or x is ids else P()
        sharding = NamedSharding(mesh, spec) if len(devices) > 1 else jax.sharding.make_single_device_sharding(*devices)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    table, ids = jax.ShapeDtypeStruct((rows, WIDTH), dtype), jax.ShapeDtypeStruct((ids,), "int32")
    params = [table] * tables if tables > 1 else table
    arguments = jax.tree.map(placed, (params, jax.eval_shape(opt.init, params), ids))
    with tempfile.TemporaryDirectory() as folder:
        compiled = wrap(fnopt.train_step(loss, opt, **options)).lower(*arguments).compile({"xla_dump_to": folder})
        thunks = "".join(file.read_text() for file in Path(folder).glob("*thunk_sequence_after_thunk_passes.txt"))
    text = compiled.as_text()

    def sizes(operations):
        results = re.findall(rf"= (.*?) (?:{operations})(?:-start)?\(", text)
        shapes = [shape for types in results for shape in re.findall(r"\[([\d,]*)\]", types)]
        return [math.prod(int(n) for n in shape.split(",") if n) for shape in shapes]

    return {
        "kernels": len(re.findall(r" (?:fusion|custom-call|sort|copy)\(", text[text.index("ENTRY") :])),
        "updates": launches(text),
        "ptx": text.count('custom_call_target="__gpu$xla.gpu.ptx"'),
        "outside_graphs": re.findall(r"^(?:\d+: )?k(?!CommandBuffer)(\w+)", thunks, re.MULTILINE) if thunks else None,
        "waits": bool(re.search(r"callback|outfeed|infeed| (send|recv)\(", text)),
        "largest_copy": max(sizes("copy"), default=0) / (rows / len(devices)),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes
        / (table.size * table.dtype.itemsize / len(devices)),
        "exchanged": sum(sizes("all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute")),
    }


def offloaded(device, opt, run=lambda opt, step: step):
    """A device that is only described has no host memory, so this lowers for arrays in the CPU's and compiles that."""
    params = fnopt.offload(jax.ShapeDtypeStruct((ROWS, WIDTH), "float32"), "*")
    params = jax.device_put(np.zeros(params.shape, params.dtype), params.sharding)
    state, ids = opt.init(params), np.zeros(8192, np.int32)
    with mock.patch("jax.default_backend", lambda: "gpu"):
        jax.clear_caches()
        traced = jax.jit(run(opt, fnopt.train_step(squares, opt)), donate_argnums=(0, 1)).trace(params, state, ids)
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    jax.clear_caches()
    options = get_compile_options(1, 1)
    options.executable_build_options.use_shardy_partitioner = True
    compiled = device.client.compile(module, DeviceList((device,)), options)
    memory, text = compiled.get_compiled_memory_stats(), compiled.hlo_modules()[0].to_string()
    return {
        "card": (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)
        / params.nbytes,
        "host_copies": (
            memory.host_temp_size_in_bytes + memory.host_output_size_in_bytes - memory.host_alias_size_in_bytes
        )
        / params.nbytes,
        "users": sorted(set(re.findall(rf"= f32\[{ROWS},{WIDTH}\]\S* ([\w-]+)\(", text))),
        "fetches": len(re.findall(r"custom-call.*fnopt_fetch", text)),
    }


def main():
    toolkit = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] += " --xla_gpu_enable_cub_radix_sort=false"  # Sizing its scratch needs a GPU.
    config = (Path(__file__).parents[1] / "data" / "h100.txtpb").read_text()
    four = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x4").devices
    one, adam, exact = four[:1], fnopt.adam(1e-3), fnopt.exact(fnopt.adamw(1e-3), lag=True)
    found = {
        "lazy": facts(one, adam),
        "exact": facts(one, exact),
        "guarded": facts(
            one, fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(1.0), adam, fnopt.average(lag=True)))
        ),
        "16-bit": facts(one, adam, dtype="bfloat16"),
        "bags": facts(one, fnopt.rowwise_adagrad(0.1), lambda w, ids: fnopt.bag(w, ids.reshape(-1, 8)).var()),
        "scan": facts(one, adam, wrap=scanned),
        "microbatches": facts(one, adam, microbatches=4),
        "rewritten": facts(one, adam, normalized),
        "26 tables": facts(one, fnopt.adagrad(0.1), each, tables=26, ids=26 * 1024),
        "a large batch": facts(one, adam, rows=32 * ROWS, ids=2**20),
        "four devices": facts(four, exact),
        "four devices, four times the rows": facts(four, exact, rows=4 * ROWS),
    }
    guarded = fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(1.0), exact))
    found["offloaded"] = os.environ.get("FNOPT_BACKEND") == "cuda" or {
        "step": offloaded(one[0], guarded),
        "accumulate": offloaded(one[0], fnopt.accumulate(adam, 2, max_ids={"*": 8192})),
        "settle": offloaded(one[0], exact, lambda opt, step: lambda w, state, ids: opt.settle(w, state)),
        "init": offloaded(one[0], adam, lambda opt, step: lambda w, state, ids: (w, opt.init(w))),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
