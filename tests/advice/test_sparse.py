import jax
import jax.numpy as jnp
import numpy as np

import fnopt
from fnopt import Rows, bag, lookup, sampled_softmax
from tests.advice.helpers import abstract, case, f32, following, mesh, ones

W, IDS, ROWS = f32(1, 2, 3), np.int32([0, 2]), Rows([0], [3.0], 3)
TABLE, QUERY = np.log(f32([1], [3], [4])), ones(1, 1)
KEY, SGD = jax.random.key(0), fnopt.sgd(1.0)


def read(w, ids=IDS):
    return w[ids].sum()


def stepped(loss, *args, opt=SGD, calls=1, **options):
    step, w, state = fnopt.train_step(loss, opt, **options), W, opt.init(W)
    for _ in range(calls):
        w, state, _ = step(w, state, *args)
    return w


def kinds(loss, params=None, **options):
    """The kind of each gradient, for a table large enough to be warned of."""
    grads = jax.eval_shape(fnopt.grad(loss, **options), abstract(8192, 8) if params is None else params)
    return [type(grad) is Rows for grad in jax.tree.leaves(grads, lambda x: type(x) is Rows)]


def mixed(w):
    return read(jnp.cumsum(w, 0))


def stopped(params):
    return read(jax.lax.stop_gradient(params["E"])) + params["b"].sum()


def traced_step(opt, **options):
    params = {"E": abstract(8192, 8), "b": abstract(2)}
    return (
        fnopt.train_step(stopped, opt, **options).trace(params, jax.eval_shape(opt.init, params)).out_info[0]["E"].shape
    )


def exported(length):
    ids = abstract(*jax.export.symbolic_shape(length), dtype=np.int32)
    step = fnopt.train_step(lambda w, ids: lookup(w, ids).sum(), SGD)
    return jax.export.export(jax.jit(step))(W, SGD.init(W), ids)


def on_two_devices(merges):
    """The gradient of a loss whose branch differs between the devices."""

    def loss(w, ids):
        return jax.lax.cond(ids[0] > 0, lambda: read(w, ids), lambda: -read(w, ids))

    def grad(w, ids):
        if merges:
            return fnopt.pmean(fnopt.grad(loss)(jax.lax.pcast(w, "rows", to="varying"), ids), "rows").to_dense()
        return fnopt.grad(lambda w: jax.lax.pmean(loss(w, ids), "rows"))(w)

    with jax.set_mesh(mesh()):
        mapped = jax.shard_map(grad, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P())
        return jax.jit(mapped)(W, jax.device_put(IDS, jax.P("rows")))


def chance(table=TABLE, labels=(0,), negatives=(0, 1), **options):
    labels, negatives = np.array(labels), np.array(negatives)
    return np.exp(-np.asarray(sampled_softmax(table, ones(*labels.shape, 1), labels, negatives, **options)))


test_arithmetic = following(
    case(
        "For a norm use fnopt.global_norm",
        lambda: fnopt.map_gradients(jnp.linalg.norm, ROWS),
        lambda: fnopt.global_norm(ROWS),
        gives=3,
    ),
    case(
        "pass microbatches= to fnopt.grad or train_step, or use fnopt.accumulate",
        lambda: fnopt.add(np.zeros(3, np.float32), ROWS),
        lambda: W - fnopt.grad(read, microbatches=2)(W, np.int32([0, 0])).to_dense(),
        lambda: stepped(read, np.int32([0, 0]), microbatches=2),
        lambda: stepped(read, np.int32([0]), opt=fnopt.accumulate(SGD, 2), calls=2),
        gives=[0, 2, 3],
    ),
    case(
        "call fnopt.to_dense first",
        lambda: fnopt.add(W, ROWS),
        lambda: fnopt.add(W, fnopt.to_dense(ROWS)),
        gives=[4, 2, 3],
    ),
    case(
        "Use fnopt.map_gradients, fnopt.scale, fnopt.add, fnopt.global_norm, fnopt.pmean or fnopt.to_dense",
        lambda: ROWS * 2,
        lambda: fnopt.map_gradients(lambda g: 2 * g, ROWS),
        lambda: fnopt.scale(ROWS, 2),
        lambda: fnopt.add(ROWS, ROWS),
        gives={"rows": [6, 0, 0]},
    ),
    case(
        "Make a new one with Rows(ids, values, num_rows)",
        lambda: setattr(ROWS, "values", f32(1)),
        lambda: Rows(ROWS.ids, f32(1), ROWS.num_rows),
        gives={"rows": [1, 0, 0]},
    ),
    case("Split the table", lambda: Rows([0], [1.0], 2**31), lambda: Rows([0], [1.0], 2**30).shape, gives=[2**30]),
)

test_gradients = following(
    case(
        "Apply that operation to the rows after they are looked up",
        lambda: kinds(mixed),
        lambda: kinds(lambda w: jnp.cumsum(w[IDS], 0).sum()),
        gives=[True],
    ),
    case(
        "in place of a penalty use weight decay, and in place of a full softmax, sampled rows. Or leave",
        lambda: kinds(lambda w: read(w) + (w**2).sum() + jax.nn.logsumexp(w[IDS] @ w.T), sparse="*"),
        lambda: kinds(lambda w: sampled_softmax(w, w[IDS], IDS, IDS).sum(), sparse="*"),
        gives=[True],
    ),
    case(
        "leave the path out of sparse=",
        lambda: kinds(mixed, abstract(3), sparse="*"),
        lambda: kinds(mixed, abstract(3)),
        gives=[False],
    ),
    case("pass dense=''", lambda: kinds(mixed), lambda: kinds(mixed, dense=""), gives=[False]),
    case(
        "pass dense='E[0]'",
        lambda: kinds(lambda p: mixed(p["E[0]"]), {"E[0]": abstract(8192, 8)}),
        lambda: kinds(lambda p: mixed(p["E[0]"]), {"E[0]": abstract(8192, 8)}, dense="E[0]"),
        gives=[False],
    ),
    case(
        "Freeze it, or name it in sparse=",
        lambda: traced_step(SGD),
        lambda: traced_step(fnopt.freeze(SGD, "E")),
        lambda: traced_step(SGD, sparse="E"),
        gives=[8192, 8],
    ),
    case(
        "Pass has_aux, sparse and dense by keyword",
        lambda: fnopt.grad(lambda w: (read(w), 7), True),
        lambda: fnopt.grad(lambda w: (read(w), 7), has_aux=True)(W),
        gives=({"rows": [1, 0, 1]}, 7),
    ),
    case(
        "For `(loss, aux)`, pass has_aux=True",
        lambda: fnopt.grad(lambda w: (read(w), 7))(W),
        lambda: fnopt.grad(lambda w: (read(w), 7), has_aux=True)(W),
        gives=({"rows": [1, 0, 1]}, 7),
    ),
    case(
        "use jnp.asarray(value, float)",
        lambda: fnopt.grad(jnp.square)(3),
        lambda: fnopt.grad(jnp.square)(jnp.asarray(3, float)),
        gives=6,
    ),
    case(
        "Narrow one of the patterns",
        lambda: kinds(lambda p: read(p["a"]) + read(p["b"]), {"a": W, "b": W}, sparse="*", dense="b"),
        lambda: kinds(lambda p: read(p["a"]) + read(p["b"]), {"a": W, "b": W}, sparse="a", dense="b"),
        gives=[True, False],
    ),
    case(
        "Pass what is not part of the batch by keyword, or, if the loss returns it changed, first with carry=True",
        lambda: stepped(lambda w, c, ids: c.sum() * read(w, ids), W, IDS, microbatches=2),
        lambda: W - fnopt.grad(lambda w, ids, c: c.sum() * read(w, ids), microbatches=2)(W, IDS, c=W).to_dense(),
        lambda: stepped(
            lambda w, c, ids: (c.sum() * read(w, ids), c), W, IDS, microbatches=2, has_aux=True, carry=True
        ),
        gives=[-2, 2, 0],
    ),
    case(
        "Make random keys with jax.random.key",
        lambda: stepped(lambda w, ids, key: read(w, ids), np.int32([0] * 4), jax.random.PRNGKey(0), microbatches=2),
        lambda: stepped(lambda w, ids, key: read(w, ids), np.int32([0] * 4), KEY, microbatches=2),
        gives=[-1, 2, 3],
    ),
    case(
        "with `jax.lax.pcast(params, axis, to='varying')`, and merge the gradients with fnopt.pmean",
        lambda: on_two_devices(merges=False),
        lambda: on_two_devices(merges=True),
        gives=[-0.5, 0, 0.5],
    ),
    case(
        "Export it for each batch size that you need, or pad every batch to one size",
        lambda: exported("n"),
        lambda: exported("3").call(W, SGD.init(W), np.int32([0, 2, -1]))[0],
        gives=[0, 2, 2],
    ),
)

test_lookups = following(
    case(
        "Use 'sum', 'mean', 'sqrtn' or 'max'",
        lambda: bag(W, [1], combine="avg"),
        *(lambda how=how: bag(W, [1], combine=how) for how in ("sum", "mean", "sqrtn", "max")),
        gives=2,
    ),
    case(
        "or both `segments` and `num_bags`",
        lambda: bag(W, IDS, num_bags=1),
        lambda: bag(W, IDS, segments=[0, 0], num_bags=1),
        gives=[4],
    ),
    case(
        "Grow the table, or map unknown ids to -1",
        lambda: lookup(W, [0, 3], check=True),
        lambda: lookup(np.pad(W, (0, 1)), [0, 3], check=True),
        lambda: lookup(W, [0, -1], check=True),
        gives=[1, 0],
    ),
    case("Keep ids as integers", lambda: lookup(W, f32(1)), lambda: lookup(W, np.int32([1])), gives=[2]),
)

test_sampling = following(
    case(
        "np.bincount(ids, minlength=num_classes)",
        lambda: fnopt.unigram_sampler([[0, 2], [2, 2]]),
        lambda: np.exp(fnopt.unigram_sampler(np.bincount([0, 2, 2, 2], minlength=4)).log_q(np.arange(4))),
        gives=[0.25, 0, 0.75, 0],
    ),
    case(
        "Take it from a sampler, or pass `lambda ids: log_counts[ids]`",
        lambda: chance(log_q=np.log(W)),
        lambda: chance(log_q=fnopt.unigram_sampler(W).log_q),
        lambda: chance(log_q=lambda ids: np.log(W)[ids]),
        gives=[0.4],
    ),
    case(
        "use -1 for padding",
        lambda: chance(negatives=[1, 3]),
        lambda: chance(negatives=[1, -1]),
        gives=[0.25],
    ),
    case("Store an output layer with a row for each class", lambda: chance(TABLE.T), chance, gives=[0.25]),
    case(
        "pass `labels.ravel()`",
        lambda: chance(labels=[[0, 1]], negatives=[[0, 1]]),
        lambda: chance(labels=[[0, 1]], negatives=np.ravel([[0, 1]])),
        gives=[[0.25, 0.75]],
    ),
)
