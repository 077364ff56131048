"""`Derivative`: a loss with the options that every way of taking its gradient shares."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnopt import jax_internals
from fnopt.engine.fence import fenced
from fnopt.engine.program import LookupGradient, RowGradient
from fnopt.params import paths
from fnopt.params.packed import close_packed, open_packed, packed_paths
from fnopt.params.paths import Pattern, PyTree
from fnopt.params.placement import is_on_host
from fnopt.params.static import hide, reveal
from fnopt.sparse import causes
from fnopt.sparse.derive import Derived, derive
from fnopt.sparse.microbatches import Outcome, averaged_over
from fnopt.sparse.reading import Source, Stored
from fnopt.sparse.rewrite import AccessPattern, Role
from fnopt.sparse.rows import Rows, is_rows

Loss = Callable[..., Any]
"""A user's `loss(params, *args, **kwargs)`, which returns a scalar or `(scalar, aux)`."""
Watched = dict[tuple[str, int], list[jax.Array]]
"""Ids that the loss looked up and no `Rows` holds, by the table's path and the number that they should be below."""


class Setting(NamedTuple):
    """What an optimizer adds to the gradient of the loss's first argument."""

    lagging: Mapping[str, Source] = {}
    """The parameters whose stored rows may be out of date under `exact`."""
    frozen: Collection[str] = ()
    """The paths that need no gradient."""
    scale: jax.Array | None = None
    """For loss scaling. The backward pass runs on this multiple of the loss, and the gradients are divided by it."""
    watches: bool = False
    """Whether to find the `Watched` ids, such as those of a table that is frozen or has a dense gradient."""

    def for_users(self, argument: PyTree, grads: Mapping[str, Derived], watched: Watched | None = None) -> PyTree:
        """An argument's gradients as a tree like it, with `Rows` for tables and None for a leaf that has none."""
        leaves, structure = paths.flatten(argument)
        given = {path: _for_users(grad, leaves[path], self.scale is None) for path, grad in grads.items()}
        for path, rows in given.items():
            if is_rows(rows):
                given[path] = rows.with_bad_id(*_bad_ids(path, rows, watched or {}))
        return paths.unflatten(structure, dict.fromkeys(leaves) | given)


class Gradients(NamedTuple):
    """What the loss returned; and for each differentiated argument, by path, the gradients and how it was read."""

    output: PyTree
    grads: dict[int, dict[str, Derived]]
    accesses: dict[int, dict[str, AccessPattern]]
    watched: Watched


class _Argument:
    """A differentiated argument, with its `Packed` buffers split: slicing inside the gradient would be slower."""

    def __init__(self, tree: PyTree, lagging: Mapping[str, Source], frozen: Collection[str]) -> None:
        self.leaves, structure = paths.flatten(tree)
        packed = packed_paths(tree)
        buffers = {path: lagging[path].whole() for path in packed if path in lagging}
        self._opened, self._structure = paths.flatten(open_packed(paths.unflatten(structure, self.leaves | buffers)))
        self.trained = [
            path for path in sorted(self.leaves) if paths.is_trainable(self.leaves[path]) and path not in frozen
        ]
        self.on_host = {path for path, leaf in self.leaves.items() if is_on_host(leaf)}
        self._resting = self.on_host.intersection(frozen)  # Only a source can be read by rows.
        inputs = [path for path, leaf in self._opened.items() if paths.is_trainable(leaf) and path not in frozen]
        inputs = sorted(self._resting.union(inputs))
        self.sources = {path: lagging.get(path) or Stored(jnp.asarray(self._opened[path])) for path in inputs}

    def tree(self, arrays: Mapping[str, jax.Array]) -> PyTree:
        stopped = {path: jax.lax.stop_gradient(arrays[path]) for path in self._resting}
        return paths.unflatten(self._structure, self._opened | dict(arrays) | stopped)

    def repacked(self, grads: dict[str, Derived]) -> dict[str, Derived]:
        if parts := {path: grad for path, grad in grads.items() if path not in self.leaves}:
            grads = (
                paths.flatten(close_packed(paths.unflatten(self._structure, dict.fromkeys(self._opened) | parts)))[0]
                | grads
            )
        return {path: grads[path] for path in self.trained}


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A loss with the options of `fnopt.grad`. `warned` has the paths whose dense gradient has been warned of."""

    loss: Loss
    argnums: int | Sequence[int] = 0
    has_aux: bool = False
    sparse: Pattern | None = None
    dense: Pattern | None = None
    microbatches: int = 1
    carry: bool = False
    """Whether the loss's `aux` is a `Carried`, with a new value for its first argument that is not differentiated."""
    warned: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"Expected a loss function `loss(params, ...)`, but got {type(self.loss).__name__}.")
        if not isinstance(self.has_aux, bool):
            raise TypeError(f"has_aux must be True or False, but is {self.has_aux!r}.")
        chosen = self.positions
        if not chosen or any(type(i) is not int or i < 0 for i in chosen) or len(set(chosen)) < len(chosen):
            raise TypeError(
                f"argnums must be a position from 0 up, or a tuple of distinct ones, but is {self.argnums!r}. Pass "
                "has_aux, sparse and dense by keyword."
            )
        if isinstance(self.microbatches, bool) or not hasattr(self.microbatches, "__index__") or self.microbatches < 1:
            raise ValueError(f"microbatches must be a whole number from 1 up, but is {self.microbatches!r}.")
        for pattern in self.sparse, self.dense:
            paths.globs(pattern)  # A bad one is reported here, not at the first call.

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self.argnums) if isinstance(self.argnums, Sequence) else (self.argnums,)

    def value_and_grad(
        self, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], setting: Setting
    ) -> tuple[PyTree, PyTree]:
        """The loss's output and the gradients as users get them: trees like the arguments, with `Rows` for tables."""
        output, grads, _, watched = self.checked(args, kwargs, setting)

        def tree(position: int) -> PyTree:
            return setting.for_users(args[position], grads[position], watched)

        return output, tuple(map(tree, self.positions)) if isinstance(self.argnums, Sequence) else tree(self.argnums)

    def checked(self, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], setting: Setting) -> Gradients:
        """As `gradients`, and raise or warn where a table's gradient is dense."""
        found, must_be_sparse = self.gradients(args, kwargs, setting), self._matching(args)[0]
        for position in self.positions:
            for path, grad in found.grads[position].items():
                if isinstance(grad, RowGradient):
                    continue
                access = found.accesses[position].get(path)
                if path in must_be_sparse:
                    raise ValueError(causes.not_sparse_message(self.sparse, path, access))
                if (
                    access
                    and access.may_be_rows
                    and path not in self.warned
                    and causes.is_large_table(access.rows, grad.shape)
                ):
                    self.warned.add(path)
                    causes.warn_of_dense(path, grad.shape, access)
        return found

    def gradients(self, args: Sequence[PyTree], kwargs: Mapping[str, PyTree], setting: Setting) -> Gradients:
        """Call it under a trace. Every read of a table is done before any result can be used to write one."""
        must_be_sparse, must_be_dense = self._matching(args)
        accesses: dict[int, dict[str, AccessPattern]] = {}
        is_sparse: list[bool] = []
        is_dense = must_be_dense.issuperset(path for i in self.positions for path in paths.arrays(args[i]))
        watches = setting.watches and not (is_dense and jax_internals.is_jit_disabled())  # It takes a trace.

        def compute(hoists: bool) -> tuple[PyTree, dict[int, dict[str, Derived]], Watched]:
            arguments = {i: _Argument(args[i], {}, ()) for i in self.positions if i}
            if 0 in self.positions or setting.lagging:
                arguments[0] = _Argument(args[0], setting.lagging, setting.frozen)
            keys = [(i, path) for i, argument in arguments.items() for path in argument.sources]
            sources = [arguments[i].sources[path] for i, path in keys]
            roles = [
                Role(
                    path in arguments[i].leaves and path not in must_be_dense,
                    isinstance(source, Stored),
                    path if path in arguments[i].on_host else None,
                )
                for (i, path), source in zip(keys, sources)
            ]
            frozen = {path: arguments[0].leaves[path] for path in setting.frozen}
            names = [*(path for _, path in keys), *frozen]
            constants = list(frozen.values()) if watches else None

            def once(args: Sequence[PyTree]) -> Outcome:
                def loss(arrays: list[jax.Array]) -> tuple[jax.Array, PyTree]:
                    trees = {i: arguments[i].tree(own) for i, own in _by_argument(arguments, arrays).items()}
                    value, *aux = unpacked(
                        self.loss(*(trees.get(i, x) for i, x in enumerate(args)), **kwargs), self.has_aux
                    )
                    return value, list(map(hide, aux))

                (value, aux), grads, found, watched = derive(loss, sources, roles, setting.scale, hoists, constants)
                accesses.update(_by_argument(arguments, found))
                may_rest = any(access.has_empty_batch for access in found)
                for k, ((_, path), role, access) in enumerate(zip(keys, roles, found)):
                    if (
                        access.is_unused
                        and role.may_be_rows
                        and sources[k].array.ndim
                        and (may_rest or path in must_be_sparse or role.on_host is not None)
                    ):
                        grads[k] = _no_rows(sources[k].array)
                    elif self.microbatches > 1 and isinstance(grad := grads[k], RowGradient):
                        grads[k] = dataclasses.replace(grad, fetched=())  # Those of all slices are not sorted.
                return ((value, {(names[i], length): ids for (i, length), ids in watched.items()}), aux), grads

            ((value, watched), aux), grads = averaged_over(self.microbatches, once, args, arguments.keys(), self.carry)
            is_sparse.append(any(isinstance(grad, RowGradient) for grad in grads))
            by_argument = {i: arguments[i].repacked(own) for i, own in _by_argument(arguments, grads).items()}
            return (value, *aux) if self.has_aux else value, by_argument, watched

        if is_dense and not watches:
            output, grads, watched = compute(hoists=False)
            return Gradients(reveal(output), grads, accesses, watched)
        traced = jax.jit(lambda: compute(hoists=False))
        if jax_internals.leaks(traced):  # A custom derivative closes over a value that the loss computed.
            traced = jax.jit(lambda: compute(hoists=True))
        output, grads, watched = fenced(traced, needed=lambda: is_sparse[-1])
        return Gradients(reveal(output), grads, accesses, watched)

    def _matching(self, args: Sequence[PyTree]) -> tuple[set[str], set[str]]:
        """The paths that `sparse` matches, and those that `dense` does."""
        if max(self.positions) >= len(args):
            raise TypeError(f"argnums is {self.argnums}, but the loss was given {len(args)} positional argument(s).")
        leaves = functools.reduce(operator.or_, (paths.flatten(args[i])[0] for i in self.positions))
        for position in self.positions:
            if not any(map(paths.is_trainable, paths.arrays(args[position]).values())):
                raise ValueError(
                    f"Argument {position + 1} holds no floating-point array, so there is nothing to differentiate. "
                    "Python numbers are static: use jnp.asarray(value, float)."
                )
        must_be_sparse, must_be_dense = paths.match(self.sparse, leaves), set(paths.match(self.dense, leaves))
        if both := [path for path in must_be_sparse if path in must_be_dense]:
            raise ValueError(f"Both sparse= and dense= match {paths.listing(both)}. Narrow one of the patterns.")
        return set(must_be_sparse), must_be_dense


def _by_argument(arguments: Mapping[int, _Argument], flat: Sequence[Any]) -> dict[int, dict[str, Any]]:
    """A list with an entry for every source, by argument and path."""
    remaining = iter(flat)
    return {i: {path: next(remaining) for path in argument.sources} for i, argument in arguments.items()}


def _no_rows(table: jax.Array) -> RowGradient:
    values = jnp.zeros((0, *table.shape[1:]), paths.wide_dtype(table.dtype))
    return RowGradient((LookupGradient(jnp.zeros((0, 1), jnp.int32), values),), None, len(table))


def _for_users(grad: Derived, param: jax.Array, keeps_dtype: bool) -> jax.Array | Rows:
    """Under loss scaling a gradient stays in at least float32. Otherwise it has its parameter's dtype."""
    dtype = jax.dtypes.canonicalize_dtype(param.dtype) if keeps_dtype else grad.dtype
    if not isinstance(grad, RowGradient):
        return grad.astype(dtype)
    terms = [term._replace(values=term.values.astype(dtype)) for term in grad.terms]
    return Rows.of_terms(terms, param.shape[: param.ndim - len(grad.row_shape)])


def _bad_ids(path: str, rows: Rows, watched: Watched) -> Iterator[jax.Array]:
    """Each watch's largest id past the end of the table, or -1, on all the devices that the rows were summed over."""
    for limit, ids in ((limit, ids) for (own, limit), found in watched.items() if own == path for ids in found):
        largest = ids.max(initial=-1)
        if axes := jax_internals.varying_beyond(largest, rows.terms[0].values):
            largest = jax.lax.pmax(largest, axes)
        yield jnp.where(largest >= limit, largest, -1)[None]


def unpacked(result: PyTree, has_aux: bool) -> tuple[PyTree, ...]:
    """What a loss returned, as `(loss, aux)` or `(loss,)`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True the loss must return a pair `(loss, aux)`.")
    if not has_aux and isinstance(result, tuple | list):
        raise TypeError(f"The loss returned {len(result)} values. For `(loss, aux)`, pass has_aux=True.")
    return tuple(result) if has_aux else (result,)
