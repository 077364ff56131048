"""`sampled_softmax` and its samplers, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import fnopt
from tests.optim.helpers import assert_close

CLASSES, WIDTH = 40, 5
RNG = np.random.default_rng(0)
TABLE, BIAS, LOG_Q = (RNG.normal(size=shape).astype("f") for shape in [(CLASSES, WIDTH), CLASSES, CLASSES])
QUERIES, LABELS = RNG.normal(size=(2, 4, WIDTH)).astype("f"), np.array([[3, 7, 3, -1], [0, 39, 7, 12]])
NEGATIVES = {
    "shared": np.array([3, 5, 5, -1, 39, 20]),
    "for each sequence": RNG.integers(-1, 9, (2, 1, 6)),
    "for each example": RNG.integers(-1, 9, (2, 4, 6)),
    "in the batch": LABELS.ravel(),
}


def reference(negatives, remove_hits):
    """The losses, and the gradients of their sum for the table and the bias."""
    losses, table, bias = np.zeros(LABELS.shape), np.zeros(TABLE.shape), np.zeros(CLASSES)
    negatives = np.broadcast_to(negatives, (*LABELS.shape, negatives.shape[-1]))
    for at in zip(*np.nonzero(LABELS >= 0)):
        ids = [LABELS[at], *(i for i in negatives[at] if i >= 0 and not (remove_hits and i == LABELS[at]))]
        odds = np.exp(TABLE[ids].astype(float) @ QUERIES[at] + BIAS[ids] - LOG_Q[ids])
        losses[at], slopes = -np.log(odds[0] / odds.sum()), odds / odds.sum() - np.eye(len(ids))[0]
        np.add.at(table, ids, slopes[:, None] * QUERIES[at])
        np.add.at(bias, ids, slopes)
    return losses, (table, bias)


@pytest.mark.parametrize("remove_hits", [True, False])
@pytest.mark.parametrize("kind", NEGATIVES)
def test_losses_and_row_gradients_match_numpy(kind, remove_hits):
    def loss(params):
        options = {"bias": params[1], "log_q": lambda ids: jnp.asarray(LOG_Q)[ids], "remove_hits": remove_hits}
        losses = fnopt.sampled_softmax(params[0], QUERIES, LABELS, NEGATIVES[kind], **options)
        return losses.sum(), losses

    with jax.numpy_rank_promotion("raise"):
        grads, losses = fnopt.grad(loss, has_aux=True, sparse="*")((TABLE, BIAS))
    assert_close((losses, fnopt.to_dense(grads)), reference(NEGATIVES[kind], remove_hits))


def test_with_every_class_it_is_the_full_softmax():
    labels, queries = abs(LABELS), 100 * QUERIES
    found = jax.jit(fnopt.sampled_softmax)(TABLE, queries, labels, np.arange(CLASSES), bias=BIAS)
    expected = optax.softmax_cross_entropy_with_integer_labels(queries @ TABLE.T + BIAS, labels)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def test_an_example_whose_negatives_all_hit_has_no_loss_and_no_gradient():
    loss, grad = jax.jit(jax.value_and_grad(lambda w: fnopt.sampled_softmax(w, QUERIES[0, 0], 3, [3, 3])))(TABLE)
    assert loss == 0 and not grad.any()


def test_16_bit_inputs_give_float32_losses():
    half = [x.astype(jnp.bfloat16) for x in (TABLE, QUERIES)]
    losses = [
        jax.jit(fnopt.sampled_softmax)(*xs, LABELS, NEGATIVES["shared"]) for xs in (half, [x.astype("f") for x in half])
    ]
    np.testing.assert_allclose(*losses, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_in_batch_negatives_on_a_mesh(kind):
    mesh, opt = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices()[:4]), fnopt.sgd(1.0)
    step = fnopt.train_step(lambda w, q, y: fnopt.sampled_softmax(w, q, y, y).sum(), opt, donate=False, sparse="*")
    whole = TABLE, QUERIES.reshape(-1, WIDTH), LABELS.ravel()
    table, *batch = jax.device_put(whole, NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        found = step(table, opt.init(table), *batch)[0]
    np.testing.assert_allclose(found, step(TABLE, opt.init(TABLE), *whole[1:])[0], atol=1e-5)


@pytest.mark.parametrize("make", [fnopt.log_uniform_sampler, lambda n: fnopt.unigram_sampler(np.ones(n))])
def test_a_step_on_a_tied_table_has_no_temporary_that_grows_with_it(make):
    rows, opt = 200_000, fnopt.adam(0.1)

    def loss(params, sampler, key, ids):
        negatives, log_q = sampler.sample(key, 16)
        table, bias = params
        return fnopt.sampled_softmax(table, table[ids], ids + 1, negatives, bias=bias, log_q=log_q).mean()

    params = jnp.zeros((rows, 8)), jnp.zeros(rows)
    step = fnopt.train_step(loss, opt, sparse="*").lower(
        params, opt.init(params), make(rows), jax.random.key(0), jnp.arange(8)
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": TABLE.T}, "a row for each class"),
        ({"labels": LABELS[..., None]}, r"`labels` of shape \(2, 4\)"),
        ({"labels": LABELS * 1.0}, "`labels` needs integer ids"),
        ({"negatives": LABELS}, "labels.ravel"),
        ({"negatives": [CLASSES]}, "id 40, but the table has 40 rows"),
        ({"bias": BIAS[1:]}, r"`bias` of shape \(40,\)"),
        ({"log_q": LOG_Q}, "a function of ids"),
        ({"log_q": lambda ids: jnp.zeros(2)}, "one number for each id"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        fnopt.sampled_softmax(**{"table": TABLE, "queries": QUERIES, "labels": LABELS, "negatives": [1, 2]} | change)


def test_a_traced_label_past_the_end_gives_nan():
    losses = jax.jit(fnopt.sampled_softmax)(TABLE, QUERIES[0, :2], np.array([CLASSES, 1]), np.array([2]))
    assert np.isnan(losses).tolist() == [True, False]


def zipf(classes):
    return np.diff(np.log(np.arange(1.0, classes + 2))) / np.log(classes + 1)


COUNTS = np.array([50, 0, 1, 9, 9, 200, 0, 3, 34, 34])


@pytest.mark.parametrize(
    ("make", "chances"),
    [
        (lambda: fnopt.log_uniform_sampler(1), np.ones(1)),
        (lambda: fnopt.log_uniform_sampler(1501), zipf(1501)),
        (lambda: fnopt.unigram_sampler(COUNTS), COUNTS / COUNTS.sum()),
        (lambda: fnopt.unigram_sampler(COUNTS, 0.0), (COUNTS > 0) / 8),
        (lambda: fnopt.unigram_sampler(COUNTS, 0.75), COUNTS**0.75 / (COUNTS**0.75).sum()),
        (lambda: fnopt.unigram_sampler([1, 4, 0], power=-0.5), np.array([2 / 3, 1 / 3, 0])),
        (lambda: fnopt.unigram_sampler([1, 1e9, 0], power=-50), np.array([1, 0, 0])),
        (lambda: fnopt.unigram_sampler(np.full(10, 0.1)), np.full(10, 0.1)),
    ],
)
def test_draws_come_as_often_as_log_q_says(make, chances):
    draws = 200_000

    @jax.jit
    def draw(sampler):
        ids, log_q = sampler.sample(jax.random.key(0), (2, draws))
        return ids, jnp.exp(log_q(jnp.arange(len(chances))))

    ids, reported = draw(make())
    np.testing.assert_allclose(reported, draws * chances, rtol=1e-5)
    expected = 2 * draws * chances
    assert (abs(np.bincount(ids.ravel(), minlength=len(chances)) - expected) <= 4.5 * np.sqrt(expected)).all()


def test_log_uniform_reaches_ids_that_float32_cannot_name():
    ids = np.asarray(jax.jit(lambda: fnopt.log_uniform_sampler(2**31 - 1).sample(jax.random.key(0), 50_000)[0])())
    high = ids[ids > 2**26]
    assert ids.min() == 0 and len(high) / len(ids) == pytest.approx(5 / 31, abs=0.01)
    np.testing.assert_allclose(np.bincount(high % 4) / len(high), 0.25, atol=0.03)


def test_the_alias_table_holds_every_chance():
    counts = np.random.default_rng(0).zipf(1.5, 5000).clip(max=10**4) - 1
    sampler = fnopt.unigram_sampler(counts)
    keep = np.asarray(sampler.keep, float)
    shares = keep + np.bincount(sampler.alias, 1 - keep, len(counts))
    np.testing.assert_allclose(shares / len(counts), counts / counts.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fnopt.log_uniform_sampler(0),
        lambda: fnopt.log_uniform_sampler(1e6),
        lambda: fnopt.log_uniform_sampler(5).sample(jax.random.key(0), 0),
        lambda: fnopt.unigram_sampler([0, 0]),
        lambda: fnopt.unigram_sampler([1, -1]),
        lambda: fnopt.unigram_sampler([[1]]),
        lambda: fnopt.unigram_sampler([1], power=np.nan),
    ],
)
def test_wrong_samplers(call):
    with pytest.raises(ValueError, match="sampler needs"):
        call()


def test_the_query_of_padding_reaches_no_gradient():
    def loss(table):
        return fnopt.sampled_softmax(table, jnp.array([[1.0], [jnp.nan]]), [0, -1], [1, 2]).sum()

    np.testing.assert_allclose(jax.grad(loss)(jnp.zeros((3, 1)))[:, 0], [-2 / 3, 1 / 3, 1 / 3], rtol=1e-6)


def test_a_negative_that_cannot_be_drawn_is_left_out():
    def loss(table):
        labels, log_q = jnp.arange(3), fnopt.unigram_sampler([1, 1, 0]).log_q
        return fnopt.sampled_softmax(table, jnp.ones((3, 1)), labels, labels, log_q=log_q).sum()

    value, grad = jax.value_and_grad(loss)(jnp.zeros((3, 1)))
    np.testing.assert_allclose([value, *grad[:, 0]], [2 * np.log(2), 0, 0, 0], atol=1e-6)
