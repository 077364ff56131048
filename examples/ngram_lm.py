"""Train a small transformer with and without a large table of hashed bigrams and trigrams in host memory.

    python examples/ngram_lm.py
    python examples/ngram_lm.py book.txt --rows 100_000_000

Without files it reads the English that ships with Python: the language reference and the standard library's docstrings.
It prints the held-out loss of both models after equal steps, and of the plain one after the time that the other took.
"""

import argparse
import collections
import itertools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnopt
from fnopt.cli.corpus import read_words

LENGTH, BATCH, WIDTH, LAYERS, HEADS = 32, 16, 64, 2, 4


def ngram_ids(tokens, rows):
    """For each position, the rows of the bigram and of the trigram that end there."""
    hashes = [tokens.astype(jnp.uint32) + 1]
    for back in 1, 2:
        earlier = jnp.pad(hashes[0], ((0, 0), (back, 0)))[:, :-back]
        mixed = hashes[-1] * np.uint32(0x9E3779B1) + earlier
        hashes.append((mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B))
    return (jnp.stack(hashes[1:], -1) % rows).astype(jnp.int32)


class Transformer(nn.Module):
    words: int
    rows: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.words, WIDTH)(tokens) + self.param("positions", nn.initializers.normal(0.02), (LENGTH, WIDTH))
        if self.rows:
            x += nn.Embed(self.rows, WIDTH, name="ngrams")(ngram_ids(tokens, self.rows)).sum(-2)
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(self.words)(nn.LayerNorm()(x))


def read_text(files, words):
    """Sequences to train on, and a tenth to hold out, in whole stretches. Rare words share the id 0."""
    text = read_words(files)
    ids = {word: i for i, (word, _) in enumerate(collections.Counter(text).most_common(words - 1), 1)}
    tokens = np.array([ids.get(word, 0) for word in text], np.int32)
    sequences = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    is_held_out = np.arange(len(sequences)) // BATCH % 10 == 9
    if is_held_out.sum() < BATCH:
        raise SystemExit(f"The text has {len(text):,} words. It needs {10 * BATCH * (LENGTH + 1):,}.")
    return sequences[~is_held_out], sequences[is_held_out]


def in_batches(sequences):
    return sequences[: len(sequences) // BATCH * BATCH].reshape(-1, BATCH, LENGTH + 1)


class Trainer:
    """One model's compiled functions. With no `rows` it has no n-gram table."""

    def __init__(self, words, rows):
        model = Transformer(words, rows)

        def init(key):
            params = model.init(key, jnp.zeros((1, LENGTH), jnp.int32))["params"]
            return fnopt.offload(params, "ngrams/*", values=0.0) if rows else params  # It is created in host memory.

        def loss(params, batch):
            logits = model.apply({"params": params}, batch[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

        rules = {"ngrams/*": fnopt.rowwise_adagrad(0.02)} if rows else {}
        rules["*"] = fnopt.adamw(optax.linear_schedule(0, 3e-3, 50))
        self.opt = fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.by_path(rules))
        self.init, self.loss = jax.jit(init), jax.jit(fnopt.offloaded(loss))
        self.step = fnopt.train_step(loss, self.opt, donate=True)

    def run(self, seed, training, held_out):
        """After each step, the seconds since the first, and a function that gives the held-out loss."""
        params, random = self.init(jax.random.key(seed)), np.random.default_rng(seed)
        state, seconds = self.opt.init(params), 0.0

        def evaluate():
            return np.mean([self.loss(params, batch) for batch in in_batches(held_out)])

        passes = (in_batches(random.permutation(training)) for _ in itertools.count())
        for number, batch in enumerate(itertools.chain.from_iterable(passes)):
            start = time.perf_counter()
            params, state, loss = self.step(params, state, batch)
            loss.block_until_ready()
            seconds += (time.perf_counter() - start) * bool(number)
            yield seconds, evaluate


def compare(plain, with_table, seed, steps, text):
    """The losses of the model with the table, and of the plain one at equal steps and time; and both steps' seconds."""
    allowed, evaluate = next(itertools.islice(with_table.run(seed, *text), steps - 1, None))
    found = {"table": evaluate()}
    for number, (seconds, evaluate) in enumerate(plain.run(seed, *text), 1):
        if number == steps:
            found |= {"steps": evaluate(), "seconds": seconds}
        if seconds >= allowed and "time" not in found:
            found["time"] = evaluate()
        if len(found) == 4:
            return found["table"], found["steps"], found["time"], allowed, found["seconds"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="text in UTF-8")
    parser.add_argument("--rows", type=int, default=4_000_000, help="of the n-gram table")
    parser.add_argument("--words", type=int, default=2048, help="in the vocabulary")
    parser.add_argument("--passes", type=float, default=1, help="over the text")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(argv)
    text = read_text(options.files, options.words)
    steps = max(2, round(options.passes * len(in_batches(text[0]))))
    print(f"{text[0].size:,} words to train on, {steps:,} steps, a table of {options.rows * WIDTH * 4 / 1e9:.1f} GB")
    print("Held-out loss   with table   plain, equal steps   plain, equal time   seconds with table, plain")
    trainers, results = (Trainer(options.words, 0), Trainer(options.words, options.rows)), []
    line = "{:16}{:10.3f}{:21.3f}{:20.3f}{:21.1f}{:7.1f}".format
    for seed in range(options.seeds):
        results.append(compare(*trainers, seed, steps, text))
        print(line(f"seed {seed}", *results[-1]), flush=True)
    print(line("mean", *np.mean(results, 0)))


if __name__ == "__main__":
    main()
