"""The README's diffs, applied to the ordinary flax loops in `loops/` that they link to."""

import difflib
import re
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from flax.training import common_utils

import jaxckpt

ROOT = Path(__file__).parents[1]
# For each loop: its step's arguments, and all that it has learned.
LOOPS = {
    "linen_batchnorm": lambda state, batch, **_: ((state, batch), jax.tree.leaves(state)),
    "linen_pmap": lambda state, batch, **_: (
        (state, common_utils.shard(batch)),
        jax.tree.leaves(state),
    ),
    "nnx_lora": lambda model, optimizer, batch, **_: (
        (model, optimizer, batch),
        jax.tree.leaves(nnx.state((model, optimizer), nnx.Not(nnx.RngKey))),
    ),
}


def adopted(name, source):
    readme = (ROOT / "README.md").read_text("utf-8")
    diff = re.search(rf"tests/loops/{name}\.py.*?```diff\n(.*?)```", readme, re.DOTALL)[1]
    for hunk in diff.split(" ...\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] in signs) for signs in (" -", " +"))
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source.replace("import optax\n", "import optax\nimport jaxckpt\n")


def run(name, source):
    """The losses, the trained arrays, and the step's temporaries in bytes."""
    scope = {"__name__": __name__}
    exec(compile(source, f"{name}.py", "exec"), scope)
    arguments, learned = LOOPS[name](**scope)
    # On jax 0.10, these are the options that the manual puts in XLA_FLAGS.
    compiled = scope["train_step"].lower(*arguments).compile(jaxckpt.compiler_options())
    return scope["losses"], learned, compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.manual
@pytest.mark.parametrize("name", LOOPS)
def test_a_flax_loop_learns_the_same_in_less_memory_with_five_lines_changed(name):
    before = (ROOT / f"tests/loops/{name}.py").read_text()
    after = adopted(name, before)
    edits = difflib.SequenceMatcher(None, before.splitlines(), after.splitlines()).get_opcodes()
    assert "jaxckpt" not in before
    assert sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") <= 5

    plain_losses, plain_learned, plain_bytes = run(name, before)
    losses, learned, planned_bytes = run(name, after)
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-5)
    chex.assert_trees_all_close(learned, plain_learned, rtol=1e-4, atol=1e-5)
    assert planned_bytes < 16 * 2**20 < plain_bytes
