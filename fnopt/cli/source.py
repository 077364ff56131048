"""The input file of `show` and `convert`."""

import argparse

from fnopt.io import formats
from fnopt.io.contents import Contents
from fnopt.io.files import map_file, naming


def add_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help="a checkpoint, or a DyNet, Marian, CSLM or word vector file")
    parser.add_argument("--prefix", default="", help="take only what lies under this path")
    parser.add_argument(
        "--from",
        dest="source_format",
        choices=sorted(formats.FORMATS),
        help="its format (default: by content)",
    )


def read(args: argparse.Namespace) -> tuple[formats.Format, Contents]:
    with naming("load", args.source):
        format, contents = formats.read(map_file(args.source), args.source_format, progress=True)
        return format, contents.under(args.prefix)
