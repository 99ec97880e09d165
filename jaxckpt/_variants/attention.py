"""The variants whose loss runs attention in tiles, or as the back end's fused kernel."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from jaxckpt._attention.kernels import BY_PLATFORM, KERNELS
from jaxckpt._attention.matching import may_be_scores
from jaxckpt._attention.rewriting import Found, Method, with_attention
from jaxckpt._ir.axes import ATTENTION
from jaxckpt._ir.equations import equations_of
from jaxckpt._search.variant import LossVariant, Program, Variant
from jaxckpt._tracing.trace import Trace

# A tile should stay in a CPU's cache, and must hide the cost of starting an accelerator's kernels.
_SCORES_PER_TILE = {"cpu": 2**19, "gpu": 2**26, "tpu": 2**25}


@dataclasses.dataclass(frozen=True)
class TiledAttention(LossVariant):
    scores_per_tile: int

    activity = "running attention in tiles"
    stored_as = "tiled_attention"

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        if not _has_attention(program):
            return []
        return [cls(_SCORES_PER_TILE[program.target.hardware.platform])]

    def rewrite(self, loss: Trace) -> Trace:
        with loss.faults.tolerated(self.activity, ()):
            jaxpr = with_attention(loss.jaxpr, Method(**dataclasses.asdict(self)))
            return dataclasses.replace(loss, jaxpr=jaxpr)
        return loss


@dataclasses.dataclass(frozen=True)
class FusedAttention(TiledAttention):
    """What its kernel does not take runs in tiles."""

    kernel: str = ""

    activity = "fusing attention"
    stored_as = "fused_attention"

    @classmethod
    def alternatives(cls, program: Program) -> Iterable[Self]:
        target = program.target
        name = BY_PLATFORM.get(target.hardware.platform)
        # The compiler cannot spread a kernel over devices.
        if name is None or not program.memory.enable_fused_attention or program.devices > 1:
            return []
        if (KERNELS[name].needs_device and not target.present) or not _has_attention(program):
            return []
        variant = cls(_SCORES_PER_TILE[target.hardware.platform], name)
        eqns = equations_of(variant.build(program).traced_loss.jaxpr)
        is_used = any(eqn.primitive.name == ATTENTION and eqn.params["spec"].kernel for eqn in eqns)
        return [variant] if is_used else []

    def goes_with(self, other: Variant[Any]) -> bool:
        return not isinstance(other, TiledAttention)


def _has_attention(program: Program) -> bool:
    profile = program.profile
    if profile.closure is not None:
        return False
    has_scores = any(may_be_scores(x, node) for x in profile.graph.walk() for node in x.nodes)
    return has_scores and bool(Found.in_jaxpr(program.traced_loss.jaxpr))
