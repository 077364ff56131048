"""Running a rewritten loss so that it can be differentiated with respect to the rows that it reads.

To the rows of each lookup the tape adds a tap: an array of zeros that is an argument of the loss. The gradient of the
tap is that of the rows, and the ids come out beside the loss. No table enters autodiff, so there is no dense gradient
to be optimized away. Taps and ids are passed into and out of loops, branches and checkpoints.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnopt import jax_internals
from fnopt.engine import views
from fnopt.engine.mesh import zeros_of
from fnopt.engine.program import Lookup
from fnopt.jax_internals import AnyJaxpr, Atom, JaxprEqn, Literal, ShapedArray, Var, array_type, primitives
from fnopt.params.paths import wide_dtype
from fnopt.sparse.explicit import lookup_p, touch_p, watch_p
from fnopt.sparse.id_views import view_of
from fnopt.sparse.lookups import nan_past
from fnopt.sparse.pooling import Bag, bags_in
from fnopt.sparse.reading import Known, Reader, Request

Tap = Any
"""Zeros, or None for a touch or a watch."""


class Ids(NamedTuple):
    """The rows that get a gradient, and a weight for each. Both arrays have one shape."""

    ids: Any
    weights: Any = None


class Site(NamedTuple):
    """A place that uses rows of a table, and the types of what passes there. A touch or a watch has no `tap`.

    Rows that no gradient reaches get a tap too, so that the derivative treats them as it would the table's.
    """

    table: int
    is_trained: bool
    pools: bool
    tap: ShapedArray | None
    ids: Ids
    length: int | None = None
    """For a watch, the number that its ids should be below."""

    def repeated(self, length: int) -> "Site":
        """The site as seen from outside a scan."""
        tap, ids = jax.tree.map(functools.partial(_stacked_type, length), (self.tap, self.ids))
        return self._replace(tap=tap, ids=ids)


class _Step(NamedTuple):
    """An equation, a lookup with its `bag`, or control flow with the tapes of its `bodies`."""

    eqn: JaxprEqn
    operands: Sequence[Atom]
    results: Sequence[Var]
    sites: range = range(0)
    bag: Bag | None = None
    bodies: Sequence["Tape"] = ()


class Tape:
    """A jaxpr with explicit lookups. They are put in levels, so that all whose ids are known are read together."""

    def __init__(self, program: AnyJaxpr, read: Reader) -> None:
        (self._jaxpr, self._constants), self._read = jax_internals.opened(program), read
        self.sites: list[Site] = []
        self._levels: list[tuple[list[_Step], list[_Step]]] = []  # The other steps of each, and then its lookups.
        self._sources = {var: eqn for eqn in self._jaxpr.eqns for var in eqn.outvars}
        bags = list(bags_in(self._jaxpr))
        pooled, sums = (
            {id(x) for bag in bags for x in (bag.lookup, *bag.equations)},
            {id(x.equations[-1]): x for x in bags},
        )
        ready: dict[Var, int] = {}
        last_effect = 0
        for eqn in self._jaxpr.eqns:
            if id(eqn) in pooled and id(eqn) not in sums:
                continue
            step = self._step(eqn, sums.get(id(eqn)))
            level = max((ready.get(atom, 0) for atom in step.operands if isinstance(atom, Var)), default=0)
            if eqn.effects:  # Effects keep their order.
                level = last_effect = max(level, last_effect)
            is_lookup = step.eqn.primitive is lookup_p
            self._levels += [([], []) for _ in range(level + 1 - len(self._levels))]
            self._levels[level][is_lookup].append(step)
            ready.update(dict.fromkeys(step.results, level + is_lookup))

    def _step(self, eqn: JaxprEqn, bag: Bag | None) -> _Step:
        results, eqn, first = eqn.outvars, bag.lookup if bag else eqn, len(self.sites)
        bodies = [Tape(body, self._read) for body in _bodies(eqn)]
        if eqn.primitive is touch_p:
            self.sites.append(Site(eqn.params["table"], True, False, None, Ids(array_type(eqn.invars[1]))))
        elif eqn.primitive is watch_p:
            watched = Ids(array_type(eqn.invars[1]))
            self.sites.append(Site(eqn.params["table"], False, False, None, watched, eqn.params["length"]))
        elif eqn.primitive is lookup_p:
            ids, rows = array_type(eqn.invars[-1]), array_type(results[0])
            if bag:
                ids = ShapedArray((*ids.shape[: bag.axis], *ids.shape[bag.axis + 1 :], ids.shape[bag.axis]), ids.dtype)
            weights = ids.update(dtype=wide_dtype(rows.dtype)) if bag and bag.weights is not None else None
            self.sites.append(Site(eqn.params["table"], eqn.params["is_trained"], bool(bag), rows, Ids(ids, weights)))
        for site in (site for body in bodies for site in body.sites):
            self.sites.append(site.repeated(eqn.params["length"]) if eqn.primitive is primitives.scan_p else site)
        operands = [
            *eqn.invars,
            *(bag.limit if bag else ()),
            *([bag.weights] if bag and bag.weights is not None else []),
        ]
        bodies = bodies if len(self.sites) > first else []
        return _Step(eqn, operands, results, range(first, len(self.sites)), bag, bodies)

    def _copied_ids(self, lookups: Sequence[_Step], env: dict[Var, Any]) -> Iterable[tuple[Any, jax.Array]]:
        """The ids of the lookups that are views of other arrays, made again by one call."""
        every: list[Any] = [step.operands[0] for step in lookups if isinstance(step.operands[0], Var)]
        found = {ids: view for ids in every if (view := view_of(ids, self._sources))}
        sources = [jnp.asarray(env[source]) for source, _ in found.values()]
        return zip(
            found, views.copied([jnp.asarray(env[ids]) for ids in found], sources, [x for _, x in found.values()])
        )

    def taps(self) -> list[Tap]:
        return [site.tap and _zeros(site.tap) for site in self.sites]

    def run(
        self, inputs: Sequence[Any], taps: Sequence[Tap], known: Known | None = None
    ) -> tuple[list[jax.Array], list[Ids]]:
        """The jaxpr's results, and the ids of each site. An input that the jaxpr does not use may be None."""
        known = {} if known is None else known
        env: dict[Var, Any] = dict(zip([*self._jaxpr.constvars, *self._jaxpr.invars], [*self._constants, *inputs]))
        found: dict[int, Ids] = {}

        def values(atoms: Sequence[Atom]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for others, lookups in self._levels:
            for step in others:
                with jax_internals.context_of(step.eqn):
                    results, ids = _apply(step, values(step.operands), [taps[i] for i in step.sites])
                env.update(zip(step.results, results))
                found.update(zip(step.sites, ids))
            env.update(self._copied_ids(lookups, env))
            requests = [_request(step, values(step.operands)) for step in lookups]
            largest = _largest_ids(lookups, values)
            for step, (_, ids), rows in zip(lookups, requests, self._read([request for request, _ in requests], known)):
                rows = lax.convert_element_type(rows, array_type(step.results[0]).dtype)
                if step.sites[0] in largest:
                    rows += nan_past(*largest[step.sites[0]], rows.ndim, rows.dtype)
                env[step.results[0]] = rows + taps[step.sites[0]]
                found[step.sites[0]] = ids
        return values(self._jaxpr.outvars), [found[i] for i in range(len(self.sites))]


def _largest_ids(lookups: Sequence[_Step], values: Callable[[Sequence[Atom]], list[Any]]) -> dict[int, tuple[Any, Any]]:
    """By site, the largest id in each bag and its limit. Ids of one shape are reduced together, in one kernel."""
    alike: dict[tuple[tuple[int, ...], int], dict[int, list[Any]]] = {}
    for step in lookups:
        if (bag := step.bag) and bag.limit:
            alike.setdefault((array_type(bag.limit[0]).shape, bag.axis), {})[step.sites[0]] = values(bag.limit)
    found = {}
    for (_, axis), own in alike.items():
        largest = jnp.stack([ids for ids, _ in own.values()]).max(axis + 1)
        found |= {site: (largest[i], length) for i, (site, (_, length)) in enumerate(own.items())}
    return found


def _request(step: _Step, operands: list[Any]) -> tuple[Request, Ids]:
    """What to read for a lookup, and the ids that get its gradient."""
    params, (ids, *others), weights = step.eqn.params, operands, None
    touched, dtype = others[0] if len(step.eqn.invars) > 1 else ids, params["rows"].dtype
    if bag := step.bag:
        dtype = wide_dtype(dtype)
        if bag.weights is not None:
            weights = jnp.asarray(others[-1], dtype)
            weights = jnp.broadcast_to(weights.reshape(weights.shape[: ids.ndim]), ids.shape)
        ids, touched, weights = jax.tree.map(lambda x: jnp.moveaxis(x, bag.axis, -1), (ids, touched, weights))
    lookup = Lookup(jnp.asarray(ids), weights, params["fill"])
    return Request(params["table"], lookup, bool(bag), dtype), Ids(jnp.asarray(touched), weights)


def _bodies(eqn: JaxprEqn) -> Sequence[AnyJaxpr]:
    """The jaxprs inside an equation that the rewrite may have put lookups in. It inlines all other calls."""
    if eqn.primitive is primitives.cond_p:
        return eqn.params["branches"]
    if eqn.primitive is primitives.while_p:
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    return [eqn.params["jaxpr"]] if eqn.primitive in (primitives.scan_p, primitives.remat_p) else []


def _apply(step: _Step, operands: list[Any], taps: list[Tap]) -> tuple[list[jax.Array], list[Ids]]:
    if step.eqn.primitive in (touch_p, watch_p):
        return operands[:1], [Ids(operands[1])]
    if not step.bodies:
        return jax_internals.bind(step.eqn, *operands), []
    return _CONTROL_FLOW[step.eqn.primitive](step.eqn, step.bodies, operands, taps)


def _checkpoint(eqn: JaxprEqn, bodies: Sequence[Tape], operands: list[Any], taps: list[Tap]) -> Any:
    return jax.checkpoint(bodies[0].run, **jax_internals.checkpoint_options(eqn) or {})(operands, taps)


def _scan(eqn: JaxprEqn, bodies: Sequence[Tape], operands: list[Any], taps: list[Tap]) -> Any:
    num_consts, num_carry = jax_internals.scan_counts(eqn)
    constants, rest = operands[:num_consts], operands[num_consts:]

    def iteration(carry: list[jax.Array], own: tuple[list[jax.Array], list[Tap]]) -> Any:
        results, ids = bodies[0].run([*constants, *carry, *own[0]], own[1])
        return results[:num_carry], (results[num_carry:], ids)

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, (stacked, ids) = lax.scan(iteration, rest[:num_carry], (rest[num_carry:], taps), **options)
    return [*carry, *stacked], ids


def _cond(eqn: JaxprEqn, bodies: Sequence[Tape], operands: list[Any], taps: list[Tap]) -> Any:
    """The sites of the branches that are not taken get only padding."""

    def branch(taken: Tape, own: list[Tap]) -> Any:
        results, ids = taken.run(operands[1:], own)
        return results, [x for body in bodies for x in (ids if body is taken else map(_padding, body.sites))]

    return lax.switch(
        operands[0], [functools.partial(branch, *pair) for pair in zip(bodies, _shared_out(bodies, taps))]
    )


def _while(eqn: JaxprEqn, bodies: Sequence[Tape], operands: list[Any], taps: list[Tap]) -> Any:
    """No gradient flows back through a while loop, and JAX raises if a tap needs one. A watch keeps its largest ids.

    Those of the last test do not count, since `(i < n) & table[i]` reads past the end there.
    """
    cond_end = eqn.params["cond_nconsts"]
    body_end, (cond_taps, body_taps) = cond_end + eqn.params["body_nconsts"], _shared_out(bodies, taps)
    sites = [site for body in bodies for site in body.sites]

    def test(carry: list[jax.Array]) -> Any:
        return bodies[0].run([*operands[:cond_end], *carry], cond_taps)

    def turn(loop: tuple[list[jax.Array], dict[int, jax.Array]]) -> Any:
        carry, ids = bodies[1].run([*operands[cond_end:body_end], *loop[0]], body_taps)
        ids = test(loop[0])[1] + ids if bodies[0].sites else ids
        return carry, {i: jnp.maximum(ids[i].ids, largest) for i, largest in loop[1].items()}

    start = operands[body_end:], {i: _padding(site).ids for i, site in enumerate(sites) if site.length}
    results, watched = jax_internals.while_loop(eqn, lambda loop: test(loop[0])[0][0], turn, start)
    return results, [Ids(watched[i]) if i in watched else _padding(site) for i, site in enumerate(sites)]


_CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    primitives.remat_p: _checkpoint,
    primitives.scan_p: _scan,
    primitives.cond_p: _cond,
    primitives.while_p: _while,
}


def _shared_out(bodies: Sequence[Tape], taps: list[Tap]) -> Iterator[list[Tap]]:
    remaining = iter(taps)
    return (list(itertools.islice(remaining, len(body.sites))) for body in bodies)


def _padding(site: Site) -> Ids:
    return Ids(_zeros(site.ids.ids) - 1, site.ids.weights and _zeros(site.ids.weights))


def _zeros(aval: ShapedArray) -> jax.Array:
    return zeros_of(jax_internals.type_of(aval))


def _stacked_type(length: int, aval: ShapedArray) -> ShapedArray:
    return aval.update(
        shape=(length, *aval.shape), sharding=aval.sharding.update(spec=jax.P(None, *aval.sharding.spec))
    )
