"""Moving the lookups of a loss up to its tables, before it is differentiated.

`normalize(table)[ids]` equals `normalize(table[ids])`, and only the second costs no more than its rows. Start with
`lookups_first` below. It runs four passes:

1. `graph` turns the jaxpr into one graph across calls, loops and branches, with custom derivatives spelled out.
2. `demand` walks back from the loss, and finds for each value whether all of it is needed or only some rows.
3. `plan` decides which inputs are tables and which lookups to rewrite.
4. `emit` traces the new jaxpr, with `explicit` lookups. Those that `cost` finds too costly stay as they were written.

A lookup moves past an operation by a `RowMap` (`rowmap`), which `dispatch` takes from `rowwise`, `moves` or `windows`.
To support a new row-wise primitive, add an entry to `rowwise.ROW_WISE`.
"""

from collections.abc import Sequence

import jax

from fnopt import jax_internals
from fnopt.jax_internals import AnyJaxpr
from fnopt.sparse.rewrite.cost import Meter, TooCostlyError
from fnopt.sparse.rewrite.emit import Emitter
from fnopt.sparse.rewrite.plan import AccessPattern, Plan, Role

__all__ = ["AccessPattern", "Role", "lookups_first"]


def lookups_first(
    program: AnyJaxpr, roles: Sequence[Role], constants: Sequence[object] | None = None
) -> tuple[AnyJaxpr, list[AccessPattern]]:
    """Rewrite a closed jaxpr whose first result is a loss, and say how it reads each of its inputs.

    A lookup is watched if no `Rows` will hold its ids. Unless it gives `Rows`, that takes `constants`, whose lookups
    are then watched too.
    """
    plan = Plan(program, roles, constants)
    types = [jax_internals.type_of(value.aval) for value in plan.graph.inputs]
    while plan.lookups or plan.watched:
        meter = Meter(plan)
        try:
            program = jax.make_jaxpr(lambda arrays, meter=meter: Emitter(plan, meter, arrays).run(plan.graph.body))(
                types
            )
        except TooCostlyError as error:
            plan.leave_in_place([error.lookup])
            continue
        if not (costly := meter.too_costly()):
            break
        plan.leave_in_place(costly)
    return jax_internals.pruned(program), plan.accesses
