"""Why a budget is too small, and what would help."""

from jaxckpt._planner.check import Memory
from jaxckpt._planner.fit import Problem
from jaxckpt._report.values import describe, printable_line
from jaxckpt._sizes import format_bytes


def refusal(budget: int, least: Memory, problem: Problem) -> str:
    fixed = least.peak - least.temporaries
    sentences = [
        f"{problem.caller}: {format_bytes(budget)} is too small; the smallest budget that works is "
        f"{format_bytes(least.peak, round_up=True)} ({least.peak} bytes).",
        f"Arguments and results take {format_bytes(fixed)} of it, and temporaries "
        f"{format_bytes(least.temporaries)}.",
    ]
    values = [
        (graph, node, value)
        for graph in problem.profile.graph.walk()
        for node in graph.nodes
        for value in node.outputs
    ]
    if values:
        largest = describe(*max(values, key=lambda found: found[0].sizes[found[2]]))
        sentences.append(
            f"The largest value is {largest.type} ({format_bytes(largest.size)}) at {largest.line}."
        )
    if (rule := problem.profile.closure) is not None:
        advice = (
            f"Nothing can be recomputed, because the custom derivative at {printable_line(rule)} "
            "has a rule that closes over a traced value: pass that value to it as an argument"
        )
    elif not problem.may_recompute:
        advice = (
            'Recomputation is off: try checkpointing="balanced" and '
            "enable_gradient_checkpointing=True"
        )
    elif fixed >= budget:
        advice = (
            "Recomputation cannot shrink arguments and results: try sharding them, a narrower "
            "dtype or a smaller model"
        )
    elif problem.is_step and problem.more is None:
        advice = 'Try microbatches="auto" or a narrower dtype'
    else:
        advice = "Try a smaller batch or a narrower dtype"
    return " ".join([*sentences, f'{advice}, or take that budget with "min".'])
