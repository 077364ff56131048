"""Arrays as Python numbers, for a log."""

from typing import Any

import jax
import jax.core
import numpy as np

from fnopt.params.paths import Arrays


class _Number:
    """It keeps the `item` of the array that it was made from, and is pickled as a plain number."""

    __slots__ = ()

    def item(self: Any) -> int | float:
        return self + 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(self.item()), (self.item(),)


class Int(_Number, int):
    pass


class Float(_Number, float):
    pass


def as_plain(metrics: Arrays) -> dict[str, Any]:
    """The scalars as numbers and other arrays as lists, after one wait for the device. Under a trace, as they are."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(metrics)):
        return metrics

    def plain(leaf: Any) -> Any:
        value = leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
        return {int: Int, float: Float}.get(type(value), lambda value: value)(value)

    return {key: jax.tree.map(plain, value) for key, value in zip(metrics, jax.device_get(list(metrics.values())))}
