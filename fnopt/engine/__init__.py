"""How a sparse step runs: gather the rows, apply a function to them, and scatter them back in place.

Start with `program`, which defines that function and the gradient that it takes, and then `xla`, the backend in plain
JAX. `backend` is the entry point, and chooses between `xla` and the CPU kernels in `native`. `exchange` and `mesh`
handle tables on several devices.
"""
