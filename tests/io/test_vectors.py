import jax.numpy as jnp
import numpy as np
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fnopt
from tests.io.helpers import (
    CSLM,
    TEXT_VARIANTS,
    assert_not_saved,
    assert_refused,
    assert_same,
    recorded,
    written,
)

WORDS = ["the", "#", "1999", "nan", "naïve", "猫", "a\u00a0b", "\u2028", '"', "à"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)


def assert_vectors(path, words, table, **options):
    found = fnopt.io.load_vectors(path, **options)
    assert found[0] == words
    assert_same(found[1], np.float32(table))


@pytest.mark.parametrize("format", ["word2vec", "glove"])
def test_gensim_agrees_both_ways(tmp_path, format):
    path = tmp_path / "vectors"
    fnopt.save(path, TABLE, format, words=WORDS)
    if format == "word2vec":
        theirs = KeyedVectors.load_word2vec_format(path)
    else:  # Without a header, gensim leaves the file open.
        theirs = KeyedVectors.load_word2vec_format(written(tmp_path, b"10 3\n" + path.read_bytes()))
    assert theirs.index_to_key == WORDS
    assert_same(theirs.vectors, TABLE)
    theirs.save_word2vec_format(str(path), write_header=format == "word2vec")
    assert_vectors(path, WORDS, TABLE)
    assert fnopt.io.describe(path).format == format
    assert_same(dict(fnopt.load(path)), {"embedding": TABLE})


def test_reads_the_dump_of_cslm():
    words, table = fnopt.io.load_vectors(CSLM / "language_model.embeddings.txt")
    expected = recorded(CSLM / "language_model.mach")["record"]["children"][0]["children"][0]["table"]
    assert words == ["the", "cat", "sat", "on", "a", "mat"]
    np.testing.assert_allclose(table, expected, atol=1e-6)


def test_the_ways_to_give_words(tmp_path):
    path = tmp_path / "out.vec"
    for tree, options in [
        (dict(zip(WORDS, TABLE)), {}),
        (dict(zip(WORDS, TABLE.tolist())), {}),
        (jnp.asarray(TABLE), {"words": iter(WORDS)}),
        ({"E": TABLE, "W": np.eye(2)}, {"tables": "E", "words": {w: WORDS.index(w) for w in sorted(WORDS)}}),
    ]:
        fnopt.save(path, tree, **options)
        assert_vectors(path, WORDS, TABLE)


@given(st.data(), st.sampled_from(["word2vec", "glove"]))
def test_any_words_and_values_come_back_or_are_refused(tmp_path_factory, data, format):
    words = data.draw(st.lists(st.text(max_size=4) | st.sampled_from(["2", "0.5", "#Parameter#"]), min_size=1))
    table = data.draw(arrays(np.float32, (len(words), data.draw(st.integers(1, 3))), elements=st.floats(width=32)))
    path = tmp_path_factory.mktemp("vectors") / "file"
    try:
        fnopt.save(path, table, format, words=words)
    except fnopt.io.FormatError:
        assert any(not word or word[0] == "\ufeff" or set(word) & set(" \t\r\n\v\f\0") for word in words)
    else:
        found, values = fnopt.io.load_vectors(path, format=format)
        assert found == words
        np.testing.assert_array_equal(values, table)


@pytest.mark.parametrize("format", ["word2vec", "glove"])
@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_read_the_same(tmp_path, format, variant):
    fnopt.save(tmp_path / "plain", TABLE, format, words=WORDS)
    assert_vectors(written(tmp_path, TEXT_VARIANTS[variant]((tmp_path / "plain").read_bytes())), WORDS, TABLE)


def test_words_with_spaces_and_repeated_words_keep_their_rows(tmp_path):
    path = written(tmp_path, b"at home 1 2\n. . . 3 4\na 5 6\na 7 8\n")
    assert_vectors(path, ["at home", ". . .", "a", "a"], [[1, 2], [3, 4], [5, 6], [7, 8]])


def test_the_format_settles_a_first_line_that_could_be_either(tmp_path):
    assert_vectors(written(tmp_path, b"1 1\na 5\n"), ["a"], [[5]])
    assert_vectors(written(tmp_path, b"1 1\na 5\n"), ["1", "a"], [[1], [5]], format="glove")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"3 1\na 1\nb 2\n", "claims 3 rows, and 2 follow"),
        (b"1 1\na 1\nb 2\n", "claims 1 rows, and 2 follow"),
        (b"999999999999 300\na 1\n", "claims 999,999,999,999 rows"),
        (b"a 1 2\nb 3\n", "line 2 should have a word and 2 numbers"),
        (b"a 1 2\n\nb 3 4 5\n", "line 3 should have a word and 2 numbers"),
        (b"a 1 2\nb 0,5 4\n", "line 2 has '0,5' where a number belongs"),
        (b"a 0,5 2\nb 0,5 4\n", "line 1 has '0,5' where a number belongs"),
        (b"caf\xe9 1 2\n", "word in line 1 is not UTF-8"),
        (b"0.5 1.5 2.5\n-0.5 1.5 2.5\n", "none of the formats"),
        (b"1 2\na " + np.float32([1, 2]).tobytes(), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, data, cause):
    assert_refused(written(tmp_path, data), cause)


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    path, table = tmp_path / "out.vec", np.ones((2, 2))
    for word in ("new york", "a\nb", "a\tb", ""):
        assert_not_saved(path, table, "cannot hold", words=["a", word])
    assert_not_saved(path, table, "no words")
    assert_not_saved(path, table, "1 words for the 2 rows", words=["a"])
    assert_not_saved(path, table, "but is a set", words={"a", "b"})
    assert_not_saved(path, table, "row of its own", words={"a": 5, "b": 7})
    assert_not_saved(path, {"A": table, "B": table}, "one table", words=["a", "b"])
    assert_not_saved(path, {"a": np.ones(2), "b": np.ones(3)}, "one length")
