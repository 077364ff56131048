"""Train the demo's model in two processes, each holding half of the table, with checkpoints through Orbax.

    python examples/two_processes.py                      # train half way, then resume in two new processes
    python examples/two_processes.py --checkpoints DIR    # start, or resume from the last whole checkpoint

The processes talk through gloo on 127.0.0.1. On a cluster, its own launcher and a plain
`jax.distributed.initialize()` take the place of `launch` and `join`, and `train` stays as it is.
"""

import argparse
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fnopt
from fnopt.cli import corpus, demo
from fnopt.cli.skipgrams import SkipGrams

HOST, PROCESSES = "127.0.0.1", 2


def train(args):
    import orbax.checkpoint as ocp

    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(AxisType.Auto,))
    data = SkipGrams(corpus.read_words(args.text), args.rows)
    params = fnopt.shard(demo.init_params(data.rows, len(data.words)), mesh, {"ngrams": P("x")})
    opt = fnopt.adamw(demo.RATE, weight_decay=demo.DECAY)
    opt = fnopt.exact(opt) if args.exact else opt
    state = opt.init(params)  # The slots are created in the table's shards.
    step = fnopt.train_step(demo.loss_fn, opt)

    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(args.checkpoints.resolve(), options=options) as manager:
        if done := manager.latest_step() or 0:
            params, state = manager.restore(done, args=ocp.args.StandardRestore((params, state)))
            say(f"resumed after step {done}")
        for number in range(done + 1, args.steps + 1):
            # A batch depends only on its number, so a resumed run sees what an unbroken one would.
            batch = fnopt.shard(data.batch(number), mesh, {"pieces": P("x"), "context": P("x")})
            params, state, loss = step(params, state, batch)
            loss = float(loss)
            if number % args.every == 0 or number == args.steps:
                # Each process writes its own rows in the background. A checkpoint counts once both are done.
                manager.save(number, args=ocp.args.StandardSave((params, state)))
                say(f"saving step {number}, loss {loss:.4f}")


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def join():
    """Connect this process to the other, listening on the loopback address only."""
    from jaxlib import _jax

    # Gloo would listen on the address of the machine's name, and JAX has no public setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=HOST)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address, rank = f"{HOST}:{os.environ['EXAMPLE_PORT']}", int(os.environ["EXAMPLE_RANK"])
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def launch(*arguments):
    """Run Python with these arguments twice. If one process fails, end the other, which would wait for it."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    processes = []
    try:
        for rank in range(PROCESSES):
            environment = direct | {"EXAMPLE_PORT": str(port), "EXAMPLE_RANK": str(rank)}
            processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], env=environment))
        print("started processes", *(process.pid for process in processes), flush=True)
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    if any(statuses):
        sys.exit("A process failed. Run again with the same --checkpoints to resume from the last whole one.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="*", help="plain text files (default: the English that ships with Python)")
    parser.add_argument("--checkpoints", type=Path, metavar="DIR", help="where to save, and to resume from")
    parser.add_argument("--steps", type=int, default=200, help="the step to end at")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--rows", type=int, default=1 << 16, help="rows of the n-gram table; an even number")
    parser.add_argument("--exact", action="store_true", help="train with fnopt.exact")
    args = parser.parse_args()
    if min(args.steps, args.every, args.rows) < 1:
        parser.error("--steps, --every and --rows must be at least 1")

    if "EXAMPLE_RANK" in os.environ:
        join()
        train(args)
    elif args.checkpoints:
        launch(*sys.argv)
    else:
        with tempfile.TemporaryDirectory() as folder:
            for steps in (max(args.steps // 2, 1), args.steps):
                launch(*sys.argv, "--checkpoints", folder, "--steps", steps)


if __name__ == "__main__":
    main()
