"""Differentiating a loss: arrays for most parameters, and for each table the gradients of its lookups."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnopt import jax_internals
from fnopt.engine.indexing import at
from fnopt.engine.mesh import untyped
from fnopt.engine.placement import host
from fnopt.engine.program import LookupGradient, RowGradient
from fnopt.params import paths
from fnopt.params.paths import PyTree
from fnopt.sparse import causes
from fnopt.sparse.arithmetic import summed_over_devices
from fnopt.sparse.factoring import factored, may_pay, with_factors
from fnopt.sparse.reading import Known, Reader, Source
from fnopt.sparse.rewrite import AccessPattern, Role, lookups_first
from fnopt.sparse.tape import Ids, Site, Tape

Derived = jax.Array | RowGradient
"""A parameter's gradient. That of a table is in at least float32."""
Function = Callable[[list[jax.Array]], tuple[jax.Array, PyTree]]
"""Gives the loss, and any tree of arrays beside it."""


class Derivation(NamedTuple):
    """A function's result, the gradient of each of its arrays, and how it reads each."""

    output: tuple[jax.Array, PyTree]
    grads: list[Derived]
    accesses: list[AccessPattern]
    watched: dict[tuple[int, int], list[jax.Array]]
    """The ids that no gradient holds, by their table's place among the arrays and `constants`, and their limit."""


@jax_internals.known_primitives()
def derive(
    function: Function,
    sources: Sequence[Source],
    roles: Sequence[Role],
    scale: jax.Array | None,
    hoists: bool,
    constants: Sequence[object] | None,
) -> Derivation:
    """Differentiate a function of the `sources`.

    See `Setting` for `scale`, `jax_internals.trace` for `hoists`, and `lookups_first` for `constants`.
    """
    if constants is None and not any(role.may_be_rows or role.on_host is not None for role in roles):
        output, grads = _value_and_grad(function, [source.whole() for source in sources], scale)
        return Derivation(output, [_unscaled(grad, scale) for grad in grads], [AccessPattern()] * len(roles), {})
    tape, used, accesses, types = taped(function, sources, roles, hoists, constants)

    def run(arguments: tuple[dict[int, jax.Array], list[Any]]) -> tuple[jax.Array, PyTree]:
        known: Known = {}
        results, ids = tape.run([arguments[0].get(i) for i in range(len(sources))], arguments[1], known)
        loss, aux = jax.tree.structure(types).unflatten(results)
        return loss, (aux, ids, known)

    def differentiate() -> tuple[PyTree, list[Any]]:
        output, (whole, taps) = _value_and_grad(run, (used, tape.taps()), scale)
        return (output, whole), taps

    wanted = [i for i, site in enumerate(tape.sites) if site.tap and not site.pools and may_pay(site.tap, site.ids.ids)]
    ((loss, (aux, ids, known)), whole), taps, factors = (
        with_factors(differentiate, wanted) if wanted else (*differentiate(), {})
    )
    by_table: dict[int, list[int]] = {}
    watched: dict[tuple[int, int], list[jax.Array]] = {}
    for number, site in enumerate(tape.sites):
        if site.length is not None:
            watched.setdefault((site.table, site.length), []).append(ids[number].ids)
        elif site.is_trained:
            by_table.setdefault(site.table, []).append(number)

    def term(number: int, row: tuple[int, ...]) -> LookupGradient:
        found = factored(ids[number].ids, taps[number].shape, factors[number]) if number in factors else None
        return found or _term(tape.sites[number], ids[number], taps[number], row)

    def gradient(i: int) -> Derived:
        array, leading = sources[i].array, accesses[i].leading_axes
        if i not in by_table:
            return _unscaled(whole[i] if i in whole else jnp.zeros_like(array), scale)
        num_rows, row = math.prod(array.shape[:leading]), array.shape[leading:]
        terms = [term(number, row) for number in by_table[i] if tape.sites[number].tap]
        if touched := [ids[number].ids for number in by_table[i] if not tape.sites[number].tap]:
            terms.append(_touched_rows(whole[i].reshape(num_rows, *row), touched))
        return RowGradient(tuple(_finished(own, array, scale) for own in terms), None, num_rows, None, known.get(i, ()))

    return Derivation((loss, aux), list(map(gradient, range(len(sources)))), accesses, watched)


def taped(
    function: Function,
    sources: Sequence[Source],
    roles: Sequence[Role],
    hoists: bool,
    constants: Sequence[object] | None,
) -> tuple[Tape, dict[int, jax.Array], list[AccessPattern], PyTree]:
    """The function with its lookups made explicit, the sources that it uses whole, how it reads each, and its types."""
    for path in (role.on_host for role in roles if role.on_host is not None):
        host.require_kernels(path)
    traced, types = jax_internals.trace(function, host.as_on_device([source.array for source in sources]), hoists)
    program, accesses = lookups_first(traced, roles, constants)
    used = [i for i, is_used in enumerate(jax_internals.used_arguments(program)) if is_used]
    for i in used:
        if (path := roles[i].on_host) is not None:
            access = dataclasses.replace(accesses[i], is_unused=False)
            cause = causes.describe(access) if roles[i].may_be_rows else "dense= names it"
            raise ValueError(causes.on_host_message(path, cause))
    tape = Tape(program, Reader(sources, [access.leading_axes for access in accesses]))
    return tape, {i: sources[i].whole() for i in used}, accesses, types


def _value_and_grad(
    function: Callable[[PyTree], tuple[jax.Array, PyTree]], inputs: PyTree, scale: jax.Array | None
) -> Any:
    if scale is None:
        return jax.value_and_grad(function, has_aux=True)(inputs)

    def scaled(inputs: PyTree) -> tuple[jax.Array, PyTree]:
        output = function(inputs)
        loss = jnp.asarray(output[0])
        return loss.astype(paths.wide_dtype(loss.dtype)) * scale if paths.is_trainable(loss) else loss, output

    return jax.grad(scaled, has_aux=True)(inputs)[::-1]


def _unscaled(grad: jax.Array, scale: jax.Array | None) -> jax.Array:
    """Undo loss scaling, in at least float32, since the true gradient may underflow the dtype it was computed in."""
    dtype = paths.wide_dtype(grad.dtype)
    return grad if scale is None else grad.astype(dtype) * (1 / scale.astype(dtype))


def _term(site: Site, found: Ids, tap: jax.Array, row: tuple[int, ...]) -> LookupGradient:
    """The gradient of one site, with all its batch axes made one."""
    batch = tap.shape[: tap.ndim - len(row)]
    if any(jax.typeof(tap).sharding.spec[1:]):  # Explicit axes can stay only on the first of the axes that are merged.
        found, tap = jax.tree.map(untyped, (found, tap))
    bags = math.prod(batch)
    ids, weights = jax.tree.map(lambda x: x.reshape(bags, x.shape[-1]) if site.pools else x.reshape(-1)[:, None], found)
    return LookupGradient(ids, tap.reshape(bags, *row), weights)


def _touched_rows(dense: jax.Array, touched: list[jax.Array]) -> LookupGradient:
    """A dense gradient of which only some rows count."""
    ids = jnp.concatenate([untyped(own).reshape(-1) for own in touched])
    is_touched = at(jnp.zeros(len(dense), bool), ids, "set", True)
    return LookupGradient(jnp.where(is_touched, jnp.arange(len(dense), dtype=jnp.int32), -1)[:, None], untyped(dense))


def _finished(term: LookupGradient, table: jax.Array, scale: jax.Array | None) -> LookupGradient:
    """Round to the table's dtype as `jax.grad` does, unscale, and add up the devices on which the table is the same."""
    values = term.values.astype(table.dtype).astype(paths.wide_dtype(table.dtype))
    term = term._replace(values=_unscaled(values, scale))
    axes = jax_internals.varying_beyond(term.values, table)
    return summed_over_devices(term, axes) if axes else term
