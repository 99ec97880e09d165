"""The variants whose loss runs attention in tiles, or as the back end's fused kernel."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, Self

from jaxckpt._graph.axis_rules import ATTENTION
from jaxckpt._graph.equations import equations_of
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._rewrites.attention.matching import may_be_scores
from jaxckpt._rewrites.attention.method import Method
from jaxckpt._rewrites.attention.rewriting import Found, with_attention
from jaxckpt._rewrites.kernels.choice import KERNELS, names_for
from jaxckpt._rewrites.trace import Trace
from jaxckpt._search.variant import LossVariant, Program, Variant
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import find_target

# A tile should stay in a CPU's cache, and must hide the cost of starting an accelerator's kernels.
# A GPU's fast tiles take up to two gigabytes, so a GPU is also offered lean ones.
_SCORES_PER_TILE = {"cpu": [2**19], "gpu": [2**27, 2**22], "tpu": [2**25]}
_LONG_ROW = 4096


@dataclasses.dataclass(frozen=True)
class TiledAttention(LossVariant):
    scores_per_tile: int
    hardware: str | None = None  # A target's name, or None for JAX's own devices.

    activity = "running attention in tiles"
    stored_as = "tiled_attention"
    supersedes = True

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        return cls.for_target(program) if _has_attention(program, short=False) else []

    @classmethod
    def for_target(cls, program: Program) -> list[Self]:
        """The variants that the program's hardware and settings allow, the fastest first."""
        sizes = _SCORES_PER_TILE[program.target.hardware.platform]
        return [cls(size, _hardware(program)) for size in sizes]

    def method(self) -> Method:
        return Method(find_target(self.hardware), self.scores_per_tile)

    def rewrite(self, loss: Trace) -> Trace:
        with loss.faults.tolerated(self.activity, ()):
            return dataclasses.replace(loss, jaxpr=with_attention(loss.jaxpr, self.method()))
        return loss


@dataclasses.dataclass(frozen=True)
class FusedAttention(TiledAttention):
    """Attention as a fused kernel. An attention that no kernel takes runs in tiles."""

    kernel: str = ""  # The names of the kernels that it may use, the best first.
    short: bool = False  # Whether kernels also run rows that are too short for tiles to pay.

    activity = "fusing attention"
    stored_as = "fused_attention"
    is_for_speed = True

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        """For long rows, a second variant offers the kernel that the first does not use. There
        cuDNN is faster, by far if the rows are packed, and Mosaic needs less memory."""

        def fused(variant: Self) -> list[Any]:
            return _with_kernels(variant.build(program).traced_loss.jaxpr)

        allowed = cls.for_target(program)
        found = [x for x in allowed if _has_attention(program, short=x.short) and fused(x)]
        if not (found and program.target.present):
            return found
        used = {type(x.params["spec"].kernel) for x in fused(found[0]) if _has_long_rows(x)}
        names = [x for x in found[0].kernel.split() if used and KERNELS[x] not in used]
        others = [dataclasses.replace(found[0], kernel=name) for name in names]
        # If the other kernel fails its trial, the first variant remains, so do not warn.
        with warnings.catch_warnings(action="ignore", category=PlannerWarning):
            return [*found, *filter(fused, others)]

    @classmethod
    def for_target(cls, program: Program) -> list[Self]:
        platform = program.target.hardware.platform
        names = names_for(platform, program.target.present)
        # The compiler cannot spread a kernel over devices.
        if not (names and program.memory.enable_fused_attention and program.devices == 1):
            return []
        size = _SCORES_PER_TILE[platform][0]
        return [cls(size, _hardware(program), " ".join(names), short=platform == "gpu")]

    def method(self) -> Method:
        return super().method()._replace(kernels=self.kernel.split(), short=self.short)

    def goes_with(self, other: Variant[Any]) -> bool:
        return not isinstance(other, TiledAttention)


def uses_kernel(jaxpr: Any) -> bool:
    return bool(_with_kernels(jaxpr))


def _with_kernels(jaxpr: Any) -> list[Any]:
    eqns = equations_of(jaxpr)
    return [eqn for eqn in eqns if eqn.primitive.name == ATTENTION and eqn.params["spec"].kernel]


def _has_long_rows(eqn: Any) -> bool:
    return bool(eqn.invars[2].aval.shape[-2] >= _LONG_ROW)


def _hardware(program: Program) -> str | None:
    return program.target.kind if program.target.kind in HARDWARE else None


def _has_attention(program: Program, *, short: bool) -> bool:
    profile = program.profile
    if profile.closure is not None:
        return False
    has_scores = any(
        may_be_scores(x, node, short=short) for x in profile.graph.walk() for node in x.nodes
    )
    return has_scores and bool(Found.in_jaxpr(program.traced_loss.jaxpr, short=short))
