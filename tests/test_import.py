import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import jaxckpt

SCRIPT = """
import sys
import jaxckpt

assert [name for name in sys.modules if name.startswith("jaxckpt.")] == []
jaxckpt.accumulate
assert "jaxckpt._search" not in sys.modules
jaxckpt.train_step
assert not {"numcodecs", "platformdirs", "safetensors", "xxhash"} & sys.modules.keys()
from jaxckpt import *

slow = {"flax", "matplotlib", "scipy.sparse", "jaxckpt._cli", "jaxckpt._report.table"}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a back end has started.
assert jax.device_count() == 3
"""


def test_importing_loads_only_what_is_used_and_starts_no_back_end():
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_type_checkers_and_completion_see_the_names_that_exist():
    nodes = ast.walk(ast.parse(Path(jaxckpt.__file__).read_text()))
    imports = [
        x for x in nodes if isinstance(x, ast.ImportFrom) and x.module.startswith("jaxckpt.")
    ]
    declared = {alias.name: node.module for node in imports for alias in node.names}
    assert set(declared) == set(jaxckpt.__all__)
    for name, module in declared.items():
        assert getattr(jaxckpt, name) is getattr(importlib.import_module(module), name)
    assert {*declared, "nnx"} <= set(dir(jaxckpt))
    with pytest.raises(AttributeError, match="no attribute 'trainstep'"):
        jaxckpt.trainstep  # noqa: B018
