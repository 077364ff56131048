"""Functional optimizers for JAX whose steps cost only the table rows that a batch touched."""

from fnopt.params.tree import Params

__all__ = [
    "Params",
]
