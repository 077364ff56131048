"""Vectors and word lists as people and their tools write them."""

import csv
import io
import zipfile

import numpy as np
import pandas as pd
import pytest

import fnopt
from fnopt.formats import word_lists
from tests.io.helpers import assert_refused, written

WORDS = ["the", ",", '"', "new york", "a;b", "1999", "naïve"]


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (3, {"index_label": False}),
        (9, {"index_label": "word"}),
        (3, {"header": ["x", "y", "z"]}),
        (3, {"header": ["dim 1", "dim 2", "dim 3"], "index_label": "word"}),
    ],
)
def test_what_pandas_writes_loads(tmp_path, separator, quoting, width, options):
    table = np.random.default_rng(0).normal(size=(len(WORDS), width)).astype(np.float32)
    pd.DataFrame(table, WORDS).to_csv(tmp_path / "file", sep=separator, quoting=quoting, **options)
    words, found = fnopt.io.load_vectors(tmp_path / "file")
    assert (words, found.tolist()) == (WORDS, table.tolist())


@pytest.mark.parametrize(
    "data",
    [b"a,0.5,1\nb,2,3\n", b"a, 0.5, 1,\r\n,,\r\nb, 2, 3,\r\n", b'"a" 0.5 1\n"b" 2 3', b'2 2\n"a" 0.5 1\n"b" 2 3'],
)
def test_other_layouts_load(tmp_path, data):
    words, table = fnopt.io.load_vectors(written(tmp_path, data))
    assert (words, table.tolist()) == (["a", "b"], [[0.5, 1], [2, 3]])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"word\t0\t1\na\t0.5\t1\n", "line 1.*may be column names"),
        (b"a 1 2 3\nb 1 2\nc 1 2\n", "line 1 should have a word and 2"),
        (b"Vectors\na 1 2 3\nb 1 2 3\n", "line 1 should.*title"),
        (b"a NA NA\nb 1 2\n", "line 1 has 'NA'"),
        (b"a,1,2\nb,1,2\nc,1\n", "line 3 should"),
        (b"a;0,5;1,5\nb;2,5;1\n", "line 1 has '0,5'.*decimal point"),
        (b"0\ta\t0.5\t1\n1\tb\t2\t3\n", "numbers the rows"),
        (b"word,x,y\na,0.33,1\nb,0.33,2\nTotal,0.67,3\n", "last row, 'Total', is the sum"),
        (b"a 1 2\ncaf\xe9 3 4\n", "line 2 is not UTF-8"),
    ],
)
def test_the_message_names_the_cause_and_the_line(tmp_path, data, cause):
    assert_refused(written(tmp_path, data), cause)


def test_total_is_a_word_unless_its_row_sums_the_others(tmp_path):
    assert fnopt.io.load_vectors(written(tmp_path, b"a,0.5,1\nb,2,3\nTotal,1,4\n"))[0] == ["a", "b", "Total"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_is_refused_by_name(tmp_path, encoding):
    path = written(tmp_path, "\ufeffa 0.5 1\r\n".encode(encoding))
    for format in (None, "glove", "dynet"):
        assert_refused(path, "UTF-16 or UTF-32. Save it as UTF-8", format=format)
    with pytest.raises(fnopt.io.FormatError, match="UTF-16"):
        word_lists.read(path.read_bytes(), 1)


@pytest.mark.parametrize("data", [b"sun\nroute 66\n,\n\n", b'"sun"\r\n\r\n"route 66"\r\n","'])
def test_word_lists_load(data):
    assert word_lists.read(data, 3) == ["sun", "route 66", ","]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"sun 9\nmoon 4\nsky 1\n", "line 1, 'sun 9', has a count"),
        (b"word,count\nsun,9\nmoon,4\nsky,1\n", "line 1, 'word,count', has a count"),
        (b"0\tsun\n1\tmoon\n2\tsky\n", "an id"),
        (b"sun,noun\nshine,verb\nsky,noun\n", "another column"),
        (b"sun\n\nsky\n", "Line 2 is blank"),
        (b"word\nsun\nmoon\nsky\n", "line 1, 'word', is a title or a header"),
    ],
)
def test_word_lists_that_need_a_guess_are_refused(data, cause):
    with pytest.raises(fnopt.io.FormatError, match=cause):
        word_lists.read(data, 3)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_numpys_header_loads(tmp_path, version):
    np.lib.format.write_array(member := io.BytesIO(), np.float32([1, 2]), version)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", member.getvalue())
    assert fnopt.load(tmp_path / "a.npz")["w"].tolist() == [1, 2]
