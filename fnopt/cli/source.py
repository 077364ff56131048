"""The input file of `show` and `convert`."""

import argparse

from fnopt.io import formats
from fnopt.io.contents import Contents
from fnopt.io.files import naming
from fnopt.io.loading import report_unreadable


def add_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help="a checkpoint, or a DyNet, Marian, CSLM or word vector file")
    parser.add_argument("--prefix", default="", help="take only what lies under this path")
    parser.add_argument(
        "--from",
        dest="source_format",
        choices=sorted(formats.FORMATS),
        help="its format (default: by content)",
    )


def read(args: argparse.Namespace, in_memory: bool = False) -> tuple[formats.Format, Contents]:
    with naming("load", args.source):
        data = formats.open_file(args.source, args.source_format)
        data = data[:] if in_memory else data
        format, contents = formats.read(data, args.source_format, progress=True, path=args.source)
        contents = contents.under(args.prefix)
        report_unreadable(args.source, contents)
        return format, contents
