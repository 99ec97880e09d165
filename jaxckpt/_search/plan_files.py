"""A plan as a file, so that it can be made on one machine and used on another.

A lever is stored as its fields under the `kind` that it names, and a variant under its own key. So
a new one needs no code here. A release raises `FORMAT` if it adds a lever or a variant, or makes
other graphs, so that earlier releases refuse its files.
"""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from jaxckpt._common.files import to_path, write_text
from jaxckpt._errors import ConfigError
from jaxckpt._search.cache import digest
from jaxckpt._search.lever import Lever
from jaxckpt._search.outcome import Outcome
from jaxckpt._search.variant import Choice, Variant
from jaxckpt._targets.hardware import is_same_hardware

# 2 added slices and ordered segments. 3 added passes, attention, remaking, sharding, streaming and
# the update in the backward pass. 4 added a GPU's kernels for attention, strips, a solver's
# checkpoints and layouts. A field that a file lacks takes its default.
FORMAT = 4

Identity = dict[str, Any]  # What a plan was made for, keyed by the names that errors use.


def write_plan(path: str | os.PathLike[str], outcome: Outcome, made_for: Identity) -> None:
    choice = {"kind": "Choice", "recipe": _encode(outcome.choice.recipe)}
    choice |= {variant.stored_as: variant.to_stored() for variant in outcome.choice.variants}
    document = {
        "target": outcome.program.target.name,
        "made_for": made_for,
        "budget_bytes": outcome.budget,
        "overhead": outcome.overhead,
        "measured": outcome.measured,
        "plain_was_timed": outcome.plain_was_timed,
        "plain": list(outcome.plain_memory),
        "choice": choice,
    }
    text = json.dumps({"jaxckpt_plan": FORMAT, "checksum": _checksum(document), "plan": document})
    write_text(path, text + "\n", "plan.save")


def _encode(item: Any) -> Any:
    if isinstance(item, Lever):
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return {"kind": item.stored_as} | {k: _encode(v) for k, v in fields.items()}
    if hasattr(item, "_asdict"):
        return {"kind": type(item).__name__} | {k: _encode(v) for k, v in item._asdict().items()}
    return [_encode(part) for part in item] if isinstance(item, tuple) else item


def _checksum(document: dict[str, Any]) -> str:
    return digest(json.dumps(document, sort_keys=True))


def read_plan(path: str | os.PathLike[str]) -> "PlanFile":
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
    return PlanFile(name, document, stored["jaxckpt_plan"])


@dataclasses.dataclass(frozen=True)
class PlanFile:
    name: str  # Quoted, for errors.
    document: dict[str, Any]
    format: int

    def choice(
        self, levers: Sequence[type[Lever]], variants: Sequence[type[Variant[Any]]]
    ) -> Choice:
        stored = dict(self.document["choice"])
        del stored["kind"]
        recipe = self._decode(stored.pop("recipe", []), levers)
        found = [kind.from_stored(stored.pop(kind.stored_as, None)) for kind in variants]
        # Files from before variants had classes also name the variants that they do without.
        for key, value in stored.items():
            if value and (key, value) != ("microbatches", 1):
                raise self._unknown(key)
        return Choice(recipe, tuple(variant for variant in found if variant is not None))

    def _decode(self, item: Any, levers: Sequence[type[Lever]]) -> Any:
        if isinstance(item, list):
            return tuple(self._decode(part, levers) for part in item)
        if not isinstance(item, dict):
            return item
        fields = {key: self._decode(value, levers) for key, value in item.items() if key != "kind"}
        for lever in levers:
            for part in lever.stored_parts:
                if part.__name__ == item["kind"]:
                    return part(**fields)
            # Two levers may share a name. The first that has every field in use is the one meant.
            own = {field.name for field in dataclasses.fields(lever)}
            in_use = {key for key, value in fields.items() if value != ()}
            if lever.stored_as == item["kind"] and in_use <= own:
                return lever(**{key: value for key, value in fields.items() if key in own})
        raise self._unknown(item["kind"])

    def _unknown(self, what: str) -> ConfigError:
        return ConfigError(
            f"the plan {self.name} uses {what!r}, which is not available here. Upgrade jaxckpt, or "
            "plan again."
        )

    def check_made_for(self, identity: Identity, caller: str) -> None:
        """Raise unless the plan was made for the same value of each thing in `identity`."""
        made_for = self.document["made_for"]
        for name in (*identity, *(name for name in made_for if name != "program")):
            then, value = made_for.get(name, "absent"), identity.get(name, "absent")
            if not (is_same_hardware(then, value) if name == "the hardware" else then == value):
                what = f"{name} was {then}, and is {value} here"
                if name == "program":
                    what = "the loss has other operations here, or JAX traces it differently"
                raise ConfigError(
                    f"{caller}: the plan {self.name} was made for another program or other "
                    f"shapes: {what}. Plan again for this one."
                )
