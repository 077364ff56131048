"""Timing peers in turn, so that a busy moment slows them all alike."""

import functools
import statistics
import time

import jax


def in_rounds(timers, rounds, every=None):
    """What each timer returns in each round. A slow one may take part only in every `every[name]`-th."""
    samples = {name: [] for name in timers}
    for number in range(rounds):
        for name, timer in timers.items():
            if number % (every or {}).get(name, 1) == 0:
                samples[name].append(timer())
    return samples


def median_seconds(runs, rounds=30, calls=1):
    """The median time of one call to each function in `runs`, after a warm-up round."""

    def seconds(run):
        start = time.perf_counter()
        for _ in range(calls):
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    samples = in_rounds({name: functools.partial(seconds, run) for name, run in runs.items()}, 1 + rounds)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
