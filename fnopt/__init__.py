"""Functional optimizers for JAX whose steps cost only the table rows that a batch touched."""

from fnopt.params.packed import Packed, pack
from fnopt.params.summary import global_norm, size, summary
from fnopt.params.tree import Params

__all__ = [
    "Packed",
    "Params",
    "global_norm",
    "pack",
    "size",
    "summary",
]
