"""A short run that every release can make. As a script, it writes that release's files in tests/data/states:

PYTHONPATH=<a checkout of the release> python tests/optim/released.py <its name>
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import fnopt

FOLDER = Path(__file__).parents[1] / "data" / "states"
ROWS, TABLES = 256, ("table", "grid")


def optimizer():
    table = fnopt.exact(fnopt.adamw(0.1, weight_decay=0.1))
    grid = fnopt.exact(fnopt.adamw(0.1, 0.9, 0.99, 1e-15, 1e-15, weight_decay=0.1, name="ngp"), warn=False)
    rules = fnopt.by_path({"table": table, "grid": grid, "bias": fnopt.sgd(0.1)})  # Releases gave `grid` no ledger.
    opt = fnopt.skip_nonfinite(fnopt.chain(fnopt.clip_by_global_norm(20.0), rules, fnopt.average(0.9)))
    return fnopt.freeze(opt, TABLES, rows=np.arange(ROWS) == 0)


def start():
    params = {path: jnp.ones((ROWS, 256), jnp.float32) for path in TABLES} | {"bias": jnp.zeros(2, jnp.float32)}
    return {"params": params, "state": optimizer().init(params)}


def stepped(opt, params, state, rows):
    for row in rows:
        grad = fnopt.Rows(np.array([row]), np.full((1, 256), row, "f"), ROWS)
        params, state = opt.update(params, dict.fromkeys(TABLES, grad) | {"bias": jnp.ones(2)}, state)
    return params, state


def outcome(opt, params, state):
    """What the rest of the run gives."""
    params, state = stepped(opt, params, state, [2, 4, 1])
    found = opt.settle(params, state)[0], opt.averaged(params, state)
    return np.array([np.append(np.asarray(x[path])[:8, 0], x["bias"]) for x in found for path in TABLES])


def in_nnx(params, state=None, **options):
    """The run as a model and its optimizer."""
    from flax import nnx

    model = nnx.Dict({path: nnx.Param(x) for path, x in params.items()})
    run = {"model": model, "optimizer": fnopt.interop.NNXOptimizer(model, optimizer(), **options)}
    if state is not None:
        run["optimizer"]._store(state)
    return run


def write(release):
    import orbax.checkpoint as ocp
    from flax import nnx, serialization

    opt = optimizer()
    run = dict(zip(("params", "state"), stepped(opt, **start(), rows=[1, 2, 3, 3])))
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        fnopt.save(f"{folder}/run.safetensors", run)
        Path(folder, "run.msgpack").write_bytes(serialization.to_bytes(run))
        checkpointer.save(f"{folder}/orbax", run)
        if hasattr(fnopt.interop, "NNXOptimizer"):
            fnopt.save(f"{folder}/nnx.safetensors", nnx.state(in_nnx(**run)))
            checkpointer.save(f"{folder}/nnx", nnx.state(in_nnx(**run)))
        checkpointer.wait_until_finished()
        np.save(f"{folder}/outcome.npy", outcome(opt, **run))
        shutil.make_archive(str(FOLDER / release), "xztar", folder, owner="root", group="root")


if __name__ == "__main__":
    write(sys.argv[1])
