"""The `fnopt` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

Start with `demo`, a whole training program. Its data comes from `corpus` and `skipgrams`, and `demo_report` prints its
results. `show` and `convert` work on parameter files, which `source` opens.
"""

import argparse
import importlib.metadata
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from fnopt.cli import convert, demo, show

# The first line of a module's docstring is its help.
COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "show": show,
    "convert": convert,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake, or a warning, becomes one line on standard error."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = lambda message, *_: _report(args.command, message)
            status = COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError) as error:
        _report(args.command, error)
        return 1
    return status or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fnopt", description="Functional optimizers for JAX.")
    parser.add_argument("--version", action="version", version=f"fnopt {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("fnopt")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _report(command: str, problem: Exception | str) -> None:
    if isinstance(problem, OSError) and problem.filename is not None:
        problem = f"{problem.filename}: {problem.strerror}."
    text = re.sub("`(tables|words)`", r"--\1", str(problem))  # What are arguments of `save` are options here.
    print(f"fnopt {command}:", *text.splitlines(), file=sys.stderr)
