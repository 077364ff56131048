"""Flax and Equinox models that work on a table before they look it up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnopt
from fnopt.params import paths
from fnopt.params.static import hide, reveal
from tests.sparse.test_rewrite import LARGE, LIMIT, assert_close, score, temporary_bytes

eqx, nn, nnx = map(pytest.importorskip, ["equinox", "flax.linen", "flax.nnx"])

IDS = np.array([[0, 5, 19], [7, 5, 2]])


class Field(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, total, ids):
        return jnp.tanh(total + nn.Dense(4)(nn.Embed(self.rows, 8, dtype=jnp.float16)(ids))), None


class Linen(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, ids):
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        scanned, _ = nn.scan(nn.remat(Field), in_axes=1, **lifted)(self.rows)(jnp.zeros((2, 4)), ids)
        mapped = nn.vmap(nn.Embed, in_axes=1, out_axes=1, **lifted)(self.rows, 4)(ids)
        table = nn.Dense(4)(nn.gelu(nn.LayerNorm()(self.param("items", nn.initializers.normal(1), (self.rows, 8)))))
        return scanned[:, None] * mapped + table[ids]


def linen(rows):
    return Linen(rows).init(jax.random.key(0), IDS), Linen(rows).apply


class Nnx(nnx.Module):
    def __init__(self, rows, rngs):
        self.fields = nnx.vmap(lambda key: nnx.Embed(rows, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.base, self.norm = nnx.Embed(rows, 4, rngs=rngs), nnx.RMSNorm(4, rngs=rngs)
        self.low, self.up = nnx.Embed(rows, 2, rngs=rngs), nnx.Linear(2, 4, rngs=rngs)

    def __call__(self, ids):
        fields = nnx.vmap(lambda embed, own: embed(own), in_axes=(0, 1), out_axes=1)(self.fields, ids)
        return fields * self.norm(self.base.embedding[...] + self.up(self.low.embedding[...]))[ids]


def nnx_model(rows):
    graph, params = nnx.split(Nnx(rows, nnx.Rngs(0)))
    return params, lambda params, ids: nnx.merge(graph, params, copy=True)(ids)


def equinox(rows):
    def apply(model, ids):
        fields, items, mlp = model
        each = eqx.filter_vmap(lambda embed, own: jax.vmap(embed)(own), in_axes=(0, 1), out_axes=1)(fields, ids)
        return each * eqx.filter_jit(eqx.filter_vmap(mlp))(items.weight)[ids]

    keys = jax.random.split(jax.random.key(0), 5)
    fields = eqx.filter_vmap(lambda key: eqx.nn.Embedding(rows, 4, key=key))(keys[:3])
    return (fields, eqx.nn.Embedding(rows, 8, key=keys[3]), eqx.nn.MLP(8, 4, 6, 1, key=keys[4])), apply


@pytest.mark.parametrize("build", [linen, nnx_model, equinox])
def test_a_model_gets_rows_that_match_jax(build):
    def built(rows):
        params, apply = build(rows)
        return hide((params, lambda params, ids: score(apply(params, ids))))

    params, loss = reveal(jax.jit(built, static_argnums=0)(20))
    tables = [path for path, leaf in paths.arrays(params).items() if 20 in leaf.shape]
    found, expected = fnopt.grad(loss, sparse=tables)(params, IDS), eqx.filter_jit(eqx.filter_grad(loss))(params, IDS)
    assert_close(paths.arrays(found), paths.arrays(expected), 2e-3)

    types, loss = reveal(jax.eval_shape(lambda: built(LARGE)))
    assert temporary_bytes(loss, fnopt.sgd(0.1), types, IDS) < LIMIT
