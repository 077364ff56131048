import collections
import sys

import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib import pyplot

import fnopt
from fnopt import plot


@pytest.fixture(autouse=True)
def figures():
    matplotlib.use("Agg")
    yield
    pyplot.close("all")


def curves(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def only_curve(ax):
    (points,) = curves(ax).values()
    return points


def test_schedule_takes_functions_numbers_and_dicts():
    assert only_curve(plot.schedule(fnopt.cyclical(1.0, 3.0, 2), 4)) == [[0, 1], [1, 2], [2, 3], [3, 2]]
    ax = pyplot.subplots()[1]
    assert plot.schedule({"flat": 0.5, "falling": optax.linear_schedule(1.0, 0.0, 2)}, 2, ax) is ax
    assert curves(ax) == {"flat": [[0, 0.5], [1, 0.5]], "falling": [[0, 1], [1, 0.5]]}


def test_schedule_of_an_optimizer_has_a_line_for_each_rule():
    routes = fnopt.by_path({"a": fnopt.sgd(lambda step: 2.0 * step), "*": fnopt.adam(0.25)})
    ax = plot.schedule(fnopt.chain(fnopt.clip_by_value(1.0), routes), 2)
    assert curves(ax) == {"sgd": [[0, 0], [1, 2]], "adam": [[0, 0.25], [1, 0.25]]}


def test_a_long_schedule_is_sampled_to_its_end():
    points = only_curve(plot.schedule(0.5, 10**9))
    assert len(points) <= 10**5 and points[-1] == [10**9 - 1, 0.5]


def test_history_of_a_run():
    opt, w = fnopt.chain(fnopt.clip_by_global_norm(2.0), fnopt.sgd(0.5)), jnp.zeros(1)
    state, infos = opt.init(w), []
    for grad in (3.0, 1.0):
        w, state = opt.update(w, jnp.array([grad]), state)
        infos.append(opt.info(state) | {"loss": w[0]})
    found = {ax.get_title(): only_curve(ax) for ax in plot.history(infos)}
    assert next(iter(found)) == "loss" and "nonfinite" not in found
    assert found["loss"] == [[1, -1], [2, -1.5]]
    assert found["learning rate"] == [[1, 0.5], [2, 0.5]]
    assert found["gradient norm"] == [[1, 3], [2, 1]]
    assert found["steps clipped"] == [[1, 1], [2, 1]]


def test_history_takes_stacked_values_and_chosen_keys():
    stacked = {"step": np.array([10, 20]), "a/lr": np.array([1, 2]), "b/lr": np.array([3, 4]), "loss": np.ones(2)}
    (ax,) = plot.history(stacked, "*/lr")
    assert curves(ax) == {"a": [[10, 1], [20, 2]], "b": [[10, 3], [20, 4]]}


def test_history_marks_bad_values_and_allows_gaps():
    loss, held_out = plot.history([{"loss": 1}, {"loss": np.nan, "held-out": 2}], axes=pyplot.subplots(1, 2)[1])
    assert loss.lines[1].get_xdata().tolist() == [1]
    assert only_curve(held_out) == [[1, 2]]


def test_history_takes_a_data_frame_with_gaps_and_text():
    frame = pd.DataFrame([{"step": 5, "loss": 3.0, "run": "a"}, {"step": 6, "loss": 2.0, "held-out": 4.0}])
    for given in frame, frame.set_index("step"):
        found = {ax.get_title(): only_curve(ax) for ax in plot.history(given)}
        assert found == {"loss": [[5, 3], [6, 2]], "held-out": [[6, 4]]}


def test_history_draws_a_line_for_each_run():
    runs = {"a": [{"loss": 1, "sgd/lr": 2}], "b": {"loss": [3, 4]}, 0.1: pd.DataFrame({"loss": [5]})}
    loss, rate = plot.history(runs)
    assert curves(loss) == {"a": [[0, 1]], "b": [[0, 3], [1, 4]], "0.1": [[0, 5]]}
    assert curves(rate) == {"a: sgd": [[0, 2]]}


def test_names_are_drawn_as_text():
    (ax,) = plot.history([{r"_a$\x$/$\y$": 1.0}])
    ax.figure.canvas.draw()  # Either name would raise if it were read as mathematics.
    assert len(ax.get_legend().get_texts()) == 1


@pytest.mark.parametrize("as_rows", [False, True])
def test_touches_count_each_row_once_a_step(as_rows):
    batches = np.random.default_rng(0).zipf(1.5, (40, 16)).clip(max=60) - 2
    counts = collections.Counter(row for ids in batches for row in set(ids) if 0 <= row < 50)
    ax = plot.touches(fnopt.Rows(x, np.ones(16), 50) for x in batches) if as_rows else plot.touches(batches, 50)
    ranks, steps = np.transpose(only_curve(ax))
    assert np.interp(np.arange(len(counts)) + 1, ranks, steps).tolist() == sorted(counts.values(), reverse=True)
    assert ax.get_title().startswith(f"{len(counts)} of 50 rows touched")


def test_touches_of_filler_alone():
    assert plot.touches([[-1]], 5).get_title() == "0 of 5 rows touched, 0 a step"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.schedule(0.1, 0), "steps to be a whole number"),
        (lambda: plot.schedule("fast", 5), "one number for lr"),
        (lambda: plot.schedule(lambda step: jnp.ones(2), 5), r"shape \(2,\)"),
        (lambda: plot.schedule(fnopt.from_optax(optax.sgd(0.1)), 5), "plot the schedule itself"),
        (lambda: plot.history([]), "nothing to show"),
        (lambda: plot.history([1.0]), "needs dicts"),
        (lambda: plot.history({"loss": 1.0}), "one dict for each step"),
        (lambda: plot.history([{"loss": np.ones(2)}]), "'loss' is"),
        (lambda: plot.history([{"loss": 1}], "los"), "nearest paths are 'loss'"),
        (lambda: plot.history([{"loss": 1}], axes=[]), "one axes for each"),
        (lambda: plot.touches([]), "at least one step"),
        (lambda: plot.touches([[0.5]]), "integer ids"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_figure(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not pyplot.get_fignums()


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        plot.touches([[1]])
