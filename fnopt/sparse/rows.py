"""`Rows`: a gradient that is zero outside a few rows."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from fnopt.engine.grouping import distinct
from fnopt.engine.indexing import along_rows, in_range, sum_by
from fnopt.engine.mesh import replicate, untyped
from fnopt.engine.operations import differentiated_as
from fnopt.engine.program import LookupGradient
from fnopt.jax_internals import define_prng_impl, with_errors_from
from fnopt.params.displayable import Displayable, as_text
from fnopt.params.paths import SparseArray, is_array, is_trainable, wide_dtype

Ids = ArrayLike | Sequence[Any]
"""Integer ids as a caller gives them: a number, an array, or nested lists."""

LARGEST_ID = 2**31 - 1

_INSTEAD = "fnopt.map_gradients, fnopt.scale, fnopt.add, fnopt.global_norm, fnopt.pmean or fnopt.to_dense"


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"Rows is not an array, and its ids, which may repeat, are not numbers. Use {_INSTEAD}.")


# `Rows` stores its ids with a custom PRNG key dtype, since JAX refuses arithmetic on keys. `jax.tree.map(jnp.add, a,
# b)` then raises instead of adding up the ids, and JAX's message shows the tag.
_ID_KEYS = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="fnopt_row_id",
    tag=f"row ids: use {_INSTEAD}",
)


def _sealed(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words.astype(jnp.uint32)[..., None], impl=_ID_KEYS)


def _unsealed(keys: jax.Array) -> jax.Array:
    return jax.random.key_data(keys)[..., 0]


class _Form(NamedTuple):
    """What a term of `Rows` has beside its ids and values."""

    has_bags: bool
    has_weights: bool

    @property
    def names(self) -> list[str]:
        return ["ids", "values", *["weights", "weight_bits"] * self.has_weights]


_Structure = tuple[tuple[int, ...], tuple[_Form, ...]]


def _stored(term: LookupGradient) -> tuple[_Form, list[jax.Array]]:
    """A term as leaves of a pytree.

    Weights are read from their sealed bits, so a map over the floating-point leaves scales a row's gradient only once.
    Their floating-point copy serves to differentiate them.
    """
    form = _Form(term.ids.shape[-1] != 1, term.weights is not None)
    leaves = [_sealed(term.ids if form.has_bags else term.ids[..., 0]), term.values]
    if term.weights is not None:
        weights = term.weights.astype(wide_dtype(term.weights.dtype))
        bits = lax.bitcast_convert_type(weights, jnp.uint32).reshape(*weights.shape, weights.dtype.itemsize // 4)
        leaves += [weights, _sealed(bits)]
    return form, leaves


def _opened(form: _Form, leaves: Sequence[jax.Array]) -> LookupGradient:
    ids, weights = _unsealed(leaves[0]).astype(jnp.int32), None
    if form.has_weights:
        bits = _unsealed(leaves[3])
        weights = bits.view(f"f{4 * bits.shape[-1]}")[..., 0]
        weights = differentiated_as(weights, leaves[2].astype(weights.dtype))
    return LookupGradient(ids if form.has_bags else ids[..., None], leaves[1], weights)


def as_ids(ids: Any, caller: str) -> jax.Array:
    """Integer ids as int32. Those that do not fit saturate, so they stay out of range. Errors name `caller`."""
    if not is_array(ids):
        ids = np.asarray(ids) if np.size(ids) else np.zeros(np.shape(ids), np.int32)  # NumPy makes `[]` float.
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"{caller} needs integer ids, but got {ids.dtype}. Keep ids as integers from the start: float32 "
            "cannot tell them apart above 2**24."
        )
    limits, int32 = np.iinfo(ids.dtype), np.iinfo(np.int32)
    if limits.max > int32.max:
        ids = ids.clip(ids.dtype.type(max(limits.min, int32.min)), ids.dtype.type(int32.max))
    return jnp.asarray(ids.astype(np.int32))


@jax.tree_util.register_pytree_with_keys_class
class Rows(SparseArray, Displayable):
    """The gradient of a table with `num_rows` rows: `values[i]` is added to row `ids[i]`.

    Ids may repeat. Those given outside `[0, num_rows)` are padding, and their values are ignored. `Rows` is a
    pytree, but `jax.tree.map` arithmetic on it raises: use `fnopt.map_gradients` or `fnopt.add`. For a stack of tables
    `num_rows` is the shape of the leading axes, and ids count their rows in row-major order.

    >>> Rows([2, 0, 2, -1], [1.0, 2.0, 3.0, 9.0], num_rows=4).to_dense().tolist()
    [2.0, 0.0, 4.0, 0.0]
    """

    __slots__ = ("_forms", "_leading", "_leaves")
    _forms: tuple[_Form, ...]
    _leaves: tuple[jax.Array, ...]
    _leading: tuple[int, ...]

    def __init__(self, ids: Ids, values: ArrayLike | Sequence[Any], num_rows: int | tuple[int, ...]) -> None:
        ids, values, leading = as_ids(ids, "Rows"), jnp.asarray(values), _as_shape(num_rows)
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"Rows needs one row of values for each id, but the ids have shape {ids.shape} and the "
                f"values {values.shape}."
            )
        if min(leading) < 0 or math.prod(leading) >= 2**31 - 1:
            raise ValueError(f"num_rows must lie in [0, 2**31 - 1), but is {num_rows}. Split the table.")
        if not is_trainable(values):
            values = values.astype(float)
        if ids.ndim != 1:
            values = values.reshape(ids.size, *values.shape[ids.ndim :])
        ids = jnp.where(ids < math.prod(leading), ids, -1)
        self._set_fields((leading, (_Form(False, False),)), (_sealed(ids.reshape(-1)), values))

    @classmethod
    def of_lookup(cls, ids: jax.Array, values: jax.Array, leading_shape: tuple[int, ...]) -> "Rows":
        """The gradient of a vector of ids that were looked up. One past the end stays, for a step to refuse."""
        return cls.of_terms([LookupGradient(ids[:, None], values)], leading_shape)

    @classmethod
    def of_terms(cls, terms: Iterable[LookupGradient], leading_shape: tuple[int, ...]) -> "Rows":
        """The sum of the gradients of some lookups. A bag's stays one row for all its ids."""
        forms, leaves = zip(*map(_stored, terms))
        return cls.tree_unflatten((leading_shape, forms), itertools.chain(*leaves))

    def _set_fields(self, structure: _Structure, leaves: Iterable[jax.Array]) -> None:
        leaves = tuple(with_errors_from(_refuse, leaf) for leaf in leaves)
        for name, value in zip(("_leading", "_forms", "_leaves"), (*structure, leaves)):
            object.__setattr__(self, name, value)

    def _parts(self) -> list[tuple[_Form, list[jax.Array]]]:
        leaves = iter(self._leaves)
        return [(form, [next(leaves) for _ in form.names]) for form in self._forms]

    @property
    def terms(self) -> tuple[LookupGradient, ...]:
        """The gradients of the lookups that it sums. Their ids, flattened and concatenated, are `ids`."""
        return tuple(_opened(*part) for part in self._parts())

    @property
    def bad_id(self) -> jax.Array | None:
        """The largest id past the end for which JAX read the last row, as in `table[i]`, or -1. `update` refuses it."""
        has_one = len(self._leaves) > sum(len(form.names) for form in self._forms)
        return _unsealed(self._leaves[-1]).astype(jnp.int32) if has_one else None

    def with_bad_id(self, *ids: jax.Array | None) -> "Rows":
        """The same rows, which have no `bad_id` yet, with the largest of these."""
        given = [id for id in ids if id is not None]
        leaves = [_sealed(functools.reduce(jnp.maximum, given))] if given else []
        return Rows.tree_unflatten((self._leading, self._forms), [*self._leaves, *leaves])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `scan` added."""
        return self._leaves[0].shape[: -1 - self._forms[0].has_bags]

    @property
    def num_ids(self) -> int:
        """The length of `ids`, repeats and padding included."""
        return sum(math.prod(leaves[0].shape[len(self.batch_shape) :]) for _, leaves in self._parts())

    @property
    def num_rows(self) -> int:
        """The number of rows in the table, or in all the tables of a stack."""
        return math.prod(self._leading)

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The axes whose rows the ids count: `(num_rows,)`, or more for a stack."""
        return self._leading

    @property
    def ids(self) -> jax.Array:
        """The row of each value, as int32."""
        ids = (untyped(_unsealed(leaves[0])).astype(jnp.int32) for _, leaves in self._parts())
        batch = self.batch_shape
        return jnp.concatenate([x.reshape(*batch, math.prod(x.shape[len(batch) :])) for x in ids], -1)

    @property
    def values(self) -> jax.Array:
        """A row of values for each id."""
        if self._forms == (_Form(False, False),):
            return untyped(self._leaves[1]) if isinstance(self._leaves[1], jax.core.Tracer) else self._leaves[1]
        expand = functools.reduce(lambda f, _: jax.vmap(f), self.batch_shape, LookupGradient.for_each_id)
        return jnp.concatenate(
            [expand(jax.tree.map(untyped, x)) for x in self.terms], len(self.batch_shape), self.dtype
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense gradient, after any leading axes that `vmap` or `scan` added."""
        return (*self.batch_shape, *self._leading, *self._leaves[1].shape[len(self.batch_shape) + 1 :])

    @property
    def dtype(self) -> np.dtype:
        return self._leaves[1].dtype

    def to_dense(self) -> jax.Array:
        """The whole gradient, as large as the table."""
        return _to_dense(self)

    def coalesce(self) -> "Rows":
        """The same gradient with each id once, in increasing order. Padding of -1 keeps the length the same."""
        return _coalesce(self, self.dtype)

    def entries(self) -> jax.Array:
        return _coalesce(self, wide_dtype(self.dtype)).values

    def with_values(self, values: ArrayLike) -> "Rows":
        """The same ids with other values."""
        return Rows.of_terms([LookupGradient(self.ids[..., None], jnp.asarray(values))], self._leading).with_bad_id(
            self.bad_id
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __array__ = _refuse

    def __repr__(self) -> str:
        return as_text(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Rows is immutable. Make a new one with Rows(ids, values, num_rows).")

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.ids, self.values, self.leading_shape)

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[object, jax.Array]], _Structure]:
        """The names of one plain term's leaves, "ids" and "values", are part of the checkpoint format."""
        names = (f"{name}{i or ''}" for i, form in enumerate(self._forms) for name in form.names)
        return list(zip(map(GetAttrKey, [*names, "bad_id"]), self._leaves)), (self._leading, self._forms)

    @classmethod
    def tree_unflatten(cls, structure: _Structure, leaves: Iterable[Any]) -> "Rows":
        rows = object.__new__(cls)
        rows._set_fields(structure, leaves)
        return rows


Gradient = jax.Array | Rows
"""The gradient of one parameter."""


def _as_shape(num_rows: int | tuple[int, ...]) -> tuple[int, ...]:
    return num_rows if isinstance(num_rows, tuple) else (operator.index(num_rows),)


def _unpickle(ids: jax.Array, values: jax.Array, num_rows: int | tuple[int, ...]) -> Rows:
    return Rows.of_terms([LookupGradient(ids[..., None], values)], _as_shape(num_rows))


def is_rows(node: object) -> TypeGuard[Rows]:
    return isinstance(node, Rows)


def real_values(rows: Rows) -> jax.Array:
    """The values, with zeros in place of those of padding, which may be anything, even NaN."""
    return jnp.where(along_rows(in_range(rows.ids, rows.num_rows), rows.values.ndim), rows.values, 0)


@jax.jit
def _to_dense(rows: Rows) -> jax.Array:
    if rows.batch_shape:
        return jax.vmap(_to_dense)(rows)
    values = replicate(rows.values).astype(wide_dtype(rows.dtype))
    return sum_by(replicate(rows.ids), values, rows.num_rows).astype(rows.dtype).reshape(rows.shape)


@functools.partial(jax.jit, static_argnums=1)
def _coalesce(rows: Rows, dtype: np.dtype) -> Rows:
    if rows.batch_shape:
        return jax.vmap(lambda example: _coalesce(example, dtype))(rows)
    given = replicate(rows.ids)
    ids, positions = distinct(jnp.minimum(given, LARGEST_ID - 1), LARGEST_ID)  # An id past the end stays, with zeros.
    ids, positions = jnp.where(ids == LARGEST_ID, -1, ids), jnp.where(given < rows.num_rows, positions, -1)
    summed = sum_by(positions, replicate(rows.values).astype(wide_dtype(dtype)), len(ids))
    return Rows.of_lookup(ids, summed.astype(dtype), rows.leading_shape).with_bad_id(rows.bad_id)
