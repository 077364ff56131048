"""Every notebook runs, and is stored with clean outputs."""

import copy
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
QUICK = {"checkpoints", "landscape", "sharding"}
MACHINE_PATH = re.compile(r"(?<![\w.])/(home|Users|root|tmp|var|opt|usr|work)/|\b[A-Z]:\\|site-packages")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def assert_clean(notebook):
    for cell in code_cells(notebook):
        for output in cell.outputs:
            assert output.output_type != "error" and output.get("name") != "stderr", output
            texts = [text for kind, text in output.get("data", {}).items() if kind.startswith("text/")]
            for text in (output.get("text", ""), *texts):
                assert not MACHINE_PATH.search(text), text


@each_notebook
def test_it_is_stored_after_one_run_from_the_top(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells)
    assert_clean(notebook)


@pytest.mark.notebooks
@each_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # The tests' flags make training slow.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    if path.stem in QUICK:  # Going back up finds a cell whose inputs it, or a later cell, donated or replaced.
        notebook.cells += copy.deepcopy(code_cells(notebook)[::-1])
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert_clean(notebook)
