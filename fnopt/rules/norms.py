"""A stage that changes nothing, and measures each step for the log."""

from fnopt.optim.hyper import stage_name
from fnopt.optim.optimizer import Optimizer
from fnopt.optim.tracking import Norms


def norms(*, name: str | None = None) -> Optimizer:
    """Have `opt.info` report, for each path, the norms of the last step's gradient and update. Put it last in a chain.

    The gradient is the loss's, before any clipping. The update is the change of the parameter. Both are 0 where a
    step was skipped. A table costs only its touched rows, so under `exact` a large one's idle rows are left out.

    >>> import fnopt, jax.numpy as jnp
    >>> opt, params = fnopt.chain(fnopt.sgd(0.5), norms()), {"w": jnp.zeros(2)}
    >>> info = opt.info(opt.update(params, {"w": jnp.array([3.0, 4.0])}, opt.init(params))[1])
    >>> info["norms/w/grad_norm"], info["norms/w/update_norm"]
    (5.0, 2.5)
    """
    return Optimizer(Norms(name=stage_name("norms", name)))
