"""What XLA needs for the parts of a step that no optimizer can leave out, beside fnopt's whole step.

The parts are plain JAX, on huge pages as fnopt's are. Their ids are merged beforehand, and they follow no rule.
Run with `python -m benchmarks.floors`.
"""

import functools
import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.interleave import in_rounds
from benchmarks.jax_peers import Fnopt
from benchmarks.peers import Run
from benchmarks.problems import Dlrm, Table
from fnopt.params.pages import prefer_huge_pages

ROUNDS, STEPS = 21, 10


class Part(Run):
    """`function(carry, *batch)` gives the next carry, in place."""

    def __init__(self, problem, function, carry, convert=lambda *batch: batch):
        self.problem, self.carry, self.convert = problem, carry, convert
        self.function = jax.jit(function, donate_argnums=0, keep_unused=True)
        prefer_huge_pages(carry)

    def prepare(self, batch):
        return jax.block_until_ready(jax.device_put(self.convert(*batch)))

    def step(self, *batch):
        self.carry = self.function(self.carry, *batch)

    def wait(self):
        jax.block_until_ready(self.carry)


def reading(problem):
    """Look the rows up and add them to the last ones, which is the least that a loss and its gradient could be."""

    def read(carry, ids):
        table, rows = carry
        return table, rows + sum(table[column] for column in ids.reshape(len(rows), -1).T)

    rows = jnp.zeros((problem.ids // (problem.bag or 1), problem.width))
    return Part(problem, read, (jnp.ones(problem.shapes()["table"]), rows))


def writing(problem, tables):
    """One scatter-add to the distinct rows of each table."""

    def distinct(ids):
        found = np.unique(ids)
        return (np.pad(found, (0, ids.size - len(found)), constant_values=problem.rows),)

    def write(carry, ids):
        arrays, rows = carry
        return [array.at[ids].add(rows, mode="drop") for array in arrays], rows

    arrays = [jnp.ones(problem.shapes()["table"]) for _ in range(tables)]
    return Part(problem, write, (arrays, jnp.ones((problem.ids, problem.width))), distinct)


def dense_part(problem):
    """The loss and its gradient, from rows that are already looked up."""

    def loss(params, rows, numbers, clicks):
        logits = problem.logits(params, rows, numbers, jax.nn.relu, jnp.concatenate)
        return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()

    def gradient(carry, ids, *batch):
        return carry[0], jax.value_and_grad(loss, (0, 1))(*carry[0], *batch)

    params = {path: jnp.array(problem.initial(path)) for path in problem.shapes() if path not in problem.sizes()}
    inputs = params, jnp.full((problem.examples, problem.tables, problem.width), 0.1, jnp.float32)
    return Part(problem, gradient, (inputs, (jnp.float32(0), jax.tree.map(jnp.zeros_like, inputs))))


def table_runs(problem, rules):
    parts = {"read the rows": reading(problem)}
    parts |= {f"write {count} table(s)": writing(problem, count) for count in sorted(set(rules.values()))}
    return parts | {f"fnopt, {rule}": Fnopt(problem, rule, "cpu") for rule in rules}


def show(problem, runs):
    steps = itertools.count()

    def turn(run):
        return run.train(list(itertools.islice(steps, 1 + STEPS)), warm_up=1)

    print(problem)
    for name, samples in in_rounds({name: functools.partial(turn, run) for name, run in runs.items()}, ROUNDS).items():
        print(f"  {name:32}{1e3 * statistics.median(samples):7.2f} ms")


def main():
    print(f"JAX {jax.__version__}")
    standard, bags, dlrm = Table(), Table(ids=40_960, bag=20), Dlrm()
    show(standard, table_runs(standard, {"sgd": 1, "adagrad": 2, "adam": 3}))
    show(bags, table_runs(bags, {"sgd": 1, "adagrad": 2}))
    show(dlrm, {"the dense part": dense_part(dlrm), "fnopt, sgd": Fnopt(dlrm, "sgd", "cpu")})


if __name__ == "__main__":
    main()
