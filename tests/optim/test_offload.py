"""Tables in host memory give the numbers of tables on the device, on a CPU and through the GPU's kernels."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt
from fnopt.engine import pieces
from fnopt.engine.backends.cuda import kernel
from tests.engine import emulator

ROWS, WIDTH = 8200, 8
TOKENS = np.random.default_rng(0).zipf(1.3, (4, 4, 6)).astype(np.int32) % 1000


def model(dtype="float32"):
    rng = np.random.default_rng(1)
    return {"table": jnp.asarray(rng.normal(size=(ROWS, WIDTH)), dtype), "w": jnp.float32(rng.normal(size=WIDTH))}


def hashed(params, tokens):
    ids = (tokens[:, 1:] * 7919 + tokens[:, :-1] * 31) % ROWS
    rows = params["table"][ids].mean(1) + fnopt.bag(params["table"], tokens - 2, combine="mean")
    return jnp.sin(rows.astype(jnp.float32) @ params["w"]).mean()


def memory(array):
    return array.sharding.memory_kind


def train(opt, params, loss=hashed, wrap=lambda step: step, **options):
    state, step = opt.init(params), wrap(fnopt.train_step(loss, opt, **options))
    for tokens in TOKENS:
        params, state, _ = step(params, state, tokens)
    return params, state


def assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, np.float32), np.asarray(b, np.float32), rtol=1e-5, atol=1e-6)


def assert_on_host(params, state):
    wide = [x for x in jax.tree.leaves((params, state)) if x.shape == params["table"].shape]
    assert {memory(x) for x in wide} == {"pinned_host"}
    assert {memory(x) for x in jax.tree.leaves((params, state)) if x.shape != wide[0].shape} == {"device"}


@contextlib.contextmanager
def over_a_bus(monkeypatch):
    """Run as on a GPU. Collects the ids of each fetch and store that has any."""
    moved, run_now = {"fetch": [], "store": []}, emulator.run_now

    def counting(text, name, blocks, arrays, *rest, **options):
        if (kind := name.split("_")[1]) in moved:
            ids = np.asarray(arrays[kind == "fetch"])
            moved[kind] += ids[(ids >= 0) & (ids < ROWS)].tolist()
        return run_now(text, name, blocks, arrays, *rest, **options)

    with monkeypatch.context() as patch:
        emulator.emulate(patch, kernel.SIZES)
        patch.setattr(emulator, "run_now", counting)
        patch.setattr(fnopt.jax_internals, "platforms", lambda context: ["cuda"])
        patch.setattr(fnopt.engine.backends.choice, "kernels_for", lambda *_, **__: fnopt.engine.backends.xla)
        jax.clear_caches()
        yield moved
    jax.clear_caches()


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 3000 * WIDTH)


def everything():
    stages = fnopt.clip_by_global_norm(0.1), fnopt.exact(fnopt.adamw(0.1, weight_decay=0.1)), fnopt.average(0.9)
    return fnopt.freeze(fnopt.skip_nonfinite(fnopt.chain(*stages)), "table", rows=slice(3))


OPTIMIZERS = {
    "sgd": lambda: fnopt.sgd(0.1),
    "row-wise": lambda: fnopt.loss_scale(fnopt.rowwise_adagrad(0.1)),
    "everything": everything,
    "average": lambda: fnopt.chain(fnopt.adagrad(0.1), fnopt.average()),
    "accumulate": lambda: fnopt.accumulate(fnopt.adam(0.1), 2, max_ids={"table": 44}),
    "optax": lambda: fnopt.from_optax(optax.adam(0.1), rowwise=True),
    "frozen": lambda: fnopt.freeze(fnopt.adam(0.1), "table"),
}


@pytest.mark.parametrize(("name", "dtype"), [*((x, "float32") for x in OPTIMIZERS), ("everything", "bfloat16")])
def test_the_numbers_are_those_on_the_device(name, dtype):
    opt = OPTIMIZERS[name]()
    found, expected = train(opt, fnopt.offload(model(dtype), "table")), train(opt, model(dtype))
    assert_on_host(*found)
    if name in ("everything", "average"):
        for read in opt.averaged, opt.settled:
            assert_same(own := read(*found), read(*expected))
            assert memory(own["table"]) == "pinned_host"
    assert_same(found, expected)
    opt.check(found[1])


@pytest.mark.parametrize(("name", "dtype"), [("sgd", "float32"), ("row-wise", "float16"), ("everything", "bfloat16")])
def test_on_a_gpu_each_row_crosses_the_bus_once_each_way(name, dtype, monkeypatch):
    opt = OPTIMIZERS[name]()
    expected = jax.device_get(train(opt, model(dtype)))
    with over_a_bus(monkeypatch) as moved:
        opt = OPTIMIZERS[name]()
        params = fnopt.offload(model(dtype), "table")
        state, step = opt.init(params), fnopt.train_step(hashed, opt)
        arrays = sum(memory(x) == "pinned_host" for x in jax.tree.leaves((params, state)))
        for tokens in TOKENS:
            jax.block_until_ready((params, state))
            moved["fetch"].clear(), moved["store"].clear()
            params, state, _ = jax.block_until_ready(step(params, state, tokens))
            assert all(np.bincount(ids).max() == arrays for ids in moved.values())
        for a, b in zip(jax.tree.leaves((params, state)), jax.tree.leaves(expected)):  # Rounding may go the other way.
            assert np.isclose(np.float32(a), np.float32(b), rtol=1e-4, atol=1e-5).mean() > 0.999


def test_ones_own_jit_scan_and_microbatches():
    opt = fnopt.exact(fnopt.adam(0.1), lag=True)

    def run(params):
        def body(carry, tokens):
            grads = opt.value_and_grad(hashed, microbatches=2)(*carry, tokens)[1]
            return opt.update(carry[0], grads, carry[1]), None

        steps = jax.jit(lambda *carry: jax.lax.scan(body, carry, TOKENS)[0], donate_argnums=(0, 1))
        return opt.settle(*steps(params, opt.init(params)), donate=True)

    found = run(fnopt.offload(model(), "table"))
    assert_on_host(*found)
    assert_same(found, run(model()))


def test_a_step_works_in_place_and_reports_its_bytes():
    opt, params = fnopt.adam(0.1), fnopt.offload(model(), "table")
    state, step = opt.init(params), fnopt.train_step(hashed, opt)
    report, address = fnopt.report(step, params, state, TOKENS[0]), params["table"].unsafe_buffer_pointer()
    assert report.memories == {"table": "host", "w": "device"} and not report.table_sized
    assert report.bytes_from_host == report.bytes_to_host == (20 + 24) * WIDTH * 4 * 3
    assert "In host memory: 'table'" in repr(report) and report.temporary_bytes < 30_000
    assert step(params, state, TOKENS[0])[0]["table"].unsafe_buffer_pointer() == address


def test_evaluation():
    plain, tokens = model(), TOKENS[0]
    params = fnopt.offload(plain, "table")

    def apply(params, tokens, *, name):
        normalized = params["table"] / jnp.linalg.norm(params["table"], axis=1, keepdims=True)
        return {name: jax.lax.map(lambda own: normalized[own], tokens), "loss": hashed(params, tokens)}

    for run in fnopt.offloaded(apply), jax.jit(fnopt.offloaded(apply), static_argnames="name"):
        assert_same(run(params, tokens, name="rows"), apply(plain, tokens, name="rows"))
    for read in fnopt.lookup, fnopt.bag:
        assert_same(read(params["table"], [[3, -1], [5, ROWS]]), read(plain["table"], [[3, -1], [5, ROWS]]))
    assert "table" in repr(fnopt.summary(params)) and fnopt.explain(hashed, params, tokens)["table"].kind == "rows"


def test_a_step_compiled_for_shapes_takes_the_tables():
    opt, params = fnopt.adam(0.1), fnopt.offload(model(), "table")
    step, state = fnopt.train_step(hashed, opt), opt.init(params)
    shapes = fnopt.offload(jax.eval_shape(model), "table"), jax.eval_shape(opt.init, params)
    assert fnopt.report(step, *shapes, TOKENS[0]).bytes_to_host == (20 + 24) * WIDTH * 4 * 3
    assert_on_host(*step.lower(*shapes, TOKENS[0]).compile()(params, state, TOKENS[0])[:2])


def test_an_nnx_model():
    nnx = pytest.importorskip("flax.nnx")

    def run(place):
        rngs = nnx.Rngs(0)
        net, apply = nnx.Sequential(nnx.Embed(50, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)), lambda x: x(TOKENS % 50)
        nnx.update(net, place(nnx.state(net)))
        optimizer = fnopt.interop.NNXOptimizer(net, fnopt.adam(0.1))
        optimizer.update(net, optimizer.grad(lambda net: apply(net).sum())(net))
        net.eval()
        return net, fnopt.offloaded(apply)

    net, apply = run(lambda state: fnopt.offload(state, "*embedding"))
    expected = apply(run(lambda state: state)[0])
    assert_same([apply(net), nnx.jit(apply)(net)], [expected] * 2)
    net.train()
    with pytest.raises(ValueError, match=r"changes .*count.*eval\(\)"):
        apply(net)


def test_on_a_gpu_an_empty_lookup_leaves_the_others_to_the_kernels(monkeypatch):
    def loss(params, ids):
        return params["a"][ids].sum() + params["b"][ids[:0]].sum()

    with over_a_bus(monkeypatch) as moved:
        opt, params = fnopt.sgd(1.0), fnopt.offload({name: jnp.zeros((ROWS, 2)) for name in "ab"}, "*")
        params, _, _ = fnopt.train_step(loss, opt)(params, opt.init(params), np.array([2]))
        assert np.flatnonzero(np.asarray(params["a"])).tolist() == [4, 5] and not np.asarray(params["b"]).any()
        assert moved == {"fetch": [2], "store": [2]}


def test_a_stack_of_tables():
    def loss(params, tokens):
        return jnp.sin(params["table"][np.arange(4)[:, None], tokens] @ params["w"]).sum()

    opt, stacked = fnopt.adam(0.1), lambda: model() | {"table": model()["table"].reshape(4, -1, WIDTH)}
    found = train(opt, fnopt.offload(stacked(), "table"), loss)
    assert_on_host(*found)
    assert_same(found, train(opt, stacked(), loss))
    with pytest.raises(ValueError, match=r"'table' lies in host memory.*stack as one table"):
        train(fnopt.rowwise_adagrad(0.1), fnopt.offload(stacked(), "table"), loss)


def test_keys_restarts_growth_and_clones():
    def run(place):
        opt, vocabulary = fnopt.exact(fnopt.adam(0.1)), fnopt.Vocabulary(ROWS)
        params, state = train(opt, place(model()))
        params, state, _ = opt.assign_rows(params, state, vocabulary, "table", ["tea", "rum"], 0.5)
        grown = place(params | {"table": jnp.asarray(np.pad(np.asarray(params["table"]), ((0, 9), (0, 0))))})
        return (
            (grown, opt.init(grown, keep=state)),
            opt.restart(params, state),
            opt.take_rows(params, state, "table", np.arange(ROWS + 5) // 2),
        )

    found = run(lambda params: fnopt.offload(params, "table"))
    assert_same(found, run(lambda params: params))
    for params, state in found:
        assert_on_host(params, state)


def test_an_optax_run_goes_on_in_host_memory():
    tx, opt, params = optax.adam(0.1), fnopt.adam(0.1), fnopt.offload(model(), "table")
    before = tx.update(model(), tx.init(model()))[1]
    state = opt.init(params, keep=before)
    assert_on_host(params, state)
    assert_same(state, opt.init(model(), keep=before))


def test_numpys_memory_is_not_borrowed():
    table = np.array(model()["table"])
    placed = fnopt.offload(np.asarray(borrowed := jnp.asarray(table)), "*")
    assert placed.unsafe_buffer_pointer() != borrowed.unsafe_buffer_pointer()
    np.testing.assert_array_equal(placed, table)


def test_a_table_is_created_in_place():
    def create(key):
        params = {"table": jnp.ones((ROWS, WIDTH), jnp.bfloat16), "w": jnp.ones(WIDTH)}
        return fnopt.offload(params, "table", jax.nn.initializers.normal(2.0), key)

    params, key = jax.jit(create)(jax.random.key(0)), jax.random.key(0)
    table = np.float32(params["table"])
    assert memory(params["table"]) == "pinned_host" and params["table"].dtype == jnp.bfloat16
    assert table.std() == pytest.approx(2, rel=0.02) and len(np.unique(table, axis=0)) == ROWS
    assert_same(create(key), params)


def test_saving_and_loading_keep_the_placement(tmp_path):
    opt = fnopt.exact(fnopt.adam(0.1))
    run = train(opt, fnopt.offload(model(), "table"))
    fnopt.save(tmp_path / "run.safetensors", run)
    shapes = jax.eval_shape(lambda: (model(), opt.init(model())))
    for like in run, fnopt.offload(shapes, "0/table"):
        loaded = fnopt.load(tmp_path / "run.safetensors", like=like)
        assert_on_host(*loaded)
        assert_same(loaded, run)


@pytest.mark.parametrize(
    ("opt", "loss", "options", "cause"),
    [
        (fnopt.adam(0.1), lambda p, ids: (p["table"][ids] @ p["table"].T).sum(), {}, "dot_general at test_offload"),
        (fnopt.freeze(fnopt.adam(0.1), "table"), lambda p, ids: (p["table"] @ p["w"]).sum(), {}, "it is used whole"),
        (fnopt.adam(0.1), hashed, {"dense": "*"}, "dense= names it"),
        (fnopt.from_optax(optax.adam(0.1)), hashed, {}, "couples its rows.*by_path"),
        (fnopt.exact(fnopt.chain(fnopt.sgd(0.1), fnopt.clip_params(0, 1))), hashed, {}, "no closed form"),
        (fnopt.accumulate(fnopt.adam(0.1), 2), hashed, {}, "Pass max_ids"),
    ],
)
def test_a_dense_use_is_refused(opt, loss, options, cause):
    params = fnopt.offload(model(), "table")
    with pytest.raises(ValueError, match=f"'table' lies in host memory.*{cause}.*do not offload it"):
        train(opt, params, loss, **options)
    assert_same(params, model())


def test_other_refusals(monkeypatch):
    opt, params = fnopt.adam(0.1), fnopt.offload(model(), "table")
    state = opt.init(params)
    with pytest.raises(ValueError, match=r"'table' lies in host memory.*gradient is an array"):
        opt.update(params, model(), state)
    with pytest.raises(ValueError, match="'table' lies in host memory"):
        fnopt.offloaded(lambda params: params["table"].sum())(params)
    with pytest.raises(ValueError, match="compiled for tpu"):
        fnopt.train_step(hashed, opt).trace(params, state, TOKENS[0]).lower(lowering_platforms=("tpu",))
    with pytest.raises(MemoryError, match=r"'table' would take 8,796.1 GB.*16-bit"):
        fnopt.offload({"table": jax.ShapeDtypeStruct((2**30, 2**11), "float32")}, "table", values=0)
    with pytest.raises(ValueError, match="'table' lies on several devices"):
        fnopt.offload(fnopt.shard(model(), jax.make_mesh((2,), ("x",)), {"table": jax.P("x")}), "table")
    monkeypatch.setenv("FNOPT_BACKEND", "xla")
    with pytest.raises(ValueError, match=r"'table' cannot be used in host memory.*unset FNOPT_BACKEND"):
        fnopt.train_step(hashed, opt)(params, state, TOKENS[0])
