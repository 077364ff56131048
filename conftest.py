"""Settings for the tests and the doctests."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# The tests need 16 devices and measure the host's memory, so they use the CPU. `scripts/gpu` runs those for a GPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 16)
os.environ["KERAS_BACKEND"] = "jax"
# Compiling is most of the tests' time. This skips LLVM's passes only: fusion and memory use stay as they are.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
# Programs that an earlier run or another worker compiled are reused. Delete the folder at will.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fnopt-tests", jax.__version__)
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with Ctrl-C ignored.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def skip_without_flax(report):
    """The newest JAX may have no Flax that works with it. What needs Flax is then skipped, and the rest runs."""
    if report.failed and "No module named 'flax'" in report.longreprtext and not importlib.util.find_spec("flax"):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "Skipped: could not import 'flax'")
        for name, module in list(sys.modules.items()):  # pytest leaves a module that failed to import half made.
            if report.when == "collect" and str(getattr(module, "__file__", "")).endswith(report.fspath):
                del sys.modules[name]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_without_flax((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_without_flax((yield))
