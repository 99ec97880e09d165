"""LoRA on Llama-3-8B's shape at one long row, planned from shapes for a chip that need not be here.

`python -m benchmarks.long_context CHIP LENGTH ...` says whether each length fits. A chip of several
devices gets packed documents, and with `/all` trains all weights. Without arguments, the command
times a small model's attention on the CPU.
"""

import sys

import jaxckpt
from benchmarks.measure import GIB, MIB, compile_gradient, error, peak, report, time_ratio
from benchmarks.streaming import V5E, Job, on_target
from benchmarks.workloads import gpt, llama, packed

# The target, the budget and the host's limit. The last is a GPU with the memory of a v5e.
CHIPS = {
    "tpu-v5e": ("tpu-v5e", V5E, 48 * GIB),
    "gpu-h100": ("gpu-h100", "device", 234 * 10**9),
    "gpu-h100:8": ("gpu-h100:8", "device", 234 * 10**9),
    "gpu-16gb": ("gpu-h100", V5E, 48 * GIB),
}


def on_the_cpu():
    loss, *args = gpt(layers=2, width=128, heads=2, length=4096, rows=1)
    plain = compile_gradient(loss, *args)
    plan = jaxckpt.plan(loss, *args, budget=peak(plain) * 2 // 5)
    ours = compile_gradient(plan.fn, *args, options=plan.compiler_options)
    figures = {
        "plain_mib": peak(plain) / MIB,
        "peak_mib": peak(ours) / MIB,
        "vs_plain": time_ratio(ours, plain, *args),
        "error": error(ours(*args), plain(*args)),
    }
    checks = {"time": figures["vs_plain"] <= 0.7, "gradient": figures["error"] < 1e-4}
    return report("cpu 4096", figures, checks)


def on_chip(chip, length):
    target, budget, host = CHIPS[chip.removesuffix("/all")]
    options = {"lora": not chip.endswith("/all")} | ({"attend": packed} if ":" in chip else {})
    job = Job(llama("8b", rows=1, length=length, **options), budget, host)
    return on_target(target, length, job)


if __name__ == "__main__":
    misses = [on_chip(sys.argv[1], int(length)) for length in sys.argv[2:]] or [on_the_cpu()]
    sys.exit(any(misses))
