"""Differentiating a loss, and turning the gradients of tables into `Rows`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.engine.fence import fenced
from fnopt.params import paths
from fnopt.params.packed import close_packed, is_packed, open_packed
from fnopt.params.paths import Arrays, Pattern, PyTree
from fnopt.params.static import hide, reveal
from fnopt.sparse.arithmetic import concatenate
from fnopt.sparse.causes import describe
from fnopt.sparse.interpreter import Interpreter, indexed_lengths
from fnopt.sparse.notes import Noted, parts_of
from fnopt.sparse.pooling import stored_table
from fnopt.sparse.rows import Rows

Lagging = Mapping[str, Callable[[], Noted]]
"""Stand-ins for the parameters whose stored values are out of date.

They are made inside the fence: the whole table would be computed if it were an argument, even an unused one.
"""
Program = Callable[[Arrays], tuple[Any, Arrays]]
"""Maps the trainable arrays by path to some output and the dense gradients by path."""


def packed_paths(params: PyTree) -> set[str]:
    """The paths of the buffers of every `Packed` in a tree."""
    nodes = paths.flatten(params, lambda node: is_packed(node) or paths.is_sparse(node))[0]
    return {paths.join(path, name) for path, node in nodes.items() if is_packed(node) for name in node.buffers}


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A loss, with the options of `fnopt.grad`. Its methods are for use under a trace."""

    loss: Callable[..., Any]
    has_aux: bool = False
    sparse: Pattern | None = None
    dense: Pattern | None = None

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"Expected a loss function `loss(params, ...)`, but got {type(self.loss).__name__}.")

    def program(self, params: PyTree, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Program:
        """`jax.value_and_grad` of the loss, for whichever leaves of `params` it is given."""
        leaves, structure = paths.flatten(params)

        def loss(opened: PyTree, rest: Arrays) -> Any:
            tree = paths.unflatten(rest["structure"], rest["leaves"] | opened)
            result = self.loss(tree, *args, **kwargs)
            if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux=True the loss must return a pair `(loss, aux)`.")
            if not self.has_aux and isinstance(result, tuple | list):
                raise TypeError(f"The loss returned {len(result)} values. For `(loss, aux)`, pass has_aux=True.")
            return (result[0], hide(result[1])) if self.has_aux else result

        def run(arrays: Arrays) -> tuple[Any, Arrays]:
            # Packed buffers are split outside the gradient: slicing inside it is slower than not packing.
            inner, inner_structure = paths.flatten(open_packed(paths.unflatten(structure, leaves | arrays)))
            wanted = {p: x for p, x in inner.items() if p in arrays or (p not in leaves and paths.is_trainable(x))}
            rest = {"structure": inner_structure, "leaves": inner}
            output, grads = jax.value_and_grad(loss, has_aux=self.has_aux)(wanted, rest)
            joined = paths.flatten(close_packed(paths.unflatten(inner_structure, dict.fromkeys(inner) | grads)))[0]
            return output, {path: joined[path] for path in arrays}

        return run

    def interpret(
        self, program: Program, params: PyTree, lagging: Lagging, frozen: Collection[str] = ()
    ) -> tuple[Callable[[], tuple[Any, dict[str, Noted]]], bool]:
        """A function that runs the program with notes, and whether any parameter may be a table."""
        trainable = {path: leaf for path, leaf in paths.arrays(params).items() if paths.is_trainable(leaf)}
        if not trainable:
            raise ValueError(
                "The first argument holds no floating-point array, so there is nothing to differentiate. "
                "Python numbers are static: make them arrays with jnp.asarray."
            )
        arrays = {path: jnp.asarray(trainable[path]) for path in sorted(trainable) if path not in frozen}
        jaxpr, types = jax.make_jaxpr(program, return_shape=True)(arrays)
        lengths = indexed_lengths(jaxpr) & {len(array) for array in arrays.values() if array.ndim}

        def note(path: str, array: jax.Array) -> Noted:
            if path in lagging:
                return lagging[path]()
            return stored_table(array) if array.ndim and len(array) in lengths else Noted(array)

        def run() -> tuple[Any, dict[str, Noted]]:
            results = Interpreter(lengths).run(jaxpr, [note(path, array) for path, array in arrays.items()])
            output, grads = jax.tree.structure(types).unflatten(results)
            return jax.tree.map(lambda x: x.value, output, is_leaf=lambda x: isinstance(x, Noted)), grads

        return run, bool(lengths)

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
        run, has_tables = self.interpret(program, params, lagging, frozen)
        forced, required = paths.match(self.dense, leaves), paths.match(self.sparse, leaves)
        if both := [path for path in required if path in forced]:
            raise ValueError(f"Both sparse= and dense= match {paths.listing(both)}. Narrow one of the patterns.")

        sparse: list[str] = []

        def finish() -> tuple[Any, Any]:
            output, noted = run()
            grads = {path: item.value if path in forced else as_gradient(item) for path, item in noted.items()}
            sparse.extend(path for path, grad in grads.items() if isinstance(grad, Rows))
            for path in required:
                if path in grads and path not in sparse:
                    cause = describe(noted[path], packed=path in packed_paths(params))
                    raise ValueError(
                        f"sparse={self.sparse!r} matches {path!r}, but its gradient is dense: {cause}. Only "
                        "lookups along axis 0 give rows. Apply that operation to the rows looked up, or "
                        "leave the path out of sparse=."
                    )
            return output, then(paths.unflatten(structure, dict.fromkeys(leaves) | grads))

        output, result = fenced(finish, needed=lambda: bool(sparse)) if has_tables else finish()
        return reveal(output), result


def as_gradient(item: Noted) -> Any:
    """`Rows` if the value comes from lookups alone, else the dense array."""
    parts = parts_of(item)
    return concatenate(*parts) if parts else item.value
