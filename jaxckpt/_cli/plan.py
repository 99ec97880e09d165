"""`jaxckpt plan`: whether a model fits, as a table, a page, JSON and an exit status."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

from jaxckpt._cli.loading import find_function, user_code
from jaxckpt._config import Config
from jaxckpt._errors import BudgetError, ConfigError
from jaxckpt._graph.trace import is_array
from jaxckpt._loss import Loss
from jaxckpt._plan import Plan, plan
from jaxckpt._report.files import write_text
from jaxckpt._shardings import mesh_of, shape_of
from jaxckpt._sizes import Budget, format_bytes, to_budget
from jaxckpt._step.placement import DATA
from jaxckpt._step.step import train_step
from jaxckpt._strategies import GradSyncStrategy
from jaxckpt._targets import absent
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import find_target

STDOUT = "-"


class Model(NamedTuple):
    loss: Callable[..., Any]
    params: Any
    batch: Any
    optimizer: optax.GradientTransformation | None = None


def run(
    address: str,
    budget: str | None,
    target: str | None,
    file: Path | None,
    html: Path | None,
    json_file: str | None,
) -> None:
    limit = None if budget is None else to_budget(budget, "--budget")
    config = None if file is None else Config.load(file)
    for flag, path in (("--html", html), ("--json", json_file)):  # Before minutes of planning.
        if path is not None and not Path(path).expanduser().parent.is_dir():
            raise ConfigError(f"{flag}: the directory of {str(path)!r} does not exist. Make it.")
    # The user's file may start JAX's back ends, or want to set them up first.
    if hardware := HARDWARE.get((target or "").strip().lower().partition(":")[0]):
        absent.prepare(hardware.platform)
    try:
        with user_code(address):
            model = _model(address)
            if config is None and model.optimizer is None:
                made = _plan_gradient(model, limit, target)
            else:
                made = _plan_step(model, config or Config(), limit, target)
    except BudgetError as error:
        refusal = {"fits": False, "smallest_bytes": error.smallest_bytes, "error": str(error)}
        _write_json(refusal, json_file)
        raise
    if json_file != STDOUT:
        print(made)
    if html is not None:
        with user_code(address):  # The frontier may trace the loss again.
            made.save_html(html)
    figures = {
        "fits": True,
        "target": made._figures.target,
        "budget_bytes": made._figures.budget,
        "peak_bytes": made.peak_bytes,
        "baseline_bytes": made.baseline_bytes,
        "host_bytes": made.host_bytes,
        "overhead": made.overhead,
        "microbatches": made._choice.microbatches,
        "compiler_options": made.compiler_options,
    }
    _write_json(figures, json_file)


def _model(address: str) -> Model:
    build = find_function(address)
    if needed := _required(build):
        raise ConfigError(
            f"plan: {address} takes arguments ({', '.join(needed)}). Name a function that takes "
            "none, and returns (loss, params, batch)."
        )
    result = build()
    if not isinstance(result, tuple | list):
        got = "None" if result is None else f"a {type(result).__name__}"
    elif len(result) not in (3, 4):
        got = f"{len(result)} values"
    elif not callable(result[0]):
        got = f"a {type(result[0]).__name__} in the place of the loss function"
    else:
        return Model(*result)
    raise ConfigError(
        f"plan: {address} returned {got}. It must return (loss, params, batch), where loss is a "
        "function of the other two."
    )


def _required(fun: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except ValueError:  # A function written in C may have no signature.
        return []
    open_ended = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters if p.default is p.empty and p.kind not in open_ended]


def _key_for(model: Model) -> dict[str, jax.Array]:
    return {"key": jax.random.key(0)} if "key" in _required(model.loss)[2:] else {}


def _plan_gradient(model: Model, budget: Budget | None, target: str | None) -> Plan:
    """The loss may be one written for `train_step` or for `has_aux`."""

    @functools.wraps(model.loss)
    def value(params: Any, batch: Any, keywords: dict[str, Any]) -> Any:
        result = model.loss(params, batch, **keywords)
        has_more = isinstance(result, Loss) or (isinstance(result, tuple) and len(result) == 2)
        return result[0] if has_more else result

    return plan(value, model.params, model.batch, _key_for(model), budget=budget, target=target)


def _plan_step(model: Model, config: Config, budget: Budget | None, target: str | None) -> Plan:
    config = dataclasses.replace(config, snapshot_directory=None)  # Planning writes nothing.
    optimizer = optax.adamw(1e-3) if model.optimizer is None else model.optimizer
    mesh = _mesh(model, config, target)
    step = train_step(model.loss, optimizer, config, budget=budget, mesh=mesh, target=target)
    shapes = jax.tree.map(lambda leaf: shape_of(leaf) if is_array(leaf) else leaf, model.params)
    made = step.plan(step.init(shapes, **_key_for(model)), model.batch)
    figures = made._figures
    if figures.budget is None and (figures.memory.refused or 0 < figures.room < made.peak_bytes):
        least = _plan_step(model, config, "min", target) if _no_budget(config, budget) else made
        raise BudgetError(
            f"plan: the step needs {format_bytes(made.peak_bytes, round_up=True)}, which is more "
            f"than {figures.target} holds. The smallest budget that works is "
            f"{format_bytes(least.peak_bytes, round_up=True)} ({least.peak_bytes} bytes). "
            'Try --budget "device", or more or larger devices.',
            least.peak_bytes,
        )
    return made


def _no_budget(config: Config, budget: Budget | None) -> bool:
    return budget is None and config.memory.max_memory_usage is None


def _mesh(model: Model, config: Config, target: str | None) -> jax.sharding.Mesh | None:
    """The step is data parallel if `sync` asks for it, or the target names several devices."""
    own = mesh_of((model.params, model.batch))
    asks = config.sync is not GradSyncStrategy.SYNCHRONOUS
    if own is not None:
        return own if asks else None
    if asks or ":" in (target or ""):
        return jax.sharding.Mesh(list(find_target(target).devices), DATA)
    return None


def _write_json(figures: dict[str, Any], path: str | None) -> None:
    text = json.dumps(figures) + "\n"
    if path == STDOUT:
        sys.stdout.write(text)
    elif path is not None:
        write_text(path, text, "--json")
