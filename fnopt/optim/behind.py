"""What is done before and after a program about the tables that it leaves behind."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import jax.numpy as jnp

from fnopt.optim.handover import is_behind
from fnopt.optim.pending import Owner, Table, has_backlog
from fnopt.params import paths
from fnopt.params.warning import warn


@dataclasses.dataclass
class Behind:
    """The tables that a program leaves behind, and the others, which are behind afterwards if they were before."""

    stepped: list[Table]
    others: list[Table]
    _has_warned: bool = False

    def wrapped(self, owner: Owner, results: list[Any], given: list[Any], returned: Collection[int]) -> list[Any]:
        """The leaves of the results, with those of each table that may be behind `Pending`."""
        behind = list(self.stepped)
        for table in (table for table in self.others if has_backlog(given[table.lagging[0]])):
            if table.lagging[0] in returned:
                behind.append(table)
            else:
                for position in table.lagging:
                    results[position] = given[position]
        return owner.wrapped(results, behind)

    def settled(self, results: list[Any]) -> list[Any]:
        """The leaves of the results under a trace, which no `Pending` leaf can leave, with every table up to date."""
        if self.stepped and not self._has_warned:
            self._has_warned = True
            warn(
                f"Each step on {paths.listing(table.path for table in self.stepped)} costs the whole table, because "
                "under `exact` or `average` a table that leaves your own jit is brought up to date. To pay only for "
                "the touched rows, call train_step's function outside jit. Or use `exact(..., lag=True)` and settle "
                "the table before you read it, or `average(..., lag=True)` and settle it before you edit it."
            )
        for table in self.stepped:
            settled = table.settled([results[i] for i in table.lagging], [results[i] for i in table.context])
            for position, array in zip(table.lagging, settled):
                results[position] = array
        return results


def with_old_steps(tables: Iterable[Table], leaves: list[Any], changed: list[Any]) -> list[Any]:
    """The leaves, with those tables settled that came from outside with steps pending, as a stored one may."""
    leaves, new = leaves.copy(), set(map(id, changed))
    for table in tables:
        clock, settled = (leaves[i] for i in table.clocks)
        if id(settled) in new and is_behind({"clock": clock, "settled": settled}):
            lagging, context = ([jnp.asarray(leaves[i]) for i in own] for own in (table.lagging, table.context))
            for position, array in zip(table.lagging, table.program(lagging, donate=False)(lagging, context)):
                leaves[position] = array
    return leaves
