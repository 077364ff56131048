"""The error of exact AdamW against float64 Optax over a long run, beside that of float32 Optax itself."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnopt
from benchmarks.problems import draw_ids

ROWS, NEVER_READ, WIDTH, IDS, PEAK_RATE = 4096, 512, 16, 64, 1e-2
CASES = [  # b1, b2, eps, and the peak of lr * wd
    (0.9, 0.999, 1e-8, 1e-4),
    (0.9, 0.999, 1e-8, 1e-8),
    (0.9, 0.999, 1e-2, 1e-3),
    (0.9, 0.999, 1e-15, 1e-6),
    (0.9, 0.95, 1e-8, 1e-3),
    (0.9, 0.95, 1e-4, 1e-8),
    (0.0, 0.95, 1e-6, 1e-4),
    (0.5, 0.99, 1e-15, 1e-4),
    (0.95, 0.95, 1e-5, 1e-4),
    (0.99, 0.99, 1e-8, 1e-4),
    (0.99, 0.999, 1e-4, 1e-8),
    (0.99, 0.95, 1e-2, 1e-4),
]


def loss(table, ids, targets):
    """Regression on noisy targets. The columns' gradients span four orders of magnitude."""
    return jnp.sum(jnp.logspace(-4, 0, WIDTH) * (table[ids] - targets) ** 2) / IDS


def with_optax(tx, table, batches):
    def step(carry, batch):
        table, state = carry
        updates, state = tx.update(jax.grad(loss)(table, *batch), state, table)
        return (optax.apply_updates(table, updates), state), None

    return np.asarray(jax.lax.scan(step, (table, tx.init(table)), batches)[0][0])


def with_fnopt(opt, table, batches):
    step = fnopt.train_step(loss, opt)
    table, state = jax.lax.scan(lambda c, batch: (step(*c, *batch)[:2], None), (table, opt.init(table)), batches)[0]
    return np.asarray(opt.settle(table, state)[0]), "rows" if state.ledgers else "dense"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps, random = parser.parse_args().steps, np.random.default_rng(0)
    table = random.normal(0, 0.3, (ROWS, WIDTH)).astype(np.float32)
    ids = draw_ids(random, "zipf", ROWS - NEVER_READ, (steps, IDS))
    batches = ids, (np.cos(ids)[..., None] + random.normal(0, 0.3, (steps, IDS, WIDTH))).astype(np.float32)
    rate = optax.warmup_cosine_decay_schedule(0.0, PEAK_RATE, steps // 20, steps)

    print(f"JAX {jax.__version__}; the largest error after {steps:,} steps\n")
    print("| b1 | b2 | eps | lr * wd | fnopt | float32 Optax | Steps | Target |\n" + "|---" * 8 + "|")
    for b1, b2, eps, decay in CASES:
        settings = {"b1": b1, "b2": b2, "eps": eps, "weight_decay": decay / PEAK_RATE}
        with jax.enable_x64():
            truth = with_optax(optax.adamw(rate, **settings), table.astype(np.float64), batches)
        theirs = np.abs(with_optax(optax.adamw(rate, **settings), table, batches) - truth).max()
        found, path = with_fnopt(fnopt.exact(fnopt.adamw(rate, **settings), warn=False, lag=True), table, batches)
        ours = np.abs(found - truth).max()
        verdict = "met" if ours <= max(3 * theirs, 1e-5) else "MISSED"
        print(f"| {b1} | {b2} | {eps:g} | {decay:g} | {ours:.1e} | {theirs:.1e} | {path} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
