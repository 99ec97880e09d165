"""Calling the user's optimizer, and tracing it to learn what it does."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from jaxckpt._common import error_text
from jaxckpt._errors import ConfigError
from jaxckpt._hazards import Hazards
from jaxckpt._rewrites.precision.patterns import overwritten
from jaxckpt._settings import StepSettings
from jaxckpt._step.program.frozen import Frozen
from jaxckpt._step.state import TrainState
from jaxckpt._update import as_given


@dataclasses.dataclass(frozen=True, eq=False)
class TracedOptimizer:
    """An optimizer, and what its jaxpr shows for a state of these shapes."""

    transformation: optax.GradientTransformationExtraArgs
    settings: StepSettings
    state: TrainState
    is_idle: bool = False  # For an evaluation: no update runs, and every parameter is frozen.

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The jaxpr from whole gradients to updates, or None if it cannot be traced by itself."""

        def whole(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape[self.settings.has_replicas :], leaf.dtype)

        def run(grads: Any, opt_state: Any, params: Any, value: jax.Array) -> Any:
            given = as_given(grads, params), opt_state, params
            updates, opt_state = run_optimizer(self.transformation, given, {"value": value})
            return jax.tree.map(lambda _, update: update, params, updates), opt_state

        params, opt_state = jax.tree.map(whole, (self.state.params, self.state.opt_state))
        try:
            return jax.make_jaxpr(run)(params, opt_state, params, 0.0)
        except Exception:  # The optimizer may need the mesh. The step reports any real error.
            return None

    @functools.cached_property
    def frozen(self) -> Frozen:
        count, frozen = len(jax.tree.leaves(self.state.params)), Frozen()
        if self.is_idle:
            every = frozenset(range(count))
            return Frozen(unread=every, unchanged=every, uncounted=every)
        if self.jaxpr is not None:
            frozen = Frozen.by(self.jaxpr, count, self.settings.returns_gradient)
        return dataclasses.replace(frozen, overwritten=overwritten(self.state.params))

    @functools.cached_property
    def hazards(self) -> Hazards:
        if self.jaxpr is None:
            return Hazards()
        count = len(jax.tree.leaves(self.state.params))
        return Hazards.of(self.jaxpr, count, self.frozen.unchanged)


def run_optimizer(optimizer: Any, given: tuple[Any, ...], extra: dict[str, Any]) -> Any:
    """Call `optimizer.update` on `given`: the gradients, its state and the parameters."""
    given = _for_lookahead(*given), *given[1:]
    try:
        return optimizer.update(*given, **extra)
    except TypeError as error:
        if error_text.refuses_keyword(error, "value"):  # Some optimizers refuse extra arguments.
            return optimizer.update(*given, **{k: v for k, v in extra.items() if k != "value"})
        if error_text.lacks_a_keyword(error):
            raise ConfigError(
                f"train_step: the optimizer needs more than the gradient and the loss ({error}). "
                "Use jaxckpt.plan in a step of your own."
            ) from error
        raise


def _for_lookahead(grads: Any, opt_state: Any, params: Any) -> Any:
    """The gradient that the optimizer takes. For `optax.lookahead`, that of the fast weights."""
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
