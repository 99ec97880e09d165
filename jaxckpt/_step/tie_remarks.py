"""What a plan says of a step's rows: where they are tied, and what that costs."""

from collections.abc import Iterable, Iterator

from jaxckpt._common.sizes import format_bytes
from jaxckpt._ir.graph import nbytes, type_text
from jaxckpt._ir.source import user_line
from jaxckpt._ir.without_rules import REASONS
from jaxckpt._partition.layout import Tie
from jaxckpt._partition.stages import Stages
from jaxckpt._search.lever import Remark
from jaxckpt._text import printable

_MOST_REMARKS = 3


def between_devices(ties: Iterable[Tie]) -> Iterator[Remark]:
    for tie in _largest(tie for tie in ties if not tie.is_total):
        yield "rows", f"every device gets all of {_value(tie)}, {_cause(tie)}"


def in_one_loop(count: int) -> Remark:
    return "split", f"{count} microbatches; below are the values of one"


def between_microbatches(stages: Stages | None) -> Iterator[Remark]:
    if stages is None or not stages.loops:
        yield "split", "no microbatches, since no work can be done on some rows alone"
    elif stages.only_loop:
        yield in_one_loop(stages.division.count)
    else:
        loops = f"{len(stages.loops)} loops" if stages.loops[1:] else "a loop"
        cost = (
            f"Each runs its forward pass twice, for {stages.looped_share / 3:.0%} more arithmetic"
        )
        count = stages.division.count
        yield "split", f"{count} microbatches in {loops}, with totals taken first. {cost}"
    for tie in _largest(stages.ties if stages else ()):
        what = "waits for a total" if tie.is_total else f"keeps {_value(tie)} whole"
        yield "rows", f"the loss {what}, {_cause(tie)}"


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


def _cause(tie: Tie) -> str:
    place = f"{tie.node.name} at {printable(user_line(tie.node.source))}"
    return f"because of {place}: {REASONS.get(tie.node.name, 'it needs the rows together')}"
