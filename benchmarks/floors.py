"""Where a step's time goes, beside what the memory allows, and what threads gain in the update.

Run with `python -m benchmarks.floors`.
"""

import collections
import functools
import itertools
import os
import re
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from benchmarks import peers
from benchmarks.__main__ import machine
from benchmarks.interleave import in_rounds
from benchmarks.jax_peers import Fnopt, size_in_bytes
from benchmarks.measure import streaming_bandwidth
from benchmarks.problems import Table

STEPS, ROUNDS = 200, 31
PARTS = ("read", "loss", "group", "update")


def kernel_times(run):
    """The median seconds that XLA's profiler gives each part of a step. `loss` is all of XLA's own kernels."""
    text = run.compiled.as_text()
    kinds = {"read": "read", "sort": "group", "sum": "group", "update": "update", "reduce": "update"}
    parts = dict.fromkeys(re.findall(r"%(\S+) = \S+ fusion\(", text), "loss")
    parts |= {name: kinds[kind] for name, kind in re.findall(r'%(\S+) = .*_target="fnopt_([a-z]+)_', text)}
    options, durations = jax.profiler.ProfileOptions(), collections.defaultdict(list)
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run.train(range(STEPS))
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.pb"))))
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        durations[event.name].append(event.duration_ns / 1e9)
    medians = {name: statistics.median(durations[name]) for name in parts.keys() & durations.keys()}
    return [sum(seconds for name, seconds in medians.items() if parts[name] == part) for part in PARTS]


def update_bytes(run):
    """The gradient, and one read and one write of each distinct row and of its slots."""
    problem = run.problem
    per_row = size_in_bytes((run.params, run.state.slots)) / problem.rows
    gradient = 4 * problem.width * problem.ids // (problem.bag or 1)
    return gradient + 2 * per_row * len(np.unique(problem.batch(0)[0]))


class Update(peers.Run):
    """Adam's update alone, on a gradient that is ready."""

    def __init__(self, problem, threads):
        self.problem, opt = problem, fnopt.adam(peers.RATE)
        table, self.values = jnp.zeros(problem.shapes()["table"]), jnp.ones((problem.ids, problem.width))
        self.carry = table, opt.init(table)

        def update(carry, ids, values):
            return opt.update(carry[0], fnopt.Rows(ids, values, problem.rows), carry[1])

        with mock.patch.dict(os.environ, FNOPT_THREADS=str(threads)):
            self.update = jax.jit(update, donate_argnums=0).lower(self.carry, *problem.batch(0), self.values).compile()

    def prepare(self, batch):
        return jax.block_until_ready(jax.device_put(batch))

    def step(self, ids):
        self.carry = self.update(self.carry, ids, self.values)

    def wait(self):
        jax.block_until_ready(self.carry)


def main():
    bandwidth = max(streaming_bandwidth.__wrapped__(1 << 28) for _ in range(3))
    print(machine(), f"\nAdding one to a large array moves {bandwidth / 1e9:.1f} GB/s. Times are in milliseconds.")
    print(f"{'':24}", *(f"{name:>7}" for name in (*PARTS, "step")), "  the update at that rate")
    cases = {rule: (rule, Table()) for rule in ("sgd", "adagrad", "rowwise_adagrad", "adam", "exact_adamw")}
    for name, (rule, problem) in (cases | {"bags, adagrad": ("adagrad", Table(ids=40_960, bag=20))}).items():
        run = Fnopt(problem, rule, "cpu")
        whole = statistics.median(run.train(range(start, start + 20), 2) for start in range(STEPS, 3 * STEPS, 20))
        times = (*kernel_times(run), whole, update_bytes(run) / bandwidth)
        print(f"{name:24}", *(f"{1e3 * seconds:7.2f}" for seconds in times))

    steps = itertools.count()

    def turn(run):
        return run.train(list(itertools.islice(steps, 21)), 1)

    timers = {threads: functools.partial(turn, Update(Table(), threads)) for threads in (1, 2)}
    one, two = map(statistics.median, in_rounds(timers, ROUNDS).values())
    print(f"Adam's update: {1e3 * one:.2f} on one thread and {1e3 * two:.2f} on two, which is {one / two:.2f}x.")


if __name__ == "__main__":
    peers.restart_with_huge_pages()
    main()
