"""Keeping tables in host memory, and calling a model that looks rows up in them."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.engine import pieces
from fnopt.engine.placement import host
from fnopt.params import paths
from fnopt.params.packed import packed_paths
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.params.placement import is_on_host, multi_device_sharding
from fnopt.params.static import hide, reveal
from fnopt.sparse.derive import taped
from fnopt.sparse.reading import Stored
from fnopt.sparse.reuse import Retraced
from fnopt.sparse.rewrite import Role

Initializer = Callable[..., jax.Array]


def offload(
    params: PyTree, pattern: Pattern, values: float | Initializer | None = None, key: jax.Array | None = None
) -> PyTree:
    """Put the tables that match a pattern in pinned host memory. `init`, steps, `save` and `load` follow them there.

    A step then moves only the rows that its batch names. Plain JAX cannot index such a table: outside a step or a
    gradient, read it with `lookup` or `bag`, or call the model through `offloaded`.

    Args:
        params: The parameters, or their shapes, which make a target for `load`. If the tree holds a state too, the
            tables' slots go with them. For NNX: `nnx.update(model, offload(nnx.state(model), pattern))`.
        pattern: The tables' paths.
        values: Create the tables in place, with only their shapes taken from `params`. It is a number, or an
            initializer `(key, shape, dtype)` that is asked for one row at a time, so one that scales by the number of
            rows, as Glorot's does, sees only one. This works under `jit`.
        key: The random key for an initializer.

    >>> params = offload({"table": jax.ShapeDtypeStruct((1000, 4), "float32")}, "table", values=0.5)
    >>> params["table"].sharding.memory_kind, float(jax.device_get(params["table"]).mean())
    ('pinned_host', 0.5)
    """
    if callable(values) == (key is None):
        raise TypeError("offload needs key= if values= is an initializer, and not otherwise.")
    leaves, structure = paths.flatten(params)
    matched, packed = paths.match(pattern, leaves), packed_paths(params)
    tables = {path: leaves[path] for path in matched if paths.is_trainable(leaves[path]) and leaves[path].ndim}
    if not tables or not packed.isdisjoint(tables):
        raise TypeError(
            f"offload needs floating-point arrays with rows, outside any Packed, but {pattern!r} matches "
            f"{paths.listing(matched)}. Name the tables."
        )
    slots = {path: leaf for path, leaf in leaves.items() if _is_slot(path, leaf, tables)}
    for path, table in tables.items():
        host.require_kernels(path)
        if multi_device_sharding(table):
            raise ValueError(
                f"{path!r} lies on several devices, but a table in host memory serves one. Do not shard it."
            )
    pieces.check_fit({path: math.prod(x.shape) * x.dtype.itemsize for path, x in (tables | slots).items()}, "")
    device = _device(next(iter(tables.values())))
    new = {path: _moved(leaf, device) for path, leaf in (slots | tables if values is None else slots).items()}
    with jax.default_device(device):
        new |= {path: _created(tables[path], values, key, i) for i, path in enumerate(tables) if values is not None}
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in new.values()):
        # A step commits its results to the table's device, and would be compiled again for them.
        new = {
            path: jax.device_put(leaf, device)
            for path, leaf in leaves.items()
            if _is_uncommitted(leaf) and path not in new
        } | new
    return paths.unflatten(structure, leaves | new)


def _is_uncommitted(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.committed


def _device(table: Any) -> Any:
    """The table's device, unless it is NumPy's or only waits on the CPU beside an accelerator."""
    own = table.devices() if isinstance(table, jax.Array) and not isinstance(table, jax.core.Tracer) else ()
    return next((device for device in own if device.platform == jax.default_backend()), jax.local_devices()[0])


def _is_slot(path: str, leaf: Any, tables: Arrays) -> bool:
    found = re.fullmatch(r"(?:.*/)?slots/[^/]+/(?:(.*)/)?(?!sum$)[^/]+", path)
    owners = [x for name, x in tables.items() if found and (not found[1] or f"/{name}".endswith(f"/{found[1]}"))]
    return paths.is_trainable(leaf) and any(table.shape == leaf.shape for table in owners)


def _moved(table: Any, device: Any) -> Any:
    if isinstance(table, jax.core.Tracer):
        return jax.device_put(table, jax.memory.Space.Host)
    sharding = jax.sharding.make_single_device_sharding(device).with_memory_kind("pinned_host")
    if isinstance(table, jax.ShapeDtypeStruct):
        return jax_internals.HostShape(table.shape, table.dtype, sharding=sharding)
    if isinstance(table, np.ndarray):  # `device_put` may only borrow NumPy's memory.
        return pieces.copied(table, device)
    return table if is_on_host(table) else jax.device_put(table, sharding)


def _created(like: Any, values: float | Initializer, key: jax.Array | None, number: int) -> jax.Array:
    """The last axis is the row, so that a stack of tables is made in small pieces too."""
    shape, dtype, row = like.shape, jax.dtypes.canonicalize_dtype(like.dtype), like.shape[1:][-1:]

    @jax.jit
    def create(key: Any) -> jax.Array:
        def one(id: jax.Array) -> jax.Array:
            if not callable(values):
                return jnp.full(row, values, dtype)
            own = jax.random.fold_in(jax.random.fold_in(key, number), id)
            return values(own, (1, *row), paths.wide_dtype(dtype))[0].astype(dtype)

        return pieces.created(jax.vmap(one), math.prod(shape) // math.prod(row), row).reshape(shape)

    return create(key)


def offloaded(f: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A function like `f`, whose arguments may hold tables in host memory that it looks rows up in.

    Use it to evaluate a model, as in `jax.jit(offloaded(model.apply))`. Without `jit`, `f` is traced at every call.
    An NNX module may be an argument, if the call changes none of its variables.

    >>> params = offload({"table": jnp.arange(5.0)}, "table")
    >>> offloaded(lambda params, ids: 2 * params["table"][ids])(params, jnp.array([4, 1])).tolist()
    [8.0, 2.0]
    """

    def run(*args: Any, **kwargs: Any) -> PyTree:
        leaves, structure = jax.tree.flatten_with_path((args, kwargs))
        tables = {keys: leaf for keys, leaf in leaves if is_on_host(leaf)}

        def function(arrays: list[jax.Array]) -> tuple[jax.Array, PyTree]:
            given = dict(leaves) | dict(zip(tables, arrays))
            args, kwargs = structure.unflatten(given.values())
            result, after = f(*args, **kwargs), dict(jax.tree.leaves_with_path((args, kwargs)))
            if changed := [_name(keys) for keys, leaf in given.items() if after.get(keys, leaf) is not leaf]:
                raise ValueError(
                    f"The function changes {paths.listing(changed)} of its arguments, which `offloaded` would lose. "
                    "Return the new values instead, or call an NNX model's `eval()` first."
                )
            return jnp.zeros(()), hide(result)  # The rewrite takes the first result for a loss.

        roles = [Role(on_host=_name(keys)) for keys in tables]
        with jax_internals.known_primitives():
            tape, _, _, types = taped(function, list(map(Stored, tables.values())), roles, False, None)
            results = tape.run([None] * len(tables), tape.taps())[0]
        return reveal(jax.tree.structure(types).unflatten(results)[1])

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> PyTree:
        if not any(map(is_on_host, jax.tree.leaves((args, kwargs)))):
            return f(*args, **kwargs)
        return run(*args, **kwargs) if jax_internals.is_staging() else Retraced(run, 1)(*args, **kwargs)

    return wrapped


def _name(keys: jax.tree_util.KeyPath) -> str:
    """A leaf's path within its argument, from its keys in `(args, kwargs)`."""
    return jax.tree_util.keystr(keys[2:], simple=True, separator="/")
