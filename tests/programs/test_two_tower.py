"""A two-tower recommender in NNX, with dropout and BatchNorm, that is stopped and resumed from a checkpoint."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fnopt

ROWS, WIDTH, GENRES, BATCH = 5000, 16, 8, 64
STEPS, STOP = 200, 90

# Few users and items are active. The one at position i belongs to genre i % GENRES.
USERS, ITEMS = np.random.default_rng(0).choice(ROWS, (2, 128), replace=False)


def clicks(number):
    """The batch of one step: each user clicks an item of their own genre."""
    rng = np.random.default_rng(number)
    users = rng.integers(len(USERS), size=BATCH)
    items = rng.integers(len(ITEMS) // GENRES, size=BATCH) * GENRES + users % GENRES
    return USERS[users], ITEMS[items]


class Tower(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(ROWS, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, ids):
        return self.out(self.dropout(self.norm(self.embed(ids))))


class TwoTower(nnx.Module):
    def __init__(self, rngs):
        self.user, self.item = Tower(rngs), Tower(rngs)

    def __call__(self, users, items):
        return self.user(users) @ self.item(items).T / WIDTH**0.5


def make_optimizer():
    rate = optax.cosine_decay_schedule(0.03, STEPS, alpha=0.1)
    rules = {"*embedding": fnopt.exact(fnopt.adamw(rate, weight_decay=0.1)), "*": fnopt.adam(rate)}
    return fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.by_path(rules))


def start(seed):
    graphdef, params, rest = nnx.split(TwoTower(nnx.Rngs(seed)), nnx.Param, ...)
    return graphdef, {"params": params, "rest": rest, "state": make_optimizer().init(params), "next_batch": 0}


def train(step, run, until):
    params, rest, state = run["params"], run["rest"], run["state"]
    losses = []
    for number in range(run["next_batch"], until):
        params, state, (loss, rest) = step(params, state, rest, *clicks(number))
        losses.append(float(loss))
    return {"params": params, "rest": rest, "state": state, "next_batch": until}, losses


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    graphdef, run = start(seed=0)
    traces = []

    def loss_fn(params, rest, users, items):
        traces.append(None)
        model = nnx.merge(graphdef, params, rest, copy=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(model(users, items), jnp.arange(BATCH))
        return loss.mean(), nnx.split(model, nnx.Param, ...)[2]

    opt = make_optimizer()
    step = fnopt.train_step(loss_fn, opt, has_aux=True, sparse="*embedding")
    initial_users = np.array(run["params"]["user"]["embed"]["embedding"][...])
    unbroken, losses = train(step, run, STEPS)

    path = tmp_path_factory.mktemp("two_tower") / "run.safetensors"
    stopped, before = train(step, start(seed=0)[1], STOP)
    fnopt.save(path, stopped)
    # Only shapes, and another seed: every value has to come from the file.
    like = jax.eval_shape(lambda: start(seed=1)[1]) | {"next_batch": 0}
    resumed, after = train(step, fnopt.load(path, like=like), STEPS)

    model = nnx.merge(graphdef, opt.settle(resumed["params"], resumed["state"])[0], resumed["rest"], copy=True)
    model.eval()
    return SimpleNamespace(
        model=model,
        initial_users=initial_users,
        unbroken=unbroken,
        resumed=resumed,
        losses=losses,
        resumed_losses=before + after,
        info=opt.info(resumed["state"]),
        traces=len(traces),
    )


def bits(tree):
    def as_bytes(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return {jax.tree_util.keystr(path): as_bytes(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def test_it_recommends_the_users_own_genre(program):
    assert np.mean(program.losses[-10:]) < 0.7 * program.losses[0]
    best = np.argmax(jax.jit(TwoTower.__call__)(program.model, USERS, ITEMS), axis=1)
    assert np.mean(best % GENRES == np.arange(len(USERS)) % GENRES) > 0.9


def test_the_resumed_run_equals_the_unbroken_one(program):
    assert program.resumed_losses == program.losses
    assert bits(program.resumed) == bits(program.unbroken)


def test_one_trace_serves_both_runs(program):
    assert program.traces == 1


def test_a_step_updates_the_rows_of_its_batch(program):
    users, items = clicks(STEPS - 1)
    assert program.info["step"] == STEPS
    assert program.info["rows_updated"] == len(set(users)) + len(set(items))


def test_rows_never_read_decay_by_the_schedule(program):
    rates = 0.03 * (0.1 + 0.9 * (1 + np.cos(np.pi * np.arange(STEPS) / STEPS)) / 2)
    idle = np.setdiff1d(np.arange(ROWS), USERS)
    table = np.asarray(program.model.user.embed.embedding[...])
    np.testing.assert_allclose(table[idle], program.initial_users[idle] * np.prod(1 - 0.1 * rates), rtol=1e-5)


def test_batch_statistics_and_dropout_advance_without_being_trained(program):
    tower = program.model.user
    assert tower.dropout.rngs.count[...] == STEPS
    seen = np.asarray(tower.embed.embedding[...])[USERS]
    np.testing.assert_allclose(tower.norm.var[...], seen.var(axis=0), rtol=0.2)
    with_slots = {path for stage in program.resumed["state"].slots.values() for path in stage}
    assert {path for path in with_slots if path.startswith("user/norm")} == {"user/norm/scale", "user/norm/bias"}
