"""What it costs a plan to keep arrays in host memory."""

from collections.abc import Iterator

from jaxckpt._common.shardings import device_bytes
from jaxckpt._common.sizes import format_bytes
from jaxckpt._report.values import fates
from jaxckpt._search.lever import Fate, Remark
from jaxckpt._search.outcome import Outcome
from jaxckpt._targets.pinned import pinned_limit, pool_for, setting_for

_UPDATE_SWEEPS = 10  # The update's sweeps over the weights, whose time is the same for any batch.


def host_remarks(outcome: Outcome) -> Iterator[Remark]:
    program, held = outcome.program, outcome.memory.host
    hardware = program.target.hardware
    if held:
        yield "host", f"{format_bytes(held)} offloaded, of {format_bytes(outcome.host_limit)}"
    if held and hardware.platform == "gpu":
        yield _pinning_remark(outcome)
    if outcome.traffic.moved:
        yield from _traffic_remarks(outcome, hardware.host_bytes_per_second)


def _pinning_remark(outcome: Outcome) -> Remark:
    needed, taken = pool_for(*outcome.program.host_blocks(outcome.memory.host))
    advice = f"the job must set {setting_for(needed)}"
    if needed > pinned_limit():
        return "warning", f"{advice}, since XLA needs {format_bytes(needed)} of pinned memory"
    if taken > max(outcome.program.target.host_share, outcome.host_limit):
        return "warning", f"{advice}, or XLA pins {format_bytes(taken)}"
    return "pinned", f"up to {format_bytes(taken)}, in regions that double"


def _time_remarks(outcome: Outcome, working: float, moving: float) -> Iterator[Remark]:
    if not outcome.program.target.hardware.runs_kernels:  # Only a GPU's schedule is read.
        yield (
            "time",
            f"{working + moving:.3g} s a step, estimated, or {max(working, moving):.3g} s if work "
            "and transfers overlap fully",
        )
        return
    share = min(outcome.memory.overlapped / outcome.traffic.moved, 1)
    seconds = max(working, share * moving) + (1 - share) * moving
    yield "overlap", f"{share:.0%} of that traffic runs beside matmuls in the compiled schedule"
    yield "time", f"{seconds:.3g} s a step, estimated, with {working:.3g} s of work"


def _traffic_remarks(outcome: Outcome, rate: float) -> Iterator[Remark]:
    program, (to_device, to_host, working, matmuls) = outcome.program, outcome.traffic
    moving = (to_device + to_host) / rate
    values = fates(outcome.profile, outcome.choice.recipe)
    activations = sum(v.size * v.copies for v in values if v.fate == Fate.OFFLOADED)
    # The activations' transfers grow with the batch, and the state's do not.
    growing = min(2 * activations * program.microbatches / rate, moving)
    yield (
        "traffic",
        f"{format_bytes(to_device)} to the device and {format_bytes(to_host)} back in each step: "
        f"{moving:.3g} s at {rate / 1e9:.0f} GB/s",
    )
    yield from _time_remarks(outcome, working, moving)
    count, unit = program.batch_size
    weights = device_bytes(program.contents.state["weights"])
    reads = 3 * program.backward_passes * program.microbatches + _UPDATE_SWEEPS
    fixed = min(reads * weights / program.target.hardware.bytes_per_second, working - matmuls)
    if working >= moving:
        hidden = "the step's work takes longer than its transfers, so a larger batch hides no more"
    elif count and working - fixed > growing:
        enough = float(f"{count * (moving - growing - fixed) / (working - growing - fixed):.2g}")
        hidden = f"a step of {enough:,.0f} {unit} would hide the transfers; this has {count:,}"
    else:
        hidden = "no batch hides the transfers, since they grow with it"
    yield "hidden", hidden
