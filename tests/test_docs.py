"""The examples in the README and the docs run, and the reference is complete."""

import inspect
import re
import sys
import textwrap
import types
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import fnopt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^( *)```python\b.*\n((?:.*\n)*?)\1```", re.MULTILINE)
REFERENCE = set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), re.MULTILINE))


def examples(page):
    """A page's Python blocks, each after blank lines that make an error point at its line in the page."""
    text = page.read_text(encoding="utf-8")
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"^ *```python\b", text, re.MULTILINE)), f"{page.name} leaves a block open."
    return ["\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in blocks]


def run(page, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses and pickle look a class's module up.
    for example in examples(page):
        exec(compile(example, page, "exec"), vars(module))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    try:
        run(page, monkeypatch)
    finally:
        pyplot.close("all")


def test_blocks_share_a_namespace_and_fail_at_their_own_line(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n```text\nno code\n```\n\n- Item\n\n    ```python\n    1 / x\n    ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run(page, monkeypatch)
    assert caught.traceback[-1].lineno + 1 == 12


def test_every_public_name_is_in_the_reference():
    wanted = {f"fnopt.{name}" for name in fnopt.__all__ if name != "io"}
    wanted |= {f"fnopt.io.{name}" for name in fnopt.io.__all__ if name not in fnopt.__all__}
    assert not wanted - REFERENCE


def test_every_rule_states_its_formula():
    functions = [value for name in fnopt.__all__ if inspect.isfunction(value := getattr(fnopt, name))]
    rules = [function for function in functions if list(inspect.signature(function).parameters)[:1] == ["lr"]]
    assert fnopt.adam in rules
    assert not [rule for rule in rules if not re.search(r"^    param = ", inspect.getdoc(rule), re.MULTILINE)]
