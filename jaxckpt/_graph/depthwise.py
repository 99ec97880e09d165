"""The derivative of a depthwise convolution in its kernel, on the CPU.

XLA's CPU compiler takes that gradient for every pair of channels, and then keeps the diagonal. For
a 5 x 5 kernel on 1152 channels it needs 158 MiB, however few the rows. So on the CPU the tangent is
a loop over the kernel's taps (its spatial positions). Other compilers get the convolution as it is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._graph.fast_tangents import with_tangents

Bind = Callable[[Sequence[Any]], Sequence[Any]]


def is_taken_densely(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether `eqn` is a depthwise convolution whose all-pairs gradient outgrows the image."""
    if eqn.primitive.name != "conv_general_dilated" or not eqn.outvars[0].aval.size:
        return False
    params, (image, kernel) = eqn.params, operands
    of_image, of_kernel, _ = params["dimension_numbers"]
    types = [jax.typeof(image), jax.typeof(kernel)]
    is_depthwise = params["feature_group_count"] > 1 and kernel.shape[of_kernel[1]] == 1
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in types)
    is_plain = are_floats and not any(any(x.sharding.spec) for x in types)
    is_large = kernel.size * image.shape[of_image[1]] > image.size > 0
    return is_depthwise and is_plain and is_large and params["out_sharding"] is None


def with_taps(params: Mapping[str, Any], bind: Bind, operands: Sequence[Any]) -> Sequence[Any]:
    """Run a depthwise convolution by `bind`, with its kernel's tangent as a loop on the CPU."""

    def plain(image: jax.Array, kernel: jax.Array) -> jax.Array:
        return bind([image, kernel])[0]

    @jax.checkpoint
    def by_taps(image: jax.Array, kernel: jax.Array) -> jax.Array:
        return _by_taps(params, image, kernel, jax.eval_shape(plain, image, kernel))

    def in_kernel(image: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(image, kernel, cpu=by_taps, default=plain)

    return [with_tangents(plain, plain, in_kernel)(*operands)]


def _by_taps(params: Mapping[str, Any], image: Any, kernel: Any, result: Any) -> jax.Array:
    of_image, of_kernel, of_result = params["dimension_numbers"]
    rows, channels, *space = (result.shape[dim] for dim in of_result)
    dtype = sum_dtype(result.dtype)
    # From here on, an image has its rows, then space, then channels.
    image = image.transpose(of_image[0], *of_image[2:], of_image[1]).astype(dtype)
    image = jnp.repeat(image, channels // image.shape[-1], -1)
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    edges = [(*padding, dilation - 1) for padding, dilation in pairs]
    image = jax.lax.pad(image, np.zeros((), dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    window = [kernel.shape[dim] for dim in of_kernel[2:]]
    taps = kernel.transpose(*of_kernel[2:], *of_kernel[:2]).reshape(math.prod(window), channels)
    corners = np.int32(np.array(list(np.ndindex(*window))) * params["rhs_dilation"])
    strides = params["window_strides"]
    reach = [(size - 1) * stride + 1 for size, stride in zip(space, strides, strict=True)]

    @jax.checkpoint
    def term(corner: jax.Array, tap: jax.Array) -> jax.Array:
        start = [np.int32(0), *corner, np.int32(0)]
        part = jax.lax.dynamic_slice(image, start, [rows, *reach, channels])
        part = part[:, *(slice(None, None, stride) for stride in strides)]
        return part * jax.lax.broadcast(tap.astype(dtype), part.shape[:-1])

    zeros = jnp.zeros_like(image, shape=(rows, *space, channels))
    total, _ = jax.lax.scan(lambda total, x: (total + term(*x), None), zeros, (corners, taps))
    total = jnp.moveaxis(total, -1, 1).transpose(np.argsort(of_result).tolist())
    return total.astype(result.dtype)
