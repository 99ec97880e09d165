"""What it costs a plan to keep arrays in host memory."""

from collections.abc import Iterator

from jaxckpt._common.shardings import device_bytes
from jaxckpt._common.sizes import format_bytes
from jaxckpt._report.values import fates
from jaxckpt._search.lever import Fate, Remark
from jaxckpt._search.outcome import Outcome
from jaxckpt._targets.memory import PINNED_VARIABLE, pinned_bytes

_UPDATE_PASSES = 10  # Over the weights. Like reading them, that takes as long for any batch.


def host_remarks(outcome: Outcome) -> Iterator[Remark]:
    program, held = outcome.program, outcome.memory.host
    hardware = program.target.hardware
    if held:
        yield "host", f"{format_bytes(held)} offloaded, of {format_bytes(outcome.host_limit)}"
    if hardware.platform == "gpu" and held > pinned_bytes():
        yield "warning", f"the job must set {PINNED_VARIABLE}={held // 2**30 + 1} or more"
    if outcome.traffic.to_device or outcome.traffic.to_host:
        yield from _of_traffic(outcome, hardware.host_bytes_per_second)


def _of_traffic(outcome: Outcome, rate: float) -> Iterator[Remark]:
    program, (to_device, to_host, working, matmuls) = outcome.program, outcome.traffic
    moving = (to_device + to_host) / rate
    values = fates(outcome.profile, outcome.choice.recipe)
    activations = sum(v.size * v.copies for v in values if v.fate == Fate.OFFLOADED)
    # These grow with the batch, and the state's transfers do not.
    growing = min(2 * activations * program.microbatches / rate, moving)
    yield (
        "traffic",
        f"{format_bytes(to_device)} to the device and {format_bytes(to_host)} back in each step: "
        f"{moving:.3g} s at {rate / 1e9:.0f} GB/s",
    )
    yield (
        "time",
        f"{working + moving:.3g} s a step, estimated, or {max(working, moving):.3g} s if work and "
        "transfers overlap fully",
    )
    count, unit = program.batch_size
    weights = device_bytes(program.contents.state["weights"])
    reads = 3 * program.backward_passes * program.microbatches + _UPDATE_PASSES
    fixed = min(reads * weights / program.target.hardware.bytes_per_second, working - matmuls)
    if working >= moving:
        yield "hidden", "the step's work takes longer than its transfers, and can hide them"
    elif count and working - fixed > growing:
        enough = float(f"{count * (moving - growing - fixed) / (working - growing - fixed):.2g}")
        yield (
            "hidden",
            f"a step of {enough:,.0f} {unit} would hide the transfers; this has {count:,}",
        )
    else:
        yield "hidden", "no batch hides the transfers, since they grow with it"
