"""What `plan.verify` compares for a step's plan."""

import dataclasses
import functools
from typing import Any

import jax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jaxckpt._common.trees import difference, flatten
from jaxckpt._errors import ConfigError
from jaxckpt._search.lever import Recipe
from jaxckpt._step.hosting import making, part_bytes
from jaxckpt._step.placement import DATA
from jaxckpt._step.program import StepProgram
from jaxckpt._step.state import TrainState
from jaxckpt._update import times
from jaxckpt._verify.comparison import Comparison, loss_and_others


def step_comparison(
    program: StepProgram, recipe: Recipe, state: TrainState, batch: Any
) -> Comparison:
    """The loss on the first microbatch as the step runs it, with `recipe` and without."""
    split, objective, placement = program.split, program.objective, program.loss.placement
    if not program.target.present:
        raise ConfigError(
            f"plan.verify: the step is planned for {program.target.name}, which is not here. "
            "Verify it there, or verify a step that has no `target`."
        )
    planned_for = program.loss.state, program.loss.batch
    if problem := difference((state, batch), "arguments", planned_for, "planned"):
        raise ConfigError(
            f"plan.verify: {problem}. Give a state and a batch like those of step.plan."
        )
    leaves, treedef = flatten(state.params)
    bare = dataclasses.replace(program.loss, state=program.loss.state.replace(opt_state=None))

    def on_device(recipe: Recipe, state: TrainState, batch: Any) -> Any:
        rows = split.take(batch, 0, split.sizes[0][1])
        run = functools.partial(objective.loss, recipe, state, rows, state.key)
        # The step raises a check that fails. Here the two sides are compared all the same.
        loss = checkify.checkify(run)()[1] if objective.has_checks else run()
        if state.loss_scale is not None:
            loss = loss._replace(value=times(loss.value, state.loss_scale.scale))
        results = loss_and_others(loss)
        return jax.tree.map(lambda x: x[None], results) if placement.synchronizes else results

    def loss(recipe: Recipe, params: list[Any], rest: Any) -> Any:
        run = bare.on_each_device(functools.partial(on_device, recipe), P(DATA))
        values, others = run(rest[0].replace(params=treedef.unflatten(params)), rest[1])
        return values.mean(), others

    if placement.data_parallel:
        batch = jax.device_put(batch, jax.tree.map(lambda x: x.sharding, program.loss.batch))
    planned, plain = (functools.partial(loss, each) for each in (recipe, ()))
    rest = state.replace(params=None, opt_state=None), batch
    others = f"Microbatches 2 to {split.count}, and their sum: only the first was run."
    left_out = (others,) if split.count > 1 else ()
    size = part_bytes(program.loss.state)
    return Comparison(
        planned,
        plain,
        leaves,
        rest,
        types={},
        context=placement.context,
        left_out=left_out,
        fetching=lambda fun: making(fun, (), size, (leaves, rest)),
        has_whole_gradient=not (program.passes or program.hosting or program.scatters),
    )
