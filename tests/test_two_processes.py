import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import fnopt
from examples import two_processes
from fnopt.cli import corpus, demo
from fnopt.cli.skipgrams import SkipGrams

pytestmark = pytest.mark.skipif(os.name != "posix", reason="gloo and process groups")

ROOT = Path(__file__).parents[1]
ROWS, EVERY = 20_000, 3  # Many more rows than a batch has ids, so that the table is stepped by rows.


@pytest.fixture(autouse=True)
def bytecode(tmp_path_factory, monkeypatch):
    """Where writing bytecode is off, each of the eight processes would spend seconds compiling JAX's source."""
    if sys.dont_write_bytecode:
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@contextlib.contextmanager
def example(*arguments):
    """The running example. Its process group is ended if it hangs or the test fails."""
    command = [sys.executable, two_processes.__file__, f"--rows={ROWS}", f"--every={EVERY}", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as launcher:

        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)

        watchdog = threading.Timer(400, end)
        watchdog.start()
        try:
            yield launcher
        finally:
            watchdog.cancel()
            if launcher.poll() is None:
                end()


def read_until(launcher, start):
    return next(line for line in launcher.stdout if line.startswith(start))


def unbroken(text, steps):
    """The parameters and state after each step of a run on one device."""
    data, opt = SkipGrams(corpus.read_words([text]), ROWS), fnopt.adamw(demo.RATE, weight_decay=demo.DECAY)
    params, step = demo.init_params(ROWS, len(data.words)), fnopt.train_step(demo.loss_fn, opt, donate=False)
    history = [(params, opt.init(params))]
    for number in range(1, steps + 1):
        history.append(step(*history[-1], data.batch(number))[:2])
    return history


def assert_saved(folder, step, expected):
    with ocp.CheckpointManager(folder) as manager:
        found = manager.restore(step, args=ocp.args.StandardRestore(expected))
    assert found[1].step == step
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b)


def test_a_run_killed_while_saving_resumes_and_ends_where_an_unbroken_one_does(tmp_path):
    text, folder = tmp_path / "text.txt", tmp_path / "checkpoints"
    text.write_text(" ".join(f"word{i}" for i in np.random.default_rng(0).integers(300, size=3000)))

    with example(text, "--checkpoints", folder, "--steps", 1_000_000) as launcher:
        second = int(read_until(launcher, "started processes").split()[-1])
        read_until(launcher, f"saving step {2 * EVERY},")
        os.kill(second, signal.SIGKILL)
        launcher.communicate()
    assert launcher.returncode == 1

    with ocp.CheckpointManager(folder) as manager:
        last = manager.latest_step()
    end = last + 2 * EVERY - 1
    history = unbroken(text, end)
    assert_saved(folder, last, history[last])

    with example(text, "--checkpoints", folder, "--steps", end) as launcher:
        output = launcher.communicate()[0]
    assert launcher.returncode == 0 and f"resumed after step {last}\n" in output
    assert_saved(folder, end, history[end])


SAVE = """
import sys, jax, numpy, fnopt
from examples.two_processes import join
join()
params = fnopt.shard({"table": numpy.ones((4, 2))}, jax.make_mesh((jax.device_count(),), ("x",)), {"table": jax.P("x")})
try:
    fnopt.save(f"{sys.argv[1]}/run.safetensors", params)
except ValueError as error:
    open(f"{sys.argv[1]}/{jax.process_index()}.txt", "w").write(str(error))
"""


def test_saving_a_table_that_one_process_cannot_address_points_to_orbax(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    two_processes.launch("-c", SAVE, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0.txt", "1.txt"]
    for file in tmp_path.iterdir():
        assert "'table'" in file.read_text() and "Orbax" in file.read_text()
