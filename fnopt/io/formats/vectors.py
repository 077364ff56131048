"""Word vectors as text: a word and its numbers on each line. word2vec has a header line, GloVe none."""

import itertools
import re
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from fnopt.io.contents import Advance, Contents, FormatError, decoded, encoded, float32_blocks
from fnopt.io.files import Data
from fnopt.io.formats import text

PATH = "embedding"

_HEADER = re.compile(rb"(\d{1,18})[ \t]+(\d{1,18})")
_FRACTION = re.compile(rb"[-+]?\d*\.\d+(e[-+]?\d+)?\s")
_DIGIT = re.compile(rb"\d")


def recognizes_word2vec(head: bytes) -> bool:
    return bool(_HEADER.fullmatch(head))


def recognizes_glove(head: bytes) -> bool:
    """A word and numbers. A plain matrix is not taken for it, since its first column would be lost."""
    return b"\0" not in head and not _FRACTION.match(head) and any(map(text.is_number, head.split()[1:]))


def read_word2vec(data: Data, advance: Advance) -> Contents:
    lines = text.lines(data)
    first = next(lines, None)
    if first is None or not (header := _HEADER.fullmatch(first.text)):
        raise FormatError("it does not start with word2vec's two numbers: the rows and the columns")
    rows, width = map(int, header.groups())
    if not rows or not width or 2 * rows * width > len(data):
        raise FormatError(
            f"it is truncated or corrupt: {first.where} claims {rows:,} rows of {width:,} numbers, "
            f"and the file has {len(data):,} bytes"
        )
    if b"\0" in data[:4096]:
        raise FormatError("it is in word2vec's binary format. Write it as text, with `-binary 0` or gensim")
    contents = _read_rows(lines, width, advance)
    if (found := len(contents.arrays[PATH])) != rows:
        raise FormatError(f"it is truncated or corrupt: {first.where} claims {rows:,} rows, and {found:,} follow")
    return contents


def read_glove(data: Data, advance: Advance) -> Contents:
    first = next(text.lines(data), None)
    fields = bytes(first.text).split() if first else []
    width = len(list(itertools.dropwhile(lambda field: not _looks_numeric(field), fields[1:])))
    if not width:
        raise FormatError("it does not start with a word and its numbers")
    return _read_rows(text.lines(data), width, advance)


def write_word2vec(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    file.write(b"%d %d\n" % contents.word_table()[1].shape)
    write_glove(file, contents, advance)


def write_glove(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    """Each number has the fewest digits that give back the same float32."""
    words, table = contents.word_table()
    [path], width = contents.matrices(), table.shape[1]
    names = [_encoded_word(word) for word in words]
    pieces = float32_blocks(path, table, advance, width * max(1, text.BLOCK // width))
    rows = (row for block in pieces for row in block.reshape(-1, width).astype(bytes).tolist())
    file.writelines(b" ".join([name, *row]) + b"\n" for row, name in zip(rows, names))


def _looks_numeric(field: bytes) -> bool:
    return bool(_DIGIT.search(field)) or text.is_number(field)


def _encoded_word(word: str) -> bytes:
    if not word or word.startswith("\ufeff"):
        raise FormatError(f"this format cannot hold the word {word!r}. Rename it")
    return encoded(word, text.WHITESPACE + b"\0")


def _read_rows(lines: Iterable[text.Line], width: int, advance: Advance) -> Contents:
    words, values = [], bytearray()
    for line in lines:
        fields = bytes(line.text).split()
        word = fields[:-width]
        # A few words in the published GloVe files have spaces. A surplus number is a mistake.
        if not word or any(map(_looks_numeric, word[1:])):
            raise FormatError(
                f"{line.where} should have a word and {width:,} numbers, but has {len(fields):,} fields: "
                f"{text.shown(line.text)}"
            )
        values += text.parse_tokens(fields[-width:], line.where).data
        words.append(decoded(b" ".join(word), f"the word in {line.where}"))
        advance(len(line.text) + 1)
    table = np.frombuffer(values, np.float32).reshape(-1, width)
    return Contents({PATH: table}, tables=[PATH], words=words)
