"""Runs in another process: under an interpreter that has PyTorch, or alone, to measure peak memory.

The benchmark sends one call at a time and waits, so these runs take their turns like the others.
"""

import contextlib
import gc
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import peers


class Worker:
    def __init__(self, python):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([python, "-m", "benchmarks.worker"], cwd=Path(__file__).parents[1], **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(BrokenPipeError):
            self.process.__exit__(*error)

    def call(self, *message):
        try:
            pickle.dump(message, self.process.stdin, 4)
            self.process.stdin.flush()
            result = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(f"The worker under {self.process.args[0]} has ended. Its error is above.") from None
        if isinstance(result, peers.Absent):
            raise result
        return result


class Remote:
    """Stands for a run in a worker, which draws the batches and keeps the time itself."""

    def __init__(self, worker, entry, device):
        self.worker, self.entry = worker, entry
        worker.call("start", entry, device)

    def __getattr__(self, method):
        return lambda *args: self.worker.call("method", self.entry, method, *args)


class Server:
    def __init__(self):
        self.runs = {}

    def start(self, entry, device):
        self.runs[entry] = peers.start(entry, device)

    def method(self, entry, name, *args):
        return getattr(self.runs[entry], name)(*args)

    def clear(self):
        self.runs.clear()
        gc.collect()

    def peak_bytes(self):
        """The most memory that a process with JAX has held so far, or None where that cannot be read."""
        import jax

        from benchmarks import jax_peers

        jax_peers.repeated(jax.numpy.ones(2), 4).block_until_ready()  # The bare runtime includes its compiler.
        if stats := jax.devices()[0].memory_stats():
            return stats["peak_bytes_in_use"]
        status = Path("/proc/self/status")  # getrusage would report the parent's peak.
        found = re.search(r"VmHWM:\s+(\d+)", status.read_text()) if status.exists() else None
        return found and 1024 * int(found[1])


def serve():
    replies, server = os.fdopen(os.dup(1), "wb"), Server()
    os.dup2(2, 1)  # What a library prints must not mix with the replies.
    while sys.stdin.buffer.peek(1):
        name, *args = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(server, name)(*args)
        except peers.Absent as absent:
            result = absent
        pickle.dump(result, replies, 4)
        replies.flush()


if __name__ == "__main__":
    serve()
