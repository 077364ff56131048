import bz2
import gzip
import lzma
import warnings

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


@pytest.mark.parametrize("compression", ["", ".gz", ".bz2", ".xz"])
@pytest.mark.parametrize("suffix", [".vec", ".bin"])
def test_gensim_agrees_on_odd_words_in_binary_and_compressed_files(tmp_path, suffix, compression):
    path, binary = tmp_path / f"vectors{suffix}{compression}", suffix == ".bin"
    words = ["the", "\ufeffthe", "a\tb", "a\t", "\x85", *WORDS[5:]]
    fnopt.save(path, TABLE, words=words)
    plain = {"": bytes, ".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}[compression]
    theirs = KeyedVectors.load_word2vec_format(written(tmp_path, plain(path.read_bytes())), binary=binary)
    assert theirs.index_to_key == words
    assert_same(theirs.vectors, TABLE)
    theirs.save_word2vec_format(str(path), binary=binary)
    assert_vectors(path, words, TABLE)
    assert_vectors(path, words, TABLE, format="word2vec")
    assert fnopt.io.describe(path).format == ("word2vec-binary" if binary else "word2vec")


@pytest.mark.parametrize("start", [b"\n\n\n?", b"    ", b"1\n\0?", b"\0\0\0\0"])
@pytest.mark.parametrize("width", [1, 2])
def test_binary_values_may_look_like_separators_or_digits(tmp_path, start, width):
    table = np.frombuffer(start + TABLE.tobytes(), np.float32)[: 3 * width].reshape(3, width)
    data = b"3 %d\n" % width + b"".join(b"w%d %s\n" % (n, row.tobytes()) for n, row in enumerate(table))
    assert_vectors(written(tmp_path, data), ["w0", "w1", "w2"], table)


@pytest.mark.parametrize("header", [b"", b"3 2\n"])
@pytest.mark.parametrize("word", ["\ufeffthe", "a\tb", "a  b", " ", "\t", "", " the", "the\t", "a\rb", "b\0", "a b2"])
def test_each_word_is_kept_as_written(tmp_path, header, word):
    path = written(tmp_path, header + f"the 1 2\n{word} 3 4\nend 5 6\n".encode())
    assert_vectors(path, ["the", word, "end"], [[1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"2 2\nroute 66 1 2\nb 3 4\n", ["route 66", "b"]),
        (b"2 2\n  1 2\nb 3 4\n", [" ", "b"]),
        (b"  1.0 2\nb 3 4\n", [" ", "b"]),
        (b"2 2\n  a    1  2\n  long 3  4\n", ["a", "long"]),
        (b"a 1 2\n b 3 4\n", ["a", "b"]),
        (b"2 2\na 1 2\n b 3 4\n", ["a", " b"]),
        (b"1 2\na 1 2\n<unk> 3 4\n", ["a", "<unk>"]),
        (b"0.5 1 2\nb 3 4\n", ["0.5", "b"]),
    ],
)
def test_published_layouts(tmp_path, data, words):
    assert_vectors(written(tmp_path, data), words, [[1, 2], [3, 4]])


@pytest.mark.parametrize("name", ["out.vec", "out.bin", "out.safetensors"])
def test_words_cut_inside_a_character_keep_their_bytes(tmp_path, name):
    path = written(tmp_path, b"3 1\nsun 1\n\xe6\x97 2\n\xe6\x98 3\n")
    with pytest.warns(UserWarning, match="not valid UTF-8") as caught:
        words, table = fnopt.io.load_vectors(path)
    assert [warning.filename for warning in caught] == [__file__]
    assert [word.encode(errors="surrogateescape") for word in words] == [b"sun", b"\xe6\x97", b"\xe6\x98"]
    fnopt.save(tmp_path / name, table, words=words)
    with warnings.catch_warnings(action="ignore"):
        assert_vectors(tmp_path / name, words, [[1], [2], [3]])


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


@given(st.data(), st.sampled_from(["word2vec", "word2vec-binary", "glove"]))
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
        (b"2 2\na 1 2 3\nb 4 5 6\n", "claims 2 numbers for each word, but every row has more"),
        (b"2 2\na 1 2\n3 4\n", "line 3 should have a word and 2 numbers"),
        (b"1 2\na 0,5 1,25\n", "line 2 has '0,5' where a number belongs"),
        (b"2 2\nlong " + np.float32([1, 2]).tobytes(), "truncated.*2 binary rows, and 1 follow"),
        (b"1 2\na " + np.float32([1, 2]).tobytes()[:-1], "truncated.*binary row 1"),
        (b"1 2\na " + np.float32([1, 2, 3]).tobytes(), "4 bytes follow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, data, cause):
    assert_refused(written(tmp_path, data), cause)


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    path, table = tmp_path / "out.vec", np.ones((2, 2))
    for word in ("new york", "a\nb", "\tb", ""):
        assert_not_saved(path, table, "cannot hold", words=["a", word])
    assert_not_saved(path, table, "byte-order mark", words=["\ufeffa", "b"], format="glove")
    assert_not_saved(path, table, "cannot hold", words=["a b", "c"], format="word2vec-binary")
    assert_not_saved(path, table, "no words")
    assert_not_saved(path, table, "1 words for the 2 rows", words=["a"])
    assert_not_saved(path, table, "but is a set", words={"a", "b"})
    assert_not_saved(path, table, "row of its own", words={"a": 5, "b": 7})
    assert_not_saved(path, {"A": table, "B": table}, "one table", words=["a", "b"])
    assert_not_saved(path, {"a": np.ones(2), "b": np.ones(3)}, "one length")
