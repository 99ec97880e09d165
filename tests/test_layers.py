"""Imports run one way, between layers and between files."""

import ast
import collections
import graphlib
from pathlib import Path

import jaxckpt

PACKAGE = Path(jaxckpt.__file__).parent
# As in the table of CONTRIBUTING.md. Each may use only those before it.
LAYERS = [
    "_common",
    "_targets",
    "_graph",
    "_axes",
    "_compact",
    "_rewrites",
    "_partition",
    "_schedule",
    "_search",
    "_report",
    "_snapshots",
    "_levers",
    "_variants",
    "_step",
    "_cli",
]
STEP_LAYERS = ["state", "inputs", "program", "variants", "start", "driver"]


def module_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def imported_modules(file):
    """Those that a file imports anywhere: in functions too, and for type checkers alone."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jaxckpt":
            module = node.module.partition(".")[2]
            for alias in node.names:
                submodule = f"{module}.{alias.name}".lstrip(".")
                yield submodule if submodule in FILES else module


FILES = {module_of(file): file for file in PACKAGE.rglob("*.py")}
IMPORTS = {module: set(imported_modules(file)) for module, file in FILES.items()}


def imports_of_later_layers(layers):
    def rank(module):
        return next((at for at, x in enumerate(layers) if f"{module}.".startswith(f"{x}.")), None)

    pairs = ((module, other) for module, imported in IMPORTS.items() for other in imported)
    return [(a, b) for a, b in pairs if None not in (rank(a), rank(b)) and rank(a) < rank(b)]


def test_no_file_imports_itself_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(FILES)  # Or it raises.


def test_each_layer_uses_only_those_before_it():
    folders = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert folders == set(LAYERS)
    assert imports_of_later_layers(LAYERS) == []
    assert imports_of_later_layers([f"_step.{name}" for name in STEP_LAYERS]) == []


def test_the_modules_beside_the_folders_make_no_circle_with_them():
    uses = collections.defaultdict(set)
    for module, imported in IMPORTS.items():
        layer = module.partition(".")[0]
        uses[layer] |= {other.partition(".")[0] for other in imported} - {layer}
    graphlib.TopologicalSorter(uses).prepare()  # It raises on a cycle.
    assert not {"_update", "_accumulate"} & uses["_search"]


def test_no_two_files_have_one_name():
    names = collections.Counter(file.name for file in FILES.values())
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]
