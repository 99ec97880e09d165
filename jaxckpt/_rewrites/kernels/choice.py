"""Which kernel runs an attention."""

import warnings
from collections.abc import Sequence
from typing import Any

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


def chosen_kernel(
    names: Sequence[str], device: Any, is_present: bool, form: Form, types: Heads
) -> Kernel | None:
    """The first kernel of `names` that can run this attention and passes its trial, if any. A
    kernel that takes every batch comes before one that leaves some to tiles."""
    fitted = filter(None, (KERNELS[name].fitted(device, is_present, form, types) for name in names))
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
