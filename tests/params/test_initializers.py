import json
from pathlib import Path

import jax
import numpy as np
import pytest

import fnopt

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "params" / "init.json").read_text())["measurements"]


def test_uniform_has_the_statistics_of_dynets():
    [theirs] = [entry for entry in RECORDED if entry["init"] == "uniform"]
    values = np.asarray(fnopt.uniform(theirs["bound"])(jax.random.key(0), (theirs["samples"],), np.float32))
    for name in ("min", "max", "mean", "std"):
        assert getattr(values, name)() == pytest.approx(theirs[name], abs=3e-3)


@pytest.mark.parametrize("bound", [0, -1, float("nan"), float("inf")])
def test_uniform_needs_a_positive_bound(bound):
    with pytest.raises(ValueError, match="finite bound above 0"):
        fnopt.uniform(bound)
