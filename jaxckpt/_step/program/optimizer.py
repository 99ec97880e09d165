"""Calling the user's optimizer, and tracing it to learn what it does."""

from typing import Any

import jax
import optax

from jaxckpt._common import error_text
from jaxckpt._errors import ConfigError
from jaxckpt._settings import StepSettings
from jaxckpt._step.state import TrainState
from jaxckpt._update import as_given


def trace_optimizer(
    optimizer: optax.GradientTransformationExtraArgs, settings: StepSettings, state: TrainState
) -> Any:
    """Its jaxpr for the shapes of a whole state, from gradients to updates, or else None."""

    def whole(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[settings.has_replicas :], leaf.dtype)

    def run(grads: Any, opt_state: Any, params: Any, value: jax.Array) -> Any:
        given = as_given(grads, params), opt_state, params
        updates, opt_state = run_optimizer(optimizer, given, {"value": value})
        return jax.tree.map(lambda _, update: update, params, updates), opt_state

    params, opt_state = jax.tree.map(whole, (state.params, state.opt_state))
    try:
        return jax.make_jaxpr(run)(params, opt_state, params, 0.0)
    except Exception:  # It may need the step's mesh. If it fails in the step too, that is reported.
        return None


def run_optimizer(optimizer: Any, given: tuple[Any, ...], extra: dict[str, Any]) -> Any:
    """`given` are the gradients, the optimizer's state and the parameters."""
    given = _for_lookahead(*given), *given[1:]
    try:
        return optimizer.update(*given, **extra)
    except TypeError as error:
        if error_text.refuses_keyword(error, "value"):  # Some claim to take any, and don't.
            return optimizer.update(*given, **{k: v for k, v in extra.items() if k != "value"})
        if error_text.lacks_a_keyword(error):
            raise ConfigError(
                f"train_step: the optimizer needs more than the gradient and the loss ({error}). "
                "Use jaxckpt.plan in a step of your own."
            ) from error
        raise


def _for_lookahead(grads: Any, opt_state: Any, params: Any) -> Any:
    """`optax.lookahead` takes the gradient of the fast weights alone, and updates both kinds."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, optax.LookaheadState))
    if not any(isinstance(node, optax.LookaheadState) for node in nodes):
        return grads
    if not (isinstance(params, optax.LookaheadParams) and nodes[0] is opt_state):
        raise ConfigError(
            "train_step: optax.lookahead needs two sets of weights, and must enclose the whole "
            "optimizer. Give step.init optax.LookaheadParams.init_synced(params), and read "
            "params.fast in the loss."
        )
    return grads.fast
