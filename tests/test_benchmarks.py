"""The benchmark runs and judges rightly. These sizes say nothing about speed."""

import json
import shutil
import sys

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import c_peer, measure, peers, report, spellings
from benchmarks.peers import Entry
from benchmarks.problems import Table
from benchmarks.workloads import Target, versus, workloads

TOY = workloads(toy=True)
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


@pytest.fixture(autouse=True)
def threads_sleep(monkeypatch):
    """OpenMP's threads would spin while other tests need the cores."""
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


def test_the_command_writes_a_table_json_and_a_plot(tmp_path, monkeypatch, capsys):
    table = Table(2000, 8, 64)
    chosen = [versus(table, "sgd", ["optax", "torch", "c"], optax=[0.001, 1e6], c=[1])]
    monkeypatch.setattr(command, "workloads", lambda toy=False: {"rows": chosen})
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    (tmp_path / "torch.py").write_text("raise ImportError('hidden from the worker')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    arguments = ["--only", "rows", "--toy", "--rounds=3", "--out", str(tmp_path), "--peer-python", sys.executable]
    assert command.main(arguments) == 0

    files = {file.suffix: file for file in tmp_path.iterdir()}
    results = json.loads(files[".json"].read_text())
    ours, optax, torch, c = results["results"]
    assert ours["quartiles"][0] <= ours["seconds"] <= ours["quartiles"][1] and ours["compile_seconds"] > 0
    assert optax["agrees"] and "no C compiler" in c["absent"]
    assert torch["absent"] == "hidden from the worker"
    assert [target["verdict"] for target in results["targets"][:3]] == ["met", "MISSED", "not measured"]
    assert results["targets"][0]["ratio"] == optax["seconds"] / ours["seconds"]
    assert files[".txt"].read_text() in capsys.readouterr().out
    assert files[".png"].read_bytes().startswith(b"\x89PNG")


def test_exact_agrees_with_optax_and_has_all_its_figures():
    [comparison] = TOY["exact"]
    results = measure.measure(comparison, measure.Settings(["fnopt", "optax"], 1, 0.001, long_run=5))
    assert results[comparison.entries[1]]["agrees"]
    unmeasured = [target.text for target in comparison.targets if measure.judge(target, results)["ratio"] is None]
    assert unmeasured == ["speed over SparseAdam's"]


@needs_cc
@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_the_c_loop_is_the_rule_in_numpy(rule):
    problem = Table(50, 5, 64)
    run, w = c_peer.Fused(problem, rule, "cpu"), problem.initial("table").astype(float)
    m, v = np.zeros_like(w), np.zeros_like(w)
    for step in range(1, 5):
        run.train([step])
        ids, counts = np.unique(problem.batch(step)[0], return_counts=True)
        g = counts[:, None] * 2 * (w[ids] - 1) / (64 * 5)
        if rule == "adam":
            m[ids], v[ids] = 0.9 * m[ids] + 0.1 * g, 0.999 * v[ids] + 0.001 * g**2
            w[ids] -= peers.RATE * m[ids] / (1 - 0.9**step) / np.sqrt(v[ids] / (1 - 0.999**step))
        else:
            v[ids] += (g**2).mean(1, keepdims=True) if rule == "rowwise_adagrad" else g**2
            w[ids] -= problem.sgd_rate * g if rule == "sgd" else peers.RATE * g / np.sqrt(v[ids])
    np.testing.assert_allclose(run.rows({"table": np.arange(50)})["table"], w, atol=1e-6)


@needs_cc
def test_a_peer_that_computes_something_else_invalidates_its_targets():
    problem = Table(50, 5, 64)
    ours, other = Entry("fnopt", "sgd", problem), Entry("c", "sgd", problem)
    runs = {entry: c_peer.Fused(problem, "sgd", "cpu") for entry in (ours, other)}
    runs[other].model.rate *= 1.1
    found = measure.agreement(runs)[other]
    results = {ours: {"seconds": 1}, other: found | {"seconds": 5}}
    assert measure.judge(Target("", other, ours, at_least=3), results)["verdict"] == "INVALID"
    assert "DISAGREES" in next(report.notes(found | {"problem": ""}, {"problem": ""}))


def test_peers_take_turns_and_no_batch_is_used_twice():
    calls = []

    class Recorded:
        def train(self, steps, warm_up):
            calls.append((self, steps))
            return 1e-4

    runs = {"a": Recorded(), "b": Recorded()}
    measure.step_times(runs, iter(range(10**6)), measure.Settings([], 4, 0.001, 1))
    assert [run for run, _ in calls[-8:]] == list(runs.values()) * 4
    steps = [step for _, own in calls for step in own]
    assert len(set(steps)) == len(steps)


def test_the_standard_workload_and_every_target_are_well_formed():
    assert len(np.unique(Table().batch(0)[0])) == pytest.approx(4650, rel=0.03)
    for name, comparisons in workloads().items():
        assert f"\n  {name} " in command.EPILOG
        for comparison in comparisons:
            for target in comparison.all_targets():
                assert {target.top, target.bottom or target.top} <= set(comparison.entries)


def test_the_spellings_command_prints_a_ratio(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["spellings", "norm", "--rows=256", "--ids=128", "--rounds=1"])
    spellings.main()
    name, *figures = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "norm" and len(figures) == 3 and float(figures[-1]) > 0
