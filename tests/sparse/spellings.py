"""Ways to write a lookup, each a function of some parameters and of four ids below `n`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fnopt

WIDTH, FEATURES = 8, 3


def shapes(n):
    """Tables `E`, `B`, `b`, `S` and `bias`, of which the last two are stacked, and small dense parameters."""
    tables = {"E": (n, WIDTH), "B": (n, WIDTH), "b": (n,), "S": (FEATURES, n, WIDTH), "bias": (FEATURES, n)}
    return tables | {"W": (WIDTH, 5), "s": (WIDTH,), "Ws": (FEATURES, WIDTH, 5)}


def normalize(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


@jax.custom_jvp
def straight_through(x, step):
    return jnp.round(x / step) * step


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), ts[0] * jnp.cos(xs[0]) + ts[1]))


@jax.custom_jvp
def steep_rows(table, ids):
    return jnp.tanh(table)[ids]


steep_rows.defjvp(lambda xs, ts: (steep_rows(*xs), (3 * ts[0] * xs[0])[xs[1]]))


def per_feature(i):
    return jnp.stack([jnp.roll(i, shift) for shift in range(FEATURES)], 1)


def scanned(S, i):
    return lax.scan(lambda h, x: (h + jnp.tanh(x[0])[x[1]], h), S[0][i], (S, per_feature(i).T), reverse=True)[0]


F = np.arange(FEATURES)

ROW_WISE = {
    "tanh": lambda E, i: jnp.tanh(E)[i],
    "square": lambda E, i: (E * E)[i],
    "normalize": lambda E, i: normalize(E)[i],
    "layer norm": lambda E, s, i: (jax.nn.standardize(E) * s + s)[i],
    "softmax": lambda E, i: jax.nn.softmax(E)[i] + jax.nn.log_softmax(E)[i, 1:2],
    "relu and softplus": lambda E, i: jax.nn.softplus(jax.nn.relu(E))[i],
    "clip and where": lambda E, i: jnp.where(E > 0, jnp.clip(E, 0.1, 1), E / 3)[i],
    "reductions": lambda E, i: (E.max(1) + E.prod(1) + E.var(1) + E.argmax(1))[i],
    "cumsum and sort": lambda E, i: jnp.sort(E.cumsum(1), 1)[i] + lax.top_k(E, 1)[0][i],
    "cast": lambda E, i: jnp.take(E.astype(jnp.float16), i, axis=0),
    "columns": lambda E, i: E[:, :3][i] * E[:, 1:7:2][i] + E[:, 0][i][:, None] + E[:, ::-1][i, :3],
    "chosen columns": lambda E, i: E[:, jnp.array([4, 1])][i] + jnp.tanh(E)[i[:, None], i[:2] % WIDTH],
    "strided columns": lambda E, i: E[i, ::2],
    "entries": lambda E, W, i: normalize(E)[i, i % WIDTH] + (E @ W)[i, i % 5] + E.cumsum(1)[i, i % 3],
    "split": lambda E, i: jnp.split(E, 2, 1)[0][i] * jnp.split(E, 2, 1)[1][i[::-1]],
    "complex": lambda E, i: jnp.abs(jnp.fft.fft(lax.complex(E[:, :4], E[:, 4:]) * jnp.exp(1j * E[:, :4]))[i]),
    "heads": lambda E, i: E.reshape(len(E), 2, 4).swapaxes(1, 2)[i] + E.reshape(-1, 4, 2)[i, i % 4][:, None],
    "transposed": lambda E, i: E.T[:, i] + jnp.take(jnp.tanh(E.T), i, axis=1),
    "flat": lambda E, i: E.reshape(-1)[i * WIDTH + 2],
    "factor for each row": lambda E, b, i: (E * jax.nn.sigmoid(b)[:, None])[i],
    "mask for each row": lambda E, i: (E * (jnp.arange(len(E)) % 2)[:, None])[i],
    "dropout": lambda E, i: (E * jax.random.bernoulli(jax.random.key(i[0]), 0.5, E.shape))[i],
    "noise": lambda E, i: (E + jax.random.uniform(jax.random.key(i[0]), E.shape, jnp.float16))[i],
    "groups of columns": lambda E, i: normalize(E.reshape(-1, 4)).reshape(E.shape)[i] + E.reshape(-1, 2)[3 * i, :1],
    "permuted columns": lambda E, i: jnp.take_along_axis(E, jnp.argsort(-E, 1), 1)[i],
    "sum of tables": lambda E, B, i: (E + 2 * B)[i],
    "joined columns": lambda E, B, b, i: jnp.concatenate([E, B, b[:, None]], 1)[i],
    "padded and tiled columns": lambda E, i: jnp.tile(jnp.pad(E, ((0, 0), (1, 2))), (1, 2)).repeat(2, 1)[i],
    "column set": lambda E, b, i: E.at[:, 0].set(b).at[:, 2:4].multiply(2)[i],
    "projection": lambda E, W, i: (E @ W)[i],
    "low rank": lambda E, B, W, i: (lax.stop_gradient(E[:, :5]) + jnp.einsum("nd,de->ne", B, W))[i] * E[i, :5],
    "scores": lambda E, W, i: (W.T @ E.T)[:, i],
    "jit": lambda E, W, i: jax.jit(lambda E: jnp.tanh(E @ W))(E)[i] + jax.jit(lambda E: normalize(E)[i, :5])(E),
    "checkpoint": lambda E, W, i: jax.checkpoint(lambda: normalize(E) @ jnp.sin(W))()[i],
    "custom_jvp": lambda E, s, i: straight_through(E, 2 + s[0] ** 2)[i],
    "custom_jvp round the lookup": lambda E, i: steep_rows(2 * E, i),
    "vmap over rows": lambda E, W, i: jax.vmap(lambda row: jnp.outer(normalize(row), row @ W))(E)[i],
    "vmap over examples": lambda E, W, i: jax.vmap(lambda x, j: jnp.tanh(E * x)[j])(W.T[:4], i),
    "one id": lambda E, i: normalize(E)[i[0]] + jax.vmap(lambda j: jnp.sin(E)[j])(i),
    "cond on the table": lambda E, W, i: lax.cond(i[0] > 3, lambda: E @ jnp.sin(W), lambda: E[:, :5])[i],
    "cond under vmap": lambda E, i: jax.vmap(lambda j: lax.cond(j > 3, lambda: E[j], lambda: -(E[j] ** 2)))(i),
    "bag": lambda E, i: fnopt.bag(normalize(E), jnp.where(i % 3 == 0, -1, i).reshape(2, 2), combine="mean"),
}

SHIFTED = {
    "concatenate": lambda E, B, i: jnp.concatenate([E, B])[i * 2],
    "special rows": lambda E, s, W, i: (jnp.concatenate([jnp.zeros((1, WIDTH)), s[None], normalize(E)]) @ W)[i],
    "pad": lambda E, i: jnp.pad(E, ((2, 1), (0, 1)), constant_values=0.5)[i],
    "from the second": lambda E, i: E[1:][i // 2],
    "halves": lambda E, i: jnp.split(E, 2)[0][i // 2] * E[len(E) // 2 :][i // 2] + E[1::2][i // 2],
    "reversed and rolled": lambda E, i: E[::-1][i] + jnp.roll(E, 2, 0)[i],
    "padding row": lambda E, i: E.at[0].set(0)[i],
    "rows set": lambda E, s, W, i: E.at[jnp.array([1, 5])].set(s).at[2:7].set(jnp.tanh(W.T)).at[0].add(s)[i],
    "dynamic update": lambda E, s, i: lax.dynamic_update_slice(E, s[None], (i[0], 0))[i],
    "constant row": lambda E, i: E[i] + E[0] + normalize(E)[-1] + E[2, 3],
    "short slice": lambda E, i: E[i] @ E[:3].T,
    "a slice for each id": lambda E, i: jax.vmap(lambda j: lax.dynamic_slice_in_dim(E, j, 3))(i),
    "dynamic slice": lambda E, i: E[i] @ lax.dynamic_slice_in_dim(E, i[0], 2).T,
}

STACKED = {
    "two axes": lambda S, i: S[jnp.arange(FEATURES), per_feature(i)],
    "two axes of ids": lambda S, i: normalize(S)[i % FEATURES, i],
    "biases": lambda bias, i: bias[F, per_feature(i)] + jax.vmap(lambda b, j: b[j], (0, 1), 1)(bias, per_feature(i)),
    "one at a time": lambda S, i: S[0][i] + S[2, i[::-1]] + sum(table[i] for table in S),
    "traced feature": lambda S, i: S[i[0] % FEATURES][i] + jax.vmap(lambda k, j: S[k][j])(i % FEATURES, i),
    "shared ids": lambda S, i: S[:, i][0] + S[1:][:, i].sum(0),
    "vmap": lambda S, Ws, i: jax.vmap(lambda t, W, j: (normalize(t) @ W)[j], (0, 0, 1))(S, Ws, per_feature(i)),
    "take_along_axis": lambda S, i: jnp.take_along_axis(S, per_feature(i).T[..., None], 1),
    "bags": lambda S, i: jax.vmap(fnopt.bag, (0, 1))(S, per_feature(i)),
    "scan": scanned,
    "merged": lambda S, i: S.reshape(-1, WIDTH)[per_feature(i) + F * S.shape[1]],
    "regrouped": lambda S, i: jnp.tanh(S.reshape(FEATURES, -1, 4)).reshape(S.shape)[F, per_feature(i)],
    "split rows": lambda E, i: E.reshape(2, -1, WIDTH)[i % 2, i // 2],
    "stack": lambda E, B, i: jnp.stack([E, B])[i % 2, i] + jax.vmap(lambda t: t[i])(jnp.stack([E, B])),
    "padding rows": lambda S, i: S.at[:, 0].set(0)[F, per_feature(i)] + S[1, 0],
}

SPELLINGS = ROW_WISE | SHIFTED | STACKED
