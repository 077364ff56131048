"""`report` says which backend a table gets, and finds what costs all of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnopt

PARAMS = {"a/b table": jax.ShapeDtypeStruct((50_000, 16), "f"), "head": jax.ShapeDtypeStruct((16,), "f")}
IDS, TABLE = np.arange(512), "a/b table"


def loss(params, ids):
    return jnp.sin(params[TABLE][ids] @ params["head"]).sum()


def report_on(opt, wrap=lambda step: step, **options):
    return fnopt.report(wrap(fnopt.train_step(loss, opt, **options)), PARAMS, jax.eval_shape(opt.init, PARAMS), IDS)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_sparse_step_has_nothing_table_sized(backend, monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", backend)
    opt = fnopt.skip_nonfinite(fnopt.chain(fnopt.exact(fnopt.adamw(0.1)), fnopt.average()))
    found = report_on(opt, microbatches=2)
    reason = "FNOPT_BACKEND=xla is set" * (backend == "xla")
    assert found.backends == {TABLE: (backend, reason), "head": ("xla", "its gradient is dense")}
    assert not found.table_sized and 0 < found.temporary_bytes < 1e6
    assert "Nothing is table-sized" in repr(found) and reason in repr(found)


def test_it_names_what_the_native_backend_lacks():
    running = fnopt.rule(lambda param, grad, *, lr: param - lr * jnp.cumsum(grad, param.ndim - 1), span="row")
    opt = fnopt.by_path({"head": fnopt.sgd(0.1), "*": running(0.1)})
    assert report_on(opt).backends[TABLE] == ("xla", "it uses `cumsum`")

    def mapped(step):
        return jax.jit(lambda params, state, ids: jax.vmap(lambda i: step(params, state, ids + i)[0])(np.arange(2)))

    assert report_on(fnopt.sgd(0.1), mapped).backends[TABLE] == ("xla", "it is under vmap")


@pytest.mark.parametrize("through", ["jax.grad", "to_optax"])
def test_it_finds_a_table_that_went_dense_by_mistake(through):
    opt = fnopt.adam(0.1)
    tx = fnopt.to_optax(opt)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, ids):
        if through == "jax.grad":
            return opt.update(params, jax.grad(loss)(params, ids), state)
        updates, state = tx.update(fnopt.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    found = fnopt.report(step, PARAMS, jax.eval_shape((opt if through == "jax.grad" else tx).init, PARAMS), IDS)
    assert {path for path, _ in found.table_sized} == {TABLE}
    assert ("gets a gradient at test_report.py" if through == "jax.grad" else "tx.update(") in repr(found)


def test_it_finds_a_donation_that_an_outer_jit_dropped():
    assert report_on(fnopt.adam(0.1), jax.jit).table_sized == (
        (TABLE, "is copied, because the step does not donate it"),
    )
    with pytest.raises(TypeError, match=r"needs a step from train_step or jax\.jit"):
        fnopt.report(loss, PARAMS, IDS)
