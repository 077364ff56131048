"""Recordings and comparisons that the file tests share."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import fnopt

DATA = Path(__file__).parents[1] / "data"
DYNET, MARIAN, CSLM = DATA / "dynet" / "files", DATA / "marian", DATA / "cslm"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object
    activation: str = dataclasses.field(default="relu", metadata={"static": True})


def recorded(path):
    return json.loads(path.with_suffix(".expected.json").read_text())


def bits(array):
    """A value that is equal only for arrays of one dtype, shape and bit pattern."""
    dtype = str(array.dtype)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return dtype, array.shape, np.asarray(array).tobytes()


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert list(map(bits, jax.tree.leaves(actual))) == list(map(bits, jax.tree.leaves(expected)))


def written(folder, data, name="file"):
    path = folder / name
    path.unlink(missing_ok=True)  # An earlier load may still have it mapped.
    path.write_bytes(data)
    return path


def assert_refused(path, cause, **options):
    with pytest.raises(fnopt.io.FormatError, match=cause) as caught:
        fnopt.load(path, **options)
    assert str(path) in str(caught.value)


def assert_not_saved(path, tree, cause, **options):
    before = set(path.parent.iterdir())
    with pytest.raises(fnopt.io.FormatError, match=cause) as caught:
        fnopt.save(path, tree, **options)
    assert str(path) in str(caught.value)
    assert set(path.parent.iterdir()) == before


TEXT_VARIANTS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n \n" + data.replace(b"\n", b"\n\t\n\n"),
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "wide spaces": lambda data: b"  " + data.replace(b" ", b"   "),
    "trimmed": lambda data: data.replace(b" \n", b"\n").rstrip(),
}
