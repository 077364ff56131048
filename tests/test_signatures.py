"""The public names and their signatures, which programs written for a release rely on.

After adding a name or a keyword, record it with `python -m tests.test_signatures`. A line must never be lost.
"""

import inspect
from pathlib import Path

import fnopt

RECORD = Path(__file__).with_name("data") / "signatures.txt"
METHODS = ("__call__", "__getitem__")


def without_types(function):
    signature = inspect.signature(function)
    parameters = [
        p.replace(
            annotation=p.empty,
            default=Named(p.default) if callable(p.default) and p.default is not p.empty else p.default,
        )
        for p in signature.parameters.values()
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


class Named:
    def __init__(self, value):
        self.name = value.__name__

    def __repr__(self):
        return self.name


def lines(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from lines(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield name + ("" if issubclass(value, Exception) else without_types(value))
        own = [base for base in value.__mro__ if base.__module__.startswith("fnopt")]
        for member in sorted({key for base in own for key in vars(base) if key in METHODS or key[0] != "_"}):
            if not member.startswith("tree_"):
                found = getattr(value, member)
                yield f"{name}.{member}" + (without_types(found) if callable(found) else "")
    else:
        yield name + (without_types(value) if callable(value) else "")


def public():
    """`io` is not in `fnopt.__all__`, where a star import would let it hide the standard library's."""
    return [*lines("fnopt", fnopt), *lines("fnopt.io", fnopt.io)]


def test_public_signatures_are_those_on_record():
    assert public() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in public()))
