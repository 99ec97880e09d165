"""The interface of a variant: another way to build the whole program around the loss.

A variant is a frozen dataclass of plain data, as a lever is. It turns one `Program` into another,
and any recipe then runs in that. To add one, subclass `Variant`, and name it in the `VARIANTS` of
`_step/driver/planning.py`. A `LossVariant`, or one that only has `compiler_options`, may be in
those of `_plan.py` too.
"""

import abc
import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax

from jaxckpt._config import MemoryOptimizationConfig
from jaxckpt._rewrites.trace import LossRewrite, Trace
from jaxckpt._search.lever import Recipe, Remark
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.model.fetches import Fetches
from jaxckpt._targets.target import Target


class Contents(NamedTuple):
    """The arrays of a program that no recipe changes, as shapes, for reports."""

    state: dict[str, list[Any]]  # By what they are, such as "weights".
    gradients: list[Any]
    leaves: dict[str, Any]  # By path, those whose shardings the planner may have chosen.
    copies: int = 1  # Of the state.
    gradient_share: float = 1  # The most of them that exists at once.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Program(abc.ABC):
    """What a budget covers, for any recipe: a gradient, or a whole training step."""

    target: Target
    memory: MemoryOptimizationConfig
    devices: int  # That the compiler spreads the loss over.
    microbatches: int = 1  # How often it runs the loss.

    returns_gradients: ClassVar[bool]  # Or else it uses them up, and they are temporaries.

    @property
    @abc.abstractmethod
    def profile(self) -> Profile:
        """The graph that its recipes refer to, with its costs."""

    @abc.abstractmethod
    def trace(self, recipe: Recipe) -> jax.stages.Traced: ...

    @property
    @abc.abstractmethod
    def fixed_bytes(self) -> int:
        """Its arguments and results, by their shapes, for when the compiler does not say."""

    @property
    @abc.abstractmethod
    def contents(self) -> Contents: ...

    @property
    def lasting_bytes(self) -> int:
        """`fixed_bytes`, and what else no recipe can shrink."""
        return self.fixed_bytes

    @property
    def exchange_seconds(self) -> float:
        """The time that it spends between devices, outside the loss."""
        return 0.0

    @property
    def transfer_seconds(self) -> float:
        """The same between the device and the host."""
        return 0.0

    @property
    def on_host(self) -> tuple[list[int], int]:
        """What it keeps in host memory whatever the recipe, by its shapes: the size of each array
        that outlasts a run, and of its temporaries together."""
        return [], 0

    @property
    def host_needs(self) -> int:
        """What that takes of the host's limit."""
        return self.target.host_needs(*self.on_host)

    def host_blocks(self, total: int) -> tuple[list[int], int]:
        """The same as `on_host`, for a compiled program that holds `total` bytes there."""
        arrays, _ = self.on_host
        return arrays, max(total - sum(arrays), 0)

    @property
    def fetches(self) -> Fetches:
        """Which of that its loss reads."""
        return Fetches()

    @property
    def backward_passes(self) -> int:
        """How often it runs the backward pass for each run of the loss."""
        return 1

    @property
    def holds_gradients(self) -> bool:
        """Whether the gradients that a backward pass makes pile up as temporaries."""
        return not self.returns_gradients

    @property
    def held_bytes(self) -> int:
        """What is alive beside it, and counts against the budget."""
        return 0

    @property
    def batch_size(self) -> tuple[int, str]:
        """A count and its unit, for reports. It is 0 where no argument is known to be a batch."""
        return 0, "rows"

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """How many the loss sees at once, as far as that can be told."""

    @property
    def advice(self) -> str:
        """What to try if no plan fits, and nothing more particular is known."""
        if self.rows > 1:
            return "Try a smaller batch or a narrower dtype"
        return "Try a shorter or smaller input, or a narrower dtype"

    @property
    def advice_on_state(self) -> str:
        """The same, if it is not the activations that fill the memory."""
        return (
            "Recomputation cannot shrink arguments and results: try sharding them, a narrower "
            "dtype or a smaller model"
        )

    @property
    @abc.abstractmethod
    def traced_loss(self) -> Trace:
        """What its graph is made from."""

    @abc.abstractmethod
    def with_loss(self, rewrite: LossRewrite) -> Self:
        """The same program, with each trace of its loss rewritten."""

    def remarks(self) -> Iterable[Remark]:
        """What a report says of it, whatever the recipe."""
        return ()

    def without_arrays(self) -> Self:
        """The same program, but holding none of the caller's arrays, so that a plan may keep it."""
        return self


P = TypeVar("P", bound=Program)


class Stage(enum.Enum):
    """When the planner turns to a variant. Each stage after the first costs compilations."""

    USUAL = enum.auto()  # It is weighed against all recipes from the start.
    FALLBACK = enum.auto()  # It is tried if it may beat what the first stage found.
    LAST_RESORT = enum.auto()  # It has no estimate. It is tried on the leanest plan, once.


@dataclasses.dataclass(frozen=True)
class Variant(Generic[P], abc.ABC):
    activity: ClassVar[str]  # For warnings and bans: "jaxckpt failed while ...".
    stored_as: ClassVar[str]  # Its key in plan files.
    stage: ClassVar[Stage] = Stage.USUAL
    saves_by: ClassVar[str] = ""  # For the report, if it is a last resort: how it saves memory.
    # For a fallback: while it is on offer, no program without it offloads its activations.
    precedes_offload: ClassVar[bool] = False
    # It replaces even a plain program that fits, if it is estimated to be faster.
    is_for_speed: ClassVar[bool] = False
    places_state: ClassVar[bool] = False  # So a saved plan keeps it, even if it is made again.

    # Its place in the search.

    @classmethod
    @abc.abstractmethod
    def alternatives(cls, program: P) -> Iterable[Self]:
        """Those worth weighing for `program`. Doing without is always weighed too."""

    def estimate(self, program: P) -> Estimate:
        """The bytes that it holds throughout, as `kept` and `peak`, and the time that it adds
        besides running the loss. `program` is built already."""
        return Estimate()

    def suits(self, recipe: Recipe) -> bool:
        """Whether it is worth compiling together with `recipe`."""
        return True

    def goes_with(self, other: "Variant[Any]") -> bool:
        """Whether a program can have both. It is enough that one of two says no."""
        return True

    # Building it.

    def build(self, program: P) -> P:
        """`program` in this variant. If that has another graph, it is searched anew."""
        return program

    @property
    def compiler_options(self) -> Mapping[str, Any]:
        return {}

    # Reporting and storing it.

    def remarks(self) -> Iterable[Remark]:
        return ()

    def to_stored(self) -> Any:
        """What a plan file holds for it, as JSON."""
        return dataclasses.asdict(self) or True

    @classmethod
    def from_stored(cls, stored: Any) -> Self | None:
        """The inverse. None if the file says that the plan does without it."""
        if isinstance(stored, dict):
            return cls(**{name: _with_tuples(value) for name, value in stored.items()})
        return cls() if stored else None


@dataclasses.dataclass(frozen=True)
class LossVariant(Variant[Program]):
    """One that changes the loss alone, and so can go into a program that the user builds."""

    @abc.abstractmethod
    def rewrite(self, loss: Trace) -> Trace: ...

    def build(self, program: Program) -> Program:
        return program.with_loss(self.rewrite)


def loss_in(variants: Iterable[Variant[Any]], loss: Trace) -> Trace:
    """`loss`, after those of `variants` that change it."""
    for variant in variants:
        loss = variant.rewrite(loss) if isinstance(variant, LossVariant) else loss
    return loss


def _with_tuples(stored: Any) -> Any:
    """JSON has made lists of them."""
    return tuple(map(_with_tuples, stored)) if isinstance(stored, list) else stored


class Choice(NamedTuple):
    """All that the planner decides."""

    recipe: Recipe = ()
    variants: tuple[Variant[Any], ...] = ()  # In the order in which they are built.

    @property
    def changes_loss(self) -> bool:
        return bool(self.recipe) or any(isinstance(each, LossVariant) for each in self.variants)
