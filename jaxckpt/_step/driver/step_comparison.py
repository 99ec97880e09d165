"""What `plan.verify` compares for a step's plan."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jaxckpt._common.shardings import replicated
from jaxckpt._common.trees import difference, structure_of
from jaxckpt._errors import ConfigError
from jaxckpt._loss import Loss
from jaxckpt._report.verify.comparison import Comparison, Function, loss_and_others
from jaxckpt._search.lever import Recipe
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.padding import padded
from jaxckpt._step.inputs.storage import Storage, part_bytes, streamed
from jaxckpt._step.program.loss_rewrites import GatherWeights
from jaxckpt._step.program.separate_losses import SeparateLosses
from jaxckpt._step.program.step_program import StepProgram
from jaxckpt._step.program.whole import inputs_of
from jaxckpt._step.state import TrainState
from jaxckpt._update import times


def step_comparison(
    program: StepProgram, recipe: Recipe, state: TrainState, batch: Any
) -> Comparison:
    """Set the gradient as the step takes it against that of the plain loss on the whole batch."""
    if not program.target.present:
        raise ConfigError(
            f"plan.verify: the step is planned for {program.target.name}, which is not here. "
            "Verify it there, or verify a step that has no `target`."
        )
    planned_for = padded(program.job.state), program.job.batch
    if problem := difference((state, batch), "arguments", planned_for, "planned"):
        raise ConfigError(
            f"plan.verify: {problem}. Give a state and a batch like those of step.plan."
        )
    separate, left_out = program.batching, list[str]()
    if isinstance(separate, SeparateLosses):
        count, placement = separate.count, program.job.placement
        left_out.append(f"Microbatches 2 to {count}, and their sum: only the first was run.")
        rows = separate.sizes[0][1] * separate.blocks
        rows *= placement.devices if placement.replicas else 1
        feed = Feed.of(jax.device_get(batch))
        batch = feed.with_batch(jax.tree.map(lambda x: x[:rows] if jnp.ndim(x) else x, feed.batch))
    simple = _for_one_gradient(program, batch)
    recipe = recipe if simple.profile.graph.structure == program.profile.graph.structure else ()
    job, whole = simple.job, batch
    if job.placement.spreads_batch:
        whole = jax.device_put(batch, jax.tree.map(lambda x: x.sharding, job.as_traced(job.batch)))
        batch = simple.feeding.placed(batch)
    trained = job.frozen.trained(state.params)
    others = job.frozen.with_trained(state.params, [None] * len(trained))
    arrays = jax.tree.leaves(state.replace(params=None, opt_state=None))
    bare = structure_of(padded(job.state).replace(params=None)).unflatten(arrays)
    rest = jax.tree.leaves(others), bare, whole, batch

    def with_state(fun: Callable[..., Any]) -> Function:
        def run(params: list[Any], rest: Any) -> Any:
            frozen, untrained = iter(rest[0]), job.frozen.unread
            own, tree = iter(params), structure_of(state.params)
            leaves = [next(frozen if at in untrained else own) for at in range(tree.num_leaves)]
            return fun(rest[1].replace(params=tree.unflatten(leaves)), *rest[2:])

        return run

    size = part_bytes(program.job.state)
    return Comparison(
        _with_own_gradient(
            with_state(lambda state, _, batch: _planned(simple, recipe, state, batch))
        ),
        with_state(lambda state, whole, _: _plain(simple, state, whole)),
        trained,
        rest,
        types={},
        context=job.placement.context,
        left_out=tuple(left_out),
        fetching=lambda fun: streamed(fun, (), size, (trained, rest)),
        has_whole_gradient=program.gradient_share == 1 and program.storage == Storage(),
    )


def _for_one_gradient(program: StepProgram, batch: Any) -> StepProgram:
    """`program` with no optimizer, and with one loss whose gradient ends up whole on the device."""
    old, parts = program.job, program.parts
    job = old.with_same_loss(state=old.state.replace(opt_state=None))
    if not old.settings.takes_mean:
        is_split = isinstance(program.batching, SeparateLosses)
        shapes, parts = old.placement.batch_shapes(batch) if is_split else old.batch, 1
        settings = dataclasses.replace(old.settings, takes_mean=True)
        job = dataclasses.replace(job, settings=settings, batch=shapes)
    simple = dataclasses.replace(program, job=job, storage=Storage(), step_rewrites=())
    return simple.in_parts(parts)


def _compared(loss: Loss, state: TrainState, has_weight: bool) -> tuple[jax.Array, dict[str, Any]]:
    value = loss.value if state.loss_scale is None else times(loss.value, state.loss_scale.scale)
    return loss_and_others(loss._replace(value=value, weight=loss.weight if has_weight else None))


def _planned(program: StepProgram, recipe: Recipe, state: TrainState, batch: Any) -> Any:
    placement = program.job.placement

    def on_device(state: TrainState, batch: Any) -> Any:
        grads, reported, _ = program.gradient(recipe, state, batch)
        return grads, _compared(reported, state, program.share.shapes.weight is not None)

    specs: Any = list(map(placement.manual_spec, program.combiner.gradients)), P()
    specs = P(placement.axis) if placement.replicas else specs
    grads, (value, others) = program.batching.on_each_device(on_device, specs)(state, batch)
    return [times(grad, 1 / value.size) for grad in grads], (value.mean(), others)


def _with_own_gradient(fun: Callable[[list[Any], Any], Any]) -> Function:
    """Wrap `fun`, which returns a gradient and results, so that JAX uses that gradient."""

    def backward(kept: Any, cotangents: Any) -> Any:
        return [times(grad, cotangents[0]) for grad in kept], None

    def forward(params: list[Any], rest: Any) -> Any:
        grads, results = fun(params, rest)
        return results, [grad.astype(x.dtype) for grad, x in zip(grads, params, strict=True)]

    function = jax.custom_vjp(lambda params, rest: fun(params, rest)[1])
    function.defvjp(forward, backward)
    return function


def _plain(program: StepProgram, state: TrainState, batch: Any) -> Any:
    """The plain loss. Every device runs the whole batch, and the first device's result counts."""
    job, share, placement = program.job, program.share, program.job.placement

    def on_device(state: TrainState, batch: Any) -> Any:
        arrays = inputs_of(state, batch, program.key_of(state))
        whole = share.whole
        for split in placement.splits:
            dims = job.stored_dims(split.axis)
            whole = whole if set(dims) == {None} else GatherWeights(dims, split)(whole)
        replays = program.traced_loss.replays
        run = dataclasses.replace(whole, replays=replays).run_unchanged
        # The step raises a check that fails. Here the two sides are compared all the same.
        results = checkify.checkify(run)(arrays)[1] if share.has_checks else run(arrays)
        found = _compared(share.loss_of(list(map(jnp.asarray, results))), state, has_weight=True)
        return jax.tree.map(lambda x: x[None], found) if placement.synchronizes else found

    shapes = job.state, job.as_traced(job.batch)
    found = job.within_mesh(on_device, shapes, P(placement.axes))(state, batch)
    value, others = (
        jax.tree.map(lambda x: replicated(x)[0], found) if placement.synchronizes else found
    )
    return value.mean(), others
