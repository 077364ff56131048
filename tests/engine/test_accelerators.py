"""What accelerators get: compiled for an H100 without one, and run on the CPU."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import fnopt
from tests.optim.helpers import assert_close

FAMILIES = ["lazy", "exact", "guarded", "16-bit", "bags", "scan", "microbatches", "rewritten", "four devices"]
FAMILIES += ["26 tables", "a large batch"]


@functools.cache
def compiled_for_h100(backend):
    pytest.importorskip("jax_cuda12_plugin")
    pytest.importorskip("nvidia.cuda_nvcc")
    settings = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    environment, command = (
        os.environ | settings | {"FNOPT_BACKEND": backend},
        [sys.executable, "-m", "tests.engine.h100"],
    )
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(params=["native", "cuda"])
def h100(request):
    return compiled_for_h100(request.param)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_step_copies_its_table_or_needs_room_for_one(h100, family):
    assert h100[family]["largest_copy"] < 1 and h100[family]["temporaries"] < 0.15


def test_no_collective_grows_with_the_table(h100):
    assert 0 < h100["four devices"]["exchanged"] == h100["four devices, four times the rows"]["exchanged"]


def test_a_step_is_few_kernels(h100):
    assert h100["lazy"]["kernels"] <= 25 and h100["exact"]["kernels"] <= 38


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gets_the_cuda_kernels_and_never_waits_for_the_host(family):
    found = compiled_for_h100("cuda")[family]
    assert found["ptx"] and not found["waits"] and not compiled_for_h100("native")[family]["ptx"]


@pytest.mark.parametrize(("work", "new_arrays"), [("step", 0), ("accumulate", 0), ("settle", 0), ("init", 2)])
def test_only_kernels_touch_a_table_in_host_memory(work, new_arrays):
    found = compiled_for_h100("native")["offloaded"][work]
    assert found["card"] < 0.2 and found["host_copies"] == new_arrays
    assert set(found["users"]) <= {"custom-call", "get-tuple-element", "parameter"}


def test_the_updates_of_26_tables_are_few_launches_in_one_cuda_graph():
    found = compiled_for_h100("cuda")
    assert 0 < found["26 tables"]["updates"] <= 12
    assert [found[family]["outside_graphs"] for family in ("lazy", "exact", "guarded", "26 tables")] == [[]] * 4


OPT = fnopt.skip_nonfinite(
    fnopt.chain(fnopt.clip_by_global_norm(1.0), fnopt.exact(fnopt.adamw(0.1), lag=True), fnopt.average())
)
RNG = np.random.default_rng(0)
TABLE, IDS = RNG.normal(size=(4096, 16)).astype("f"), RNG.integers(-5, 300, (128, 6), np.int32)


def loss(w, ids):
    return jnp.sin(fnopt.bag(w, ids, jnp.cos(ids.astype("f")), combine="sqrtn")).sum()


@pytest.mark.parametrize("opt", [fnopt.sgd(1.0), fnopt.sgd(1.0, momentum=0.5)], ids=["scatter", "merged"])
def test_the_gradient_of_weighted_bags_equals_jax(opt, monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", "xla")
    found = fnopt.train_step(loss, opt)(TABLE, opt.init(TABLE), IDS)[0]
    assert_close(found, TABLE - jax.grad(loss)(TABLE, IDS))


def test_writes_promise_distinct_ids_and_reads_promise_nothing(monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", "xla")
    text = fnopt.train_step(loss, OPT).lower(TABLE, OPT.init(TABLE), IDS).compile().as_text()
    writes = [line for line in text.splitlines() if " scatter(" in line and "[4096" in line.split(" scatter(")[0]]
    assert len(writes) == 6 and all("unique_indices=true" in line for line in writes)


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("opt", [fnopt.adam(0.1), OPT], ids=["lazy", "exact"])
def test_checkify_accepts_a_valid_step(opt, backend, monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", backend)
    step = fnopt.train_step(lambda w, ids: jnp.sin(w[ids]).sum(), opt, donate=False)
    error, _ = jax.jit(checkify.checkify(step, checkify.index_checks))(TABLE, opt.init(TABLE), abs(IDS))
    assert error.get() is None


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("opt", [fnopt.adam(0.1), fnopt.rowwise_adagrad(0.1), fnopt.sgd(0.1), OPT], ids=list("abcd"))
def test_with_x64_a_float32_step_holds_no_float64(opt, backend, monkeypatch):
    monkeypatch.setenv("FNOPT_BACKEND", backend)
    with jax.enable_x64():
        text = fnopt.train_step(loss, opt).lower(TABLE, opt.init(TABLE), IDS).compile().as_text()
    assert "f64[" not in text
