"""The CUDA backend: row programs as PTX, generated with llvmlite and launched by XLA. It needs only NVIDIA's driver.

Start with the two operations, `read` and `update`. In both, a few neighbouring threads run the program on a `row`. For
an update, `sort` brings equal ids together and `sums` adds up their gradients in a fixed order. No kernel has an atomic
operation, so results repeat bit for bit. `kernel` writes and launches one kernel, and `bus` has those for host memory.
"""

from fnopt.engine.backends.cuda.bus import fetch, store
from fnopt.engine.backends.cuda.check import check_bus, self_check
from fnopt.engine.backends.cuda.read import read
from fnopt.engine.backends.cuda.update import update

__all__ = ["NAME", "check_bus", "fetch", "read", "self_check", "store", "update"]

NAME = "cuda"
