"""Noticing an id past the end of a table without the host waiting, and reporting it afterwards."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnopt import jax_internals
from fnopt.engine.program import RowGradient
from fnopt.optim.counts import incremented
from fnopt.optim.gradients import LeafGradient
from fnopt.optim.log import Log
from fnopt.optim.plan import Plan
from fnopt.optim.stage import ExtraArgs
from fnopt.optim.state import State, path_code, path_with_code
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.sparse.derivative import Watched
from fnopt.sparse.rows import is_rows

WATCHED = "fnopt/watched"
"""The key of a loss's `Watched` ids among a step's extra arguments."""


class BadId(NamedTuple):
    """A step's largest id past the end, or -1, and the `path_code` of its table."""

    id: jax.Array
    path: jax.Array

    @property
    def is_absent(self) -> jax.Array:
        return self.id < 0


class _Lookup(NamedTuple):
    """Ids that should be below `limit`. In a stack they count the rows of all tables, so the last starts at `first`."""

    path: str
    ids: jax.Array
    limit: int
    first: int = 0


def carried_by(grads: PyTree) -> Watched:
    """The `bad_id` of each `Rows` that has one. Any from 0 up is past the end."""
    leaves = paths.flatten(grads)[0]
    return {(path, 0): [x.bad_id] for path, x in leaves.items() if is_rows(x) and x.bad_id is not None}


def find(
    plan: Plan, grads: Mapping[str, LeafGradient], extra: ExtraArgs, state: State
) -> tuple[BadId | None, ExtraArgs]:
    """The bad id of a step, or None if it looks nothing up; and the extra arguments that are left for the stages."""
    watched = cast(Watched, extra.get(WATCHED, {}))
    lookups = [_Lookup(path, ids, limit) for (path, limit), own in watched.items() for ids in own]
    for path, grad in grads.items():
        if rows := grad if isinstance(grad, RowGradient) else grad.rows:
            first = rows.num_rows - plan.leaves[path].shape[-1 - len(rows.row_shape)]
            lookups += [_Lookup(path, term.ids, rows.num_rows, first) for term in rows.terms]
    lookups = [lookup for lookup in lookups if lookup.ids.size]
    return _largest(lookups, state) if lookups else None, {key: x for key, x in extra.items() if key != WATCHED}


def _largest(lookups: list[_Lookup], state: State) -> BadId:
    """Ids of one shape are reduced together, so that many tables cost no more kernels than one."""
    alike: dict[tuple[int, ...], list[_Lookup]] = {}
    for lookup in lookups:
        alike.setdefault(lookup.ids.shape, []).append(lookup)
    largest = jnp.concatenate([jnp.stack([x.ids for x in own]).reshape(len(own), -1).max(1) for own in alike.values()])
    if axes := jax_internals.varying_beyond(largest, state.step):
        largest = lax.pmax(largest, axes)  # Devices that share a state must agree.
    facts = [(x.limit, x.first, path_code(x.path)) for own in alike.values() for x in own]
    limits, firsts, codes = np.array(facts, np.int32).T
    bad = jnp.where(largest >= limits, largest - firsts, -1)
    return BadId(bad.max(), jnp.where(bad == bad.max(), codes, 0).max())


def record(bad: BadId | None, log: Log) -> Log:
    """The log, with this step in it if it had a bad id."""
    if bad is None:
        return log
    is_first = ~bad.is_absent & (log["bad_ids"] == 0)
    return log | {
        "bad_ids": incremented(log["bad_ids"], ~bad.is_absent),
        "first_bad_id": jnp.where(is_first, bad.id, log["first_bad_id"]),
        "first_bad_id_path": jnp.where(is_first, bad.path, log["first_bad_id_path"]),
    }


def check(state: State) -> None:
    """Raise if any step so far was skipped for a bad id."""
    if count := int(state.log["bad_ids"]):
        path = path_with_code(state, state.log["first_bad_id_path"])
        raise IndexError(
            f"{count} step(s) changed nothing because an id was past the end of a table, first id "
            f"{int(state.log['first_bad_id'])} of {'a frozen or removed table' if path is None else repr(path)}. Grow "
            "the table, map unknown ids to -1 and read them with fnopt.lookup, or give the lookup mode='clip' or a "
            "fill_value. In Rows, pad with -1."
        )
