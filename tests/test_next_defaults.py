"""JAX's coming implementations of checkpoints and custom derivatives save as much as today's."""

import json
import os
import subprocess
import sys

import jax
import pytest

FLAGS = ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"]

# JAX's own functions, such as `relu`, read the flags when they are imported.
MEASURE = """
import json, jax, jaxckpt
from jaxckpt._plan import outcome_of
from benchmarks.workloads import gpt, unchanged, unet
small = dict(layers=2, width=32, heads=2, length=256, rows=4, vocabulary=512)
models = [gpt(wrap, True, **small) for wrap in (unchanged, jax.checkpoint)] + [unet(abstract=True)]
plans = [jaxckpt.plan(*model, budget="min") for model in models]
print(json.dumps([outcome_of(plan).memory.temporaries for plan in plans]))
"""


def temporaries(on):
    flags = {flag.upper(): str(int(on)) for flag in FLAGS}
    environment = os.environ | flags | {"JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE], env=environment))


@pytest.mark.slow
@pytest.mark.skipif(not jax.config.values.keys() >= set(FLAGS), reason="This JAX lacks the flags.")
def test_plans_need_about_the_same_memory_with_and_without_the_users_checkpoints():
    for coming, today in zip(temporaries(True), temporaries(False), strict=True):
        assert coming <= 1.25 * today
