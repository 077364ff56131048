"""The fused C loop, compiled for this machine when it is first needed."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.peers import EPS, RATE, Absent, Run, cores


class Model(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("w", "m", "v", "places", "distinct", "sums")),
        *((name, ctypes.c_int32) for name in ("ids", "bucket_bits", "threads")),
        *((name, ctypes.c_float) for name in ("rate", "eps")),
    )


@functools.cache
def compiled(compiler, rule, width):
    """The step function, and how many threads it can use."""
    command = [*shlex.split(compiler), "-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC"]
    command += [f"-DRULE={rule.upper()}", f"-DWIDTH={width}", Path(__file__).with_name("fused.c"), "-lm"]
    with tempfile.TemporaryDirectory() as folder:
        for flags, threads in (["-fopenmp"], cores()), ([], 1):
            try:
                done = subprocess.run([*command, *flags, "-o", f"{folder}/fused.so"], capture_output=True, text=True)
            except OSError:
                raise Absent(f"there is no C compiler named {compiler}") from None
            if done.returncode == 0:
                step = ctypes.CDLL(f"{folder}/fused.so").step
                step.argtypes, step.restype = (ctypes.POINTER(Model), ctypes.c_void_p, ctypes.c_int), ctypes.c_float
                return step, threads
    raise Absent(f"{compiler} failed: {done.stderr.strip()}")


def aligned(shape, dtype=np.float32):
    """Zeros that start on a cache line, and whose pages are all in place before the timing."""
    size = np.prod(shape)
    buffer = np.full(size + 16, 0, dtype)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size].reshape(shape)


class Fused(Run):
    def __init__(self, problem, rule, device):
        if device != "cpu":
            raise Absent(f"JAX runs on the {device.upper()}, and the C loop cannot")
        self.problem, self.count, self.compiler = problem, 0, os.environ.get("CC", "cc")
        self.function, self.threads = compiled(self.compiler, rule, problem.width)
        shape, bits = problem.shapes()["table"], (2 * problem.ids - 1).bit_length()
        self.arrays = (
            aligned(shape),
            aligned(shape if rule == "adam" else 1),
            aligned({"sgd": 1, "rowwise_adagrad": problem.rows}.get(rule, shape)),
            aligned((self.threads, 1 << bits), np.int32),
            aligned((self.threads, problem.ids), np.int32),
            aligned((self.threads, problem.ids, problem.width)),
        )
        self.arrays[0][:] = problem.initial("table")
        rate = problem.sgd_rate if rule == "sgd" else RATE
        self.model = Model(*(array.ctypes.data for array in self.arrays), problem.ids, bits, self.threads, rate, EPS)

    def step(self, ids):
        self.count += 1
        self.function(self.model, ids.ctypes.data, self.count)

    def rows(self, probe):
        return {"table": self.arrays[0][probe["table"]]}

    def facts(self):
        return {"version": f"{self.compiler} -O3 -march=native", "threads": self.threads}
