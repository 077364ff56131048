"""fnopt's Adam beside Optax's on random shapes and losses, to find the worst ratio.

Run with `python -m benchmarks.sweep`. Another seed gives shapes that nothing was tuned on.
"""

import argparse

import numpy as np

from benchmarks import peers
from benchmarks.__main__ import machine
from benchmarks.measure import Settings, measure
from benchmarks.problems import Scored, Table
from benchmarks.workloads import versus

LOSSES = ("squares", "bags", "triples", "negatives", "head")
MOST_ENTRIES = 2**26  # Of a table, and of a batch's rows. Larger tables only favour fnopt.
SHORTEST = 0.5e-3  # Seconds. A quicker step is mostly the cost of calling it.


def problems(seed):
    """Rows, widths and ids are drawn log-uniformly, and the losses take turns."""
    random, count = np.random.default_rng(seed), 0
    while True:
        rows, width, ids = np.exp(random.uniform(np.log([1e3, 1, 256]), np.log([1e7, 1025, 3e5]))).astype(int).tolist()
        if max(rows, ids) * width <= MOST_ENTRIES:
            sizes, loss = (
                (rows, width, ids - ids % 8, str(random.choice(["zipf", "uniform"]))),
                LOSSES[count % len(LOSSES)],
            )
            yield Table(*sizes, bag=8 * (loss == "bags")) if loss in LOSSES[:2] else Scored(*sizes, kind=loss)
            count += 1


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(argv)
    print(machine(), f"\n{'fnopt, ms':>10}{'Optax, ms':>11}{'ratio':>8}")
    peers.warm_up()
    found = []
    for _, problem in zip(range(args.shapes), problems(args.seed)):
        results = measure(versus(problem, "adam", ["optax"]), Settings(["fnopt", "optax"], args.rounds, 0.02, 1))
        ours, optax = results.values()
        ratio, note = optax["seconds"] / ours["seconds"], "" if optax["agrees"] else "  DISAGREES"
        print(f"{1e3 * ours['seconds']:10.2f}{1e3 * optax['seconds']:11.2f}{ratio:8.2f}  {problem}{note}", flush=True)
        found += [(ratio, str(problem), problem.rows > problem.ids)] * (ours["seconds"] > SHORTEST)
    for text, chosen in {"": found, " with more rows than ids": [case for case in found if case[2]]}.items():
        if chosen:
            (ratio, worst, _), median = min(chosen), np.median([case[0] for case in chosen])
            print(f"Of {len(chosen)} steps over 0.5 ms{text}: median {median:.2f}, worst {ratio:.2f} on {worst}")


if __name__ == "__main__":
    peers.restart_with_huge_pages()
    main()
