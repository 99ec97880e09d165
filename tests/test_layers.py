import ast
import graphlib
from pathlib import Path

import jaxckpt

PACKAGE = Path(jaxckpt.__file__).parent


def imported_layers(file):
    """Those that a file imports anywhere, in functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "jaxckpt":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("jaxckpt."):
            yield node.module.split(".")[1]


def test_imports_run_one_way():
    imports = {}
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imports.setdefault(layer, set()).update(set(imported_layers(file)) - {layer})
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a cycle.
    layers = ["_targets", "_graph", "_planner", "_report", "_plan", "_step", "_cli"]
    assert sorted(layers, key=order.index) == layers
    assert not {"_update", "_accumulate"} & imports["_planner"]
