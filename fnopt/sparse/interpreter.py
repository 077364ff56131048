"""Running a gradient's jaxpr with a note on each value, which finds the gradients that are a few rows.

Every equation is bound as JAX would bind it, so the dense result is always at hand and always right. The
notes say how to do without it, and the compiler removes what is then unused.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import lax

from fnopt import compat
from fnopt.compat import JaxprEqn, Literal, jaxprs_in_params, primitives
from fnopt.engine.backend import differentiated_as
from fnopt.engine.mesh import take_rows, zeros_of
from fnopt.sparse.arithmetic import concatenate
from fnopt.sparse.notes import Cause, Noted, Sparse, Table, parts_of
from fnopt.sparse.pooling import as_it_is
from fnopt.sparse.primitives import LOOKUPS, annotate
from fnopt.sparse.rows import Rows


def indexed_lengths(program: Any) -> set[int]:
    """The row counts of all arrays that a jaxpr reads or writes by index, at any depth."""

    def walk(program: Any) -> Iterator[int]:
        for eqn in compat.opened(program)[0].eqns:
            if eqn.primitive in LOOKUPS:
                yield from eqn.invars[0].aval.shape[:1]
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return set(walk(program))


class Interpreter:
    """Evaluates jaxprs on `Noted` values. Only arrays with one of `lengths` rows get notes on their rows."""

    def __init__(self, lengths: set[int]) -> None:
        self._lengths = lengths

    def run(self, program: Any, inputs: Sequence[Noted]) -> list[Noted]:
        jaxpr, constants = compat.opened(program)
        known = dict(zip(jaxpr.constvars, map(Noted, constants))) | dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Noted:
            return Noted(atom.val) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            with compat.context_of(eqn):
                known.update(zip(eqn.outvars, self._apply(eqn, [read(atom) for atom in eqn.invars])))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: JaxprEqn, inputs: list[Noted]) -> list[Noted]:
        enter = Interpreter._call if compat.callee(eqn) is not None else _CONTROL_FLOW.get(eqn.primitive)
        if enter and self._concerns_tables(eqn, inputs):
            return enter(self, eqn, inputs)
        values = compat.bind(eqn, *(item.value for item in inputs))
        if len(values) != 1 or enter or not isinstance(values[0], jax.Array):
            return [Noted(value, Cause(eqn)) for value in values]
        is_table_sized = self._is_table_sized(eqn.outvars[0])
        result = annotate(eqn, inputs, values[0], is_table_sized)
        if isinstance(result.note, Sparse) and not is_table_sized:
            return [Noted(result.value, Cause(eqn, zero=parts_of(result) == ()))]
        return [result]

    def _concerns_tables(self, eqn: JaxprEqn, inputs: list[Noted]) -> bool:
        """Whether to look inside a call or a loop. The rest of a model is left exactly as it is."""
        if eqn.params.get("branches_platforms"):
            return False
        if any(isinstance(n, Sparse) or (isinstance(n, Table) and not n.stored) for _, n in inputs):
            return True
        if any(isinstance(n, Table) for _, n in inputs) and any(map(self._is_table_sized, eqn.outvars)):
            return True
        return any(self._lengths & indexed_lengths(inner) for inner in jaxprs_in_params(eqn.params))

    def _is_table_sized(self, var: Any) -> bool:
        return not self._lengths.isdisjoint(getattr(var.aval, "shape", ())[:1])

    def _call(self, eqn: JaxprEqn, inputs: list[Noted]) -> list[Noted]:
        if eqn.primitive is primitives.remat_p and eqn.params["differentiated"] and eqn.params["prevent_cse"]:
            inputs = _behind_barrier(inputs)
        results = self.run(compat.callee(eqn), inputs)
        if compat.is_from_jax(eqn):
            results = [_blaming(eqn, inputs, result) for result in results]
        if eqn.primitive not in compat.CUSTOM_DERIVATIVES:
            return results
        # Looking inside the call must not lose its custom rule.
        models = compat.bind(eqn, *(item.value for item in inputs))
        return [as_it_is(Noted(differentiated_as(x, model), note)) for (x, note), model in zip(results, models)]

    def _scan(self, eqn: JaxprEqn, inputs: list[Noted]) -> list[Noted]:
        """A gradient that the loop adds up in its carry becomes the rows of every iteration."""
        fixed, carried = compat.scan_counts(eqn)
        constants, start, xs = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]
        marks = [object() if isinstance(item.note, Sparse) else None for item in start]
        blamed: dict[int, Cause] = {}

        def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], Any]:
            noted = [Noted(value, Sparse(carry=mark) if mark else None) for value, mark in zip(carry, marks)]
            results = self.run(eqn.params["jaxpr"], [*constants, *noted, *map(Noted, x)])
            added = {}
            for i, (mark, (_, note)) in enumerate(zip(marks, results)):
                if mark and isinstance(note, Sparse) and note.carry is mark:
                    added[i] = note.parts
                elif isinstance(note, Cause):
                    blamed[i] = note
            values = [item.value for item in results]
            return values[:carried], (values[carried:], added)

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, (ys, added) = lax.scan(body, [x.value for x in start], [x.value for x in xs], **options)
        results = [Noted(value, blamed.get(i, Cause(eqn))) for i, value in enumerate([*carry, *ys])]
        for i, stacked in added.items():
            before: Any = start[i].note
            parts = tuple(Rows(part.ids, part.values, part.num_rows) for part in stacked)
            results[i] = Noted(carry[i], before._replace(parts=before.parts + parts))
        return results

    def _cond(self, eqn: JaxprEqn, inputs: list[Noted]) -> list[Noted]:
        """A gradient that is rows in every branch is padded to the longest."""
        _refuse_diverging_sums(eqn, inputs[0].value)
        others: dict[int, Cause | Table] = {}

        def branch(program: Any) -> tuple[list[Any], dict[int, Rows | None]]:
            results = self.run(program, inputs[1:])
            for i, (_, note) in enumerate(results):
                if isinstance(note, Table) and not eqn.effects:
                    others[i] = Table(functools.partial(self._read_from_cond, eqn, inputs, i))
                elif isinstance(note, Cause):
                    others.setdefault(i, note)
            found = {i: parts for i, item in enumerate(results) if (parts := parts_of(item)) is not None}
            return [item.value for item in results], {i: concatenate(*p) if p else None for i, p in found.items()}

        branches = [jax.jit(functools.partial(branch, program), inline=True) for program in eqn.params["branches"]]
        offers = [traced.eval_shape()[1] for traced in branches]
        longest = {
            i: max(found, key=lambda rows: len(rows.values))
            for i in offers[0]
            if all(i in offer for offer in offers) and (found := [o[i] for o in offers if o[i] is not None])
        }

        def padded(traced: Any) -> tuple[list[Any], dict[int, Rows]]:
            values, found = traced()
            return values, {i: _pad(found[i], model) for i, model in longest.items()}

        values, found = lax.switch(inputs[0].value, [functools.partial(padded, traced) for traced in branches])
        notes = [Sparse((found[i],)) if i in found else others.get(i, Cause(eqn)) for i in range(len(values))]
        return list(map(Noted, values, notes))

    def _read_from_cond(self, eqn: JaxprEqn, inputs: list[Noted], index: int, ids: jax.Array) -> jax.Array:
        """Some rows of a table that a branch returns, as it does to save one for the backward pass."""

        def read(program: Any) -> jax.Array:
            value, note = self.run(program, inputs[1:])[index]
            return note.read(ids) if isinstance(note, Table) else take_rows(value, ids)

        return lax.switch(inputs[0].value, [functools.partial(read, program) for program in eqn.params["branches"]])

    def _while(self, eqn: JaxprEqn, inputs: list[Noted]) -> list[Noted]:
        """No gradient flows back through a while loop, but it may read a table."""
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]

        def call(name: str, constants: list[Noted], carry: list[Any]) -> list[Any]:
            return [item.value for item in self.run(eqn.params[name], [*constants, *map(Noted, carry)])]

        values = lax.while_loop(
            lambda carry: call("cond_jaxpr", inputs[:first], carry)[0],
            lambda carry: call("body_jaxpr", inputs[first:second], carry),
            [item.value for item in inputs[second:]],
        )
        return [Noted(value, Cause(eqn)) for value in values]


def _refuse_diverging_sums(cond: JaxprEqn, index: Any) -> None:
    """JAX puts a replicated table's `psum` inside the branch that reads it, where not all devices would arrive."""
    varying = compat.varying_axes(index)
    for branch in cond.params["branches"]:
        for eqn in compat.opened(branch)[0].eqns:
            if eqn.primitive.name in compat.DEVICE_SUMS and varying.intersection(eqn.params["axes"]):
                raise ValueError(
                    f"Inside shard_map, a gradient is summed over {eqn.params['axes']} within a `cond` whose condition "
                    "differs between those devices. Mark the parameters as varying first, with "
                    "`jax.lax.pcast(params, axis, to='varying')`, and merge the gradients with fnopt.pmean."
                )


def _behind_barrier(inputs: list[Noted]) -> list[Noted]:
    """Without this XLA would keep the values of a checkpoint's forward pass instead of recomputing them."""
    plain = {i: item.value for i, item in enumerate(inputs) if not isinstance(item.note, Table | Sparse)}
    held = lax.optimization_barrier(plain)
    return [as_it_is(item._replace(value=held.get(i, item.value))) for i, item in enumerate(inputs)]


def _blaming(call: JaxprEqn, inputs: list[Noted], result: Noted) -> Noted:
    """Blame the call for what became dense inside it."""
    note, earlier = result.note, [item.note.eqn for item in inputs if isinstance(item.note, Cause)]
    is_new = isinstance(note, Cause) and not any(note.eqn is eqn for eqn in earlier)
    return Noted(result.value, Cause(call)) if is_new else result


def _pad(rows: Rows | None, model: Rows) -> Rows:
    """Add padding up to the length of `model`, of which only the types are known."""
    padding = jax.tree.map(zeros_of, model)
    missing = len(model.values) - (0 if rows is None else len(rows.values))
    padding = Rows(padding.ids[:missing] - 1, padding.values[:missing], model.num_rows)
    return padding if rows is None else concatenate(rows, padding)


_CONTROL_FLOW = {
    primitives.scan_p: Interpreter._scan,
    primitives.cond_p: Interpreter._cond,
    primitives.while_p: Interpreter._while,
}
