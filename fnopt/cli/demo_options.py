"""The demo's command line."""

import argparse
import os
from pathlib import Path

from fnopt.cli.skipgrams import SkipGrams

ROWS = 1 << 20
PASSES, FEWEST_STEPS, MOST_STEPS = 4, 50, 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="*", metavar="TEXT", help="plain text files (default: the English that ships with Python)")
    add(
        "--steps", type=_positive, metavar="N", help=f"training steps (default: by the text's size, up to {MOST_STEPS})"
    )
    add("--output", metavar="FILE", help="write the vectors as word2vec text")
    add("--exact", action="store_true", help="train with fnopt.exact, and show that its loss follows Optax's")
    add("--near", action="append", default=[], metavar="WORD", help="show this word's neighbours; may be repeated")
    add("--rows", type=_positive, default=ROWS, metavar="N", help=f"rows of the n-gram table (default: {ROWS})")


def steps_for(data: SkipGrams) -> int:
    return min(max(PASSES * data.length // data.batch_size, FEWEST_STEPS), MOST_STEPS)


def check_output(args: argparse.Namespace) -> None:
    """Refuse a place that cannot be written before the training, not after it."""
    if args.output is None:
        return
    output = Path(args.output)
    if output.is_dir():
        problem = "it is a directory. Give the name of a file"
    elif not output.parent.is_dir():
        problem = f"there is no directory {output.parent}"
    elif not os.access(output.parent, os.W_OK):
        problem = f"the directory {output.parent} is read-only"
    elif output.exists() and any(output.samefile(text) for text in args.text):
        problem = "it is one of the texts, and would be lost. Choose another name"
    else:
        return
    raise ValueError(f"Cannot write {output}: {problem}.")


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {2**31 - 1}, but got {text!r}")
    return int(text)
