"""Models, written as users write them, in which every table is only looked up."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import fnopt

WIDTH = 16


class Model(NamedTuple):
    """`init(rows)` makes the parameters, and `loss(params, ids)` takes ids of shape (4, n) and returns a pair."""

    init: Callable
    loss: Callable


def normal(*shape):
    return jnp.sin(jnp.arange(1.0, 1 + shape[0])[(..., *[None] * (len(shape) - 1))] * 0.7 + jnp.ones(shape).cumsum(-1))


def score(rows):
    return jnp.mean((rows.astype(jnp.float32) - 0.5) ** 2)


def plain(loss, **shapes):
    """A model of a table `w` and further leaves, in whose shapes None stands for the number of rows."""
    shapes = {"w": (None, WIDTH)} | shapes

    def paired(params, ids):
        result = loss(ids=ids, **params)
        return result if isinstance(result, tuple) else (result, None)

    return Model(lambda rows: {k: 2 + normal(*(n or rows for n in shape)) for k, shape in shapes.items()}, paired)


def recurrent(read, ids):
    return lax.scan(lambda h, step: (jnp.tanh(h + read(step).mean(0)), None), jnp.zeros(WIDTH), ids)[0]


def table_in_the_carry(w, ids):
    return lax.fori_loop(0, 4, lambda i, carry: (carry[0], carry[1] + score(carry[0][ids[i]])), (w, 0.0))[1]


def branching(w, ids):
    branches = [lambda: score(w[ids]), lambda: score(w[ids[0]]) * score(w[ids[1, 0]]), lambda: jnp.float32(1)]
    return lax.switch(ids[0, 0] % 3, branches)


def nested(w, ids):
    def outer(total, step):
        inner = lax.map(lambda i: lax.cond(i % 2 == 0, lambda: score(w[i]), lambda: w[i, 0]), step)
        return total + jax.checkpoint(lambda: inner.mean() * score(w[step]))(), None

    return lax.scan(outer, 0.0, ids)[0]


def search(w, ids):
    fixed = lax.stop_gradient(w)
    _, total = lax.while_loop(
        lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] + fixed[ids[c[0], 0]]), (0, jnp.zeros(WIDTH))
    )
    return score(w[ids] * total)


@jax.custom_vjp
def reversed_gradient(rows):
    return rows


reversed_gradient.defvjp(lambda rows: (rows, None), lambda _, g: (-g,))


@jax.custom_vjp
def own_lookup(w, ids):
    return w[ids]


own_lookup.defvjp(
    lambda w, ids: (own_lookup(w, ids), (w, ids)),
    lambda saved, g: (jnp.zeros_like(saved[0]).at[saved[1]].add(2 * g), None),
)


class Cell(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, h, ids):
        return jnp.tanh(nn.Dense(WIDTH)(h) + nn.Embed(self.rows, WIDTH)(ids).mean(0)), None


def linen(build, call=lambda module, ids: (ids,)):
    def loss(params, ids):
        module = build(max(map(len, jax.tree.leaves(params))))
        return score(jax.tree.leaves(module.apply(params, *call(module, ids)))[0]), None

    return Model(lambda rows: build(rows).init(jax.random.key(0), *call(None, jnp.zeros((4, 2), int))), loss)


class Tagger(nnx.Module):
    def __init__(self, rows, dtype):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(rows, WIDTH, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 3, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.embed(ids))


def nnx_model(dtype=None, call=Tagger.__call__):
    def loss(params, ids):
        graph, _ = nnx.split(nnx.eval_shape(lambda: Tagger(len(params["embed"]["embedding"]), dtype)))
        return score(call(nnx.merge(graph, params, copy=True), ids)), None

    return Model(lambda rows: nnx.state(Tagger(rows, dtype)), loss)


def equinox_init(rows):
    key = jax.random.key(0)
    return eqx.nn.Sequential([eqx.nn.Embedding(rows, WIDTH, key=key), eqx.nn.Lambda(jax.nn.relu)])


SCANNED = nn.scan(nn.remat(Cell), variable_broadcast="params", split_rngs={"params": False})

MODELS = {
    "index": plain(lambda w, ids: score(w[ids])),
    "take": plain(lambda w, ids: score(jnp.take(w, ids, axis=0))),
    "linear": plain(lambda w, ids: w[ids].mean()),
    "rows as aux": plain(lambda w, ids: (w[ids].mean(), (w[ids], w[ids[0] + 1]))),
    "two tables": plain(lambda w, v, ids: (w[ids[0]] * v[ids[1]]).mean(), v=(None, WIDTH)),
    "bias": plain(lambda w, ids: score(w[ids]), w=(None,)),
    "three axes": plain(lambda w, ids: score(w[ids]) + score(w[ids, ids % 4]), w=(None, 4, 4)),
    "several lookups": plain(lambda w, ids: score(w[ids[0]] * w[ids[1]]) + w[ids[2, 0]].mean() + w[ids, 0].mean()),
    "scaled": plain(lambda w, ids: score((w * 3)[ids]) + score(jax.jit(lambda w: w / 4)(w)[ids])),
    "learned scale": plain(lambda w, s, t, ids: score((w * s / t[0] + s)[ids]), s=(WIDTH,), t=(1,)),
    "jit": plain(lambda w, ids: jax.jit(lambda w: score(jax.jit(jnp.take, static_argnums=2)(w, ids, 0)))(w)),
    "checkpoint": plain(lambda w, ids: jax.checkpoint(lambda w: score((2 * w)[ids]))(w)),
    "custom_vjp": plain(lambda w, ids: score(reversed_gradient(w[ids])) + score(own_lookup(w, ids[0]))),
    "scan": plain(lambda w, ids: score(recurrent(lambda step: w[step], ids))),
    "scan with a learned scale": plain(lambda w, s, ids: score(recurrent(lambda i: (w * s)[i], ids)), s=(WIDTH,)),
    "table in the carry": plain(table_in_the_carry),
    "cond": plain(branching),
    "cond with a learned scale": plain(
        lambda w, s, ids: lax.cond(ids[0, 0] >= 0, lambda: score((2 * w * s)[ids]), lambda: s.sum()), s=(WIDTH,)
    ),
    "nested": plain(nested),
    "while": plain(search),
    "stop_gradient": plain(lambda w, ids: score(w[ids[0]] * lax.stop_gradient(w)[ids[1]] * lax.stop_gradient(w[ids]))),
    "lookup and bag": plain(
        lambda w, ids: score(fnopt.lookup(w, ids, 3, grad_scale=2.0)) + score(fnopt.bag(w, ids, combine="max"))
    ),
    "linen": linen(lambda rows: nn.Embed(rows, WIDTH)),
    "linen bfloat16": linen(lambda rows: nn.Embed(rows, WIDTH, dtype=jnp.bfloat16)),
    "linen scan and remat": linen(SCANNED, lambda _, ids: (jnp.ones(WIDTH), ids)),
    "nnx": nnx_model(),
    "nnx bfloat16": nnx_model(jnp.bfloat16),
    "nnx scan and remat": nnx_model(call=nnx.scan(nnx.remat(Tagger.__call__), in_axes=(None, 0), out_axes=0)),
    "equinox": Model(equinox_init, lambda model, ids: (score(jax.vmap(jax.vmap(model))(ids)), None)),
}
