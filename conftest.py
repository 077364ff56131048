"""Settings for the tests and the doctests."""

import os

import jax
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)
# Compiling is most of the tests' time. This skips LLVM's passes only: fusion and memory use stay as they are.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
