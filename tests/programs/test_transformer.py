"""A bfloat16 transformer with a tied embedding and a large bigram table, under Muon, AdamW and microbatches."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt

VOCABULARY, BUCKETS, WIDTH, HEADS = 16, 100_003, 32, 2
BATCH, LENGTH, MICROBATCHES, STEPS = 16, 12, 4, 60

# Each token is a function of the two before it, which the bigram table can learn.
NEXT = np.random.default_rng(0).integers(VOCABULARY, size=(VOCABULARY, VOCABULARY))


def text(rng):
    tokens = rng.integers(VOCABULARY, size=(BATCH, LENGTH + 1))
    for t in range(2, LENGTH + 1):
        tokens[:, t] = NEXT[tokens[:, t - 2], tokens[:, t - 1]]
    return tokens


def bigram_ids(tokens):
    """The bucket of each token and the one before it. The first token has none."""
    hashed = (tokens[:, :-1] * 7919 + tokens[:, 1:] * 104_729) % BUCKETS
    return jnp.pad(hashed, [(0, 0), (1, 0)], constant_values=-1)


def build():
    model = fnopt.Collection(jax.random.key(0))
    model.add_table("embedding", VOCABULARY, WIDTH, dtype=jnp.bfloat16)
    model.add_table("bigrams", BUCKETS, WIDTH, init=0, dtype=jnp.bfloat16)
    model.add("positions", (LENGTH, WIDTH), init=0, dtype=jnp.bfloat16)
    model.add("gain", WIDTH, init=1, dtype=jnp.bfloat16)
    block = model.sub("block")
    block.add("qkv", (3, WIDTH, WIDTH), dtype=jnp.bfloat16)
    for name in "out", "up", "down":
        block.add(name, (WIDTH, WIDTH), dtype=jnp.bfloat16)
    return model.build()


def normalize(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def transformer_block(weights, x):
    q, k, v = jnp.einsum("btd,nde->nbte", normalize(x), weights["qkv"]).reshape(3, *x.shape[:2], HEADS, -1)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(normalize(x) @ weights["up"]) @ weights["down"]


def next_token_loss(params, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = params["embedding"][inputs] + fnopt.lookup(params["bigrams"], bigram_ids(inputs)) + params["positions"]
    x = normalize(transformer_block(params.sub("block"), x)) * params["gain"]
    return fnopt.sampled_softmax(params["embedding"], x, targets, jnp.arange(VOCABULARY))[:, 1:].mean()


@pytest.fixture(scope="module")
def program():
    rate = optax.warmup_cosine_decay_schedule(0.002, 0.02, 5, STEPS)
    rules = {
        "bigrams": fnopt.adamw(0.05, slot_dtype=jnp.bfloat16),
        "block/*": fnopt.muon(rate),
        "*": fnopt.adamw(rate, weight_decay=0.01),
    }
    opt = fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.by_path(rules)))
    traces = []

    def loss_fn(params, tokens):
        traces.append(None)
        return next_token_loss(params, tokens)

    step = fnopt.train_step(loss_fn, opt, microbatches=MICROBATCHES, sparse=["embedding", "bigrams"])
    rng = np.random.default_rng(1)
    batches = [text(rng) for _ in range(STEPS)]
    params = build()
    initial = jax.tree.map(np.array, params)
    state = opt.init(params)
    losses, history = [], []
    for tokens in batches:
        params, state, loss = step(params, state, tokens)
        losses.append(float(loss))
        history.append(opt.info(state))
    return SimpleNamespace(
        initial=initial,
        params=params,
        state=state,
        step=step,
        batches=batches,
        losses=losses,
        history=history,
        traces=len(traces),
    )


def test_it_learns_the_language(program):
    assert program.losses[0] > np.log(VOCABULARY)
    assert np.mean(program.losses[-5:]) < 0.3
    assert program.history[-1]["skip_nonfinite/skips"] == 0


def test_only_the_bigrams_in_the_text_move(program):
    seen = [set(np.asarray(bigram_ids(tokens[:, :-1])).flat) - {-1} for tokens in program.batches]
    assert [int(info["rows_updated"]) for info in program.history] == [VOCABULARY + len(ids) for ids in seen]
    moved = np.asarray(program.params["bigrams"]).view(np.uint16).any(axis=1)
    assert set(np.flatnonzero(moved)) == set().union(*seen)


def test_every_parameter_is_trained_and_stays_bfloat16(program):
    for path, array in program.params.items():
        assert array.dtype == jnp.bfloat16, path
        assert np.asarray(array).tobytes() != program.initial[path].tobytes(), path
    assert sorted(program.state.slots["muon"]) == ["block/down", "block/out", "block/qkv", "block/up"]


def test_microbatches_add_up_to_the_whole_batch(program):
    loss, grads = jax.jit(jax.value_and_grad(next_token_loss))(program.initial, program.batches[0])
    norm = np.sqrt(sum(np.sum(np.asarray(grad, np.float32) ** 2) for grad in grads.values()))
    assert program.losses[0] == pytest.approx(float(loss), rel=0.01)
    assert float(program.history[0]["clip_by_global_norm/norm"]) == pytest.approx(norm, rel=0.02)
    assert program.history[-1]["step"] == STEPS


def test_one_trace(program):
    assert program.traces == 1


def test_a_step_never_copies_the_table(program):
    compiled = program.step.lower(program.params, program.state, program.batches[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < program.params["bigrams"].nbytes / 4
