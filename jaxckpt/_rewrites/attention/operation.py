"""Attention as primitives of JAX, so that a graph sees two nodes and every transformation works.

- `attention_forward` does the work, and has no derivative.
- `attention` only returns that result, and has the derivative. So to a checkpoint the result and
  the statistics are ordinary values, which it may save, offload or make again.
- `attention_tangent` is that derivative. Transposed, it is the fast backward pass. In any other
  use, and for all higher derivatives, it is JAX's own derivative of `tiles.differentiable`.
- `attention_backward` is that backward pass, for a kernel or a ring's block.

A kernel is traced only when its primitive is lowered. By then the device is known, and any other
than the kernel's own gets tiles.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxckpt import _compat
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import ATTENTION, ATTENTION_BACKWARD, ATTENTION_FORWARD
from jaxckpt._graph.custom import KERNEL_RESULT
from jaxckpt._rewrites.attention import fused, ring, tiles
from jaxckpt._rewrites.attention.spec import STATISTICS, Spec

_NO_MESH = jax.sharding.AbstractMesh((), ())


def attend(spec: Spec, *arrays: Any) -> jax.Array:
    """Attention over `arrays`: the queries, keys, values and the operands of the formulas."""
    return _attention.bind(*_forward.bind(*arrays, spec=spec), *arrays, spec=spec)


@contextlib.contextmanager
def _usual_promotion() -> Iterator[None]:
    """Restore JAX's default promotion, which the user may have made strict for their own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _primitive(
    name: str, run: Callable[..., Any], types: Callable[..., Any], several: bool = False
) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = several
    primitive.def_impl(run)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=several))

    def batched(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        pairs = list(zip(args, dims, strict=True))
        size = next(x.shape[dim] for x, dim in pairs if dim is not None)
        results = primitive.bind(*(batching.bdim_at_front(*x, size) for x in pairs), **params)
        return results, [0] * len(results) if several else 0

    batching.primitive_batchers[primitive] = batched
    return primitive


def _with_kernel(name: str, run: Callable[..., Any], types: Callable[..., Any]) -> Primitive:
    """A primitive with several results, which lowers to `run` with `fused` or `tiles` as `way`."""
    primitive = _primitive(name, functools.partial(run, way=tiles), types, several=True)
    primitive.def_impl(
        lambda *args, **params: jax.jit(functools.partial(primitive.bind, **params))(*args)
    )

    def lower(platform: str, context: Any, *args: Any, spec: Spec, **params: Any) -> Any:
        kernel, device = spec.kernel, context.module_context.backend.devices()[0]
        is_for_here = kernel and kernel.platform == platform and kernel.runs_on(device)
        if kernel is None or spec.ring or not is_for_here:  # A ring binds this for each block.
            in_tiles = mlir.lower_fun(functools.partial(run, way=tiles))
            return in_tiles(context, *args, spec=spec, **params)
        # A kernel runs on one device's arrays, and Pallas may fail on types that name a mesh.
        with kernel.lowering(), jax.sharding.use_abstract_mesh(_NO_MESH):
            avals_in, avals_out = (
                [jax.core.ShapedArray(x.shape, x.dtype, x.weak_type) for x in avals]
                for avals in (context.avals_in, context.avals_out)
            )
            context = context.replace(avals_in=avals_in, avals_out=avals_out)
            by_kernel = mlir.lower_fun(functools.partial(run, way=fused))
            return by_kernel(context, *args, spec=spec, **params)

    _compat.lower_with_devices(primitive)
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)
    return primitive


def _forward_types(query: Any, key: Any, value: Any, *_: Any, spec: Spec) -> list[Any]:
    *batch, queries, _ = query.shape
    return [
        query.update(shape=(*batch, queries, value.shape[-1]), dtype=spec.dtype, weak_type=False),
        query.update(shape=(*batch, STATISTICS, queries), dtype=spec.wide, weak_type=False),
    ]


def _first(result: Any, *_: Any, **params: Any) -> Any:
    return result


def _in_varied(spec: Spec, varied: Sequence[int], arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Attention as a function of its `varied` arrays alone, and the list of those arrays."""

    @_usual_promotion()
    def fun(*some: Any) -> jax.Array:
        query, key, value, *operands = replaced(arrays, varied, some)
        if spec.ring:
            key, value = ring.gathered(spec.ring, key), ring.gathered(spec.ring, value)
        return tiles.differentiable(spec, query, key, value, *operands)

    return fun, [arrays[at] for at in varied]


def _run_tangent(
    result: Any, statistics: Any, *args: Any, spec: Spec, varied: Sequence[int]
) -> jax.Array:
    arrays, tangents = args[: -len(varied)], args[-len(varied) :]
    return jax.jvp(*_in_varied(spec, varied, arrays), list(tangents))[1]


@_usual_promotion()
def _run_forward(*arrays: Any, spec: Spec, way: Any) -> tuple[Any, Any]:
    if spec.ring:
        return ring.forward(_forward.bind, spec, *arrays)
    result, statistics = way.forward(spec, *arrays)
    return result, statistics.mT  # A TPU would pad a short last dimension.


@_usual_promotion()
def _run_backward(*args: Any, spec: Spec, varied: Sequence[int], way: Any) -> list[Any]:
    if spec.ring:
        return ring.backward((_forward.bind, _kernel_backward.bind), spec, varied, *args)
    cotangent, result, statistics, *arrays = args
    return way.backward(spec, varied, cotangent, result, statistics.mT, *arrays)


def _backward_types(*args: Any, spec: Spec, varied: Sequence[int]) -> list[Any]:
    return [args[3 + at].update(weak_type=False) for at in varied]


_forward = _with_kernel(ATTENTION_FORWARD, _run_forward, _forward_types)
_kernel_backward = _with_kernel(ATTENTION_BACKWARD, _run_backward, _backward_types)
_attention = _primitive(ATTENTION, _first, _first)
_tangent = _primitive("attention_tangent", _run_tangent, _first)


def _in_tiles(run: Callable[..., Any], *args: Any, spec: Spec, **params: Any) -> list[Any]:
    """`run` in tiles, which is traced only once for all layers that share `spec`."""
    key = run, *params.values(), *map(jax.typeof, args), _compat.trace_context()
    if key not in spec.traces:
        spec.traces[key] = jax.make_jaxpr(functools.partial(run, spec=spec, way=tiles, **params))(
            *args
        )
    return jaxpr_as_fun(spec.traces[key])(*args)


def _forward_jvp(arrays: Sequence[Any], _: Any, *, spec: Spec) -> tuple[Any, Any]:
    """The JVP, with zero tangents. Tiles are inlined, so that a gradient shows all their work."""
    run = _forward.bind if spec.kernel else functools.partial(_in_tiles, _run_forward)
    results = run(*map(jax.lax.stop_gradient, arrays), spec=spec)
    named = [checkpoint_name(each, KERNEL_RESULT) for each in results]
    return named, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _attention_jvp(args: Sequence[Any], tangents: Sequence[Any], *, spec: Spec) -> tuple[Any, Any]:
    result = _attention.bind(*args, spec=spec)
    given = {at: x for at, x in enumerate(tangents[2:]) if not isinstance(x, ad.Zero)}
    if not given:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _tangent.bind(*args, *given.values(), spec=spec, varied=tuple(given))


def _tangent_jvp(args: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    given = {at: x for at, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def fun(*some: Any) -> jax.Array:
        return _run_tangent(*replaced(args, list(given), some), **params)

    return jax.jvp(fun, [args[at] for at in given], list(given.values()))


def _tangent_transpose(cotangent: Any, *args: Any, spec: Spec, varied: Sequence[int]) -> list[Any]:
    known, tangents = args[: -len(varied)], args[-len(varied) :]
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    found = zip(_backward(spec, varied, cotangent, *known), tangents, strict=True)
    return [None] * len(known) + [x if ad.is_undefined_primal(t) else None for x, t in found]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _backward(spec: Spec, varied: Sequence[int], *args: Any) -> list[Any]:
    run = _kernel_backward.bind if spec.kernel else functools.partial(_in_tiles, _run_backward)
    return list(run(*args, spec=spec, varied=varied))


@_backward.defjvp
def _backward_jvp(spec: Spec, varied: Sequence[int], args: Any, tangents: Any) -> Any:
    def by_jax(cotangent: Any, result: Any, statistics: Any, *arrays: Any) -> list[Any]:
        fun, some = _in_varied(spec, varied, arrays)
        return list(jax.vjp(fun, *some)[1](cotangent))

    return jax.jvp(by_jax, args, tangents)


ad.primitive_jvps[_forward] = _forward_jvp
ad.primitive_jvps[_attention] = _attention_jvp
ad.primitive_jvps[_tangent] = _tangent_jvp
ad.primitive_transposes[_tangent] = _tangent_transpose
