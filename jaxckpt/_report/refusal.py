"""Why a budget is too small, and what would help."""

from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.graph import type_text
from jaxckpt._report.obstacles import obstacles
from jaxckpt._report.parts import parts_of
from jaxckpt._report.table import CANNOT_OFFLOAD
from jaxckpt._report.values import place_of
from jaxckpt._search.fit import Decision
from jaxckpt._targets.pinned import LIMIT_VARIABLE, pinned_limit, setting_for
from jaxckpt._text import printable


def refusal(decision: Decision) -> str:
    """The message of a `BudgetError`, given the `decision` for the leanest plan."""
    problem, budget = decision.problem, decision.budget
    least = decision.compiler.measure(decision.choice)
    fixed, needed = least.peak - least.temporaries, format_bytes(least.peak, round_up=True)
    target = problem.program.target
    too_large = least.exceeds(target.room)
    if least.crowds_host:
        verdict = (
            f"no budget works: even the leanest plan keeps {format_bytes(least.host)} on the host."
        )
    elif too_large or budget is None:
        why = (
            "the compiler refuses" if least.refused else f"exceeds its {format_bytes(target.room)}"
        )
        size = f"over {format_bytes(least.peak)}" if least.is_guess else needed
        verdict = (
            f"no budget works on {target.name}: even the leanest plan needs {size}, which {why}."
        )
    else:
        verdict = (
            f"{format_bytes(budget)} is too small; the smallest budget that works is "
            f"{needed} ({least.peak} bytes)."
        )
    program = problem.program_for(decision.choice.variants)
    blames_host = least.crowds_host or bool(decision.host_needed)
    parts = parts_of(program, decision.choice.recipe, least)
    listed = "; ".join(f"{part.name} {format_bytes(part.size)}, {part.where}" for part in parts)
    sentences = [
        f"{problem.caller}:",
        *_host_sentences(decision),
        verdict[0].upper() + verdict[1:] if blames_host else verdict,
        *["It is the device's memory that ran out."] * (bool(least.host) and not blames_host),
        f"The leanest plan has {listed}.",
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
        graph, node, value = max(values, key=lambda found: found[0].sizes[found[2]])
        largest = f"{type_text(graph.avals[value])} ({format_bytes(graph.sizes[value])})"
        sentences.append(f"The largest value is {largest} at {place_of(problem.profile, node)}.")
    compiled = decision.compiler.measured.get(problem.plain)  # It is not worth a compilation.
    plain = compiled.temporaries if compiled else problem.profile.residual_bytes / program.devices
    in_the_way = obstacles(program.profile, decision.choice.recipe, least.temporaries, plain)
    sentences += [f"{text}." for text in in_the_way]
    if (rule := problem.profile.closure) is not None:
        place = place_of(problem.profile, rule)
        advice = (
            f"Nothing can be recomputed, because the custom derivative at {place} "
            "has a rule that closes over a traced value: pass that value to it as an argument"
        )
    elif blames_host:
        advice = "Try a host with more memory, a leaner optimizer such as Adafactor, or LoRA"
    elif not problem.may_recompute:
        advice = (
            'Recomputation is off: try checkpointing="balanced" and '
            "enable_gradient_checkpointing=True"
        )
    elif budget is not None and max(fixed, program.lasting_bytes) >= budget:
        advice = problem.program.advice_on_state
    else:
        advice = program.advice
    if blames_host or 2 * max(fixed, program.lasting_bytes) > least.peak:
        sentences += filter(None, [problem.program.smaller_state])
    if complaint := decision.compiler.complaints.get(decision.choice):
        sentences.append(f"The compiler said: {printable(complaint)}")
    if decision.compiler.offloads_in_vain:
        sentences.append(CANNOT_OFFLOAD)
    otherwise = "use more or larger devices" if too_large else "take that budget"
    if not too_large and program.backward_passes == 1 and not decision.exceeds_min:
        otherwise += ' with "min"'
    return " ".join([*sentences, f"{advice}, or {otherwise}."])


def _host_sentences(decision: Decision) -> list[str]:
    """The sentences to add if the host's memory ran out."""
    problem, least = decision.problem, decision.compiler.measure(decision.choice)
    limit, target = problem.host_limit, problem.program.target
    needed = least.host_needs if least.crowds_host else decision.host_needed
    if not needed:
        return []
    remedy = "Raise max_host_memory if the machine has that much"
    is_pinned = target.hardware.platform == "gpu"
    if is_pinned and needed > pinned_limit():
        remedy += f", and set {setting_for(needed)} before JAX starts"
    elif is_pinned and target.present and pinned_limit() > target.host_share:
        remedy += (
            ". XLA pins memory in regions that double, and wastes less with "
            f"{LIMIT_VARIABLE}={target.host_share // 2**30} set before JAX starts"
        )
    if needed <= limit:  # The compiler has a limit of its own.
        remedy = f"The compiler said: {printable(' '.join(decision.compiler.complaints.values()))}"
    return [
        f"The host's memory ran out: a plan may keep {format_bytes(limit)} there, and one that "
        f"has a chance on the device needs {format_bytes(needed, round_up=True)} or more.",
        f"{remedy.rstrip('.')}.",
    ]
