"""Which kernel runs an attention."""

import warnings
from typing import Any, NamedTuple

import jax

from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._rewrites.kernels.cudnn import Cudnn
from jaxckpt._rewrites.kernels.kernel import Form, Heads, Kernel
from jaxckpt._rewrites.kernels.mosaic import Mosaic
from jaxckpt._rewrites.kernels.splash import Splash
from jaxckpt._rewrites.kernels.trial import flaw_in

# The kernels, by the names that plan files hold.
KERNELS: dict[str, type[Kernel]] = {"splash": Splash, "cudnn": Cudnn, "mosaic": Mosaic}


def names_for(platform: str, is_present: bool) -> list[str]:
    """A platform's kernels, best first. A plan for an absent GPU keeps its compiled kernel."""
    if platform == "gpu":
        return ["cudnn", "mosaic"] if is_present else ["mosaic", "cudnn"]
    return ["splash"] if platform == "tpu" else []


class Kernels(NamedTuple):
    """The kernels that an attention may use, the best first, and the device that they are for."""

    names: tuple[str, ...] = ()
    device: Any = None
    is_present: bool = False


def chosen_kernel(kernels: Kernels, form: Form, types: Heads) -> Kernel | None:
    """The first of `kernels` that can run this attention and passes its trial, if any. A
    kernel that takes every batch comes before one that leaves some to tiles."""
    names, device, is_present = kernels
    kinds = (KERNELS[x] for x in names if types.positions is None or KERNELS[x].takes_positions)
    fitted = filter(None, (kind.fitted(device, is_present, form, types) for kind in kinds))
    flaws = []
    for kernel in sorted(fitted, key=lambda x: jax.eval_shape(x.takes_batch, types) is not None):
        flaw = flaw_in(kernel, form, types) if is_present else kernel.flaw_when_absent()
        if not flaw:
            return kernel
        flaws.append(f"{kernel.title} {flaw}")
    if flaws:
        warnings.warn(
            f"jaxckpt: {', and '.join(flaws)}, so this attention runs without a fused kernel. "
            "Results are unaffected. To silence this, set enable_fused_attention=False.",
            PlannerWarning,
            stacklevel=2,
        )
    return None
