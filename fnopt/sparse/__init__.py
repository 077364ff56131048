"""Sparse gradients: `Rows`, and how they are derived from an ordinary JAX loss.

Start with `rows`, the gradient of a table as ids and values, and then `derive`, which gets one from a loss in two
passes. `rewrite` moves each lookup up to its table. `interpreter` then runs the gradient's jaxpr, and tracks which
values are sums of a few rows, with the `notes` that `primitives` and `pooling` attach.

The public functions are in `grad`, `explain`, `lookups`, `arithmetic`, `softmax` and `samplers`. `reuse`, `numbers` and
`indices` serve gradients that are called without `jit`, and `causes` words the warnings about dense ones.
"""
