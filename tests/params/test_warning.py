import inspect

import jax
import pytest

from fnopt.params.warning import warn


def test_a_warning_from_inside_a_trace_points_at_the_caller():
    library = {"__name__": "fnopt.somewhere", "jax": jax, "warn": warn}
    exec("step = jax.jit(lambda x: warn('careful') or x)", library)
    with pytest.warns(UserWarning, match="careful") as caught:
        _, line = library["step"](1.0), inspect.currentframe().f_lineno
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)
