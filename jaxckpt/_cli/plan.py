"""`jaxckpt plan`: whether a model fits, as a table, a page, JSON and an exit status."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxckpt._cli.largest import Largest, LargestSearch
from jaxckpt._cli.loading import find_function, user_code
from jaxckpt._cli.model import Model, check_arguments, default_size, plan_that_fits, to_model
from jaxckpt._common.files import discard, to_destination, write_text
from jaxckpt._common.shardings import spec_of
from jaxckpt._common.sizes import Budget, to_budget
from jaxckpt._config import Config
from jaxckpt._errors import BudgetError, ConfigError
from jaxckpt._plan import Plan, outcome_of
from jaxckpt._report.parts import parts_of, sharded_leaves
from jaxckpt._targets import absent
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import find_target

STDOUT = "-"


def run(options: Namespace) -> None:
    if options.function is None and ":" in (options.json or ""):  # A bare --json came first.
        options.function, options.json = options.json, STDOUT
    if options.function is None:
        options.refuse("name what to plan, as FILE.py:FUNCTION or MODULE:FUNCTION")
    address, target, varied = options.function, options.target, options.largest
    _clear_outputs(options.html, options.json, inputs=[address.rpartition(":")[0], options.config])
    limit = None if options.budget is None else to_budget(options.budget, "--budget")
    config = None if options.config is None else Config.load(options.config)
    # The user's file may start JAX's back ends, or want to set them up first.
    if hardware := HARDWARE.get((target or "").strip().lower().partition(":")[0]):
        absent.prepare(hardware.platform)
    largest = None
    try:
        with user_code(address):
            build = find_function(address)
            check_arguments(build, address, varied)
            if varied is None:
                made = plan_that_fits(_model(build(), options), config, limit, target)
            else:
                largest = _largest(build, options, config, limit)
                made = largest.plan
    except BudgetError as error:
        refusal = {"fits": False, "smallest_bytes": error.smallest_bytes, "error": str(error)}
        _write_json(refusal if varied is None else refusal | {"largest": None}, options.json)
        raise
    if options.json != STDOUT:
        print(made if largest is None else f"{largest.verdict}\n\n{made}")
    if options.html is not None:
        with user_code(address):  # The frontier may trace the loss again.
            made.save_html(options.html)
    figures = _figures(made)
    if largest is not None:
        figures |= {"largest": largest.value, "limited_by": largest.limited_by}
    _write_json(figures, options.json)


def _model(built: Any, options: Namespace) -> Model:
    model = to_model(built, options.function)
    return model.compacted() if options.compact else model


def _largest(
    build: Callable[..., Any], options: Namespace, config: Config | None, budget: Budget | None
) -> Largest:
    address, target, name = options.function, options.target, options.largest
    start, hardware = default_size(build, address, name), find_target(target)
    if budget is None and config is not None and config.memory.max_memory_usage is not None:
        budget = to_budget(config.memory.max_memory_usage, "max_memory_usage")
    if isinstance(budget, int):
        limit = min(budget, hardware.room or budget)
    else:  # "min" sets no limit, and with no budget a step would not save all that it can.
        budget, limit = "device", hardware.memory_limit()

    def plan_at(value: int) -> Plan:
        with user_code(address):
            return plan_that_fits(_model(build(**{name: value}), options), config, budget, target)

    return LargestSearch(name, plan_at, limit).run(start)


def _figures(made: Plan) -> dict[str, Any]:
    outcome = outcome_of(made)
    parts = parts_of(outcome.program, outcome.choice.recipe, outcome.memory)
    return {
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


def _clear_outputs(
    html: str | None, json_file: str | None, inputs: Sequence[str | Path | None]
) -> None:
    """Check the output paths before minutes of planning. Remove an earlier run's files, which would
    say that the model fits however this run ends."""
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


def _write_json(figures: dict[str, Any], path: str | None) -> None:
    text = json.dumps(figures) + "\n"
    if path == STDOUT:
        sys.stdout.write(text)
    elif path is not None:
        write_text(path, text, "--json")
