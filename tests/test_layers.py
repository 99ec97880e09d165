"""Imports run one way, between layers and between files."""

import ast
import graphlib
import itertools
from pathlib import Path

import jaxckpt
from jaxckpt._search.measurements import files_of_programs

PACKAGE = Path(jaxckpt.__file__).parent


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


def test_no_file_imports_itself_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= set(FILES)  # Or it raises.


def test_each_layer_uses_only_those_before_it():
    uses = {}
    for module, imported in IMPORTS.items():
        layer = module.partition(".")[0]
        uses.setdefault(layer, set()).update({x.partition(".")[0] for x in imported} - {layer})
    graphlib.TopologicalSorter(uses).prepare()  # It raises on a cycle.
    layers = [
        "_common",
        "_targets",
        "_ir",
        "_slicing",
        "_partition",
        "_kernels",
        "_attention",
        "_backward",
        "_model",
        "_search",
    ]
    layers += ["_report", "_levers", "_sync", "_step", "_variants", "_plan", "_train", "_cli"]
    assert [(a, b) for a, b in itertools.combinations(layers, 2) if b in uses[a]] == []
    assert not {"_update", "_accumulate"} & uses["_search"]


def test_the_plan_cache_depends_on_the_code_that_makes_programs_and_on_no_other():
    modules = set(map(module_of, files_of_programs()))
    assert {"_levers.slices", "_ir.tidy", "_step.combine", "_search.gradient"} <= modules
    assert {"_search.compiler", "_search.rewrite", "_common.barriers", "_compat"} <= modules
    assert not {"_verify.verifier", "_search.ladder", "_config_files", "_report.table"} & modules
