"""The engine's entry points: reading and updating the rows of a group of tables, wherever they lie."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from fnopt.engine import grouping
from fnopt.engine.mesh import ShardAxes, is_outermost, mesh_of
from fnopt.engine.placement import host
from fnopt.engine.placement.device import OneDevice
from fnopt.engine.placement.exchange import Exchange
from fnopt.engine.placement.partitioned import Partitioned
from fnopt.engine.program import Lookup, Results, RowGradient, RowProgram, Table
from fnopt.params.paths import PyTree
from fnopt.params.placement import is_on_host


def read_rows(
    program: RowProgram, tables: Sequence[Table], lookups: Sequence[Sequence[Lookup]], shard_axes: ShardAxes = None
) -> list[list[jax.Array]]:
    """For each lookup of each table, its bags of the rows that the program gives."""
    return _placed(lambda placement: placement.read(program, tables, lookups), tables, lookups, shard_axes).arrays


def update_rows(
    program: RowProgram, tables: Sequence[Table], grads: Sequence[RowGradient], should_step: jax.Array | None = None
) -> Results:
    """Run the program once on each distinct row of each gradient. A false `should_step` selects no row."""

    def update(program: RowProgram, tables: Sequence[Table], grads: Sequence[RowGradient]) -> Results:
        if any(map(is_on_host, jax.tree.leaves(tables))):
            return host.update(program, tables, grads, should_step)
        axes, grads = grads[0].shard_axes, [dataclasses.replace(grad, fetched=()) for grad in grads]
        return _placed(lambda placement: placement.update(program, tables, grads, should_step), tables, grads, axes)

    costs = [max(grad.num_rows + 1, grad.size) for grad in grads]
    return grouping.in_parts(update, program, tables, grads, costs, grouping.KEYS)


def _placed(
    run: Callable[[OneDevice | Exchange | Partitioned], Results], tables: PyTree, batch: PyTree, shard_axes: ShardAxes
) -> Results:
    """Run on one device, by `Exchange` if the tables' sharding is known, or else through XLA's partitioner."""
    mesh = mesh_of((tables, batch)) or jax.sharding.get_abstract_mesh()
    if len(mesh.manual_axes) == len(mesh.axis_names):
        return run(OneDevice())
    if shard_axes is None or not all(array.size for array in jax.tree.leaves(batch)):
        return run(Partitioned(mesh))
    exchanged = run(Exchange(mesh, shard_axes))
    # The exchange is a `while_loop`, which has no reverse-mode derivative.
    return exchanged if is_outermost() else differentiated_as(exchanged, run(Partitioned(mesh)))


@jax.custom_jvp
def differentiated_as(value: PyTree, equivalent: PyTree) -> PyTree:
    """`value`, with the derivative of `equivalent`, which equals it and is computed only if that is needed."""
    return value


differentiated_as.defjvp(lambda primals, tangents: (differentiated_as(*primals), tangents[1]))
