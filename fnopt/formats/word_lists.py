"""A text file with the word for each row of a table, one on each line."""

import re

from fnopt.formats import text, unsupported
from fnopt.formats.contents import FormatError, decoded
from fnopt.formats.files import Data

_NUMBER = r"[-+]?\d[\d.e+-]*"
_COLUMNS = re.compile(rf".+[ \t,;]\"?{_NUMBER}\"?|\d+[ \t,;].+|.+\t.+|.+[,;]\w*")


def read(data: Data, rows: int) -> list[str]:
    """The words for a table of this many rows. Blank lines only separate them."""
    unsupported.refuse(data[:1024])
    lines = list(text.lines(text.normalized(data)))
    words = [decoded(bytes(line.text), line.where) for line in lines]
    with_columns = [line for line, word in zip(lines, words) if _COLUMNS.fullmatch(word)]
    if 2 * len(with_columns) > len(lines):
        raise FormatError(
            f"{with_columns[0].where}, {text.shown(with_columns[0].text)}, has a count, an id or another column beside "
            "its word, as most lines do. Keep only the words, in the order of the rows"
        )
    if len(words) != rows:
        blank = next((n for n, line in enumerate(lines, 1) if line.number != n), None)
        if len(words) < rows and blank:
            cause = f"Line {blank:,} is blank, and a blank line is no word. If it stands for a row, give it a name"
        elif len(words) > rows:
            cause = f"If {lines[0].where}, {text.shown(lines[0].text)}, is a title or a header, remove it"
        else:
            cause = "Give one on each line. If the last line is blank and stands for a row, give it a name"
        raise FormatError(f"it has {len(words):,} words for the {rows:,} rows of the table. {cause}")
    unquoted = [text.unquoted(bytes(line.text)).decode() for line in lines]
    return unquoted if all(new != old for new, old in zip(unquoted, words)) else words
