"""Runs a Markdown page's code from top to bottom: `python -m tests.page docs/index.md`.

The page runs in one namespace, in a temporary directory. `python` blocks run, and so do hidden
ones, which are HTML comments that begin with the line `<!-- setup`. A block with a `title="NAME"`
is written to that file. `jax`, `jnp`, `optax`, `jaxckpt`, `loss_fn`, `params`, `batch` and
`batches` are defined already.
"""

import contextlib
import importlib.metadata
import importlib.util
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from tests.compiling import CompilingOnce

SKIPPED = 77  # The exit status when all that could run did, but something could not.
BLOCK = re.compile(
    r"^ *<!-- setup\n(?P<hidden>.*?)^ *-->|^ *```(?P<info>[^\n]*)\n(?P<shown>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)


def blocks(text):
    """Each block's first line number, what follows its opening fence, and its text."""
    for found in BLOCK.finditer(text):
        part = "shown" if found["hidden"] is None else "hidden"
        info = found["info"] if part == "shown" else "python"
        yield text.count("\n", 0, found.start(part)) + 1, info, textwrap.dedent(found[part])


def missing_compiler(code):
    """The extra for a target that `code` names, if it is not installed."""
    if re.search(r"[\"']tpu-v", code) and importlib.util.find_spec("libtpu") is None:
        return "tpu"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if re.search(r"[\"']gpu-", code) and not any("cuda" in plugin.name for plugin in plugins):
        return "cuda"
    return None


def loss_fn(params, batch):
    x = batch["x"]
    for layer in params["encoder"]:
        x = x + jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return ((x - batch["y"]) ** 2).mean()


def namespace():
    random = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(random.normal(size=shape), jnp.float32)

    params = {"encoder": [{"kernel": normal(16, 16) / 4, "bias": normal(16)} for _ in range(3)]}
    mask = jnp.arange(32) < 30
    batches = [{"x": normal(32, 16), "y": normal(32, 16), "mask": mask} for _ in range(8)]
    modules = {"jax": jax, "jnp": jnp, "optax": optax, "jaxckpt": jaxckpt}
    model = {"loss_fn": loss_fn, "params": params, "batch": batches[0], "batches": batches}
    return {"__name__": "__main__"} | modules | model


def run(page):
    """Why any blocks were left out."""
    scope, skips = namespace(), []
    for line, info, code in blocks(page.read_text(encoding="utf-8")):
        if title := re.search(r'title="([^"/]+)"', info):
            Path(title[1]).write_text(code, encoding="utf-8")
        if info.split()[:1] != ["python"]:
            continue
        if extra := missing_compiler(code):
            skips.append(f"line {line} needs the compiler of jaxckpt[{extra}]")
            continue
        try:
            # The padding makes tracebacks name the page's own lines.
            exec(compile("\n" * (line - 1) + code, str(page), "exec"), scope)
        except NameError:
            if not skips:
                raise
            skips.append(f"line {line} needs a block that was left out")
    return skips


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    CompilingOnce({}, minds_source_lines=True).install()
    page = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        skips = run(page)
    if skips:
        print("; ".join(skips))
        sys.exit(SKIPPED)
