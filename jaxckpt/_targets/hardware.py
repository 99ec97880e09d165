"""What is known of each kind of device. A new kind is one more row of `HARDWARE`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

_GIB = 2**30
_LARGEST_REUSED_BLOCK = 32 * 2**20  # The largest block that glibc's malloc reuses.
_PAGED_BYTES_PER_SECOND = 1.2e9  # Fitted to the times of `benchmarks.ranking`.
# A GPU's constants are fitted to the profiles of whole gradients on an H100 80GB HBM3.
_GPU_ARITHMETIC, _GPU_BANDWIDTH = 0.77, 0.85  # The shares of its rated speeds that kernels reach.
_GPU_LAUNCHES = {"dot_general": 8e-6, "conv_general_dilated": 20e-6}
_FULL_CONVOLUTION = 256  # With fewer channels, a convolution's FLOPs are slower in proportion.
LAUNCHES_PER_WAIT = 4  # The time, in launches, for a GPU's host to read a loop's condition.


@dataclasses.dataclass(frozen=True)
class Links:
    """How fast one device receives from the others in a collective."""

    bytes_per_second: float
    hop_seconds: float = 1e-6  # For each other device, however little is sent.
    machine: int = 0  # The devices in one machine, or 0 if the links reach any number.
    network_bytes_per_second: float = 0  # The rate among more devices than one machine has.


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: str
    device_kind: str  # A pattern for what JAX calls such a device.
    memory_bytes: int  # What one program may use.
    flops_per_second: float  # In matmuls, at 16 bits on an accelerator.
    bytes_per_second: float
    host_bytes_per_second: float = 0  # To host memory, or 0 where offloading frees nothing.
    overlap_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # For compiling when the device is absent: a TPU's smallest slice, or XLA's text for a GPU.
    description: str = ""
    links: Links = Links(1e10)
    host_bytes: float = 0  # One device's share of the memory of its usual machine.
    matrix_unit: int = 1  # To which multiple a matmul's dimensions are padded while it runs.
    devices_per_chip: int = 1
    float32_slowdown: float = 1  # How many times slower a matmul is in float32.
    has_triton: bool = False  # XLA writes larger fusions in Triton, from Ampere on.

    @property
    def runs_kernels(self) -> bool:
        """Whether the host launches each fused operation by itself, and a loop is run by copying
        each trip's values out of stacks and into them."""
        return self.platform == "gpu"

    def transfer_options(self, streams_state: bool) -> Mapping[str, Any]:
        """The compiler options that run transfers with the host beside work. A streamed state's
        loops fetch ahead by themselves, and are slower if the compiler pipelines them too."""
        pipelined = {} if streams_state else {GPU_PIPELINING: True}
        return _GPU_TRANSFERS | pipelined if self.platform == "gpu" else {}

    @property
    def overlaps_exchanges(self) -> bool:
        """Whether a device can compute while it exchanges arrays with other devices."""
        return self.platform != "cpu"

    def exchange_seconds(self, whole_bytes: float, devices: int, span: int) -> float:
        """The time to gather an array from this many devices, or to reduce and scatter it."""
        return self.sending_seconds(whole_bytes * (devices - 1) / devices, devices, span)

    def sending_seconds(self, sent: float, devices: int, span: int) -> float:
        """The time of a collective in which each of `devices` sends so many bytes. They lie among
        `span` consecutive devices, which may be more than one machine has."""
        links = self.links
        is_far = 0 < links.machine < span
        rate = links.network_bytes_per_second if is_far else links.bytes_per_second
        return (devices - 1) * links.hop_seconds + sent / rate

    @property
    def tile(self) -> tuple[int, int]:
        """The multiples to which two dimensions of an array are padded in memory."""
        return (8, 128) if self.platform == "tpu" else (1, 1)

    def launch_seconds(self, primitive: str) -> float:
        """The least time that a kernel takes, however little it does."""
        if self.platform == "cpu":
            return 1.5e-4 if primitive == "conv_general_dilated" else 3e-6
        return 1e-6 if self.platform == "tpu" else _GPU_LAUNCHES.get(primitive, 3e-6)

    def convolution_slowdown(self, channels: float) -> float:
        """The time of a convolution's FLOP, over that in a large matmul."""
        return max(_FULL_CONVOLUTION / channels, 1) if self.has_triton else 1

    def paging_seconds(self, temporaries: float) -> float:
        """The time that a run spends on allocating its temporaries. An accelerator holds them
        ready. On a CPU a large block is mapped anew in each run, and faults in page by page."""
        if self.platform != "cpu":
            return 0
        return max(temporaries - _LARGEST_REUSED_BLOCK, 0) / _PAGED_BYTES_PER_SECOND

    @property
    def transposes_for_convolutions(self) -> bool:
        """Whether a convolution's gradients work on transposed copies."""
        return self.platform == "cpu"

    @property
    def repeats_costly_operations(self) -> bool:
        """Whether the compiler computes an exponential in each reader, rather than store it."""
        return self.platform != "cpu"

    @property
    def fuses_softmaxes(self) -> bool:
        """Whether what lies between reductions, as in a softmax, stays out of memory."""
        return self.platform == "gpu"

    @property
    def lends_results(self) -> bool:
        """Whether temporaries usually borrow the largest gradient's buffer until it is made."""
        return self.platform == "gpu"

    @property
    def puts_off_gradients(self) -> bool:
        """Whether the scheduler delays a weight's gradient, and so keeps what it reads."""
        return self.platform == "gpu"

    @property
    def allocates_loops_early(self) -> bool:
        """Whether the scheduler makes room for every loop's results when the program starts."""
        return self.platform == "cpu"

    @property
    def frees_what_is_copied(self) -> bool:
        """Whether a value whose only reader copies it is then freed. On a CPU that depends on
        fusion, and counting on it leads to plans that compile larger."""
        return self.platform != "cpu"

    def working_set_factor(self, ordered: bool) -> float:
        """A segment's compiled working set over the modelled one. Accelerators run ahead."""
        return {"tpu": 1.3, "gpu": 1.3 if ordered else 1.8}.get(self.platform, 1)

    @property
    def fuses_unevenly(self) -> bool:
        """Whether the cost model's error lies in a plain program's residuals, not all memory."""
        return self.platform != "cpu"

    @property
    def fuses_into_matmuls(self) -> bool:
        """Whether a matmul can make a cheap operand as it goes, rather than read it from memory."""
        return self.platform == "tpu"


_ASYNC_FUSION = {
    "xla_enable_async_all_reduce": True,
    "xla_tpu_enable_async_collective_fusion": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": True,
    "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
_UNMERGED = {"xla_jf_crs_combiner_threshold_in_bytes": 1}
_ON_SPARSE_CORES = {
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce": True,
    "xla_tpu_enable_async_collective_fusion": False,
}
_GPU_OVERLAP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_reduce_combine_threshold_bytes": 0,
}
GPU_PIPELINING = "xla_gpu_enable_pipelined_host_offloading"
_GPU_TRANSFERS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # By default two may be under way at once, so the rest of a layer's weights come one by one.
    "xla_gpu_experimental_parallel_async_compute_limit": 32,
}


def _gpu(
    name: str,
    capability: tuple[int, int],
    memory_mib: int,
    flops: float,
    bandwidth: float,
    host: float,
    links: Links,
    *,
    host_gb: float,
    cores: int,
    lanes: int,
    threads: int,
    shared_kib: int,
    l2_mib: int,
    ghz: float,
) -> Hardware:
    reserved = 1024 if capability >= (8, 0) else 0  # Shared memory that CUDA takes per block.
    features = " feature_extension: ACCELERATED_FEATURES" * (capability >= (10, 0))  # For Mosaic.
    description = f"""
        gpu_device_info {{
          threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: {threads}
          shared_memory_per_block: 49152  shared_memory_per_core: {shared_kib * 1024}
          shared_memory_per_block_optin: {shared_kib * 1024 - reserved}
          core_count: {cores}  fpus_per_core: {lanes}  clock_rate_ghz: {ghz}
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          memory_bandwidth: {int(bandwidth)}  l2_cache_size: {l2_mib * 2**20}
          device_memory_size: {memory_mib * 2**20}
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          cuda_compute_capability {{ major: {capability[0]} minor: {capability[1]}{features} }}
        }}
        platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "{name}"
    """
    usable = memory_mib * 2**20 * 3 // 4  # JAX's default share of the card.
    kind = "".join(rf".*\b{word}\b" for word in name.split()[1].split("-")) + ".*"
    return Hardware(
        platform="gpu",
        device_kind=kind,
        memory_bytes=usable,
        flops_per_second=_GPU_ARITHMETIC * flops,
        bytes_per_second=_GPU_BANDWIDTH * bandwidth,
        host_bytes_per_second=host,
        overlap_options=_GPU_OVERLAP,
        description=description,
        links=links,
        host_bytes=host_gb * 1e9,
        matrix_unit=16,
        float32_slowdown=2 if capability >= (8, 0) else 8,  # With TF32, or with no matrix unit.
        has_triton=capability >= (8, 0),
    )


# A TPU receives over one link for each axis of its mesh, since small slices do not wrap around. The
# T4 and L4 have PCIe and a machine's 100 Gb/s, and the others NVLink and DGX's eight network cards.
# The L40S and A10G are as the L4. The usual machine is Colab's for the T4, AWS's 2xlarge for the
# L40S and A10G, and Google Cloud's for the others. The first row that matches a device names it.
# fmt: off
HARDWARE = {
    "cpu": Hardware("cpu", "cpu", 0, 1e11, 1e10),
    "tpu-v4": Hardware(
        "tpu", "TPU v4", int(30.74 * _GIB), 275e12, 1200e9, 16e9, _UNMERGED, "1x1x1",
        Links(3 * 45e9), 100e9, 128),
    "tpu-v5e": Hardware(
        "tpu", "TPU v5 lite|TPU v5e", int(15.74 * _GIB), 197e12, 819e9, 16e9,
        _ASYNC_FUSION | _UNMERGED, "1x1", Links(2 * 45e9), 48e9, 128),
    "tpu-v5p": Hardware(
        "tpu", "TPU v5p?", int(95.72 * _GIB), 459e12, 2765e9, 16e9,
        _ON_SPARSE_CORES | _UNMERGED, "1x1x1", Links(3 * 90e9), 112e9, 128),
    "tpu-v6e": Hardware(
        "tpu", "TPU v6 lite|TPU v6e", int(31.24 * _GIB), 918e12, 1640e9, 32e9,
        _ON_SPARSE_CORES | _UNMERGED, "1x1", Links(2 * 90e9), 176e9, 256),
    "tpu-v7x": Hardware(
        "tpu", "TPU7x?", int(94.74 * _GIB), 1155e12, 3700e9, 32e9,
        _UNMERGED, "1x1x1", Links(3 * 45e9), 120e9, 256, devices_per_chip=2),
    "gpu-t4": _gpu(
        "Tesla T4", (7, 5), 15095, 65e12, 320e9, 12e9, Links(12e9, 5e-6, 4, 12e9),
        host_gb=12.7, cores=40, lanes=64, threads=1024, shared_kib=64, l2_mib=4, ghz=1.59),
    "gpu-l4": _gpu(
        "NVIDIA L4", (8, 9), 22478, 121e12, 300e9, 25e9, Links(25e9, 5e-6, 8, 12e9),
        host_gb=48, cores=58, lanes=128, threads=1536, shared_kib=100, l2_mib=48, ghz=2.04),
    "gpu-a10g": _gpu(
        "NVIDIA A10G", (8, 6), 22502, 70e12, 600e9, 25e9, Links(25e9, 5e-6, 8, 12e9),
        host_gb=32, cores=80, lanes=128, threads=1536, shared_kib=100, l2_mib=6, ghz=1.71),
    "gpu-l40s": _gpu(
        "NVIDIA L40S", (8, 9), 45458, 362e12, 864e9, 25e9, Links(25e9, 5e-6, 8, 12e9),
        host_gb=64, cores=142, lanes=128, threads=1536, shared_kib=100, l2_mib=96, ghz=2.52),
    "gpu-a100-80gb": _gpu(
        "NVIDIA A100-80GB", (8, 0), 81037, 312e12, 2039e9, 25e9, Links(300e9, 2e-6, 8, 200e9),
        host_gb=170, cores=108, lanes=64, threads=2048, shared_kib=164, l2_mib=40, ghz=1.41),
    "gpu-a100": _gpu(
        "NVIDIA A100 40GB", (8, 0), 40326, 312e12, 1555e9, 25e9, Links(300e9, 2e-6, 8, 200e9),
        host_gb=85, cores=108, lanes=64, threads=2048, shared_kib=164, l2_mib=40, ghz=1.41),
    "gpu-h100": _gpu(
        "NVIDIA H100 80GB HBM3", (9, 0), 81041, 989e12, 3352e9, 50e9, Links(450e9, 2e-6, 8, 400e9),
        host_gb=234, cores=132, lanes=128, threads=2048, shared_kib=228, l2_mib=50, ghz=1.98),
    "gpu-h200": _gpu(
        "NVIDIA H200", (9, 0), 143156, 989e12, 4800e9, 50e9, Links(450e9, 2e-6, 8, 400e9),
        host_gb=369, cores=132, lanes=128, threads=2048, shared_kib=228, l2_mib=50, ghz=1.98),
    "gpu-b200": _gpu(
        "NVIDIA B200", (10, 0), 182631, 2250e12, 7672e9, 50e9, Links(900e9, 2e-6, 8, 400e9),
        host_gb=496, cores=148, lanes=128, threads=2048, shared_kib=228, l2_mib=126, ghz=1.965),
}
# fmt: on


def is_same_hardware(then: str, now: str) -> bool:
    """Whether `then`, a plan file's name for its hardware, means `now`. Older files may have JAX's
    name for a device that is now in `HARDWARE`, or "gpu-a100" for the 80 GB card."""
    by_jax = now in HARDWARE and re.fullmatch(HARDWARE[now].device_kind, then)
    return then == now or bool(by_jax) or (then, now) == ("gpu-a100", "gpu-a100-80gb")


# Stand-ins for devices that are present but not listed. Those report their own memory.
UNLISTED = {
    "tpu": dataclasses.replace(HARDWARE["tpu-v6e"], memory_bytes=0, overlap_options={}),
    "gpu": dataclasses.replace(HARDWARE["gpu-a100"], memory_bytes=0),
}
