"""`train_step`, `plan` and `remat` for functions that take Flax NNX models and change them."""

import dataclasses
import functools
import inspect
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxckpt import _plan, _remat
from jaxckpt._common.trees import difference
from jaxckpt._config import Config, MemoryOptimizationConfig
from jaxckpt._errors import ConfigError
from jaxckpt._loss import Loss, as_loss, check_pair
from jaxckpt._report.verify.comparison import Comparison, comparison_of, differentiated
from jaxckpt._rewrites.precision.mixed_loss import in_precision
from jaxckpt._step.driver.configuring import step_config
from jaxckpt._step.driver.for_plain_jax import model_of
from jaxckpt._step.driver.train_step import TrainStep
from jaxckpt._step.inputs.placement import data_axis
from jaxckpt._step.start.makers import Makers, check_no_arguments
from jaxckpt._step.state import Edited, TrainState
from jaxckpt._strategies import GradientCheckpointingStrategy, Strategy

__all__ = ["plan", "remat", "train_step"]


def _for_this_replica(keys: jax.Array) -> jax.Array:
    index = jax.lax.axis_index(data_axis())
    return jax.vmap(lambda key: jax.random.fold_in(key, index))(keys.ravel()).reshape(keys.shape)


def _split(model: Any, wrt: nnx.filterlib.Filter, caller: str) -> Any:
    """The model's structure, the variables to train, and the others."""
    if not isinstance(model, nnx.Module):
        raise ConfigError(f"{caller}: {type(model).__name__} is not an nnx.Module.")
    parts: Any = nnx.split(model, wrt, ...)
    if not jax.tree.leaves(parts[1]):
        raise ConfigError(f"wrt: {wrt!r} matches none of the model's variables.")
    return parts


def _with_changes(objects: Any, run: Callable[[], Any]) -> tuple[Any, Any]:
    """The result of `run()`, and the variables of `objects` that it changes or adds."""
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(objects))}
    result = run()
    changed = [
        (path, variable)
        for path, variable in nnx.to_flat_state(nnx.state(objects))
        if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
    ]
    return result, nnx.from_flat_state(changed)


def _are_weights(state: Any) -> Any:
    return nnx.map_state(lambda _, x: jax.tree.map(lambda _: isinstance(x, nnx.Param), x), state)


def _sown(state: Any, run: Callable[[], dict[Any, Any]]) -> set[Any]:
    """The paths of values left by `Module.sow`: the tuples that `run()` lengthens or pops."""
    variables = (pair for pair in nnx.to_flat_state(state) if isinstance(pair[1], nnx.Variable))
    tuples = {path: x for path, each in variables if type(x := each.get_value()) is tuple}
    if not tuples:
        return set()
    lengths: dict[Any, int] = {}
    jax.eval_shape(
        lambda: lengths.update({at: len(x.get_value()) for at, x in run().items() if at in tuples})
    )
    return {path for path, before in tuples.items() if lengths.get(path) != len(before)}


class _ModelStep(TrainStep):
    """A step whose `params` are a model's `wrt` variables, and whose `model_state` is the rest."""

    def __init__(self, *args: Any, wrt: nnx.filterlib.Filter) -> None:
        self._wrt = wrt
        self._graphdef: Any = None
        super().__init__(*args)

    def _as_called(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(params: Any, state: Any, batch: Any, given: Any) -> tuple[Loss, dict[Any, Any]]:
            """Run the loss, and return it with the model's variables afterwards, by path."""
            model = self._merge(params, state)
            result = loss_fn(model, batch, **given)
            loss = as_loss(result)
            if loss.model_state is not None:
                raise ConfigError(
                    "nnx.train_step: the model holds its own state. Leave Loss.model_state out."
                )
            return loss, dict(nnx.to_flat_state(nnx.state(model)))

        has_replicas = self._mesh is not None and self._settings.has_replicas

        @functools.wraps(loss_fn, updated=())
        def model_loss(params: Any, batch: Any, /, model_state: Any, **given: Any) -> Loss:
            sown = _sown(model_state, lambda: call(params, model_state, batch, given)[1])
            # Each replica derives its own keys, which are not stored: only their counts advance.
            is_own = nnx.filterlib.to_predicate(nnx.RngKey if has_replicas else False)

            def as_seen(path: Any, x: Any) -> Any:
                if path in sown:
                    return x.replace(())
                return jax.tree.map(_for_this_replica, x) if is_own(path, x) else x

            loss, now = call(params, nnx.map_state(as_seen, model_state), batch, given)

            def next_value(path: Any, old: Any) -> Any:
                """A variable's next value. Whatever the model sows, adds or drops is not kept."""
                new = now.get(path, old)
                is_transient = isinstance(old, nnx.Intermediate) and difference(new, "", old, "")
                return old if path in sown or is_own(path, old) or is_transient else new

            after = Edited(*(nnx.map_state(next_value, x) for x in (model_state, params)))
            is_edited = any(map(operator.is_not, *map(jax.tree.leaves, (after.params, params))))
            return loss._replace(model_state=after if is_edited else after.model_state)

        return in_precision(model_loss, self._settings, _are_weights)

    def init(  # type: ignore[override]
        self, model: Any, *, key: Any = None, batch: Any = None, copy: bool = True, **arguments: Any
    ) -> TrainState:
        """The first state, from a model or a function of no arguments that makes one."""
        if "model_state" in arguments:
            raise ConfigError(
                "nnx.train_step: the model holds its own state, so step.init takes no model_state. "
                "Make frozen weights a part of the model, and leave them out of `wrt`."
            )
        makers = Makers(self._mesh)
        if not isinstance(model, nnx.Module) and callable(model):
            make = model
            check_no_arguments(make, "the model")
            parts = makers.result_of(
                lambda: _split(make(), self._wrt, "nnx.train_step"), "the model"
            )
        else:
            parts = _split(model, self._wrt, "nnx.train_step")
        graphdef, params, rest = parts
        self._graphdef = self._same_model(self._graphdef, graphdef, self._graphdef == graphdef)
        return self._start((params, key, rest), makers, batch, copy, arguments)

    def model(self, state: TrainState) -> Any:
        """The model that `state` holds. The two share arrays, which the next step donates."""
        state = model_of(state, self._is_users_layout)
        return self._merge(state.params, state.model_state)

    def _merge(self, *states: Any) -> Any:
        if self._graphdef is None:
            raise ConfigError("nnx.train_step: call step.init(model) first, also when resuming.")
        return nnx.merge(self._graphdef, *states, copy=True)


def train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    config: Config | None = None,
    *,
    wrt: nnx.filterlib.Filter = nnx.Param,
    budget: int | float | str | None = None,
    mesh: Mesh | None = None,
    target: str | None = None,
    saved: str | os.PathLike[str] | None = None,
    **fields: Any,
) -> _ModelStep:
    """`jaxckpt.train_step` for a `loss_fn(model, batch)`.

    Start with `state = step.init(model)`, and get the trained model with `step.model(state)`.
    Only the variables that match `wrt` are trained. The others (frozen weights, batch statistics
    and random streams) are carried, and get no gradient, accumulator or optimizer state.

    Args:
        loss_fn: A function of `(model, batch)` that returns a scalar or a `Loss`.
        optimizer: Any optax transformation, and not an `nnx.Optimizer`.
        config: The step's settings.
        wrt: A filter for the variables to train.
        budget: Bytes per device, for the whole step.
        mesh: The devices that the step may use.
        target: Hardware to plan for, present or not.
        saved: A file from `step.plan(...).save`, to use in place of a search.
        **fields: Settings that override those of `config`.

    Returns:
        A `TrainStep` whose `init` takes the model.

    Raises:
        ConfigError: An argument or a setting cannot be used.

    Examples:
        >>> from flax import nnx
        >>> model, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jnp.ones((8, 4))
        >>> def loss(model, x):
        ...     return (model(x) ** 2).mean()
        >>> step = jaxckpt.nnx.train_step(loss, optax.sgd(0.1))
        >>> state, metrics = step(step.init(model), x)
        >>> bool(loss(step.model(state), x) < metrics["loss"])
        True
    """
    if isinstance(optimizer, nnx.Optimizer):
        raise ConfigError(
            "nnx.train_step: the step holds the optimizer's state itself. Give it the optax "
            "transformation (optimizer.tx) and wrt=, or keep your own step with jaxckpt.nnx.plan."
        )
    config = step_config(config, budget, fields)
    return _ModelStep(loss_fn, optimizer, config, mesh, target, saved, wrt=wrt)


def plan(
    fun: Callable[..., Any],
    model: nnx.Module,
    *args: Any,
    wrt: nnx.filterlib.Filter = nnx.Param,
    budget: int | float | str | None = None,
    target: str | None = None,
    has_aux: bool = False,
    memory: MemoryOptimizationConfig | None = None,
    saved: str | os.PathLike[str] | None = None,
    argnums: int | Sequence[int] = 0,
    tune: bool = False,
) -> _plan.Plan:
    """`jaxckpt.plan` for a `fun(model, *args)`, differentiated in the variables that match `wrt`.

    Give the plan's `fn` to `nnx.value_and_grad`. What it changes in the model stays changed.
    Planning itself changes nothing.

    Args:
        fun: A loss function whose first argument is the model.
        model: An `nnx.Module`.
        *args: The other arguments of `fun`, or shapes for them.
        wrt: A filter for the variables that you will differentiate in.
        budget: Bytes per device, for the gradient.
        target: Hardware to plan for, present or not.
        has_aux: Whether `fun` returns a pair of the loss and something else.
        memory: What may be done to save memory.
        saved: A file from `Plan.save`, to use in place of a search.
        argnums: The arguments to differentiate in, of which the model is 0. With `()` there is no
            gradient, and `fun` may return anything.
        tune: Whether to time a few plans that fit, and take the fastest. The model stays as it is.

    Returns:
        A `Plan` whose `fn` takes the model, as `fun` does.

    Raises:
        BudgetError: No plan fits.
        ConfigError: `model` is not a module, or `wrt` matches none of its variables.

    Examples:
        >>> from flax import nnx
        >>> model, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jnp.ones((8, 4))
        >>> def loss(model, x):
        ...     return (model(x) ** 2).mean()
        >>> plan = jaxckpt.nnx.plan(loss, model, x, budget="1MiB")
        >>> value, grads = nnx.value_and_grad(plan.fn)(model, x)
        >>> sorted(grads)
        ['bias', 'kernel']
    """
    if not callable(fun):
        raise ConfigError(
            "nnx.plan: give a function and its arguments, as in plan(loss_fn, model, batch)."
        )
    argnums = _plan.to_argnums(argnums, 1 + len(args))
    if argnums and 0 not in argnums and not differentiated(args, [at - 1 for at in argnums]):
        raise ConfigError(
            f"nnx.plan: argnums={argnums} names no floating-point array, so there is no gradient "
            "to plan. The model is 0, and () stands for no gradient."
        )
    pure_argnums = [at and at + 2 for at in argnums]  # The model becomes three arguments.

    def as_pure(fun: Callable[..., Any]) -> Callable[..., Any]:
        def pure(params: Any, rest: Any, graphdef: Any, *args: Any, **kwargs: Any) -> Any:
            model = nnx.merge(graphdef, params, rest, copy=True)
            result, changed = _with_changes(model, lambda: fun(model, *args, **kwargs))
            loss, aux = check_pair(result, "nnx.plan") if has_aux else (result, None)
            return loss, (aux, changed)

        pure.__name__ = getattr(fun, "__name__", "the loss")
        return pure

    def compare(planned: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
        graphdef, params, rest = _split(args[0], wrt, "plan.verify")
        pure_args = (params, rest, graphdef, *args[1:])
        return comparison_of(as_pure(planned), as_pure(fun), pure_args, kwargs, pure_argnums)

    graphdef, params, rest = _split(model, wrt, "nnx.plan")
    options: Any = {"budget": budget, "target": target, "memory": memory, "saved": saved}
    options |= {"has_aux": True, "argnums": pure_argnums, "tune": tune}
    found = _plan.plan(as_pure(fun), params, rest, graphdef, *args, **options)

    @functools.wraps(fun, updated=())
    def planned(model: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        graphdef, params, rest = _split(model, wrt, "nnx.plan")
        loss, (aux, changed) = found.fn(params, rest, graphdef, *args, **kwargs)
        nnx.update(model, changed)
        return (loss, aux) if has_aux else loss

    return dataclasses.replace(found, fn=planned, _compare=compare)


def remat(
    fun: Callable[..., Any],
    strategy: Strategy | str = GradientCheckpointingStrategy.BALANCED,
    *,
    memory: MemoryOptimizationConfig | None = None,
) -> Callable[..., Any]:
    """`jaxckpt.remat` for an NNX module, or a function of some. Its changes to them are kept.

    Args:
        fun: A module, a module's method, or a function whose arguments hold modules.
        strategy: What to recompute, as in `jaxckpt.remat`.
        memory: The thresholds of `"balanced"`, or a budget in their place.

    Returns:
        A function with the same arguments, results and gradients.

    Raises:
        ConfigError: `fun` cannot be called, or a setting cannot be used.

    Examples:
        >>> from flax import nnx
        >>> model, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jnp.ones((8, 4))
        >>> bool(jnp.allclose(jaxckpt.nnx.remat(model, "checkpointing")(x), model(x)))
        True
    """
    if _remat.remat(fun, strategy, memory=memory) is fun:  # Also checks the arguments.
        return fun

    # A module, or its method, has state of its own.
    owner, function = None, fun
    if isinstance(fun, nnx.Module):
        owner, function = fun, type(fun).__call__
    elif inspect.ismethod(fun) and isinstance(fun.__self__, nnx.Module):
        owner, function = fun.__self__, fun.__func__

    @functools.wraps(fun, updated=())
    def pure(state: Any, merge: Callable[[Any], Any]) -> tuple[Any, Any]:
        module, args, kwargs = call = merge(state)
        own = [] if module is None else [module]
        return _with_changes(call, lambda: function(*own, *args, **kwargs))

    recomputed = _remat.remat(pure, strategy, memory=memory)

    @functools.wraps(fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        graphdef, state = nnx.split((owner, args, kwargs))
        result, changed = recomputed(state, lambda state: nnx.merge(graphdef, state, copy=True))
        nnx.update((owner, args, kwargs), changed)
        return result

    return wrapped
