"""What `import fnopt` costs, and the direction of the imports inside it."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import fnopt

ROOT = Path(fnopt.__file__).parent
LAYERS = {"jax_internals": 0, "params": 1, "engine": 2, "formats": 2, "sparse": 3, "optim": 4, "rules": 5}
LAYERS |= {"interop": 6, "display": 6, "plot": 6, "toolkits": 6, "io": 7, "ops": 7}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_and_avoid_jax_internals():
    wrong = []
    for file in ROOT.rglob("*.py"):
        layer = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(file):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            upwards = (
                package == "fnopt" and layer in LAYERS and other != layer and LAYERS.get(other, 9) >= LAYERS[layer]
            )
            if upwards or ("._src" in name and layer != "jax_internals"):
                wrong.append((file.name, name))
    assert wrong == []


def test_no_module_imports_itself_by_any_route():
    """Imports inside functions, under `TYPE_CHECKING` and by name through `importlib` count too."""
    files = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in ROOT.rglob("*.py")
    }

    def imported_by(file):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        assert not any(isinstance(node, ast.ImportFrom) and node.level for node in nodes), f"{file} imports relatively"
        calls = [node for node in nodes if isinstance(node, ast.Call) and "import_module" in ast.unparse(node.func)]
        names = [*imports(file), *(call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant))]
        return {name if name in files else name.rpartition(".")[0] for name in names} & files.keys()

    graph = {module: imported_by(file) for module, file in files.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Its error lists the circle.
    assert order.index("fnopt.params.displayable") < order.index("fnopt.display.views")


def test_only_jax_internals_uses_the_unstable_parts_of_jax():
    unstable = re.compile(
        r"jax\.(extend|interpreters|experimental|custom_derivatives|lib|_|version|core\.(?!Tracer))|jaxlib"
    )
    found = []
    for file in set(ROOT.rglob("*.py")) - {ROOT / "jax_internals.py"}:
        nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        names = [*imports(file), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
        found += [(file.name, name) for name in names if unstable.match(name)]
    assert found == []


def test_import_loads_no_optional_or_slow_package():
    unwanted = {"flax", "keras", "numpyro", "matplotlib", "optax", "treescope", "tqdm", "llvmlite"}
    code = f"import sys, fnopt; print(sorted({unwanted} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_import_installs_no_hook_and_is_enough_for_display():
    code = """
import sys, jax, numpy
finders = list(sys.meta_path)
import fnopt
params = fnopt.Params({"w": numpy.ones(2)})
print(sys.meta_path == finders, repr(params), params._repr_html_()[:4])
"""
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert found == "True Params({'w': float64 of shape (2,)}) <div\n"


@pytest.mark.parametrize(
    ("name", "extra"), [("NNXOptimizer", "flax"), ("compile_keras", "keras"), ("NumPyroOptimizer", "numpyro")]
)
def test_a_missing_framework_names_an_extra_that_has_it(name, extra, monkeypatch):
    for module in [x for x in sys.modules if x.startswith((f"{extra}.", "fnopt.interop."))]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf"`pip install '\.\[{extra}\]'` in a clone"):
        getattr(fnopt.interop, name)
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["optional-dependencies"][extra][0].startswith(f"{extra}>=")
