"""Every rule and stage on both backends, against each other and against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from tests.optim.helpers import assert_close, assert_same_bits, stacked_rows
from tests.rules.catalog import RULES, dense_and_touched, falling, reference

LR, H, STEPS = 0.2, 0.8, 4
ROW_RULES = [name for name, case in RULES.items() if not case.couples_rows]
# The table's shape and the batch's ids. The first two are grouped directly, and the others by sorting.
SHAPES = {"one": ((3001, 1), 2500), "odd": ((1301, 19), 2500), "wide": ((2111, 83), 700), "cube": ((9001, 2, 3), 2500)}


def batches(shape, count):
    """Hot, negative and too large ids. Filler holds NaN, and one step is all filler."""
    rng = np.random.default_rng(count)
    ids = rng.integers(-3, shape[0], (STEPS, count))
    ids = np.where(rng.random(ids.shape) < 0.5, ids, rng.choice([0, 7, shape[0] - 1, -1, -(2**31)], ids.shape))
    ids[2] = -1
    values = (
        rng.normal(size=(STEPS, count, *shape[1:]))
        / np.sqrt(1 + count * np.isin(ids, [0, 7, shape[0] - 1]))[(..., *[None] * len(shape[1:]))]
    )
    values[ids < 0] = np.nan
    return ids.astype(np.int32), values.astype(np.float32)


def train(opt, params, shape, count, backend, threads=2):
    """The parameters and state after the batches, and how many kernels wrote rows."""
    grads = stacked_rows(*batches(shape, count), shape[0])

    def steps(params, grads):
        def one(carry, rows):
            return opt.update(carry[0], dict.fromkeys(params, rows), carry[1]), None

        return jax.lax.scan(one, (params, opt.init(params)), grads)[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNOPT_BACKEND", backend)
        patch.setenv("FNOPT_THREADS", str(threads))
        compiled = jax.jit(steps).lower(params, grads).compile()
    return jax.device_get(compiled(params, grads)), compiled.as_text().count('custom_call_target="fnopt_update')


def start(shape, dtype=np.float32):
    return np.random.default_rng(1).uniform(0.2, 1, shape).astype(dtype)


@functools.cache
def all_rules(way, backend):
    shape, count = SHAPES[way]
    opt = fnopt.by_path({name: RULES[name].make(falling(LR), H) for name in ROW_RULES})
    return train(opt, dict.fromkeys(ROW_RULES, start(shape)), shape, count, backend)


@pytest.mark.parametrize("way", SHAPES)
def test_every_rule_is_native_and_agrees_with_xla_and_numpy(way):
    shape, count = SHAPES[way]
    (native, kernels), (xla, none) = all_rules(way, "native"), all_rules(way, "xla")
    assert (kernels, none) == (len(ROW_RULES), 0)
    assert_close(native, xla, 1e-4)
    grads, touched = zip(*(dense_and_touched(*batch, shape[0]) for batch in zip(*batches(shape, count))))
    flat = np.reshape(grads, (STEPS, shape[0], -1))
    for name in ROW_RULES:
        expected = reference(name, start(shape).reshape(flat.shape[1:]), flat, LR, H, touched).reshape(shape)
        np.testing.assert_allclose(native[0][name], expected, rtol=0, atol=1e-4, err_msg=name)
        resting = ~np.any(touched, axis=0)
        assert_same_bits(native[0][name][resting], start(shape)[resting])


def all_stages():
    rules = {
        "exact": fnopt.exact(
            fnopt.chain(fnopt.adamw(0.05, eps=0.01, weight_decay=0.2), fnopt.weight_decay(0.01)), lag=True
        ),
        "limited": fnopt.chain(fnopt.rowwise_adagrad(0.3, 0.1), fnopt.max_norm(1.0), fnopt.clip_params(0.1, 0.9)),
        "optax": fnopt.from_optax(optax.radam(0.1, eps=0.01), rowwise=True),
        "half": fnopt.sgd(0.1, momentum=0.5, slot_dtype=jnp.bfloat16, name="half"),
        "brain": fnopt.sgd(0.1, name="brain"),
        "nearest": fnopt.sgd(0.1, name="nearest", rounding="nearest"),
    }
    clips = fnopt.clip_by_value(2.0), fnopt.clip_by_global_norm(50.0)
    return fnopt.skip_nonfinite(fnopt.chain(*clips, fnopt.by_path(rules), fnopt.average(0.7, lag=True)))


def assert_rounded_alike(found, expected, rounded_names):
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected)):
        close = np.isclose(ours.astype(float), theirs.astype(float), rtol=1e-5, atol=2e-5)
        rounded = any(name in jax.tree_util.keystr(path) for name in rounded_names)  # Alike, but for near ties.
        assert close.mean() > 0.995 if rounded else close.all(), path
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=0.02, atol=0.01)


@pytest.mark.parametrize("way", ["odd", "wide"])
def test_every_stage_is_native_agrees_with_xla_and_does_not_depend_on_the_threads(way):
    shape, count = SHAPES[way]
    types = {"half": np.float16, "brain": jnp.bfloat16, "nearest": jnp.bfloat16}
    params = {name: start(shape, types.get(name, "f")) for name in ("exact", "limited", "optax", *types)}
    run = functools.partial(train, all_stages(), params, shape, count)
    (native, kernels), (xla, _) = run("native"), run("xla")
    assert kernels == len(params) and native[1].stages["clip_by_global_norm"]["clips"] > 0 and native[1].step == STEPS
    assert_rounded_alike(native, xla, types)
    for threads in (1, 7):
        assert_same_bits(run("native", threads)[0], native)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_an_empty_batch_moves_only_what_is_exact(backend, monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", backend)
    opt = fnopt.by_path({"lazy": fnopt.adamw(0.5), "exact": fnopt.exact(fnopt.adamw(0.5, weight_decay=1.0), lag=True)})
    params, empty = dict.fromkeys(("lazy", "exact"), start((4000, 17))), fnopt.Rows([], np.zeros((0, 17), "f"), 4000)
    found = opt.settle(*opt.update(params, dict.fromkeys(params, empty), opt.init(params)))[0]
    assert_same_bits(found["lazy"], params["lazy"])
    assert_close(found["exact"], params["exact"] / 2)


def test_float64_tables_are_stepped_in_float64():
    (ids, values), opt = batches((900, 5), 300), RULES["exponentiated_gradient"].make(falling(LR), H)
    with jax.enable_x64():
        w = jnp.asarray(start((900, 5), float))
        step, grad = jax.jit(opt.update), fnopt.Rows(ids[0], values[0].astype(float), 900)
        assert "@fnopt_update" in step.lower(w, grad, opt.init(w)).as_text()
        found = np.asarray(step(w, grad, opt.init(w))[0])
    dense, touched = dense_and_touched(ids[0], values[0], 900)
    assert_close(found, reference("exponentiated_gradient", start((900, 5), float), [dense], LR, H, [touched]), 1e-13)


def test_every_thread_flushes_denormals_as_xla_does(monkeypatch):
    monkeypatch.setenv("FNOPT_THREADS", "7")
    opt, w = fnopt.chain(fnopt.sgd(1.0), fnopt.weight_decay(0.75)), np.full((20_000, 64), 2e-38, "f")
    found = opt.update(w, fnopt.Rows(np.arange(20_000), np.zeros_like(w), 20_000), opt.init(w))[0]
    assert not np.asarray(found).view(np.int32).any()


def test_a_step_inside_cond_and_scan_is_native_and_in_place():
    opt, table = fnopt.adam(0.1), jax.ShapeDtypeStruct((10**6, 16), jnp.float32)

    def one(carry, ids):
        grad = fnopt.grad(lambda w: jnp.sin(w[ids]).sum())(carry[0])
        return jax.lax.cond(ids[0] > 0, lambda: opt.update(carry[0], grad, carry[1]), lambda: carry), None

    steps = jax.jit(lambda carry, ids: jax.lax.scan(one, carry, ids)[0], donate_argnums=0)
    compiled = steps.lower((table, jax.eval_shape(opt.init, table)), np.zeros((3, 512), "i")).compile()
    assert "fnopt_update" in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 1e6


def test_a_guard_and_a_clip_share_one_sort():
    opt, table = fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.adam(0.1))), start((9000, 8))
    step = fnopt.train_step(lambda w, ids: jnp.sin(w[ids]).sum(), opt)
    assert step.lower(table, opt.init(table), np.arange(64)).compile().as_text().count('target="fnopt_sort') == 1


def test_a_group_of_tables_is_traced_sorted_and_updated_once():
    calls = []

    @fnopt.rule
    def counted(param, grad, total, *, lr):
        calls.append(param.shape)
        return param - lr * grad, total + grad

    opt, params = counted(0.5), {str(i): jnp.zeros((3 + 100 * i, 12)) for i in range(20)}
    state = opt.init(params)
    step = fnopt.train_step(lambda p, ids: sum(w[ids].sum() for w in p.values()), opt)
    text = step.lower(params, state, np.arange(8)).as_text()
    assert calls.count((1, 12)) == text.count("@fnopt_update") == text.count("@fnopt_sort") == 1


def many_tables(backend, place=lambda params: params):
    """Tables of many sizes in two groups, one with a ledger each and one in 16 bits, with their own ids."""
    rng, sizes = np.random.default_rng(0), {"a": 8, "b": 8192, "c": 300, "d": 20_000, "e": 9000, "x": 64, "y": 1000}
    params = {name: start((rows, 8), jnp.bfloat16 if name in "xy" else "f") for name, rows in sizes.items()}
    ids = {name: rng.zipf(1.3, (STEPS, 40 + rows % 7 * 30)) % (rows + 1) - 1 for name, rows in sizes.items()}
    grads = {x: stacked_rows(ids[x].astype("i"), rng.normal(size=(*ids[x].shape, 8)), sizes[x]) for x in sizes}
    inner = fnopt.chain(fnopt.exact(fnopt.adamw(0.05, eps=0.01, weight_decay=0.2), lag=True), fnopt.average(0.7))
    if backend == "apart":
        inner = fnopt.by_path(dict.fromkeys(sizes, inner))
    opt = fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(20.0), inner))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNOPT_BACKEND", "xla" if backend == "apart" else backend)
        params = place(params)
        state = opt.init(params)
        for i in range(STEPS):
            params, state = opt.update(params, jax.tree.map(lambda x, i=i: x[i], grads), state)
    return jax.device_get(
        (opt.settled(params, state), opt.averaged(params, state), opt.info(state, wait=False)["rows_updated"])
    )


@functools.cache
def tables_apart():
    return many_tables("apart")


def assert_as_tables_apart(found):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(tables_apart()), strict=True):
        close = np.isclose(ours.astype(float), theirs.astype(float), rtol=0, atol=2e-5)
        assert close.mean() > 0.99 if ours.dtype == jnp.bfloat16 else close.all()


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_in_a_group_each_table_keeps_its_own_ledger_seed_and_rows(backend):
    assert_as_tables_apart(many_tables(backend))


def test_a_group_whose_keys_would_overflow_is_split():
    opt, table = fnopt.rowwise_adagrad(0.1), jax.ShapeDtypeStruct((2**30 - 1, 2), "f")
    params, step = dict.fromkeys("abc", table), fnopt.train_step(lambda p, i: sum(w[i].sum() for w in p.values()), opt)
    assert step.lower(params, jax.eval_shape(opt.init, params), np.arange(8)).as_text().count("@fnopt_update") == 2


def test_a_bad_gradient_in_a_group_is_blamed_on_its_own_table():
    opt, params = fnopt.skip_nonfinite(fnopt.adam(0.1)), dict.fromkeys("abc", start((50, 2)))
    grads = {name: fnopt.Rows([3], [[1.0, np.nan if name == "b" else 1.0]], 50) for name in params}
    with pytest.raises(FloatingPointError, match="first for 'b'"):
        opt.check(opt.update(params, grads, opt.init(params))[1])
