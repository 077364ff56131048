"""Which kernels a compilation gets, from its platform, `FNOPT_BACKEND`, and a check at their first use."""

import concurrent.futures
import functools
import importlib
import os
from collections.abc import Sequence
from types import ModuleType

import jax

from fnopt.engine.program import UnsupportedError
from fnopt.params.warning import warn


def setting() -> str:
    found = os.environ.get("FNOPT_BACKEND") or "native"
    if found not in ("native", "cuda", "xla"):
        raise ValueError(f"FNOPT_BACKEND must be 'native', 'cuda' or 'xla', but is {found!r}.")
    return found


def kernels_for(platforms: Sequence[str], devices: int | None, is_exported: bool) -> ModuleType:
    """The backend for these platforms. Raises `UnsupportedError` with the reason if that is XLA."""
    platform, is_partitioned = " or ".join(platforms), devices != 1
    obstacles = {
        "FNOPT_BACKEND=xla is set": setting() == "xla",
        f"it runs on {platform}": platform not in ("cpu", "cuda"),
        "it runs on a GPU, and FNOPT_BACKEND=cuda is not set": platform == "cuda" and setting() != "cuda",
        "it is exported": is_exported,
        # XLA would all-gather a sharded table to call a kernel on it.
        "the step runs on several devices, and its sharding is not known while tracing": is_partitioned,
    }
    found = next((reason for reason, applies in obstacles.items() if applies), None) or _checked(platform)
    if isinstance(found, str):
        raise UnsupportedError(found)
    return found


def host_kernels() -> ModuleType:
    """The backend that addresses the default device's host memory. Raises `UnsupportedError` if there is none."""
    if setting() == "xla":
        raise UnsupportedError("FNOPT_BACKEND=xla is set")
    platform = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if isinstance(found := _checked(platform) if platform else f"it runs on {jax.default_backend()}", str):
        raise UnsupportedError(found)
    if found.NAME == "cuda":
        found.check_bus()
    return found


@functools.cache
def _checked(platform: str) -> ModuleType | str:
    """A platform's backend, or why there is none. It is imported at the first compilation, not with fnopt."""
    try:
        backend = importlib.import_module(f"fnopt.engine.backends.{platform}")
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # It must run outside the caller's JAX contexts.
            thread.submit(backend.self_check).result()
    except Exception as error:
        reason = f"its {platform.upper()} kernels cannot start ({type(error).__name__}: {error})"
        warn(
            f"fnopt uses XLA for its steps, which is several times slower, because {reason}. Check that llvmlite is "
            "installed, or set FNOPT_BACKEND=xla to accept this without a warning."
        )
        return reason
    return backend
