"""Plots of schedules, of a run's history and of how often rows are touched. They need matplotlib, the `plot` extra."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from fnopt.optim import hyper
from fnopt.optim.optimizer import Optimizer
from fnopt.params import paths
from fnopt.params.paths import Pattern
from fnopt.sparse.rows import Rows, as_ids

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["history", "schedule", "touches"]

_MOST_POINTS = 100_000
_TITLES = {"lr": "learning rate", "norm": "gradient norm", "clips": "steps clipped", "skips": "steps skipped"}


def schedule(lr: Any, steps: int, ax: "Axes | None" = None) -> "Axes":
    """Plot the learning rate of the first `steps` steps, and return the axes.

    Args:
        lr: A number, a function of the step, a dict of those by label, or an optimizer. An optimizer gives
            one line for each of its fnopt rules, without any override from `set_lr`.
        steps: How many steps to show.
        ax: Where to draw. By default, in a new figure.
    """
    steps = hyper.count("plot.schedule", "steps", steps)
    at = np.linspace(0, steps - 1, min(steps, _MOST_POINTS)).round().astype(np.int32)
    curves = {label: _rates(label, rate, at) for label, rate in _schedules(lr).items()}
    ax = ax or _new_axes(1)[0]
    _draw(ax, {label: (at, rates) for label, rates in curves.items()})
    ax.set(xlabel="step", ylabel=_TITLES["lr"])
    return ax


def history(
    infos: Any,
    keys: Pattern | None = None,
    axes: "Sequence[Axes] | None" = None,
) -> "list[Axes]":
    """Plot what `opt.info` reported during a run, and return the axes, one for each kind of number.

    Keep `opt.info(state, loss=loss)` at each step, or every few. Keys that end alike, such as two rules'
    rates, share a panel. A key may be missing from some steps, as a held-out loss is. Values that are not
    finite are marked with a red cross.

    Args:
        infos: A run: one dict for each step, a dict of vectors as `jax.lax.scan` returns, or a pandas DataFrame, whose
            empty cells are left out. Or a dict of runs by name, which get a line each.
        keys: The keys to show, as patterns. By default all, but for `nonfinite` and `bad_ids` while they are zero.
        axes: Where to draw, one for each panel. By default, in a new figure.
    """
    is_several = isinstance(infos, Mapping) and any(map(_is_run, infos.values()))
    runs = {str(name): _series(run) for name, run in (infos.items() if is_several else [("", infos)])}
    series = [(key, name, curve) for name, run in runs.items() for key, curve in run.items()]
    if keys is None:
        chosen = {key for key, _, (_, values) in series if key not in ("nonfinite", "bad_ids") or values.any()}
    else:
        chosen = set(paths.match(keys, dict.fromkeys(key for key, *_ in series)))
    panels: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = {}
    for key, name, curve in sorted(series, key=lambda entry: _panel_order(entry[0])):
        if key in chosen:
            owner, _, kind = key.rpartition("/")
            panels.setdefault(kind, {})[": ".join(filter(None, (name, owner)))] = curve
    if not panels:
        raise ValueError("plot.history has nothing to show. Keep `opt.info(state, loss=loss)` at each step.")
    axes = _new_axes(len(panels)) if axes is None else list(np.ravel(np.array(axes, object)))
    if len(axes) != len(panels):
        raise ValueError(f"plot.history needs one axes for each of {paths.listing(panels)}, but got {len(axes)}.")
    for ax, (kind, curves) in zip(axes, panels.items()):
        _draw(ax, curves)
        ax.set_title(_TITLES.get(kind, kind.replace("_", " ")), parse_math=False)
        ax.set_xlabel("step")
    return axes


def touches(batches: Iterable[Any], num_rows: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """Plot how many steps touched each row of a table, from the busiest row down, and return the axes.

    A row counts once in a step, however often its id repeats. A long tail is where a sparse step gains most,
    and where lazy and `exact` differ most.

    Args:
        batches: For each step, an array of ids or the table's `Rows`. Ids outside the table are left out.
        num_rows: The length of the table. By default that of the `Rows`, or the largest id plus one.
        ax: Where to draw. By default, in a new figure.
    """
    counts, steps = _touch_counts(batches, num_rows)
    busiest = np.sort(counts[counts > 0])[::-1]
    corners = np.flatnonzero(np.diff(busiest, prepend=0) | np.diff(busiest, append=0))
    ax = ax or _new_axes(1)[0]
    ax.plot(corners + 1, busiest[corners], drawstyle="steps-post", marker="." if len(corners) < 20 else "")
    ax.set(xlim=(0.9, max(len(counts), 2)), ylim=(0.8, 1.25 * steps), xscale="log", yscale="log")
    ax.set(xlabel="rows, busiest first", ylabel=f"steps, of {steps:,}")
    ax.set_title(f"{len(busiest):,} of {len(counts):,} rows touched, {counts.sum() / steps:,.0f} a step")
    ax.grid(alpha=0.3)
    return ax


def _schedules(lr: Any) -> Mapping[str, Any]:
    if not isinstance(lr, Optimizer):
        return lr if isinstance(lr, Mapping) else {"": lr}
    found = {label: stage.arguments()["lr"] for label, stage in lr._stages.items() if "lr" in stage.arguments()}
    if not found:
        raise ValueError(f"{lr!r} has no rule whose rate can be read. For an Optax rule, plot the schedule itself.")
    return found


def _rates(label: str, rate: Any, steps: np.ndarray) -> np.ndarray:
    rate = hyper.rate("plot.schedule", label or "lr", rate)
    rates = np.asarray(jax.jit(jax.vmap(lambda step: jnp.asarray(hyper.at_step(rate, step), float)))(steps))
    if rates.ndim != 1:
        raise ValueError(f"A schedule returns one number, but {label or 'this'} returned shape {rates.shape[1:]}.")
    return rates


def _is_run(value: Any) -> bool:
    """Whether an entry of a dict is a whole run, and not the values of one key."""
    is_list_of_dicts = isinstance(value, Sequence) and any(isinstance(info, Mapping) for info in value)
    return is_list_of_dicts or isinstance(value, Mapping) or hasattr(value, "columns")


def _records(frame: Any) -> list[dict[str, Any]]:
    """A DataFrame's numeric cells by row. pandas marks a missing value with NaN, so only infinities get a cross."""
    frame = frame.reset_index() if "step" in frame.index.names and "step" not in frame else frame
    columns = {}
    for key, column in frame.items():
        with contextlib.suppress(TypeError, ValueError):  # A column of text, such as the run's name.
            columns[str(key)] = column.astype(float).tolist()
    return [{key: x for key, x in zip(columns, row) if not np.isnan(x)} for row in zip(*columns.values())]


def _series(infos: Any) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each key but `step`, the steps at which it was recorded and its values."""
    if hasattr(infos, "columns"):
        infos = _records(infos)
    elif isinstance(infos, Mapping):
        columns = {key: np.asarray(values) for key, values in infos.items()}
        if len({values.shape[:1] for values in columns.values()}) > 1 or not all(x.ndim for x in columns.values()):
            raise ValueError("plot.history needs a list with one dict for each step, or a dict of equal vectors.")
        infos = [dict(zip(columns, values)) for values in zip(*columns.values())]
    points: dict[str, list[tuple[int, float]]] = {}
    for index, info in enumerate(infos):
        if not isinstance(info, Mapping):
            raise TypeError(f"plot.history needs dicts such as {{'loss': loss}}, but got {type(info).__name__}.")
        if wrong := [key for key, value in info.items() if np.ndim(value)]:
            raise ValueError(f"plot.history needs single numbers, but {wrong[0]!r} is {np.shape(info[wrong[0]])}.")
        for key, value in info.items():
            points.setdefault(key, []).append((int(info.get("step", index)), float(value)))
    return {key: (np.array(pairs)[:, 0], np.array(pairs)[:, 1]) for key, pairs in points.items() if key != "step"}


def _panel_order(key: str) -> tuple[bool, int]:
    kind = key.rpartition("/")[2]
    return "loss" not in key, [*_TITLES, kind].index(kind)


def _touch_counts(batches: Iterable[Any], num_rows: int | None) -> tuple[np.ndarray, int]:
    """For each row the number of steps that touched it, and the number of steps."""
    touched = []
    for batch in [batches] if isinstance(batches, Rows) else batches:
        if isinstance(batch, Rows):
            num_rows = batch.num_rows if num_rows is None else num_rows
        touched.append(np.unique(np.asarray(batch.ids if isinstance(batch, Rows) else as_ids(batch, "plot.touches"))))
    if not touched:
        raise ValueError("plot.touches needs the ids or the Rows of at least one step, but got none.")
    ids = np.concatenate(touched)
    rows = ids.max(initial=0) + 1 if num_rows is None else hyper.count("plot.touches", "num_rows", num_rows)
    return np.bincount(ids[(ids >= 0) & (ids < rows)], minlength=rows), len(touched)


def _new_axes(count: int) -> "list[Axes]":
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("fnopt.plot needs matplotlib: run `pip install matplotlib`.") from error
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    size = (6, 3.2) if count == 1 else (3.6 * columns, 2.6 * rows)
    figure = pyplot.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _draw(ax: "Axes", curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
    lines = []
    for label, (steps, values) in curves.items():
        lines += ax.plot(steps, values, label=label, marker="." if len(steps) < 20 else "")
        if (bad := steps[~np.isfinite(values)]).size:
            ax.plot(bad, np.full(len(bad), 0.97), "rx", transform=ax.get_xaxis_transform())
    ax.grid(alpha=0.3)
    if any(curves):
        ax.legend(lines, [str(label).replace("$", r"\$") for label in curves], fontsize="small")
