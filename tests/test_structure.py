"""The rules of the package's layout."""

import ast
import graphlib
import inspect
import typing
from pathlib import Path

import jaxmdp
from jaxmdp import plot

ROOT = Path(jaxmdp.__file__).parent
LAYERS = ["_core", "models", "planning", "sampling", "learning"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxmdp."):
            yield from (node.module, *(f"{node.module}.{name.name}" for name in node.names))


def test_imports_run_one_way():
    graph = {
        ".".join(("jaxmdp", *path.relative_to(ROOT).with_suffix("").parts)): set(imports(path))
        for layer in LAYERS
        for path in (ROOT / layer).rglob("*.py")
    }
    # This raises if there is a circle.
    graphlib.TopologicalSorter(graph).prepare()
    for module, imported in graph.items():
        assert all(LAYERS.index(x.split(".")[1]) <= LAYERS.index(module.split(".")[1]) for x in imported), (
            module
        )


def test_few_public_parameters_are_untyped():
    public = [getattr(module, name) for module in (jaxmdp, jaxmdp.problems, plot) for name in module.__all__]
    types = [
        parameter.annotation
        for function in filter(inspect.isfunction, public)
        for parameter in inspect.signature(function).parameters.values()
    ]
    assert len(types) > 250
    assert types.count(typing.Any) <= 0.05 * len(types)
