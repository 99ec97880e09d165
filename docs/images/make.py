"""Draw the manual's pictures: `python -m docs.images.make`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from jaxckpt._cli.gpt import GPT

HERE = Path(__file__).parent
MODEL = GPT(vocabulary=256, layers=8)


def loss_fn(params: optax.Params, tokens: jax.Array) -> jax.Array:
    logits = MODEL.apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def draw_a_plan() -> None:
    params = jax.eval_shape(MODEL.init, jax.random.key(0), jnp.zeros((1, 128), int))
    step = jaxckpt.train_step(loss_fn, optax.adamw(3e-4), budget="256MiB")
    plan = step.plan(step.init(params), jax.ShapeDtypeStruct((64, 129), jnp.int32))
    plan.plot_frontier().savefig(HERE / "frontier.png")
    figure = plan.plot()
    figure.savefig(HERE / "memory-by-line.png")

    # The README has room for one row of legend.
    (legend,) = figure.legends
    legend.remove()
    keys = list(zip(legend.legend_handles, legend.get_texts(), strict=True))
    handles, texts = zip(*keys[:3], *keys[-2:], strict=True)
    names = [text.get_text().partition("  ")[0] for text in texts]
    figure.legend(handles, names, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    figure.set_size_inches(7.5, 2.8)
    figure.savefig(HERE / "memory.png", dpi=130)


def draw_snapshots() -> None:
    """Made-up gradients, in which one layer blows up."""
    random = np.random.default_rng(0)
    store = jaxckpt.GradientCheckpointer(jaxckpt.CheckpointerConfig(max_checkpoints=30))
    for step in range(30):
        norms = 0.95**step * np.geomspace(1, 0.1, 12) * random.lognormal(0, 0.1, 12)
        norms[7] *= np.inf if step == 29 else 2.0 ** max(step - 18, 0)
        store.accumulate({"block": [{"kernel": norm} for norm in norms]})
        store.flush()
    store.plot().savefig(HERE / "norms.png")


if __name__ == "__main__":
    draw_a_plan()
    draw_snapshots()
