import optax
from matplotlib.figure import Figure

import fnopt
from fnopt import plot
from tests.advice.helpers import case, f32, following

SGD, SCHEDULE = fnopt.sgd(0.5), optax.linear_schedule(1.0, 0.0, 2)


def rates(lr):
    return plot.schedule(lr, 2, Figure().subplots()).lines[0].get_ydata()[:2]


def losses(log):
    return plot.history(log, "loss", [Figure().subplots()])[0].lines[0].get_ydata()


test_plot = following(
    case(
        "plot the schedule itself",
        lambda: rates(fnopt.from_optax(optax.sgd(SCHEDULE))),
        lambda: rates(SCHEDULE),
        gives=[1, 0.5],
    ),
    case(
        "Keep `opt.info(state, loss=loss)` at each step",
        lambda: plot.history([]),
        lambda: losses([SGD.info(SGD.init(f32(1)), loss=3.0)]),
        gives=[3],
    ),
)
