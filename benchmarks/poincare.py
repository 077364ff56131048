"""gensim's `PoincareModel` on the edges of `examples/poincare.py`, with that example's scores.

Run with `python -m benchmarks.poincare WORDNET_DIR [--root mammal] [--dim 10] [--epochs 50]`.
"""

import argparse
import time
from pathlib import Path

from gensim.models.poincare import PoincareModel

from examples.poincare import read_lineages, reconstruction


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    parser.add_argument("--root")
    parser.add_argument("--dim", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--burn-in", type=int, default=10, help="further epochs, at a tenth of the rate")
    args = parser.parse_args()
    lineages = read_lineages(args.wordnet, args.root)
    edges = [(str(noun), str(above)) for noun, *ancestors in lineages for above in ancestors if above >= 0]
    model = PoincareModel(edges, args.dim, burn_in=args.burn_in)
    start = time.perf_counter()
    model.train(args.epochs)
    print(f"{args.burn_in} + {args.epochs} epochs of {len(edges):,} edges in {time.perf_counter() - start:.0f} s")
    rank, precision = reconstruction(model.kv[[str(noun) for noun in lineages[:, 0]]], lineages)
    print(f"mean rank {rank:.2f}, MAP {precision:.3f}")


if __name__ == "__main__":
    main()
