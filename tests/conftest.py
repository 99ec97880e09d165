import gc
import os

import jax
import pytest

from tests.compiling import NEWER_GENERATOR, CompilingOnce
from tests.graph_spec import check_every_rewrite

# The tests compile far more than they run.
_OWN_FLAGS = os.environ.get("XLA_FLAGS", "")
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {_OWN_FLAGS}"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the workers. Its idle threads spin.
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, of which few are garbage.

jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 4)

ON_GPU = jax.config.jax_platforms.startswith("cuda")
if ON_GPU:
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {_OWN_FLAGS}"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the card.
    jax.config.update("jax_default_matmul_precision", "highest")

check_every_rewrite()
_HAS_OWN_LEVEL = "xla_backend_optimization_level" in _OWN_FLAGS
_COMPILING = CompilingOnce({} if _HAS_OWN_LEVEL else {"xla_backend_optimization_level": 0})
_COMPILING.install()


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects stay, so no collection need look at them again.


@pytest.fixture(autouse=True)
def quick_code_generator(request, monkeypatch):
    """jax 0.10 still has an older one, which takes half the time. It has other bugs and sometimes
    other buffers, so `XLA_FLAGS=--xla_cpu_use_fusion_emitters=true` keeps the default for all."""
    marks = {mark.name for mark in request.node.iter_markers()}
    keeps_default = NEWER_GENERATOR in _OWN_FLAGS or marks & {"compiler_bugs", "slow", "manual"}
    if jax.__version_info__ < (0, 11) and not keeps_default:
        monkeypatch.setattr(_COMPILING, "uses_older_generator", True)


@pytest.fixture
def with_own_source_lines(monkeypatch):
    """No compiled program has the source lines of an equal one from elsewhere."""
    monkeypatch.setattr(_COMPILING, "minds_source_lines", True)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has an empty plan cache of its own."""
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_mesh_stays_set():
    before = jax.sharding.get_mesh()
    yield
    assert jax.sharding.get_mesh() == before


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
