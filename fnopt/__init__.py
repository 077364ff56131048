"""Functional optimizers for JAX whose steps cost only the table rows that a batch touched."""

from fnopt import ops
from fnopt.io import load, save
from fnopt.params.collection import Collection
from fnopt.params.initializers import glorot
from fnopt.params.packed import Packed, pack
from fnopt.params.placement import shard
from fnopt.params.summary import global_norm, size, summary
from fnopt.params.tree import Params

__all__ = [
    "Collection",
    "Packed",
    "Params",
    "global_norm",
    "glorot",
    "load",
    "ops",
    "pack",
    "save",
    "shard",
    "size",
    "summary",
]
