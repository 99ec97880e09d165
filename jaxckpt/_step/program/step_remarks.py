"""What reports say of a step: where its rows are tied, and what to do if its state is too large."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.sizes import format_bytes
from jaxckpt._compact.transformation import compact
from jaxckpt._errors import ConfigError
from jaxckpt._graph.equations import flops
from jaxckpt._graph.graph import Node, nbytes, type_text
from jaxckpt._graph.source import user_line
from jaxckpt._graph.without_rules import REASONS
from jaxckpt._partition.layout import Demand, Tie
from jaxckpt._partition.stages import Stages
from jaxckpt._search.lever import Remark
from jaxckpt._step.inputs.placement import Placement, one_replica
from jaxckpt._step.program.job import Job
from jaxckpt._step.state import positions_of
from jaxckpt._text import printable

_MOST_REMARKS = 3
_NOTABLE_SHARE = 0.1
_CLEARLY_LESS = 0.8


def advice_on_state(job: Job) -> str:
    smaller = "a leaner optimizer such as Adafactor, or a smaller model"
    weights = jax.tree.leaves(positions_of(job.state).params)
    if job.placement.replicas:
        remedy = 'sync="synchronous", under which it can be sharded'
    elif job.target.hardware.host_bytes_per_second and not job.movable:
        remedy = "step.init(..., batch=batch), which lets the planner shard it or stream it"
    elif job.placement.devices == 1:
        remedy = "sharding it, by giving train_step a mesh"
        remedy += "" if job.movable else " and step.init a batch"
    elif not job.movable:
        remedy = "step.init(..., batch=batch), which lets the planner shard it"
    elif not job.movable.issuperset(weights):
        remedy = "giving step.init weights with no sharding, since any that they have is kept"
    else:
        remedy = "more devices"
    return f"Recomputation cannot shrink the state: try {remedy}, {smaller}"


def size_if_compact(job: Job) -> str:
    """A sentence on what the state would take under `compact`, if that is clearly less."""
    state = jax.tree.map(one_replica, job.state) if job.placement.replicas else job.state

    def size(params: Any) -> int:
        opt_state = jax.eval_shape(compact(job.optimizer.transformation).init, params)
        return sum(map(nbytes, jax.tree.leaves((params, opt_state))))

    now = sum(map(nbytes, jax.tree.leaves((state.params, state.opt_state))))
    try:
        own, halved = size(state.params), size(_in_bfloat16(state.params))
    except ConfigError:  # The optimizer is compact already, or cannot be made so.
        return ""
    if halved > _CLEARLY_LESS * now:
        return ""
    more = f", and {format_bytes(halved)} if the weights are bfloat16" if halved < own else ""
    return (
        f"The weights and the optimizer's state take {format_bytes(now)} in all. With "
        f"jaxckpt.compact(optimizer), which rounds the state, they take {format_bytes(own)}{more}."
    )


def _in_bfloat16(shapes: Any) -> Any:
    return jax.tree.map(
        lambda x: x.update(dtype=jnp.bfloat16) if x.dtype == jnp.float32 else x, shapes
    )


def between_devices(placement: Placement, demand: Demand | None) -> Iterator[Remark]:
    if placement.spreads_batch and not placement.data_parallel:
        yield "rows", "split by the compiler, since jaxckpt cannot follow them through this loss"
    if demand is None or demand.layout.split.count == 1:
        return
    for tie in _largest(tie for tie in demand.ties if not tie.is_total):
        yield "rows", f"every device gets all of {_value(tie)}, {_cause(tie.node)}"
    work = {node: times * flops(node.eqn) for node, times in demand.repeated}
    total = sum(flops(node.eqn) for node in demand.layout.graph.nodes)
    if sum(work.values()) > _NOTABLE_SHARE * total:
        share, most = sum(work.values()) / total, _place(max(work, key=work.__getitem__))
        yield "rows", f"every device repeats {share:.0%} of the arithmetic, most of all {most}"


def of_trials(kernels: Iterable[Node]) -> Iterator[Remark]:
    for place in dict.fromkeys(map(_place, kernels)):
        yield "rows", f"{place} runs on some rows at a time, since a trial found them independent"


def in_one_loop(count: int) -> Remark:
    return "split", f"{count} microbatches; below are the values of one"


def between_microbatches(stages: Stages | None) -> Iterator[Remark]:
    if stages is None or not stages.loops:
        yield "split", "no microbatches, since no work can be done on some rows alone"
    elif stages.only_loop:
        yield in_one_loop(stages.split.count)
    else:
        loops = f"{len(stages.loops)} loops" if stages.loops[1:] else "a loop"
        count, share = stages.split.count, stages.looped_share
        cost = f"They hold {share:.0%} of the arithmetic, and run its forward pass twice"
        yield "split", f"{count} microbatches in {loops}, with totals taken first. {cost}"
    for tie in _largest(stages.ties if stages else ()):
        what = "waits for a total" if tie.is_total else f"keeps {_value(tie)} whole"
        yield "rows", f"the loss {what}, {_cause(tie.node)}"


def _largest(ties: Iterable[Tie]) -> list[Tie]:
    """The largest few of `ties`, with at most one for each line of the user's code."""
    ranked = sorted(ties, key=lambda tie: (tie.is_total, -nbytes(tie.aval) * tie.times))
    by_line: dict[str, Tie] = {}
    for tie in ranked:
        by_line.setdefault(user_line(tie.node.source), tie)
    return list(by_line.values())[:_MOST_REMARKS]


def _value(tie: Tie) -> str:
    times = f", {tie.times} times" if tie.times > 1 else ""
    return f"{type_text(tie.aval)} ({format_bytes(nbytes(tie.aval))}{times})"


def _place(node: Node) -> str:
    return f"{node.name} at {printable(user_line(node.source))}"


def _cause(node: Node) -> str:
    return f"because of {_place(node)}: {REASONS.get(node.name, 'the rows meet there')}"
