"""An id past the end of a table: the step changes nothing, and `check` names the id."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import fnopt

GOOD, BAD = np.array([[1, 3], [9, 1], [0, 2], [4, 4]]), np.array([[1, 3], [9, 12], [0, 2], [4, 4]])
KEYS = "bad_ids", "first_bad_id", "first_bad_id_path"


def embed(table, ids):
    layer = pytest.importorskip("flax.linen").Embed(10, 4, dtype=jnp.bfloat16)
    return layer.apply({"params": {"embedding": table}}, ids)


STRICT = {
    "index": lambda t, ids: t[ids],
    "take": lambda t, ids: jnp.take(t, ids, axis=0),
    "embed": embed,
    "lookup": lambda t, ids: fnopt.lookup(t, ids, check=True),
    "bag": lambda t, ids: fnopt.bag(t, ids, 0.5, combine="mean"),
    "max": lambda t, ids: fnopt.bag(t, ids, combine="max"),
    "row by row": lambda t, ids: jax.vmap(lambda i: t[i])(ids.ravel()),
    "scan": lambda t, ids: jax.lax.scan(lambda _, i: (None, t[i]), None, ids.ravel())[1],
    "after tanh": lambda t, ids: fnopt.lookup(jnp.tanh(t), ids),
    "tied": lambda t, ids: jnp.take(t, ids, axis=0) @ t.T @ t,
    "no gradient": lambda t, ids: fnopt.lookup(jax.lax.stop_gradient(t), ids),
}
OPTIMIZERS = {
    "sgd": lambda: fnopt.sgd(0.1),
    "exact": lambda: fnopt.exact(fnopt.adamw(0.1, weight_decay=0.1)),
    "guard": lambda: fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(0.1), fnopt.adam(0.1))),
    "scale": lambda: fnopt.loss_scale(fnopt.adam(0.1)),
    "accumulate": lambda: fnopt.skip_nonfinite(fnopt.accumulate(fnopt.adam(0.1), 2)),
    "optax": lambda: fnopt.by_path({"table": fnopt.adagrad(0.1), "w": fnopt.from_optax(optax.adam(0.1))}),
}


def model(shape=(10, 4)):
    rng = np.random.default_rng(0)
    return {"table": jnp.float32(rng.normal(size=shape)), "w": jnp.float32(rng.normal(size=4))}


def loss_of(read):
    return lambda params, ids: jnp.sin(read(params["table"], ids) @ params["w"]).sum()


def snapshot(params, state):
    return jax.tree.map(np.array, (params, state._replace(log={k: x for k, x in state.log.items() if k not in KEYS})))


def assert_refused(step, opt, params, name="'table'"):
    params, state, *_ = step(params, opt.init(params), GOOD)
    opt.check(state)
    before = snapshot(params, state)
    for ids in BAD, BAD + 1:
        params, state, *_ = step(params, state, ids)
    jax.tree.map(np.testing.assert_array_equal, snapshot(params, state), before)
    params, state, *_ = step(params, state, GOOD)
    assert (params["w"] != before[0]["w"]).all() and np.isfinite(params["w"]).all()
    with pytest.raises(IndexError, match=rf"2 step\(s\).* id 12 of {name}"):
        opt.check(state)


def by_update(loss, opt):
    def step(params, state, ids):
        grads = fnopt.add(fnopt.grad(loss)(params, GOOD), fnopt.scale(fnopt.grad(loss)(params, ids), 0.5))
        return opt.update(params, fnopt.map_gradients(jnp.tanh, grads), state)

    return jax.jit(step)


@pytest.mark.parametrize("name", STRICT)
def test_every_spelling_is_refused(name):
    opt = fnopt.adam(0.1)
    assert_refused(fnopt.train_step(loss_of(STRICT[name]), opt), opt, model())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_stage_sees_the_step(name):
    opt = OPTIMIZERS[name]()
    assert_refused(fnopt.train_step(loss_of(fnopt.lookup), opt), opt, model())


@pytest.mark.parametrize(
    "options", [{"dense": "table"}, {"dense": "*"}, {"dense": "table", "microbatches": 2}, {"microbatches": 2}]
)
def test_dense_tables_and_microbatches(options):
    opt = fnopt.adam(0.1)
    assert_refused(fnopt.train_step(loss_of(fnopt.bag), opt, **options), opt, model())


def in_while(table, ids):
    def body(loop):
        return loop[0] + 1, loop[1] + table[ids[loop[0]]]

    return jax.lax.while_loop(lambda loop: loop[0] < len(ids), body, (0, jnp.zeros((2, 4))))[1]


@jax.custom_jvp
def in_jvp(table, ids):
    return table[ids]


@jax.custom_vjp
def in_vjp(table, ids):
    return table[ids]


in_jvp.defjvp(lambda primals, tangents: (in_jvp(*primals), 2 * tangents[0][primals[1]]))
in_vjp.defvjp(lambda table, ids: (table[ids], ids), lambda ids, g: (jnp.zeros((10, 4)).at[ids].add(2 * g), None))


@pytest.mark.parametrize("read", [fnopt.lookup, in_while, in_jvp, in_vjp])
def test_a_frozen_table_poisons_nothing(read):
    opt = fnopt.freeze(fnopt.adam(0.1), "table")
    assert_refused(fnopt.train_step(loss_of(read), opt), opt, model(), "a frozen")


@pytest.mark.parametrize("read", [in_jvp, in_vjp])
def test_a_dense_table_keeps_its_custom_derivative(read):
    opt, loss = fnopt.sgd(0.1), loss_of(read)
    step, expected = (
        fnopt.train_step(loss, opt, dense="*"),
        model()["table"] - 0.1 * jax.grad(loss)(model(), GOOD)["table"],
    )
    np.testing.assert_allclose(step(model(), opt.init(model()), GOOD)[0]["table"], expected, atol=1e-6)
    assert_refused(step, opt, model())


@pytest.mark.parametrize("place", [lambda params: params, lambda params: fnopt.offload(params, "table")])
@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda starts: jax.lax.map(f, starts)])
def test_a_while_loop_may_run_to_the_end_of_a_table(over, place):
    def loss(params, starts):
        def goes_on(loop):
            return (loop[0] < 5) & (params["table"][loop[0], 0] > 0)

        def total(start):
            turns = lambda loop: (loop[0] + 1, loop[1] + params["table"][loop[0]]), (start, jnp.zeros(4))
            return jax.lax.while_loop(goes_on, *turns)[1]

        return over(total)(starts).sum(0) @ params["w"]

    opt, params = fnopt.freeze(fnopt.sgd(1.0), "table"), place({"table": jnp.ones((5, 4)), "w": jnp.zeros(4)})
    params, _, _ = fnopt.train_step(loss, opt)(params, opt.init(params), np.array([0, 3]))
    np.testing.assert_array_equal(params["w"], -7)


def test_frozen_rows_hide_no_id():
    opt = fnopt.freeze(fnopt.adam(0.1), "table", rows=slice(8, None))
    assert_refused(fnopt.train_step(loss_of(fnopt.lookup), opt), opt, model())


def test_dense_leaves_are_not_copied_for_the_check():
    opt, params = fnopt.adam(0.1), model() | {"more": [jnp.eye(4) for _ in range(8)]}
    step = fnopt.train_step(lambda p, ids: jnp.linalg.multi_dot([p["table"][ids], *p["more"], p["w"]]).sum(), opt)
    text = step.lower(params, opt.init(params), GOOD[0]).compile().as_text()
    assert not re.search(r"f32\[4,4\]\S* copy\(", str(text))


@pytest.mark.parametrize("name", ["index", "bag", "after tanh", "row by row", "scan"])
def test_rows_carry_the_id_to_update(name):
    opt = fnopt.adam(0.1)
    assert_refused(by_update(loss_of(STRICT[name]), opt), opt, model())


@pytest.mark.parametrize("merges", [False, True])
def test_devices_agree_on_a_scalar_index(merges):
    opt, loss, mesh = fnopt.adam(0.1), loss_of(STRICT["row by row"]), jax.make_mesh((2,), ("x",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    def gradient(params, ids):
        grads = fnopt.grad(loss)(jax.lax.pcast(params, "x", to="varying") if merges else params, ids)
        return fnopt.pmean(grads, "x") if merges else grads

    assert_refused(jax.jit(lambda params, state, ids: opt.update(params, gradient(params, ids), state)), opt, model())


@pytest.mark.parametrize("read", [lambda t, ids: t[np.arange(2), ids], jax.vmap(fnopt.lookup, (0, 1))])
@pytest.mark.parametrize("rule", [fnopt.adam, fnopt.rowwise_adagrad])
def test_an_id_does_not_reach_the_next_table_of_a_stack(read, rule):
    opt, loss = rule(0.1), loss_of(lambda t, ids: read(t, ids[:, ::-1]))
    assert_refused(fnopt.train_step(loss, opt), opt, model((2, 10, 4)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("dense", [None, "table"])
def test_on_a_mesh(kind, dense):
    mesh, opt = jax.make_mesh((2,), ("x",), axis_types=(kind,)), fnopt.adam(0.1)
    step = fnopt.train_step(loss_of(fnopt.bag), opt, dense=dense)
    params = fnopt.shard(model(), mesh, {"table": jax.P("x")})
    with jax.set_mesh(mesh):
        assert_refused(lambda p, s, ids: step(p, s, jax.device_put(ids, jax.P("x"))), opt, params)


@pytest.mark.parametrize("before", [lambda t: t, jnp.tanh])
@pytest.mark.parametrize("options", [{"mode": "clip"}, {"mode": "fill", "fill_value": 0}])
def test_a_lookup_that_says_what_it_reads_keeps_its_meaning(before, options):
    opt, params, loss = fnopt.sgd(0.1), model(), loss_of(lambda t, ids: before(t).at[ids].get(**options))
    expected = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, BAD))
    params, state, _ = fnopt.train_step(loss, opt)(params, opt.init(params), BAD)
    opt.check(state)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), params, expected)


def test_ids_given_to_rows_may_pad_but_one_that_was_looked_up_may_not():
    opt, table = fnopt.sgd(1.0), jnp.zeros(3)
    table, state = opt.update(
        table, fnopt.Rows([1, 1, -5, 3], [1.0, 2.0, np.nan, np.nan], 3).coalesce(), opt.init(table)
    )
    opt.check(state)
    grads = fnopt.grad(lambda w, ids: fnopt.lookup(w, ids).sum())(table, np.array([0, 3]))
    table, state = opt.update(table, grads.coalesce(), state)
    assert table.tolist() == [0, -3, 0]
    with pytest.raises(IndexError, match="id 3 of"):
        opt.check(state)


@pytest.mark.parametrize("combine", ["sum", "mean", "sqrtn", "max"])
def test_only_the_bag_with_the_id_is_nan(combine):
    def loss(w):
        by_axis = fnopt.bag(w, [[0, -1], [1, 3], [7, 7]], combine=combine, padding_id=7)
        by_segment = fnopt.bag(w, [0, 1, 3, 9], segments=[0, 1, 1, 5], num_bags=3, combine=combine)
        return (by_axis + by_segment).sum(), (by_axis, by_segment)

    table = jnp.array([2.0, 4.0, 8.0])
    for found in loss(table)[1], fnopt.grad(loss, has_aux=True)(table)[1]:
        np.testing.assert_array_equal(found, [[2, np.nan, 0]] * 2)
