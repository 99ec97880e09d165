"""The interface of a variant: another way to build the whole program around the loss.

A variant is a frozen dataclass of plain data, as a lever is. It turns one `Program` into another,
and any recipe then runs in the new one. To add one, subclass `Variant`, and name it in the
`VARIANTS` of `_step/driver/planning.py`. A `LossVariant`, or a variant that only has
`compiler_options`, may be in the `VARIANTS` of `_plan.py` too.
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

    state: dict[str, list[Any]]  # By role, such as "weights".
    gradients: list[Any]
    leaves: dict[str, Any]  # By path, the arrays whose shardings the planner may have chosen.
    copies: int = 1  # How many copies of the state there are.
    gradient_share: float = 1  # The largest share of the gradients that exists at once.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Program(abc.ABC):
    """What a budget covers, for any recipe: a gradient, or a whole training step."""

    target: Target
    memory: MemoryOptimizationConfig
    devices: int  # How many devices the compiler spreads the loss over.
    microbatches: int = 1  # How often the program runs the loss.

    returns_gradients: ClassVar[bool]  # If not, it uses them up, and they are temporaries.

    @property
    @abc.abstractmethod
    def profile(self) -> Profile:
        """The graph that the program's recipes refer to, with its costs."""

    @abc.abstractmethod
    def trace(self, recipe: Recipe) -> jax.stages.Traced: ...

    @property
    @abc.abstractmethod
    def fixed_bytes(self) -> int:
        """The bytes of arguments and results by their shapes, for when the compiler gives none."""

    @property
    @abc.abstractmethod
    def contents(self) -> Contents: ...

    @property
    def lasting_bytes(self) -> int:
        """`fixed_bytes`, plus any other memory that no recipe can shrink."""
        return self.fixed_bytes

    @property
    def exchange_seconds(self) -> float:
        """The time that the program spends on exchanges between devices, outside the loss."""
        return 0.0

    @property
    def transfer_seconds(self) -> float:
        """The time that the program spends on transfers with the host, outside the loss."""
        return 0.0

    @property
    def on_host(self) -> tuple[list[int], int]:
        """The bytes in host memory whatever the recipe, by shapes: the size of each array that
        outlasts a run, and the size of all temporaries together."""
        return [], 0

    @property
    def host_needs(self) -> int:
        """How many bytes of the host's limit `on_host` takes up."""
        return self.target.host_needs(*self.on_host)

    def host_blocks(self, total: int) -> tuple[list[int], int]:
        """Split a compiled program's `total` host bytes as `on_host` does."""
        arrays, _ = self.on_host
        return arrays, max(total - sum(arrays), 0)

    @property
    def fetches(self) -> Fetches:
        """The inputs of the loss that wait in host memory."""
        return Fetches()

    @property
    def backward_passes(self) -> int:
        """How often the backward pass runs for each run of the loss."""
        return 1

    @property
    def holds_gradients(self) -> bool:
        """Whether the gradients that a backward pass makes pile up as temporaries."""
        return not self.returns_gradients

    @property
    def held_bytes(self) -> int:
        """The bytes that are alive beside the program, and count against the budget."""
        return 0

    @property
    def batch_size(self) -> tuple[int, str]:
        """The batch's size and its unit, for reports. The size is 0 if no batch is known."""
        return 0, "rows"

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """How many rows the loss sees at once, as far as that can be told."""

    @property
    def advice(self) -> str:
        """What the user should try if no plan fits, and nothing more particular is known."""
        if self.rows > 1:
            return "Try a smaller batch or a narrower dtype"
        return "Try a shorter or smaller input, or a narrower dtype"

    @property
    def smaller_state(self) -> str:
        """A sentence on what the state would take in a smaller form, if it has one."""
        return ""

    @property
    def advice_on_state(self) -> str:
        """What the user should try if arguments and results, not activations, fill the memory."""
        return (
            "Recomputation cannot shrink arguments and results: try sharding them, a narrower "
            "dtype or a smaller model"
        )

    @property
    @abc.abstractmethod
    def traced_loss(self) -> Trace:
        """The trace that the program's graph is made from."""

    @abc.abstractmethod
    def with_loss(self, rewrite: LossRewrite) -> Self:
        """A copy of the program, with each trace of its loss rewritten."""

    def remarks(self) -> Iterable[Remark]:
        """A report's lines on the program, whatever the recipe."""
        return ()

    def without_arrays(self) -> Self:
        """The program without the caller's arrays, so that a plan may keep it."""
        return self


P = TypeVar("P", bound=Program)


class Stage(enum.Enum):
    """When the planner turns to a variant. Each stage after `USUAL` costs compilations."""

    FIRST = enum.auto()  # Chosen before the search, which takes it as given.
    USUAL = enum.auto()  # Weighed against all recipes from the start.
    FALLBACK = enum.auto()  # Tried if it may beat what the first stage found.
    LAST_RESORT = enum.auto()  # Has no estimate, and is tried once, on the leanest plan.


@dataclasses.dataclass(frozen=True)
class Variant(Generic[P], abc.ABC):
    activity: ClassVar[str]  # For warnings and bans: "jaxckpt failed while ...".
    stored_as: ClassVar[str]  # The variant's key in plan files.
    stage: ClassVar[Stage] = Stage.USUAL
    saves_by: ClassVar[str] = ""  # How a last resort saves memory, for the report.
    # If a fallback sets this, programs with it are tried before any without it offload activations.
    precedes_offload: ClassVar[bool] = False
    # If set, the variant replaces even a plain program that fits, when estimated to be faster.
    is_for_speed: ClassVar[bool] = False
    # If set, and the variant is estimated to save time, no recipe is searched without it.
    supersedes: ClassVar[bool] = False
    places_state: ClassVar[bool] = False  # If so, a saved plan that is made again keeps it.

    # The variant in the search.

    @classmethod
    @abc.abstractmethod
    def alternatives(cls, program: P) -> Iterable[Self]:
        """The variants of this class to weigh for `program`. Doing without is always weighed."""

    def estimate(self, program: P) -> Estimate:
        """The bytes that the variant holds throughout, as `kept` and `peak`, and the time that it
        adds besides running the loss. `program` is built already."""
        return Estimate()

    def suits(self, recipe: Recipe) -> bool:
        """Whether the variant is worth compiling together with `recipe`."""
        return True

    def goes_with(self, other: "Variant[Any]") -> bool:
        """Whether a program can have both variants. If either one says no, it cannot."""
        return True

    # Building the variant.

    def build(self, program: P) -> P:
        """Return `program` in this variant. If its graph changes, it is searched anew."""
        return program

    @property
    def compiler_options(self) -> Mapping[str, Any]:
        return {}

    # Reporting and storing the variant.

    def remarks(self) -> Iterable[Remark]:
        return ()

    def to_stored(self) -> Any:
        """The JSON value that a plan file holds for the variant."""
        return dataclasses.asdict(self) or True

    @classmethod
    def from_stored(cls, stored: Any) -> Self | None:
        """The inverse of `to_stored`, or None if the plan does without this variant."""
        if isinstance(stored, dict):
            return cls(**{name: with_tuples(value) for name, value in stored.items()})
        return cls() if stored else None


@dataclasses.dataclass(frozen=True)
class LossVariant(Variant[Program]):
    """A variant that changes the loss alone, so it can go into a program that the user builds."""

    @abc.abstractmethod
    def rewrite(self, loss: Trace) -> Trace: ...

    def build(self, program: Program) -> Program:
        return program.with_loss(self.rewrite)


def loss_in(variants: Iterable[Variant[Any]], loss: Trace) -> Trace:
    """Rewrite `loss` by each `LossVariant` among `variants`."""
    for variant in variants:
        loss = variant.rewrite(loss) if isinstance(variant, LossVariant) else loss
    return loss


def with_tuples(stored: Any) -> Any:
    """Turn lists back into the tuples that JSON made them from."""
    return tuple(map(with_tuples, stored)) if isinstance(stored, list) else stored


class Choice(NamedTuple):
    """A recipe and its variants: all that the planner decides."""

    recipe: Recipe = ()
    variants: tuple[Variant[Any], ...] = ()  # In the order in which they are built.

    @property
    def changes_loss(self) -> bool:
        return bool(self.recipe) or any(isinstance(each, LossVariant) for each in self.variants)
