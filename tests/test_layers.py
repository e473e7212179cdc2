"""Imports point down the list of layers, and nothing reaches into JAX's private parts or its configuration."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "graphrt"
LAYERS = [
    *("__main__", "cli", "onnxruntime", "onnx_backend", "__init__", "plugins", "tasks", "training", "edit", "model"),
    *(
        "convert",
        "runtime",
        "passes",
        "cpu",
        "kernels",
        "native",
        "formats",
        "ir",
        "garbage",
        "forks",
        "extras",
        "wording",
        "errors",
    ),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(module):
    part = [*module.split("."), "__init__"][1]
    return LAYERS.index(part if part in LAYERS else "__init__")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    for path in paths:
        assert "config.update" not in path.read_text(), path
        assert layer == "forks" or not re.search(r"threading\.R?Lock", path.read_text()), f"{path}: use forks.Lock"
        for module in imports(path):
            assert not module.startswith(("jax._", "paddle", "torch", "onnxruntime")), f"{path} imports {module}"
            if module.split(".")[0] == "graphrt":
                assert layer_of(module) >= LAYERS.index(layer), f"{path} imports {module}"


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    needs = {
        name: {item if item in paths else item.rpartition(".")[0] for item in imports(path)} & paths.keys() - {name}
        for name, path in paths.items()
    }
    graphlib.TopologicalSorter(needs).prepare()


def test_every_module_belongs_to_a_layer():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(LAYERS)
