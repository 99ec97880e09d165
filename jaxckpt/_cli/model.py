"""The model that the user's function returns to `jaxckpt plan`, and planning for it."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import optax

import jaxckpt
from jaxckpt._common.shardings import mesh_of, shape_of
from jaxckpt._common.signatures import parameters_of, required
from jaxckpt._common.sizes import Budget, format_bytes
from jaxckpt._common.trees import is_array
from jaxckpt._config import Config
from jaxckpt._errors import BudgetError, ConfigError, did_you_mean
from jaxckpt._loss import Loss, check_scalar
from jaxckpt._plan import Plan, outcome_of
from jaxckpt._step.inputs.placement import data_mesh
from jaxckpt._strategies import GradSyncStrategy
from jaxckpt._targets.target import find_target

_USUAL_OPTIMIZER = optax.adamw(1e-3)


class Model(NamedTuple):
    loss: Callable[..., Any]
    params: Any
    batch: Any
    optimizer: optax.GradientTransformation | None = None
    model_state: Any = None
    wrt: Any = None  # An NNX module's filter of trained variables, in place of `model_state`.

    def compacted(self) -> "Model":
        return self._replace(optimizer=jaxckpt.compact(self.optimizer or _USUAL_OPTIMIZER))


def check_arguments(build: Callable[..., Any], address: str, varied: str | None) -> None:
    """Raise unless `build` takes `varied`, the keyword of `--largest`, and needs nothing else."""
    parameters = parameters_of(build) or []
    if varied is not None:
        by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        names = [p.name for p in parameters if p.kind in by_name]
        if varied not in names and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            hint = did_you_mean(varied, names) or " Name its size, as `rows` in build(rows=8)."
            raise ConfigError(f"--largest: {address} has no keyword {varied!r}.{hint}")
    if needed := [name for name in required(parameters) if name != varied]:
        raise ConfigError(
            f"plan: {address} takes arguments ({', '.join(needed)}). Give them defaults, or name "
            "a function that takes none, and returns (loss, params, batch)."
        )


def default_size(build: Callable[..., Any], address: str, name: str) -> int:
    """The default of the integer keyword `name`, or 1 if it has no positive default."""
    defaults = {p.name: p.default for p in parameters_of(build) or () if p.default is not p.empty}
    default = defaults.get(name)
    if default is None:
        return 1
    if isinstance(default, bool) or not isinstance(default, Integral):
        raise ConfigError(
            f"--largest: {name} is {default!r} by default in {address}. Name a keyword that is an "
            "integer, such as the rows, the length or the layers."
        )
    return max(int(default), 1)


def to_model(result: Any, address: str) -> Model:
    if not isinstance(result, tuple | list):
        got = "None" if result is None else f"a {type(result).__name__}"
    elif len(result) not in (3, 4, 5):
        got = f"{len(result)} values"
    elif not callable(result[0]):
        got = f"a {type(result[0]).__name__} in the place of the loss function"
    elif len(result) > 3 and result[3] is not None and not hasattr(result[3], "init"):
        got = f"a {type(result[3]).__name__} in the place of the optimizer"
    else:
        model = Model(*result)
        if _is_nnx(model.params):
            return model._replace(model_state=None, wrt=model.model_state)
        return model
    raise ConfigError(
        f"plan: {address} returned {got}. It must return (loss, params, batch), where loss is a "
        "function of the other two. An optimizer or None may follow, and then frozen weights."
    )


def _loss_keywords(model: Model) -> dict[str, Any]:
    """The keywords that the loss takes beside the parameters and the batch."""
    keywords: dict[str, Any] = {}
    if "key" in required(parameters_of(model.loss))[2:]:
        keywords["key"] = jax.random.key(0)
    if model.model_state is not None:
        keywords["model_state"] = _shapes(model.model_state)
    return keywords


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: shape_of(leaf) if is_array(leaf) else leaf, tree)


def plan_that_fits(
    model: Model, config: Config | None, budget: Budget | None, target: str | None
) -> Plan:
    """A plan for `budget`. Raises `BudgetError` too if the device cannot hold that plan."""

    def plan_for(budget: Budget | None) -> Plan:
        if config is None and model.optimizer is None:
            return _plan_gradient(model, budget, target)
        return _plan_step(model, config or Config(), budget, target)

    made = plan_for(budget)
    outcome = outcome_of(made)
    if not outcome.exceeds_device:
        return made
    least = made if budget == "min" else plan_for("min")
    needed, smallest = (format_bytes(each.peak_bytes, round_up=True) for each in (made, least))
    smallest += f" ({least.peak_bytes} bytes)"
    advice = f'The smallest budget that works is {smallest}. Try --budget "device".'
    if outcome_of(least).exceeds_device:
        advice = (
            f"Even the leanest plan needs {smallest}, so no budget works there. Try a smaller "
            "batch, a narrower dtype, or more or larger devices."
        )
    room = f" ({format_bytes(outcome.room)})" if outcome.room else ""
    raise BudgetError(
        f"plan: this needs {needed}, which is more than {outcome.program.target.name} holds{room}. "
        f"{advice}",
        least.peak_bytes,
    )


def _is_nnx(params: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # If NNX is not imported, no module exists.
    return nnx is not None and isinstance(params, nnx.Module)


def _entry_point(name: str, model: Model) -> Callable[..., Any]:
    """The function `name` of `jaxckpt`, or of `jaxckpt.nnx` if the model is an NNX module."""
    function = getattr(jaxckpt.nnx if _is_nnx(model.params) else jaxckpt, name)
    return function if model.wrt is None else functools.partial(function, wrt=model.wrt)


def _plan_gradient(model: Model, budget: Budget | None, target: str | None) -> Plan:
    """Plan the gradient alone. The loss may be written for `train_step` or for `has_aux`."""

    @functools.wraps(model.loss)
    def value(params: Any, batch: Any, keywords: dict[str, Any]) -> Any:
        result = model.loss(params, batch, **keywords)
        has_more = isinstance(result, Loss) or (isinstance(result, tuple) and len(result) == 2)
        loss = result[0] if has_more else result
        check_scalar(loss, "plan", "To return more than the loss, return a pair (loss, aux).")
        return loss

    arguments = model.params, model.batch, _loss_keywords(model)
    return _entry_point("plan", model)(value, *arguments, budget=budget, target=target)


def _plan_step(model: Model, config: Config, budget: Budget | None, target: str | None) -> Plan:
    config = dataclasses.replace(config, snapshot_directory=None)  # Planning writes nothing.
    optimizer = _USUAL_OPTIMIZER if model.optimizer is None else model.optimizer
    mesh = _mesh(model, config, target)
    train_step = _entry_point("train_step", model)
    step = train_step(model.loss, optimizer, config, budget=budget, mesh=mesh, target=target)
    # Given the batch, `init` lets the plan shard the state, or keep it on the host.
    state = step.init(_shapes(model.params), batch=model.batch, **_loss_keywords(model))
    return step.plan(state, model.batch)


def _mesh(model: Model, config: Config, target: str | None) -> jax.sharding.Mesh | None:
    """The mesh for a data-parallel step, if `sync` or a target of several devices asks for one."""
    own = mesh_of((model.params, model.batch, model.model_state))
    asks = config.sync is not GradSyncStrategy.SYNCHRONOUS
    if own is not None:
        return own if asks else None
    if asks or ":" in (target or ""):
        return data_mesh(find_target(target).devices)
    return None
