"""Arrays that apply their pending idle steps when they are first read, so that whatever a program reads is current.

Under `exact` or `average` a step returns a large table, its slots and its stamps as `Pending` leaves. The optimizer
that made them takes them back as they are stored. Any other use, such as an edit, first settles them all, once and in
place. So the tree and the stored format are those of plain arrays, and plain arrays are always parameters and a state
that belong together.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnopt import jax_internals
from fnopt.engine.mesh import auto_partitioned
from fnopt.optim import step
from fnopt.optim.log import Log, is_history
from fnopt.optim.plan import Leaf, Plan
from fnopt.optim.stage import SCALARS
from fnopt.optim.state import State
from fnopt.params import interrupts
from fnopt.params.paths import PyTree
from fnopt.params.warning import warn

_TOO_OFTEN = 20
"""After how many settles of one table, each within two calls of the one before, the user is warned."""


class Table:
    """Where a table that falls behind lies among the leaves of `(params, state)`, and the program that settles it."""

    def __init__(self, plan: Plan, leaf: Leaf, numbered: State) -> None:
        """`numbered` is the state with each leaf replaced by its position."""
        self.path, self._plan, own = leaf.path, plan, {entry.label for entry in leaf.stages}
        slots = {label: {leaf.path: x[leaf.path]} if label in own else {} for label, x in numbered.slots.items()}
        log = Log({key: position for key, position in numbered.log.items() if is_history(key)})
        ledgers, param = {p: x for p, x in numbered.ledgers.items() if p == leaf.path}, plan.order.index(leaf.path)
        part = {leaf.path: param}, State(numbered.step, {}, slots, ledgers, log)
        self._order, self._structure = jax.tree.flatten(part)
        with_rows = [x for label in own for name, x in slots[label][leaf.path].items() if name != SCALARS]
        stamps = [(ledger["stamp"], ledger["settled"]) for ledger in ledgers.values()]
        self.lagging: list[int] = sorted(jax.tree.leaves([param, with_rows, stamps]))
        """The positions of the arrays that settling changes. The parameter's is first."""
        self.clocks: list[Any] = [ledger[key] for ledger in ledgers.values() for key in ("clock", "settled")]
        self.context = [position for position in self._order if position not in self.lagging]
        self._programs: dict[Any, Callable[..., list[jax.Array]]] = {}

    def settled(self, lagging: list[jax.Array], context: list[jax.Array]) -> list[jax.Array]:
        """The arrays at `self.lagging` after their pending steps, given those and the arrays at `self.context`."""
        found = dict(zip(self.lagging + self.context, lagging + context))
        part = self._structure.unflatten(found[position] for position in self._order)
        results = jax.tree.leaves(auto_partitioned(functools.partial(step.settle, self._plan), part)(*part))
        return [results[self._order.index(position)] for position in self.lagging]

    def program(self, lagging: list[jax.Array], donate: bool) -> Callable[..., list[jax.Array]]:
        """`settled`, jitted so that each array stays where it is."""
        key = donate, *(array.sharding if array.committed else None for array in lagging)
        if key not in self._programs:
            self._programs[key] = jax.jit(self.settled, donate_argnums=(0,) * donate, out_shardings=list(key[1:]))
        return self._programs[key]


def tables(plan: Plan, state: State) -> list[Table]:
    """The tables that must be current whenever they are read."""
    leaves, structure = jax.tree.flatten(state)
    numbered = structure.unflatten(range(len(plan.order), len(plan.order) + len(leaves)))
    return [Table(plan, leaf, numbered) for leaf in plan.leaves.values() if leaf.falls_behind and not leaf.may_lag]


class Owner:
    """An optimizer's claim on the `Pending` arrays that it returned.

    Attributes:
        lock: Held while stored arrays are in use, so that no other thread settles them in place.
        borrowers: How many calls are using stored arrays. A settle that one of them causes works on a copy.
    """

    def __init__(self) -> None:
        self.lock, self.borrowers, self._calls = threading.RLock(), 0, 0
        self._settles: dict[str, tuple[int, int]] = {}

    def stored(self, leaves: list[Any], current: Sequence[int] = ()) -> list[Any]:
        """The leaves of `(params, state)` as plain arrays.

        A table stays behind only if all of it is in its place, and its position is not among `current`.
        """
        if Pending not in set(map(type, leaves)):
            return leaves
        leaves, is_eager = leaves.copy(), not jax_internals.is_tracing()
        for position in current:
            if type(leaf := leaves[position]) is Pending and leaf._backlog:
                leaf._backlog.settle(is_read=False)
                leaves[position] = as_stored(leaf)
        for leaf in leaves:  # The loop sees the changes, so it meets only the first leaf of a table that is taken.
            if type(leaf) is Pending and (backlog := leaf._backlog) and backlog.owner is self and is_eager:
                backlog.put_stored(leaves)
        return [leaf.__jax_array__() if type(leaf) is Pending else leaf for leaf in leaves]

    @contextlib.contextmanager
    def lending(self, params: PyTree, state: State) -> Iterator[tuple[PyTree, State]]:
        """The parameters and the state as they are stored, for a program that only reads them."""
        with self.lock:
            leaves, structure = jax.tree.flatten((params, state))
            leaves = self.stored(leaves)
            self.borrowers += 1
            try:
                yield structure.unflatten(leaves)
            finally:
                self.borrowers -= 1

    def wrapped(self, leaves: list[Any], behind: Sequence[Table]) -> list[Any]:
        """The leaves of `(params, state)`, with those of some tables `Pending`."""
        self._calls += 1
        leaves, is_supported = leaves.copy(), _is_supported()
        for table in behind:
            backlog = Backlog(self, table, leaves)
            for position, box in zip(table.lagging, backlog.boxes):
                leaf = Pending(backlog, box)
                leaves[position] = leaf if is_supported else leaf.__jax_array__()
        return leaves

    def count_settle(self, path: str) -> None:
        last, count = self._settles.get(path, (0, 0))
        self._settles[path] = self._calls, count + 1 if count >= _TOO_OFTEN or self._calls - last <= 2 else 1
        if self._settles[path][1] == _TOO_OFTEN:
            warn(
                f"{path!r} is read after nearly every step, and under `exact` or `average` each such read brings the "
                "whole table up to date. Read it less often, and take gradients with train_step or "
                "opt.value_and_grad, which read only the rows that they need."
            )


class Backlog:
    """What it takes to settle one table. Once that is done it lets go, so that the parameter keeps no slot alive."""

    __slots__ = ("_arrays", "_context", "_table", "boxes", "owner")

    def __init__(self, owner: Owner, table: Table, leaves: list[Any]) -> None:
        self.owner, self._table = owner, table
        self._arrays, self._context = [leaves[i] for i in table.lagging], [leaves[i] for i in table.context]
        self.boxes = [[array] for array in self._arrays]
        """For each `Pending` leaf, a list that holds its array."""

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def put_stored(self, leaves: list[Any]) -> None:
        """Replace the table's leaves with the stored arrays, unless one is missing or has moved."""
        positions = self._table.lagging
        if positions[-1] < len(leaves) and all(
            type(leaves[i]) is Pending and leaves[i]._box is box for i, box in zip(positions, self.boxes)
        ):
            for position, array in zip(positions, self._arrays):
                leaves[position] = array

    def settle(self, is_read: bool = True) -> None:
        with self.owner.lock:
            if not self or self.boxes[0][0] is not self._arrays[0] or self._arrays[0].is_deleted():
                return
            self._settle()
        if is_read:
            self.owner.count_settle(self._table.path)

    @interrupts.postponed
    def _settle(self) -> None:
        # Only one of several processes may read, and its replicas must stay equal to theirs. So it reads a copy.
        is_local = self._arrays[0].is_fully_addressable
        program = self._table.program(self._arrays, donate=is_local and not self.owner.borrowers)
        interrupts.once_consumed(self._arrays[0])
        with jax_internals.outside_traces():
            for box, array in zip(self.boxes, program(self._arrays, self._context)):
                box[0] = array
        if is_local:
            self._arrays, self._context, self.boxes = [], [], []


class Pending(jax.Array):  # pyright: ignore[reportGeneralTypeIssues]
    """An array whose idle steps are applied when it is first read. Its shape, type and place can be had for free."""

    __array_priority__ = 100
    __hash__ = None  # pyright: ignore[reportAssignmentType]

    def __init__(self, backlog: Backlog | None, box: list[jax.Array]) -> None:
        self._backlog, self._box = backlog, box

    def __jax_array__(self) -> jax.Array:
        if self._backlog:
            self._backlog.settle()
        return self._box[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)

    def __len__(self) -> int:
        return len(self._box[0])

    def block_until_ready(self) -> "Pending":
        self._box[0].block_until_ready()
        return self


def has_backlog(leaf: Any) -> bool:
    return type(leaf) is Pending and bool(leaf._backlog)


def as_stored(leaf: Any) -> Any:
    """A leaf's array without its pending steps, for a caller that holds the owner's lock."""
    return leaf._box[0] if type(leaf) is Pending else leaf


_FREE = """aval committed delete device devices dtype format is_deleted is_fully_addressable is_fully_replicated
    is_ready itemsize nbytes ndim shape sharding size weak_type"""
_OPERATORS = "add and divmod floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_SPECIAL = """abs array array_namespace bool complex copy deepcopy dlpack dlpack_device eq float format ge getitem gt
    index int invert iter le lt ne neg pos reduce reduce_ex repr round setitem str"""


@functools.cache
def _is_supported() -> bool:
    """Give `Pending` the interface of an array, and check that JAX takes it for one."""

    def method(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self.__jax_array__(), name)(*args, **kwargs)

    operators = [side + name for name in _OPERATORS.split() for side in ("", "r")]
    for name in operators + _SPECIAL.split():
        setattr(Pending, f"__{name}__", method(f"__{name}__"))
    for name in (name for name in dir(jax.Array) if name[0] != "_" and name not in vars(Pending)):
        setattr(Pending, name, property(lambda self, name=name: getattr(self.__jax_array__(), name)))
    for name in _FREE.split():
        setattr(Pending, name, property(lambda self, name=name: getattr(self._box[0], name)))
    Pending.__abstractmethods__ = frozenset()  # pyright: ignore[reportAttributeAccessIssue]
    try:
        jax_internals.register_stand_in(Pending, Pending.__jax_array__, as_stored)
        leaf = Pending(None, [jax.device_put(np.arange(2, dtype=np.float32))])  # pyright: ignore[reportAbstractUsage]
        results = jax.jit(jnp.negative)(leaf), -jax.device_put(leaf), -np.asarray(leaf)
        return all(result.tolist() == [0, -1] for result in results)
    except (AttributeError, TypeError, ValueError):
        return False
