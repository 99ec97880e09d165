"""`jaxckpt plan`: whether a model fits, as a table, a page, JSON and an exit status."""

import dataclasses
import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

import jaxckpt
from jaxckpt._cli.loading import find_function, user_code
from jaxckpt._common.files import discard, to_destination, write_text
from jaxckpt._common.shardings import mesh_of, shape_of, spec_of
from jaxckpt._common.sizes import Budget, format_bytes, to_budget
from jaxckpt._common.trees import is_array
from jaxckpt._config import Config
from jaxckpt._errors import BudgetError, ConfigError
from jaxckpt._loss import Loss, check_scalar
from jaxckpt._plan import Plan, outcome_of
from jaxckpt._report.parts import parts_of, sharded_leaves
from jaxckpt._step.placement import data_mesh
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
    html: str | None,
    json_file: str | None,
) -> None:
    _clear_outputs(html, json_file, inputs=[address.rpartition(":")[0], file])
    limit = None if budget is None else to_budget(budget, "--budget")
    config = None if file is None else Config.load(file)
    # The user's file may start JAX's back ends, or want to set them up first.
    if hardware := HARDWARE.get((target or "").strip().lower().partition(":")[0]):
        absent.prepare(hardware.platform)
    try:
        with user_code(address):
            made = _plan_that_fits(_model(address), config, limit, target)
    except BudgetError as error:
        refusal = {"fits": False, "smallest_bytes": error.smallest_bytes, "error": str(error)}
        _write_json(refusal, json_file)
        raise
    if json_file != STDOUT:
        print(made)
    if html is not None:
        with user_code(address):  # The frontier may trace the loss again.
            made.save_html(html)
    outcome = outcome_of(made)
    parts = parts_of(outcome.program, outcome.choice.recipe, outcome.memory)
    figures = {
        "fits": True,
        "target": outcome.program.target.name,
        "budget_bytes": outcome.budget,
        "peak_bytes": made.peak_bytes,
        "baseline_bytes": made.baseline_bytes,
        "host_bytes": made.host_bytes,
        "overhead": made.overhead,
        "microbatches": outcome.program.microbatches,
        "compiler_options": made.compiler_options,
        "peak_parts": {part.name: part.size for part in parts},
        "specs": {path: list(spec_of(x)) for path, x in sharded_leaves(outcome.program).items()},
    }
    _write_json(figures, json_file)


def _clear_outputs(
    html: str | None, json_file: str | None, inputs: Sequence[str | Path | None]
) -> None:
    """Check the files before minutes of planning, and remove those of an earlier run, which would
    say that it fits however this one ends."""
    taken = {os.path.realpath(os.path.expanduser(path)) for path in inputs if path}
    errors = []  # One bad name must not keep the other file from being removed.
    if html == STDOUT:
        errors.append(ConfigError("--html: the page cannot be printed. Give a file's name."))
    for flag, path in (("--json", json_file), ("--html", html)):
        if path is None or path == STDOUT:
            continue
        try:
            file = to_destination(path, flag)
            if (real := os.path.realpath(file)) in taken:
                raise ConfigError(f"{flag}: the command already uses {path!r}. Name another file.")
            taken.add(real)
            discard(file, flag)
        except ConfigError as error:
            errors.append(error)
    if errors:
        raise errors[0]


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


def _plan_that_fits(
    model: Model, config: Config | None, budget: Budget | None, target: str | None
) -> Plan:
    """A plan for `budget`, which the device can hold as well."""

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


def _entry_points(model: Model) -> Any:
    """The module whose `plan` and `train_step` take these parameters."""
    nnx = sys.modules.get("flax.nnx")  # Where it is not loaded, there are no modules.
    return jaxckpt.nnx if nnx is not None and isinstance(model.params, nnx.Module) else jaxckpt


def _plan_gradient(model: Model, budget: Budget | None, target: str | None) -> Plan:
    """The loss may be one written for `train_step` or for `has_aux`."""

    @functools.wraps(model.loss)
    def value(params: Any, batch: Any, keywords: dict[str, Any]) -> Any:
        result = model.loss(params, batch, **keywords)
        has_more = isinstance(result, Loss) or (isinstance(result, tuple) and len(result) == 2)
        loss = result[0] if has_more else result
        check_scalar(loss, "plan", "To return more than the loss, return a pair (loss, aux).")
        return loss

    arguments = model.params, model.batch, _key_for(model)
    return _entry_points(model).plan(value, *arguments, budget=budget, target=target)


def _plan_step(model: Model, config: Config, budget: Budget | None, target: str | None) -> Plan:
    config = dataclasses.replace(config, snapshot_directory=None)  # Planning writes nothing.
    optimizer = optax.adamw(1e-3) if model.optimizer is None else model.optimizer
    mesh = _mesh(model, config, target)
    train_step = _entry_points(model).train_step
    step = train_step(model.loss, optimizer, config, budget=budget, mesh=mesh, target=target)
    shapes = jax.tree.map(lambda leaf: shape_of(leaf) if is_array(leaf) else leaf, model.params)
    return step.plan(step.init(shapes, batch=model.batch, **_key_for(model)), model.batch)


def _mesh(model: Model, config: Config, target: str | None) -> jax.sharding.Mesh | None:
    """The step is data parallel if `sync` asks for it, or the target names several devices."""
    own = mesh_of((model.params, model.batch))
    asks = config.sync is not GradSyncStrategy.SYNCHRONOUS
    if own is not None:
        return own if asks else None
    if asks or ":" in (target or ""):
        return data_mesh(find_target(target).devices)
    return None


def _write_json(figures: dict[str, Any], path: str | None) -> None:
    text = json.dumps(figures) + "\n"
    if path == STDOUT:
        sys.stdout.write(text)
    elif path is not None:
        write_text(path, text, "--json")
