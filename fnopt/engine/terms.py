"""Row gradients in the form that is cheapest to add up. The gradient of a bag is kept once, not once per id."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnopt.engine.indexing import along_rows, at


class Terms(NamedTuple):
    """`values[b] * weights[b, i]` is added to row `ids[b, i]`. Outside a bag, each value has one id."""

    ids: jax.Array
    values: jax.Array
    weights: jax.Array | None = None

    def only(self, real: jax.Array) -> "Terms":
        """The terms with zeros for the ids that are not `real`, whose own values may be anything."""
        values = jnp.where(along_rows(real.any(axis=1), self.values.ndim), self.values, 0)
        return Terms(self.ids, values, None if self.weights is None else jnp.where(real, self.weights, 0))

    def extremes(self) -> jax.Array:
        """Of each bag's terms, the one that is largest, or that is NaN."""
        if self.weights is None:
            return self.values
        return self.values * along_rows(jnp.abs(self.weights).max(axis=1), self.values.ndim)


def with_ids(terms: Sequence[Terms], ids: jax.Array) -> list[Terms]:
    """The terms with their ids replaced, in order, from the front of a vector."""
    replaced = []
    for own in terms:
        replaced.append(own._replace(ids=ids[: own.ids.size].reshape(own.ids.shape)))
        ids = ids[own.ids.size :]
    return replaced


def add_terms(array: jax.Array, terms: Sequence[Terms]) -> jax.Array:
    """`array` with the terms added to its rows, leaving out filler."""
    for own in terms:
        if own.ids.shape[1] == 1 and own.weights is None:
            array = at(array, own.ids[:, 0], "add", own.values)
        else:
            array = lax.platform_dependent(array, own, cpu=_by_position, default=_at_once)
    return array


def _at_once(array: jax.Array, terms: Terms) -> jax.Array:
    values = terms.values[:, None]
    weighted = values if terms.weights is None else values * along_rows(terms.weights, values.ndim)
    return at(array, terms.ids, "add", weighted)


def _by_position(array: jax.Array, terms: Terms) -> jax.Array:
    """One id of each bag at a time. A CPU's scatter would have the value of every id written out first."""

    def add(array: jax.Array, column: tuple[jax.Array, jax.Array | None]) -> tuple[jax.Array, None]:
        ids, weights = column
        values = terms.values if weights is None else terms.values * along_rows(weights, terms.values.ndim)
        return at(array, ids, "add", values), None

    return lax.scan(add, array, (terms.ids.T, None if terms.weights is None else terms.weights.T))[0]
