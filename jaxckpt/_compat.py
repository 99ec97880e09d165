"""Every difference between the supported JAX releases, and every use of a private API."""

import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import os
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.extend.random import threefry_prng_impl

# `signal`'s public functions wrap these and take 15 times as long, which a small step would feel.
get_handler, set_handler = _signal.getsignal, _signal.signal

# For each patched (module, name): JAX's own function, and each thread's stand-in for it.
_STAND_INS: dict[tuple[Any, str], tuple[Any, list[tuple[int, Callable[..., Any]]]]] = {}
_STAND_INS_LOCK = threading.Lock()

# Before 0.11, the CPU compiler drops optimization barriers and then merges each recomputed value
# with its original, which undoes every checkpoint outside a loop. With the barriers left in, the
# compiler pass that turns a tiny loop into one kernel aborts the process.
CPU_PASSES_THAT_UNDO_CHECKPOINTS = (
    ("cse_barrier_expander", "small-while-loop-hoisting") if jax.__version_info__ < (0, 11) else ()
)

# Before 0.11.2, JAX gives cuDNN wrong offsets for packed keys that several query heads share.
CUDNN_PACKS_SHARED_KEYS = jax.__version_info__ >= (0, 11, 2)
CUDNN_MODIFIES_SCORES = jax.__version_info__ >= (0, 12, 1)

# Effects that only mark a use of a named axis. Their class is not public in any release.
_MARKER_EFFECTS = frozenset({"NamedAxisEffect"})


# Under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`, these operations are all one
# primitive, which holds an object of a class that no release makes public.
_NAMES_BY_CLASS = {
    "RematTraced": "remat2",
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


def name_of(eqn: Any) -> str:
    """The name of an equation's primitive, as it is with the flags of `_NAMES_BY_CLASS` off."""
    name = eqn.primitive.name
    if name != "call_hi_primitive":
        return name
    return _NAMES_BY_CLASS.get(type(eqn.params["_prim"]).__name__, name)


def params_of(eqn: Any) -> Mapping[str, Any]:
    """The parameters of the primitive that `name_of` gives. They can be read, but not bound."""
    name = name_of(eqn)
    if name == eqn.primitive.name:
        return eqn.params
    operation = eqn.params["_prim"]
    if name in ("remat2", "name"):
        return {**operation.params, "differentiated": False}
    closed_over = operation.in_avals[: 2 if name == "custom_vjp_call" else 1]
    return {
        "call_jaxpr": operation.traced.jaxpr,
        "num_consts": len(jax.tree.leaves(closed_over)),
        "symbolic_zeros": operation.symbolic_zeros,
    }


def expansion_of(eqn: Any) -> Any:
    """The jaxpr that one of JAX's high-level operations lowers to, as `searchsorted` does from
    0.12. None for any other equation, and for one whose derivative the jaxpr might lose."""
    if name_of(eqn) != "call_hi_primitive" or eqn.effects:
        return None
    operation, types = eqn.params["_prim"], [var.aval for var in eqn.outvars]
    are_integers = all(jax.numpy.issubdtype(x.dtype, jax.numpy.integer) for x in types)
    if not (type(operation).__module__.startswith("jax.") and are_integers):
        return None
    with eqn.ctx.manager:
        return jax.make_jaxpr(operation.expand)(*(var.aval for var in eqn.invars))


def inner_jaxprs(eqn: Any) -> list[Any]:
    return list(jaxprs_in_params(params_of(eqn)))


def has_effects(effects: Iterable[object]) -> bool:
    """Whether any of `effects` is a real side effect, which would show if it ran twice."""
    return any(type(effect).__name__ not in _MARKER_EFFECTS for effect in effects)


def uses_named_axes(effects: Iterable[object]) -> bool:
    return any(type(effect).__name__ in _MARKER_EFFECTS for effect in effects)


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and the values of its constants. From 0.11, `ClosedJaxpr` is `Jaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carries. 0.11 made them trees."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def counts_closed_over_arrays() -> bool:
    """Whether `memory_analysis()` counts closed-over arrays. 0.10 compiles them in instead."""
    return bool(jax.config.values.get("jax_use_simplified_jaxpr_constants", True))


def can_save_residuals() -> bool:
    """Whether a checkpoint's policy sees the names within a `custom_vjp`'s forward rule."""
    return not any(jax.config.values.get(flag) for flag in ("jax_remat3", "jax_custom_vjp3"))


def transposes_checkpoints() -> bool:
    """Whether a derivative's rule may apply a checkpoint to its tangents."""
    return not jax.config.values.get("jax_remat3")


def misplaces_factors() -> bool:
    """Whether the CPU compiler may fold a mean's factor wrongly. See `_graph/guards.py`."""
    return jax.__version_info__ >= (0, 11, 1) and jax.default_backend() == "cpu"


def function_of(eqn: Any) -> Any:
    """The debug info (name, file and line) of the function that a custom derivative wraps."""
    return open_jaxpr(params_of(eqn)["call_jaxpr"])[0].debug_info


def named_like(fun: Callable[..., Any], eqn: Any) -> Callable[..., Any]:
    """Wrap `fun` so that its debug info is `function_of(eqn)`. JAX reads that from the code of the
    wrapped function, and has no way to be told."""

    def original(*args: Any) -> None: ...

    known = function_of(eqn)
    original.__name__ = original.__qualname__ = known.func_name
    original.__code__ = original.__code__.replace(
        co_filename=known.func_filename or "", co_firstlineno=known.func_lineno or 1
    )
    return functools.wraps(original)(lambda *args: fun(*args))


def constraints_without(axes: Collection[str]) -> contextlib.AbstractContextManager[None]:
    """A context that drops `axes` from sharding constraints within a `shard_map` over them.
    JAX refuses such a constraint while tracing, so this patches the function that reads it."""
    from jax._src import pjit

    def without(read: Callable[..., Any], mesh: Any, given: Any, *names: Any) -> Any:
        here = jax.sharding.get_abstract_mesh()
        spec = given.spec if isinstance(given, jax.NamedSharding) else given
        given_entries = spec if isinstance(spec, jax.P) else ()
        entries = [each if isinstance(each, tuple) else (each,) for each in given_entries]
        dropped = set(axes).intersection(here.manual_axes)
        if any(map(dropped.intersection, entries)):
            kept = [tuple(name for name in x if name not in (*dropped, None)) for x in entries]
            mesh, given = here, jax.P(*(x[0] if len(x) == 1 else x or None for x in kept))
        return read(mesh, given, *names)

    return _standing_in(pjit, "_create_sharding_for_array", without)


def is_jax_file(name: str) -> bool:
    return name.startswith(os.path.dirname(jax.__file__) + os.sep)


def normalizer_in(eqn: Any) -> str | None:
    """The name of JAX's softmax or logsumexp, if `eqn` is its custom derivative (from 0.12)."""
    if name_of(eqn) != "custom_jvp_call":
        return None
    function, names = function_of(eqn), {"_softmax": "softmax", "_logsumexp_impl": "logsumexp"}
    return names.get(function.func_name) if is_jax_file(function.func_filename or "") else None


def tracking_varying_axes() -> contextlib.AbstractContextManager[Any]:
    """A context that turns on `check_vma`, as `shard_map` does. No release has a public one."""
    from jax._src.config import _check_vma

    return _check_vma(True)


@contextlib.contextmanager
def without_concrete_mesh() -> Iterator[None]:
    """A context that unsets the concrete mesh and keeps the abstract one. Under `set_mesh`, JAX can
    compute nothing eagerly in a `shard_map`, and `set_mesh` cannot be called under `jit`."""
    from jax._src import config, mesh

    setting = vars(mesh).get("device_context") or vars(config)["device_context"]
    before = setting.swap_local(mesh.empty_concrete_mesh)
    try:
        yield
    finally:
        setting.set_local(before)


def is_threefry(dtype: Any) -> bool:
    """Whether a key's dtype is Threefry's. No release has a public way to find its generator."""
    return getattr(dtype, "_impl", None) is threefry_prng_impl


def bits_follow_positions(eqn: Any) -> bool:
    """Whether Threefry's `random_bits` is one hash of each element's position, which fits 32 bits.
    From 0.11 it may draw several streams at once."""
    with eqn.ctx.manager:
        partitionable = jax.config.jax_threefry_partitionable
    one_word = eqn.params["bit_width"] <= 32 and len(eqn.outvars) == 1
    return partitionable and one_word and eqn.outvars[0].aval.size < 2**32


def trace_context() -> object:
    """The settings, mesh and axes that a trace depends on, as `jit` has them in its own key."""
    from jax._src import config

    return config.trace_context()


def is_under_vmap() -> bool:
    """Whether a `vmap` is tracing the caller. No release has a public way to ask."""
    from jax._src.core import trace_ctx
    from jax._src.interpreters.batching import BatchTrace

    trace = trace_ctx.trace
    while trace is not None and not isinstance(trace, BatchTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


@contextlib.contextmanager
def _standing_in(module: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """A context in which this thread's calls of `module.name` go to `stand_in(original, *args)`.
    The last thread to leave puts the original back."""
    with _STAND_INS_LOCK:
        original, entered = _STAND_INS.setdefault((module, name), (getattr(module, name), []))
        entered.append(own := (threading.get_ident(), stand_in))

        def call(*args: Any, **kwargs: Any) -> Any:
            found = [fun for thread, fun in entered[:] if thread == threading.get_ident()]
            return found[-1](original, *args, **kwargs) if found else original(*args, **kwargs)

        setattr(module, name, call)
    try:
        yield
    finally:
        with _STAND_INS_LOCK:
            entered.remove(own)
            if not entered:
                setattr(module, name, _STAND_INS.pop((module, name))[0])


def noting_vmaps_of_jit(note: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """A context that calls `note(batched, jaxpr, in_axes, out_axes)` for each jitted function that
    `vmap` batches along an unsharded axis. No release has a public hook, or keeps a record."""
    from jax._src.interpreters import batching

    def batch_and_note(original: Callable[..., Any], jaxpr: Any, axis: Any, in_axes: Any) -> Any:
        batched, out_axes = original(jaxpr, axis, in_axes)
        if axis.spmd_name is None and axis.explicit_mesh_axis is None:
            note(batched, jaxpr, tuple(in_axes), tuple(out_axes))
        return batched, out_axes

    return _standing_in(batching, "batch_jaxpr2", batch_and_note)


def noting_constants(note: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """A context that calls `note(value)` whenever a trace reads a value that is no tracer."""
    from jax._src.interpreters.partial_eval import DynamicJaxprTrace

    def noted(original: Callable[..., Any], trace: Any, value: Any, *args: Any, **kw: Any) -> Any:
        note(value)
        return original(trace, value, *args, **kw)

    return _standing_in(DynamicJaxprTrace, "new_const", noted)


def converting_afresh() -> contextlib.AbstractContextManager[None]:
    """A context in which JAX reads a 64-bit NumPy array anew each time. It otherwise finds its
    32-bit copy by the array's identity, even if the array was written to since."""
    from jax._src import dtypes

    def converted(original: Callable[[Any], Any], value: Any) -> Any:
        is_wide = type(value) is np.ndarray and value.itemsize >= 8
        return original(value.view() if is_wide else value)

    return _standing_in(dtypes, "canonicalize_value", converted)


def compiling_through(find: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """A context in which `find(key, compile, load)` gives each executable. `key` is that of JAX's
    persistent cache, which has no public way to be used for some programs and not for others."""
    from jax._src import compilation_cache, compiler

    def found(original: Callable[..., Any], *args: Any) -> Any:
        backend, module, devices, options, callbacks, on_devices, profiler = args
        is_here = backend in (device.client for device in jax.local_devices())
        if callbacks or profiler or not is_here:  # Such an executable does not stand alone.
            return original(*args)
        return find(
            compilation_cache.get_cache_key(module, devices, options, backend),
            lambda: original(*args),
            lambda data: backend.deserialize_executable(data, on_devices, options),
        )

    return _standing_in(compiler, "compile_or_get_cached", found)


def forget_lowered_jaxprs() -> None:
    """Clear a weak cache that leaks from 0.11. A jaxpr lowered with `keep_unused` is both key and
    value there, which keeps it alive with the arrays that it closes over."""
    from jax._src.interpreters.pxla import _dce_jaxpr

    _dce_jaxpr.cache_clear()


def has_tpu_chips() -> bool:
    """Whether this machine has TPU chips. No public API tells without starting the back end."""
    from jax._src.hardware_utils import num_available_tpu_chips_and_device_id

    return num_available_tpu_chips_and_device_id()[0] > 0


@contextlib.contextmanager
def portable_tpu_kernels() -> Iterator[None]:
    """A context that writes Pallas kernels in the Mosaic version that JAX exports, which a libtpu
    as old as this release reads too. JAX chooses that by itself only if a TPU is present."""
    from jax._src import tpu_custom_call

    hooks = vars(tpu_custom_call)
    before = hooks.get("ir_version_override")  # 0.10 lacks it, and uses the compiler's date.
    hooks["ir_version_override"] = before or (lambda: hooks["_FWD_COMPAT_VERSION"])
    try:
        yield
    finally:
        hooks["ir_version_override"] = before


def cuda_compiler_is_registered() -> bool:
    """Whether JAX's CUDA plugin has loaded. No release has a public way to ask, or to try."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    return "cuda" in xla_bridge._topology_factories


def cudnn_attention() -> tuple[Callable[..., Any], Any]:
    """JAX's cuDNN attention and its `MaskType`. `jax.nn` offers neither packing nor a soft cap."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    return dot_product_attention, MaskType


def lower_with_devices(primitive: Any) -> None:
    """Have JAX supply the devices when it lowers `primitive`, which cuDNN's attention needs. JAX
    does so only for the primitives on a list, which is private in every release."""
    from jax._src.dispatch import prim_requires_devices_during_lowering

    prim_requires_devices_during_lowering.add(primitive)


def is_spread_by_compiler(context: Any) -> bool:
    """Whether the compiler will partition a lowering rule's output. No public API tells."""
    axes = context.module_context.axis_context
    if hasattr(axes, "num_devices"):
        return bool(axes.num_devices > 1)
    return any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)


@functools.cache
def tokamax() -> types.SimpleNamespace:
    """The classes of Tokamax's Mosaic attention. Its public function takes no ranges of keys, nor
    runs the forward and backward passes apart. The `cuda` extra pins a release that has these."""
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_mosaic_gpu_vjp

    return types.SimpleNamespace(
        mask=base.Mask,
        forward=pallas_mosaic_gpu.PallasMosaicGpuFlashAttention,
        backward=pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp,
        forward_blocks=pallas_mosaic_gpu.ConfigSM80,
        backward_blocks=pallas_mosaic_gpu_vjp.Config,
    )


def coordinator() -> Any:
    """The key-value store of `jax.distributed`, which is private in every release."""
    from jax._src.distributed import global_state

    return global_state.client


def psum_scatter(terms: jax.Array, axis: str, dimension: int) -> jax.Array:
    """A tiled `lax.psum_scatter`, which before 0.12.1 fails on a mesh with Explicit axes."""
    if jax.__version_info__ >= (0, 12, 1) or not jax.typeof(terms).sharding.mesh.explicit_axes:
        return jax.lax.psum_scatter(terms, axis, scatter_dimension=dimension, tiled=True)
    size = terms.shape[dimension] // jax.lax.axis_size(axis)
    start = jax.lax.axis_index(axis) * size
    return jax.lax.dynamic_slice_in_dim(jax.lax.psum(terms, axis), start, size, dimension)


def raise_once_deleted(leaf: Any, error: Callable[[], Exception]) -> None:
    """Make `leaf` raise `error()` in place of "Array has been deleted". No release has a public
    way, so this replaces the array's own check. JAX's error stays in a release that renames the
    check, and in a call that JAX has compiled before."""
    if not hasattr(type(leaf), "_check_if_deleted") or isinstance(leaf, jax.core.Tracer):
        return
    array = weakref.ref(leaf)  # A cycle would keep its memory.

    def check() -> None:
        if (alive := array()) is not None and alive.is_deleted():
            raise error()

    leaf._check_if_deleted = check
