"""Settings for the tests and the doctests."""

import jax
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
