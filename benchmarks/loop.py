"""What the parts of a training loop cost beside a plain step: `python -m benchmarks.loop`."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnopt
from benchmarks.interleave import median_seconds
from benchmarks.problems import draw_ids

WIDTH, EVERY = 64, 4
EXAMPLES, NEGATIVES = 128, 1024


def stepper(step, params, state, batches):
    """A function that takes one step on the next batch."""
    batches = itertools.cycle(batches)

    def run():
        nonlocal params, state
        params, state, loss = step(params, state, *next(batches))
        return loss

    return run


def ours(loss, opt, rows, batches):
    params = {"table": jnp.full((rows, WIDTH), 0.1, jnp.float32)}
    return stepper(fnopt.train_step(loss, opt), params, opt.init(params), batches)


def zipf(rows, *shape):
    return jnp.asarray(draw_ids(np.random.default_rng(0), "zipf", rows, (16, *shape)))


def standard(opt, options):
    batches = [(ids,) for ids in zipf(options.rows, options.ids)]
    return ours(lambda params, ids: jnp.mean((params["table"][ids] - 1) ** 2), opt, options.rows, batches)


def softmax(options):
    """One tied table under Adam predicts a word from the one before."""
    sampler, tx = fnopt.log_uniform_sampler(options.rows), optax.adam(1e-3)
    batches = [(*pair, jax.random.key(i)) for i, pair in enumerate(zipf(options.rows, 2, EXAMPLES))]

    def sampled(params, words, labels, key):
        negatives, log_q = sampler.sample(key, NEGATIVES)
        return fnopt.sampled_softmax(params["table"], params["table"][words], labels, negatives, log_q=log_q).mean()

    def full(table, words, labels):
        return optax.softmax_cross_entropy_with_integer_labels(table[words] @ table.T, labels).mean()

    def dense_step(table, state, words, labels, key):
        loss, grad = jax.value_and_grad(full)(table, words, labels)
        updates, state = tx.update(grad, state, table)
        return optax.apply_updates(table, updates), state, loss

    table = jnp.full((options.rows, WIDTH), 0.1, jnp.float32)
    runs = {
        f"{EXAMPLES} examples, {NEGATIVES:,} negatives": ours(sampled, fnopt.adam(1e-3), options.rows, batches),
        "full softmax, Optax": stepper(jax.jit(dense_step, donate_argnums=(0, 1)), table, tx.init(table), batches),
    }
    # Not in turns: the step after a dense one would pay for freeing its gigabytes.
    rounds = [options.rounds, max(options.rounds // 6, 1)]
    return {name: median_seconds({name: runs[name]}, n)[name] for name, n in zip(runs, rounds)}, "at least 50"


def loss_scale(options):
    runs = {"Adam": fnopt.adam(1e-3), "loss_scale(Adam)": fnopt.loss_scale(fnopt.adam(1e-3))}
    runs = {name: standard(opt, options) for name, opt in runs.items()}
    return median_seconds(runs, options.rounds, calls=16), "at most 1.3"


def accumulate(options):
    """Each call is timed alone, so that those which step can be told from the others."""
    call = standard(fnopt.accumulate(fnopt.adam(1e-3), EVERY, {"table": options.ids}), options)
    plain = standard(fnopt.adam(1e-3), options)
    runs = {(name, i): run for name, run in {"plain": plain, "call": call}.items() for i in range(EVERY)}
    times = median_seconds(runs, 4 * options.rounds)
    last = EVERY - 1
    found = {"Adam": times["plain", 1], "a call that only accumulates": times["call", 1]}
    return found | {f"a call that steps on {EVERY} batches": times["call", last]}, "below 1"


PARTS = {part.__name__: part for part in (softmax, loss_scale, accumulate)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--ids", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    for name in options.parts or PARTS:
        times, target = PARTS[name](options)
        first, second, *_ = times.values()
        print(f"{name}, {options.rows:,} x {WIDTH}")
        print(*(f"  {label:34}{seconds * 1e3:10.2f} ms" for label, seconds in times.items()), sep="\n")
        print(f"  The second over the first: {second / first:.2f} (target: {target})", flush=True)


if __name__ == "__main__":
    main()
