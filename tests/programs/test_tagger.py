"""A tagger in Equinox. Its pretrained word vectors stay frozen, and its vocabulary grows with a second corpus."""

from collections.abc import Callable
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt

TAGS, WIDTH, BATCH, LENGTH, STEPS = 4, 12, 16, 8, 60
PAD, PRETRAINED, FIRST_VOCABULARY, SECOND_VOCABULARY = 0, np.arange(1, 101), 200, 260


def sentences(rng, first_word, end_word):
    """A padded batch. Word i has the tag i % TAGS."""
    words = rng.integers(first_word, end_word, (BATCH, LENGTH))
    lengths = rng.integers(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    words = np.where(np.arange(LENGTH) < lengths, words, PAD)
    return words, words % TAGS


def initial_vectors(rng):
    """Small noise, to which the pretrained words add a direction that tells their tag."""
    vectors = 0.1 * rng.normal(size=(FIRST_VOCABULARY, WIDTH))
    vectors[PRETRAINED] += rng.normal(size=(TAGS, WIDTH))[PRETRAINED % TAGS]
    return vectors.astype(np.float32)


class Tagger(eqx.Module):
    embed: eqx.nn.Embedding
    window: eqx.nn.Conv1d
    activation: Callable
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self, vectors, key):
        window_key, out_key = jax.random.split(key)
        self.embed = eqx.nn.Embedding(weight=jnp.array(vectors))
        self.window = eqx.nn.Conv1d(WIDTH, 16, kernel_size=3, padding=1, key=window_key)
        self.activation = jax.nn.relu
        self.dropout = eqx.nn.Dropout(0.1)
        self.out = eqx.nn.Linear(16, TAGS, key=out_key)

    def __call__(self, words, key=None):
        vectors = jax.vmap(self.embed)(words) * (words != PAD)[:, None]
        hidden = self.activation(self.window(vectors.T)).T
        return jax.vmap(self.out)(self.dropout(hidden, key=key))


RULES = {"embed/weight": fnopt.adamw(learning_rate=0.05, weight_decay=0.1), "*": fnopt.adam(learning_rate=0.01)}
OPT = fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.by_path(RULES))
OPT = fnopt.freeze(OPT, "embed/weight", rows=slice(1 + len(PRETRAINED)))


def train(model, state, batches):
    traces = []

    def loss_fn(model, words, tags, key):
        traces.append(None)
        logits = jax.vmap(model)(words, jax.random.split(key, len(words)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tags).mean(where=words != PAD)

    step = fnopt.train_step(loss_fn, OPT, sparse="embed/weight")
    losses = []
    for words, tags in batches:
        model, state, loss = step(model, state, words, tags, jax.random.key(int(state.step)))
        losses.append(float(loss))
    table, kept = np.asarray(OPT.settled(model, state).embed.weight), jax.tree.map(np.array, state)
    return model, state, SimpleNamespace(losses=losses, traces=len(traces), table=table, state=kept)


@pytest.fixture(scope="module")
def program():
    rng = np.random.default_rng(0)
    vectors = initial_vectors(rng)
    model = Tagger(vectors, jax.random.key(0))
    corpus = [sentences(rng, 1, FIRST_VOCABULARY) for _ in range(STEPS)]
    model, state, first = train(model, OPT.init(model), corpus)

    new_rows = jnp.zeros((SECOND_VOCABULARY - FIRST_VOCABULARY, WIDTH))
    embed = eqx.nn.Embedding(weight=jnp.concatenate([model.embed.weight, new_rows]))
    model = eqx.tree_at(lambda model: model.embed, model, embed)
    state = OPT.init(model, keep=state)
    carried = jax.tree.map(np.array, state)

    # The second corpus has the new words and half of the learned ones.
    corpus = [sentences(rng, 150, SECOND_VOCABULARY) for _ in range(STEPS)]
    model, state, second = train(model, state, corpus)
    OPT.check(state)
    return SimpleNamespace(model=model, vectors=vectors, first=first, carried=carried, second=second)


def test_it_learns_each_corpus(program):
    for run in program.first, program.second:
        assert np.mean(run.losses[-5:]) < 0.2 * run.losses[0]


def test_it_tags_pretrained_learned_and_new_words(program):
    tag = eqx.filter_jit(eqx.filter_vmap(eqx.nn.inference_mode(program.model)))
    for span in (1, 101), (101, FIRST_VOCABULARY), (FIRST_VOCABULARY, SECOND_VOCABULARY):
        words, tags = sentences(np.random.default_rng(1), *span)
        assert np.mean(np.argmax(tag(words), axis=-1) == tags, where=words != PAD) > 0.9


def test_frozen_rows_keep_their_bits_and_the_others_move(program):
    for run in program.first, program.second:
        moved = (run.table[:FIRST_VOCABULARY].view(np.uint32) != program.vectors.view(np.uint32)).any(axis=1)
        assert np.flatnonzero(~moved).tolist() == [PAD, *PRETRAINED]
    assert program.second.table[FIRST_VOCABULARY:].any(axis=1).all()


def test_words_missing_from_the_second_corpus_rest(program):
    assert program.second.table[101:150].tobytes() == program.first.table[101:150].tobytes()


def test_growing_keeps_the_moments_and_the_step_count(program):
    before, after = program.first.state.slots, program.carried.slots
    for name in "mu", "nu":
        old, new = before["adamw"]["embed/weight"][name], after["adamw"]["embed/weight"][name]
        assert old[101:].any(axis=1).all()
        np.testing.assert_array_equal(new, np.pad(old, [(0, SECOND_VOCABULARY - FIRST_VOCABULARY), (0, 0)]))
    jax.tree.map(np.testing.assert_array_equal, after["adam"], before["adam"])
    assert program.second.state.step == 2 * STEPS


def test_one_trace_for_each_vocabulary(program):
    assert (program.first.traces, program.second.traces) == (1, 1)
