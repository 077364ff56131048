"""Differentiating a loss, and turning the gradients of tables into `Rows`."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnopt import compat
from fnopt.engine.fence import fenced
from fnopt.params import paths
from fnopt.params.packed import close_packed, is_packed, open_packed
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.params.static import hide, reveal
from fnopt.sparse import causes
from fnopt.sparse.arithmetic import concatenate
from fnopt.sparse.interpreter import Interpreter, indexed_lengths
from fnopt.sparse.notes import Noted, parts_of
from fnopt.sparse.pooling import stored_table
from fnopt.sparse.rewrite import Role, Use, lookups_first
from fnopt.sparse.rows import Rows, terms_of, with_terms
from fnopt.sparse.stacked import stacked

Lagging = Mapping[str, Callable[[], Noted]]
"""Stand-ins for the parameters whose stored values are out of date.

They are made inside the fence: the whole table would be computed if it were an argument, even an unused one.
"""
_forward_traces: weakref.WeakSet[Any] = weakref.WeakSet()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Usage:
    """What the rewrite found out about a loss. `by_path` lacks the leaves that it did not see."""

    by_path: Mapping[str, Use] = dataclasses.field(default_factory=dict)
    has_empty_batch: bool = False
    hides_lookups: bool = False
    """Whether some lookups were out of its reach."""

    def of(self, path: str) -> Use:
        return self.by_path.get(path, Use())


Program = Callable[[Arrays, Mapping[str, Role] | None], tuple[Any, Arrays, Usage]]
"""Maps the trainable arrays by path to some output and the dense gradients by path.

Given their roles it rewrites the loss, and the gradient of a stack of tables then has the leading axes merged.
"""


class Interpreted(NamedTuple):
    """`run` gives the program's output and its gradients with notes."""

    run: Callable[[], tuple[Any, dict[str, Noted]]]
    usage: Usage
    has_tables: bool


def packed_paths(params: PyTree) -> set[str]:
    """The paths of the buffers of every `Packed` in a tree."""
    nodes = paths.flatten(params, lambda node: is_packed(node) or paths.is_sparse(node))[0]
    return {paths.join(path, name) for path, node in nodes.items() if is_packed(node) for name in node.buffers}


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A loss, with the options of `fnopt.grad`. Its methods are for use under a trace.

    With `any_form`, every table that can get `Rows` does. That is for gradients that only an optimizer sees.
    Otherwise a gradient that has always been an array stays one, unless `sparse` names it.

    With a `scale`, the backward pass runs on that multiple of the loss, and the gradients are divided by it.
    """

    loss: Callable[..., Any]
    has_aux: bool = False
    sparse: Pattern | None = None
    dense: Pattern | None = None
    any_form: bool = False
    scale: jax.Array | None = None
    warned: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"Expected a loss function `loss(params, ...)`, but got {type(self.loss).__name__}.")

    def program(self, params: PyTree, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Program:
        """`jax.value_and_grad` of the loss, for whichever leaves of `params` it is given."""
        leaves, structure = paths.flatten(params)

        def run(arrays: Arrays, roles: Mapping[str, Role] | None) -> tuple[Any, Arrays, Usage]:
            # Packed buffers are split outside the gradient: slicing inside it is slower than not packing.
            inner, inner_structure = paths.flatten(open_packed(paths.unflatten(structure, leaves | arrays)))
            wanted = {p: x for p, x in inner.items() if p in arrays or (p not in leaves and paths.is_trainable(x))}

            def loss(opened: Arrays) -> Any:
                return self._checked(self.loss(paths.unflatten(inner_structure, inner | opened), *args, **kwargs))

            function, inputs, usage = (loss, wanted, None) if roles is None else _rewritten(loss, wanted, roles)
            output, grads = self._differentiate(function, inputs)
            joined = paths.flatten(close_packed(paths.unflatten(inner_structure, dict.fromkeys(inner) | grads)))[0]
            return output, {path: joined[path] for path in arrays}, usage or Usage(hides_lookups=True)

        return run

    def _differentiate(self, function: Callable[[Arrays], Any], inputs: Arrays) -> tuple[Any, Arrays]:
        if (scale := self.scale) is None:
            return jax.value_and_grad(function, has_aux=self.has_aux)(inputs)

        def scaled(inputs: Arrays) -> tuple[jax.Array, Any]:
            output = function(inputs)
            loss = jnp.asarray(output[0] if self.has_aux else output)
            return loss.astype(paths.wide_dtype(loss.dtype)) * scale if paths.is_trainable(loss) else loss, output

        return jax.grad(scaled, has_aux=True)(inputs)[::-1]

    def _checked(self, result: Any) -> Any:
        value, *aux = unpacked(result, self.has_aux)
        return (value, hide(aux[0])) if aux else value

    def _named(self, params: PyTree) -> tuple[Collection[str], Collection[str]]:
        """The paths that `sparse` matches, and those that `dense` does."""
        leaves = paths.flatten(params)[0]
        required, forced = paths.match(self.sparse, leaves), set(paths.match(self.dense, leaves))
        if both := [path for path in required if path in forced]:
            raise ValueError(f"Both sparse= and dense= match {paths.listing(both)}. Narrow one of the patterns.")
        return set(required), forced

    def interpret(
        self, program: Program, params: PyTree, lagging: Lagging, frozen: Collection[str] = ()
    ) -> Interpreted:
        """Trace the program, ready to be run with notes."""
        trainable = {path: leaf for path, leaf in paths.arrays(params).items() if paths.is_trainable(leaf)}
        if not trainable:
            raise ValueError(
                "The first argument holds no floating-point array, so there is nothing to differentiate. "
                "Python numbers are static: make them arrays with jnp.asarray."
            )
        arrays = {path: jnp.asarray(trainable[path]) for path in sorted(trainable) if path not in frozen}
        required, forced = self._named(params)
        roles = {p: Role(p not in forced, self.any_form or p in required, p not in lagging) for p in arrays}
        jaxpr, types = _trace(program, arrays, roles)
        usage: Usage = types[2]
        if usage.hides_lookups:  # Differentiation has inlined them. This spares the forward pass whole tables.
            found = lookups_first(jaxpr, list(arrays.values()), [Role(may_stack=False)] * len(arrays), False)
            seen = {path: Use(rows=use.rows) for path, use in zip(arrays, found.uses)}
            jaxpr, usage = found.program, dataclasses.replace(usage, by_path=seen | dict(usage.by_path))
        counts = {math.prod(x.shape[: usage.of(path).row_axes]) for path, x in arrays.items() if x.ndim}
        lengths = indexed_lengths(jaxpr) & counts

        def note(path: str, array: jax.Array) -> Noted:
            if path in lagging:
                return lagging[path]()
            is_table = array.ndim and math.prod(array.shape[: usage.of(path).row_axes]) in lengths
            return stored_table(array) if is_table else Noted(array)

        def run() -> tuple[Any, dict[str, Noted]]:
            results = Interpreter(lengths).run(jaxpr, [note(path, array) for path, array in arrays.items()])
            output, grads, _ = jax.tree.structure(types).unflatten(results)
            return jax.tree.map(lambda x: x.value, output, is_leaf=lambda x: isinstance(x, Noted)), grads

        return Interpreted(run, usage, bool(lengths))

    def evaluate(
        self,
        program: Program,
        params: PyTree,
        lagging: Lagging,
        frozen: Collection[str] = (),
        then: Callable[[PyTree], Any] = lambda grads: grads,
    ) -> tuple[Any, PyTree]:
        """The program's output, and `then` of the gradients, which are arranged as `params` with None for none.

        `then` runs before the results are fenced, so the compiler can fuse it with the backward pass.
        """
        leaves, structure = paths.flatten(params)
        run, usage, has_tables = self.interpret(program, params, lagging, frozen)
        required, forced = self._named(params)
        sparse: list[str] = []

        def gradient(path: str, item: Noted) -> Any:
            shape, use = jnp.shape(leaves[path]), usage.of(path)
            if path in forced:
                return item.value
            if use.is_unused and shape and (path in required or (self.any_form and usage.has_empty_batch)):
                grad = Rows(jnp.zeros(0, jnp.int32), jnp.zeros((0, *shape[1:]), item.value.dtype), shape[0])
            else:
                grad = as_gradient(item, use, shape)
            if isinstance(grad, Rows):
                sparse.append(path)
            elif path in required:
                raise ValueError(causes.refusal(self.sparse, path, item, use, path in packed_paths(params)))
            elif path not in self.warned and causes.is_large_table(use.rows, shape):
                self.warned.add(path)
                causes.warn_of_dense(path, shape, item, use, can_name=not self.any_form)
            return grad

        def finish() -> tuple[Any, Any]:
            output, noted = run()
            grads = {path: gradient(path, item) for path, item in noted.items()}
            if self.scale is not None:
                grads = {path: _unscaled(grad, self.scale) for path, grad in grads.items()}
            return output, then(paths.unflatten(structure, dict.fromkeys(leaves) | grads))

        output, result = fenced(finish, needed=lambda: bool(sparse)) if has_tables else finish()
        return reveal(output), result


def unpacked(result: Any, has_aux: bool) -> tuple[Any, ...]:
    """What a loss returned, as `(loss, aux)` or `(loss,)`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux=True the loss must return a pair `(loss, aux)`.")
    if not has_aux and isinstance(result, tuple | list):
        raise TypeError(f"The loss returned {len(result)} values. For `(loss, aux)`, pass has_aux=True.")
    return tuple(result) if has_aux else (result,)


def _unscaled(grad: jax.Array | Rows, scale: jax.Array) -> jax.Array | Rows:
    """In at least float32, since the true gradient may be too small for the type that it was computed in."""

    def divided(values: jax.Array) -> jax.Array:
        dtype = paths.wide_dtype(values.dtype)
        return values.astype(dtype) * (1 / scale.astype(dtype))

    if not isinstance(grad, Rows):
        return divided(grad)
    terms = (
        term._replace(values=divided(term.values))
        if term.weights is None
        else term._replace(weights=divided(term.weights))
        for term in terms_of(grad)
    )
    return with_terms(grad.with_values(divided(grad.values)), terms)


def _trace(program: Program, arrays: Arrays, roles: Mapping[str, Role]) -> tuple[Any, Any]:
    """The program's jaxpr and the types of its results.

    A custom derivative may use a value that the loss computed, which is gone once the loss has been traced for the
    rewrite. Such a loss is differentiated as it is written.
    """
    with contextlib.suppress(jax.errors.UnexpectedTracerError):
        jaxpr, types = jax.make_jaxpr(lambda arrays: program(arrays, roles), return_shape=True)(arrays)
        if not any(compat.trace_of(constant) in _forward_traces for constant in compat.opened(jaxpr)[1]):
            return jaxpr, types
    return jax.make_jaxpr(lambda arrays: program(arrays, None), return_shape=True)(arrays)


def _rewritten(
    loss: Callable[[Arrays], Any], arrays: Arrays, roles: Mapping[str, Role]
) -> tuple[Callable[[Arrays], Any], Arrays, Usage]:
    """The loss with its lookups first, the arrays to call it with, and how it uses them."""
    order = list(arrays)

    def forward(*inputs: jax.Array) -> Any:
        _forward_traces.update(map(compat.trace_of, inputs[:1]))
        return loss(dict(zip(order, inputs)))

    traced, types = jax.make_jaxpr(forward, return_shape=True)(*arrays.values())
    found = lookups_first(traced, list(arrays.values()), [roles.get(path, Role(may_be_rows=False)) for path in order])

    def rewritten(inputs: Arrays) -> Any:
        return jax.tree.structure(types).unflatten(compat.call(found.program, *(inputs[path] for path in order)))

    usage = Usage(dict(zip(order, found.uses)), found.has_empty_batch, found.has_custom_lookup)
    return rewritten, dict(zip(order, found.inputs)), usage


def as_gradient(item: Noted, use: Use, shape: tuple[int, ...]) -> Any:
    """`Rows` if the value comes from lookups alone, else the dense array. Either is for a parameter of this shape."""
    parts = None if use.stays_dense else parts_of(item)
    if parts:
        return stacked(concatenate(*parts), shape)
    return item.value if use.row_axes == 1 else item.value.reshape(shape)
