"""A plan as a file, so that it can be made on one machine and used on another."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from jaxckpt._errors import BudgetError, ConfigError
from jaxckpt._files import to_path, write_text
from jaxckpt._graph.heads import HeadMoves
from jaxckpt._planner.blame import BrokenChoice, blame
from jaxckpt._planner.cache import digest
from jaxckpt._planner.check import Checker, Memory
from jaxckpt._planner.fit import Fit, Problem, fit
from jaxckpt._planner.ladder import Candidate
from jaxckpt._planner.recipe import Call, Choice, Loop, Run, Segment, Slices
from jaxckpt._sizes import format_bytes

FORMAT = 2  # It added slices and ordered segments. A field that a file lacks takes its default.
_RECORDS: dict[str, Any] = {k.__name__: k for k in (Choice, Segment, Loop, Run, Call, Slices)}

Identity = dict[str, Any]  # What a plan was made for, by the names that a refusal uses.


def _encode(item: Any) -> Any:
    if hasattr(item, "_asdict"):
        return {"kind": type(item).__name__} | {k: _encode(v) for k, v in item._asdict().items()}
    return [_encode(part) for part in item] if isinstance(item, tuple) else item


def _decode(item: Any) -> Any:
    if isinstance(item, dict):
        return _RECORDS[item["kind"]](**{k: _decode(v) for k, v in item.items() if k != "kind"})
    return tuple(map(_decode, item)) if isinstance(item, list) else item


def to_document(found: Fit, identity: Identity) -> dict[str, Any]:
    checker = found.checker
    return {
        "target": checker.target(checker.plain).name,
        "made_for": identity,
        "budget_bytes": found.budget_bytes,
        "overhead": found.candidate.overhead,
        "plain": list(checker.measure(checker.plain)),
        "choice": _encode(found.candidate.choice),
    }


def write(path: str | os.PathLike[str], document: dict[str, Any]) -> None:
    text = json.dumps({"jaxckpt_plan": FORMAT, "checksum": _checksum(document), "plan": document})
    write_text(path, text + "\n", "plan.save")


def _checksum(document: dict[str, Any]) -> str:
    return digest(json.dumps(document, sort_keys=True))


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = to_path(path, "saved")
    name = repr(os.fspath(path))
    try:
        stored = json.loads(file.read_bytes())
        newer, document = stored["jaxckpt_plan"] > FORMAT, stored.get("plan")
        intact = newer or stored["checksum"] == _checksum(document)
    except OSError as error:
        raise ConfigError(f"cannot read the plan {name}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        newer = intact = False
    if newer:
        raise ConfigError(f"the plan {name} has format {stored['jaxckpt_plan']}. Upgrade jaxckpt.")
    if not intact:
        raise ConfigError(f"{name} is damaged, or is not a plan. Make it again with plan.save.")
    return document | {"name": name}


def saved_choice(document: dict[str, Any]) -> Choice:
    return _decode(document["choice"])


def check_identity(document: dict[str, Any], identity: Identity, caller: str) -> None:
    """Raise unless the plan was made for the same value of each thing in `identity`."""
    made_for = document["made_for"]
    for name in (*identity, *(name for name in made_for if name != "program")):
        if (then := made_for.get(name, "absent")) != (value := identity.get(name, "absent")):
            what = f"{name} was {then}, and is {value} here"
            if name == "program":
                what = "the loss has other operations here, or JAX traces it differently"
            raise ConfigError(
                f"{caller}: the plan {document['name']} was made for another program or other "
                f"shapes: {what}. Plan again for this one."
            )


def migrated(
    document: dict[str, Any], fingerprint: Callable[[HeadMoves], str]
) -> tuple[dict[str, Any], HeadMoves]:
    """The plan for today's graphs, and the way to make the graph whose nodes it indexes.
    `fingerprint` is that of the caller's program, for each such way."""
    made_for = document["made_for"]
    for heads in (HeadMoves.CURRENT, HeadMoves.NONE):
        if fingerprint(heads) == made_for.get("program"):
            return document, heads
    with contextlib.suppress(Exception):  # That graph is wrong, and may be beyond making.
        if fingerprint(HeadMoves.BOTH_OPERANDS) == made_for.get("program"):
            made_for = made_for | {"program": fingerprint(HeadMoves.CURRENT)}
    return document | {"made_for": made_for}, HeadMoves.CURRENT


def confirm(document: dict[str, Any], problem: Problem, budget: Any) -> Fit:
    """The saved plan, compiled once here to see that it still fits: `budget` if that is a size or
    `"device"`, and otherwise the one that it was made for."""
    checker = Checker(problem.subject)
    if budget == "device":
        budget = problem.subject.target.memory_limit(problem.resident, problem.spans_processes)
    budget = budget if isinstance(budget, int) else document["budget_bytes"]
    found = _as_saved(document, problem, checker, budget) or fit(problem, budget or "min")
    memory = found.checker.measure(found.candidate.choice)
    if not memory.fits(memory.peak if budget is None else budget):
        target, verdict = (
            problem.subject.target,
            "over its budget. Give a larger budget, or plan again",
        )
        if memory.exceeds(target.room):
            verdict = "more than the device holds, so no budget works for it there. Plan again"
        needed = format_bytes(memory.peak, round_up=True)
        raise BudgetError(
            f"{problem.caller}: the plan {document['name']} was made for {document['target']}, and "
            f"needs {needed} on {target.name}, which is {verdict}.",
            memory.peak,
        )
    return found


def _as_saved(
    document: dict[str, Any], problem: Problem, checker: Checker, budget: int | None
) -> Fit | None:
    """None, after a warning, if the plan cannot be built here."""
    choice = saved_choice(document)
    try:
        memory = checker.measure(choice)
    except BrokenChoice as raised:
        broken = raised
    else:
        # The plain program is only reported, so the figure from when the plan was made will do.
        checker.assume(checker.plain, Memory(*document["plain"]))
        candidate = Candidate(memory.temporaries, document["overhead"], choice)
        return Fit(candidate, budget, checker, problem)
    blame(broken, problem.graph_for(choice.microbatches))
    return None
