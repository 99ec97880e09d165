"""What a plan says of a step's rows: where they are tied, and what that costs."""

from collections.abc import Iterable, Iterator

from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.equations import flops
from jaxckpt._graph.graph import Node, nbytes, type_text
from jaxckpt._graph.source import user_line
from jaxckpt._graph.without_rules import REASONS
from jaxckpt._partition.layout import Demand, Tie
from jaxckpt._partition.stages import Stages
from jaxckpt._search.lever import Remark
from jaxckpt._text import printable

_MOST_REMARKS = 3
_MUCH = 0.1


def between_devices(demand: Demand | None) -> Iterator[Remark]:
    if demand is None or demand.layout.division.count == 1:
        return
    for tie in _largest(tie for tie in demand.ties if not tie.is_total):
        yield "rows", f"every device gets all of {_value(tie)}, {_cause(tie.node)}"
    work = {node: times * flops(node.eqn) for node, times in demand.repeated}
    total = sum(flops(node.eqn) for node in demand.layout.graph.nodes)
    if sum(work.values()) > _MUCH * total:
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
        yield in_one_loop(stages.division.count)
    else:
        loops = f"{len(stages.loops)} loops" if stages.loops[1:] else "a loop"
        count, share = stages.division.count, stages.looped_share
        cost = f"They hold {share:.0%} of the arithmetic, and run its forward pass twice"
        yield "split", f"{count} microbatches in {loops}, with totals taken first. {cost}"
    for tie in _largest(stages.ties if stages else ()):
        what = "waits for a total" if tie.is_total else f"keeps {_value(tie)} whole"
        yield "rows", f"the loss {what}, {_cause(tie.node)}"


def _largest(ties: Iterable[Tie]) -> list[Tie]:
    """One for each line."""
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
