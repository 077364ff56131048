"""Each way to write a lookup, against the same model written lookup-first: `python -m benchmarks.spellings`."""

import argparse
import inspect

import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from benchmarks.interleave import median_seconds

WIDTH, FEATURES, BAG = 64, 8, 16


def normalize(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def either(A, B, i):
    first = i < len(A)
    return fnopt.lookup(A, jnp.where(first, i, -1)) + fnopt.lookup(B, jnp.where(first, -1, i - len(A)))


def by_feature(i):
    return i.reshape(-1, FEATURES) // FEATURES


def flat(E, i):
    return E[by_feature(i) + jnp.arange(FEATURES) * (len(E) // FEATURES)]


def in_bags(i):
    return by_feature(i).reshape(FEATURES, -1, BAG)


def flat_bags(E, i):
    return fnopt.bag(E, in_bags(i) + jnp.arange(FEATURES)[:, None, None] * (len(E) // FEATURES))


# For each family, the model as people write it and with the lookup first. `S` has the entries of `E`, stacked.
FAMILIES = {
    "element-wise": (lambda E, i: jnp.tanh(E)[i], lambda E, i: jnp.tanh(E[i])),
    "norm": (lambda E, i: normalize(E)[i], lambda E, i: normalize(E[i])),
    "cast": (lambda E, i: E.astype(jnp.bfloat16)[i], lambda E, i: E[i].astype(jnp.bfloat16)),
    "columns": (lambda E, i: E[:, :32][i] * E[:, 32:][i], lambda E, i: jnp.multiply(*jnp.split(E[i], 2, 1))),
    "strided columns": (lambda E, i: E[i, ::2], lambda E, i: E[i][:, ::2]),
    "row factor": (lambda E, b, i: (E * b[:, None])[i], lambda E, b, i: E[i] * b[i][:, None]),
    "sum of tables": (lambda A, B, i: (A + B)[i // 2], lambda A, B, i: A[i // 2] + B[i // 2]),
    "joined columns": (lambda A, B, i: jnp.hstack([A, B])[i // 2], lambda A, B, i: jnp.hstack([A[i // 2], B[i // 2]])),
    "projection": (lambda E, W, i: (E @ W)[i], lambda E, W, i: E[i] @ W),
    "custom_jvp": (lambda E, i: jax.nn.relu(E)[i], lambda E, i: jax.nn.relu(E[i])),
    "joined rows": (lambda A, B, i: jnp.concatenate([A, B])[i], either),
    "shifted rows": (lambda E, i: E[1:][i // 2], lambda E, i: E[i // 2 + 1]),
    "padding row": (lambda E, i: E.at[0].set(0)[i], lambda E, i: fnopt.lookup(E, i, padding_id=0)),
    "constant row": (lambda E, i: E[i] + E[0], lambda E, i: E[i] + E[jnp.array(0)]),
    "two axes": (lambda S, i: S[jnp.arange(FEATURES), by_feature(i)], flat),
    "vmap over tables": (lambda S, i: jax.vmap(lambda t, j: t[j], (0, 1), 1)(S, by_feature(i)), flat),
    "scaled bags": (lambda E, i: (E * 8)[i.reshape(-1, BAG)].sum(1), lambda E, i: (E[i.reshape(-1, BAG)] * 8).sum(1)),
    "stacked bags": (lambda S, i: jax.vmap(fnopt.bag)(S, in_bags(i)), flat_bags),
}


def stepper(model, rows, batches):
    """A function that takes one Adam step on the next batch."""
    shapes = {"E": (rows, WIDTH), "S": (FEATURES, rows // FEATURES, WIDTH), "b": (rows,), "W": (WIDTH, WIDTH)}
    names = [name for name in inspect.signature(model).parameters if name != "i"]
    params = {name: jnp.full(shapes.get(name, (rows // 2, WIDTH)), 0.1, jnp.float32) for name in names}
    opt = fnopt.adam(1e-3)
    step = fnopt.train_step(lambda p, ids: jnp.mean((model(**p, i=ids).astype(jnp.float32) - 1) ** 2), opt)
    state, taken = opt.init(params), 0

    def run():
        nonlocal params, state, taken
        params, state, loss = step(params, state, batches[taken % len(batches)])
        taken += 1
        return loss

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--ids", type=int, default=8192, help=f"a multiple of {FEATURES * BAG}")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if unknown := [name for name in options.families if name not in FAMILIES]:
        parser.error(f"there is no family {unknown[0]!r}")

    rng, rows = np.random.default_rng(0), options.rows // FEATURES * FEATURES
    batches = list(jnp.asarray(rng.permutation(rows)[(rng.zipf(1.05, (16, options.ids)) - 1) % rows], jnp.int32))
    print(f"{'Family':18}{'Written (ms)':>14}{'Lookup first (ms)':>19}{'Ratio':>7}")
    for name in options.families or FAMILIES:
        runs = {i: stepper(model, rows, batches) for i, model in enumerate(FAMILIES[name])}
        written, first = median_seconds(runs, options.rounds, calls=4).values()
        print(f"{name:18}{written * 1e3:14.2f}{first * 1e3:19.2f}{written / first:7.2f}", flush=True)
        del runs


if __name__ == "__main__":
    main()
