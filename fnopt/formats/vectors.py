"""Word vectors as text: a word and its numbers on each line. word2vec and fastText have a header line, GloVe none."""

import codecs
import itertools
import re
import statistics
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from fnopt.formats import delimited, text
from fnopt.formats.contents import Advance, Contents, FormatError, decoded, encoded, float32_blocks
from fnopt.formats.files import Data
from fnopt.params import paths

PATH = "embedding"

_HEADER = re.compile(rb"(\d{1,18})[ \t]+(\d{1,18})")
_SAMPLE = 8  # The lines from which the layout is told.
_CUT = 40  # word2vec and GloVe cut no word to fewer bytes.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_AS_GLOVE = 'pass format="glove" or --from glove'
_MAYBE_MATRIX = (
    "it is ambiguous: its first column holds only numbers, so it may be a bare matrix, which numpy.loadtxt reads, "
    f"or GloVe vectors whose words are numbers. For vectors, {_AS_GLOVE}"
)


def recognizes_word2vec(head: bytes) -> bool:
    """Two whole numbers, unless they are the first row of a matrix with two columns."""
    first, *rows = _first_rows(head, 3) or [[]]
    if not _HEADER.fullmatch(b" ".join(first)) or first == [b"0", b"1"]:  # pandas numbers two columns so.
        return False
    return int(first[1]) == 1 or not rows or not all(len(row) == 2 and all(map(text.is_number, row)) for row in rows)


def recognizes_glove(head: bytes) -> bool:
    """Text in which a line ends in a number. The reader says what else is wrong with it."""
    lines = [bytes(line.text) for line in itertools.islice(text.lines(head), _SAMPLE)]
    rows = [re.split(rb"[\s,;\"]+", line) for line in lines]
    return bool(rows) and b"\0" not in rows[0][0] and any(any(map(text.is_number, row[1:])) for row in rows)


def read_word2vec(data: Data, advance: Advance) -> Contents:
    lines = text.lines(data)
    first = next(lines, None)
    rows, width = checked_header(first, len(data))
    words, table = _read_rows(data, lines, width, advance)
    # GloVe's `-write-header` does not count the row that it appends for unknown words.
    if len(words) != rows and words[rows:] != [b"<unk>"]:
        advice = f". If that line is ambiguous and no header, {_AS_GLOVE}" if width == 1 else ""
        cause = "it is truncated or corrupt" if len(words) < rows else "it has more rows than it says"
        raise FormatError(f"{cause}: its first line claims {rows:,} rows, and {len(words):,} follow{advice}")
    if all(len(parts := word.split()) > 1 and text.looks_numeric(parts[-1]) for word in words):
        raise FormatError(f"its first line claims {width:,} numbers for each word, but every row has more")
    words = _without_indent(words) if all(word[:1].isspace() for word in words) else words
    return as_contents(_unquoted(words), table)


def read_glove(data: Data, advance: Advance) -> Contents:
    """The width is that of most of the first rows, so that an error blames the line that differs."""
    sample, lines = list(itertools.islice(text.lines(data), _SAMPLE)), text.lines(data)
    if delimiter := delimited.delimiter_of(sample):
        rows = [delimited.fields(line, delimiter) for line in sample]
        widths = [len(row) - 1 for row in rows if row[1:] and text.looks_numeric(row[-1])]
    else:
        rows = [bytes(line.text).split() for line in sample]
        # A line that starts with a blank may have one for its word, so the width is better taken from another.
        flush = [row for row, line in zip(rows, sample) if data[line.start] not in text.WHITESPACE]
        widths = _widths(flush) or _widths(rows)
    if not widths:
        found = f"{sample[-1].where} is {text.shown(sample[-1].text)}" if sample else "it is blank"
        raise FormatError(f"each line should have a word and then only its numbers, but {found}")
    width = statistics.mode(widths)
    if has_header := len(rows) > 1 and delimited.is_header(sample[0], rows[0], widths[-1]):
        next(lines)
        width = statistics.mode(widths[-len(rows) + 1 :])
    if delimiter:
        return as_contents(*_read_delimited(lines, delimiter, width, advance))
    words, table = _read_rows(data, lines, width, advance, width_is_certain=False)
    if len(words) > 1 and any(_are_numbered(words, start) for start in (0, 1)):
        raise FormatError("its first column numbers the rows, and the words come second. Write it without the index")
    return as_contents(_unquoted(_without_indent(words), has_header), table)


def write_word2vec(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    file.write(b"%d %d\n" % contents.word_table()[1].shape)
    _write_rows(file, contents, advance)


def write_glove(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    if (word := contents.word_table()[0][0]).startswith("\ufeff"):
        raise FormatError(f"this format cannot hold the word {word!r} first, as if it were a byte-order mark. Move it")
    _write_rows(file, contents, advance)


def checked_header(line: text.Line | None, file_size: int) -> tuple[int, int]:
    """The numbers of rows and columns that word2vec's first line gives."""
    if line is None or not (header := _HEADER.fullmatch(line.text)):
        raise FormatError("it does not start with word2vec's two numbers: the rows and the columns")
    rows, width = map(int, header.groups())
    if not rows or not width or 2 * rows * width > file_size:
        raise FormatError(
            f"it is truncated or corrupt: {line.where} claims {rows:,} rows of {width:,} numbers, "
            f"and the file has {file_size:,} bytes"
        )
    return rows, width


def is_row(line: text.Line, width: int) -> bool:
    fields = bytes(line.text).split()
    return len(fields) >= width and all(map(text.is_number, fields[-width:]))


def as_contents(words: list[bytes], table: np.ndarray) -> Contents:
    """word2vec cuts long words at any byte. Such bytes become surrogates, which keep words apart and can be saved."""
    names = [word.decode(errors="surrogateescape") for word in words]
    contents = Contents({PATH: table}, tables=[PATH], words=names)
    if damaged := list(filter(_STRAY_BYTE.search, names)):
        contents.warnings.append(
            f"the words {paths.listing(damaged, 3)} are not valid UTF-8. Their bytes are kept as surrogates, "
            'which word.encode(errors="surrogateescape") gives back'
        )
    return contents


def check_guess(contents: Contents) -> None:
    """Raise if a file that was taken for GloVe, which has no header, may be counts or a matrix, or hold totals."""
    words, table = contents.word_table()
    if all(not word.strip() or text.is_number(word.encode(errors="replace")) for word in words):
        raise FormatError(_MAYBE_MATRIX)
    if table.shape[1] == 1 and (table == np.trunc(table)).all():
        raise FormatError(f"it is ambiguous: it may be a list of words with their counts. For vectors, {_AS_GLOVE}")
    if len(words) > 2 and "total" in words[-1].lower() and _ends_in_sums(table):
        raise FormatError(
            f"it is ambiguous: its last row, {words[-1]!r}, is the sum of the others, as in a spreadsheet. Remove it. "
            f"If it is a word, {_AS_GLOVE}"
        )


def _ends_in_sums(table: np.ndarray) -> bool:
    """A spreadsheet rounds what it shows, so the sums need only be near."""
    with np.errstate(all="ignore"):
        return abs(table[:-1].sum(0, np.float64) - table[-1]).max() < 0.02 * abs(table[-1]).max()


def _first_rows(head: bytes, count: int) -> list[list[bytes]]:
    return [bytes(line.text).split() for line in itertools.islice(text.lines(head), count)]


def _read_rows(
    data: Data, lines: Iterable[text.Line], width: int, advance: Advance, width_is_certain: bool = True
) -> tuple[list[bytes], np.ndarray]:
    """The last `width` fields of a line are the numbers, and what precedes them is the word."""
    words, values = [], bytearray()
    for line in lines:
        row = data[line.start : line.end]
        row = row if line.start else row.removeprefix(codecs.BOM_UTF8)
        fields = row.rsplit(None, width)
        word = _word(row, fields[0] if len(fields) > width else b"") if len(fields) >= width else None
        if word is None or (not width_is_certain and any(map(text.looks_numeric, word.split()[1:]))):
            raise _miscount(line, width, len(row.split()))
        values += text.parse_tokens(fields[-width:], line.where).data
        words.append(_checked_word(word, line.where))
        advance(len(row) + 1)
    return words, np.frombuffer(values, np.float32).reshape(-1, width)


def _read_delimited(
    lines: Iterable[text.Line], delimiter: str, width: int, advance: Advance
) -> tuple[list[bytes], np.ndarray]:
    words, values = [], bytearray()
    for line in lines:
        if fields := delimited.fields(line, delimiter):
            if len(fields) != 1 + width:
                raise _miscount(line, width, len(fields))
            values += text.parse_tokens(fields[1:], line.where).data
            words.append(_checked_word(fields[0].strip() or fields[0], line.where))
        advance(line.end + 1 - line.start)
    return words, np.frombuffer(values, np.float32).reshape(-1, width)


def _miscount(line: text.Line, width: int, found: int) -> FormatError:
    advice = "Remove a title or a comment, and part the fields as the other lines do"
    return FormatError(
        f"{line.where} should have a word and {width:,} numbers, but has {found:,} fields: {text.shown(line.text)}. "
        + (advice if line.number <= _SAMPLE else "Correct or remove it")
    )


def _checked_word(word: bytes, where: str) -> bytes:
    """A word must be UTF-8, though it may be cut inside its last character, as word2vec cuts long ones."""
    if not word.isascii():
        try:
            word.decode()
        except UnicodeDecodeError as error:
            is_latin_1 = len(word) < _CUT and word[:-1].isascii()
            if error.reason != "unexpected end of data" or is_latin_1:
                decoded(word, where)
    return word


def _widths(rows: list[list[bytes]]) -> list[int]:
    """For each row with a number after its first field, how many fields it has from there on."""
    counts = (len(list(itertools.dropwhile(lambda x: not text.looks_numeric(x), row[1:]))) for row in rows)
    return [count for count in counts if count]


def _are_numbered(words: list[bytes], start: int) -> bool:
    return all(re.match(rb'"?%d"?\s+\S' % number, word) for number, word in enumerate(words, start))


def _unquoted(words: list[bytes], has_header: bool = False) -> list[bytes]:
    """Quotes belong to a word, unless every word has them or column names show that a table's writer put them."""
    is_quoted = has_header or all(text.unquoted(word) != word for word in words)
    return list(map(text.unquoted, words)) if is_quoted else words


def _word(row: bytes, visible: bytes) -> bytes | None:
    """The word that starts with `visible`. Spaces or repeats of the separator after it only align the columns."""
    rest = row[len(visible) :]
    gap = rest[: len(rest) - len(rest.lstrip())]
    if not gap:
        return None
    return visible + gap.rstrip(gap[-1:] + b" ") if visible else gap[:-1]


def _without_indent(words: list[bytes]) -> list[bytes]:
    """The words without blanks at their start, except where those are all of it or all that sets it apart."""
    taken = {b"", *words}
    return [word if word.lstrip() in taken else word.lstrip() for word in words]


def _write_rows(file: BinaryIO, contents: Contents, advance: Advance) -> None:
    """Each number has the fewest digits that give back the same float32."""
    words, table = contents.word_table()
    [path], width = contents.matrices(), table.shape[1]
    names = [_encoded_word(word) for word in words]
    if _unquoted(names) != names:
        raise FormatError("this format cannot hold words that are all in quotes. Save as safetensors")
    pieces = float32_blocks(path, table, advance, width * max(1, text.BLOCK // width))
    rows = (row for block in pieces for row in block.reshape(-1, width).astype(bytes).tolist())
    file.writelines(b" ".join([name, *row]) + b"\n" for row, name in zip(rows, names))


def _encoded_word(word: str) -> bytes:
    """Other programs end a word at its first space, so none is written."""
    name = encoded(word, b" \n\r\0", errors="surrogateescape")
    if not name or name != name.lstrip() or any(map(text.looks_numeric, name.split()[1:])):
        raise FormatError(f"this format cannot hold the word {word!r}. Rename it, or save as safetensors")
    return _checked_word(name, f"the word {word!r}")
