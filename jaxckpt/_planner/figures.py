"""The figures that a plan reports."""

from typing import NamedTuple

from jaxckpt._graph.costs import Profile
from jaxckpt._planner.check import Memory
from jaxckpt._planner.fit import Fit


class Figures(NamedTuple):
    target: str
    budget: int | None
    memory: Memory
    plain: Memory
    room: int  # What the device holds, or 0 if that is not known.
    modelled: float  # The temporaries that the model expected.
    overhead: float
    savings: dict[str, int]  # The bytes that each of the memory settings saved.
    offloads_in_vain: bool

    @property
    def exceeds_device(self) -> bool:
        """A plan can fit its budget, and still be too much for the device."""
        return self.memory.exceeds(self.room)

    @classmethod
    def of(cls, found: Fit, profile: Profile) -> "Figures":
        (modelled, overhead, choice), checker = found.candidate, found.checker
        memory, plain = checker.measure(choice), checker.measure(checker.plain)
        usual_order = checker.measure(choice._replace(lean_schedule=False)).peak
        graphs = list(profile.graph.walk()) if choice.recipe else []  # The plain one is not tidied.
        savings = {
            "checkpointing": plain.peak - usual_order,
            "in place": memory.aliased,
            "reuse": sum(graph.shared_bytes for graph in graphs),
            "late values": sum(graph.delayed_bytes for graph in graphs),
            "scheduler": usual_order - memory.peak,
        }
        target = checker.target(choice)
        return cls(
            target.name,
            found.budget_bytes,
            memory,
            plain,
            target.room,
            modelled,
            overhead,
            savings,
            checker.offloads_in_vain,
        )
