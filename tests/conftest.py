import gc
import os

import jax
import pytest

from tests.graph_spec import check_every_rewrite

# The tests compile far more than they run.
_OWN_FLAGS = os.environ.get("XLA_FLAGS", "")
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {_OWN_FLAGS}"
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, of which few are garbage.

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 4)

ON_GPU = jax.config.jax_platforms.startswith("cuda")
if ON_GPU:
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {_OWN_FLAGS}"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the card.
    jax.config.update("jax_default_matmul_precision", "highest")

check_every_rewrite()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has an empty plan cache of its own."""
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def one_compilation_at_a_time(monkeypatch):
    """So that tests count the same on any machine."""
    monkeypatch.setattr("jaxckpt._search.compiler.has_cores_for_two", lambda: False)


@pytest.fixture
def compilations(monkeypatch):
    """The programs compiled ahead of time so far."""
    seen, original = [], jax.stages.Lowered.compile

    def compile_and_count(self, *args, **kwargs):
        seen.append(self)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_and_count)
    return seen
