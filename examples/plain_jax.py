"""A training step without jaxckpt, to compare with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def start(
    loss_fn: Callable[..., jax.Array], tx: optax.GradientTransformation, params: Any
) -> tuple[Any, Any]:
    """The jitted step for `loss_fn(params, *inputs)`, and its first state.

    It donates its state, as a careful author's would.
    """

    def step(state: Any, *inputs: Any) -> tuple[Any, dict[str, Any]]:
        params, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(params, *inputs)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

    params = jax.tree.map(jnp.array, params)
    return jax.jit(step, donate_argnums=0), (params, tx.init(params))
