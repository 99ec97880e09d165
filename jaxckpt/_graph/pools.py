"""The derivative of a maximum or minimum over small windows, on the CPU.

XLA's CPU compiler turns that derivative into a scatter, whose indices take five times the memory
of the image. So on the CPU the tangent is a choice among shifted slices, which fuses. Where
elements tie, the first one gets the gradient, as in plain JAX.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.dtypes import is_coarse
from jaxckpt._graph.fast_tangents import for_speed

_MOST_READS = 9  # How many windows may read one element. With more, the scatter is much faster.
_MOST_TAPS = 27
_PADDING = {"reduce_window_max": -math.inf, "reduce_window_min": math.inf}


def is_small_pool(eqn: Any) -> bool:
    if eqn.primitive.name not in _PADDING:
        return False
    params, result = eqn.params, eqn.outvars[0].aval
    is_dense = {*params["base_dilation"], *params["window_dilation"]} <= {1}
    is_plain = jnp.issubdtype(result.dtype, jnp.floating) and not any(result.sharding.spec)
    taps = math.prod(params["window_dimensions"])
    is_small = taps <= min(_MOST_TAPS, _MOST_READS * math.prod(params["window_strides"]))
    has_infinity = not is_coarse(result.dtype)  # For the padding.
    return is_dense and is_plain and is_small and has_infinity and result.size > 0


def with_fused_derivative(
    eqn: Any, bind: Callable[[Sequence[Any]], Sequence[Any]], operands: Sequence[Any]
) -> Sequence[Any]:
    """Run a pool by `bind`, with its tangent in slices on the CPU."""
    params, fill = eqn.params, _PADDING[eqn.primitive.name]

    def plain(x: jax.Array, tangent: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: bind([x])[0], [x], [tangent])[1]

    def by_taps(x: jax.Array, tangent: jax.Array) -> jax.Array:
        pairs = zip(_taps(params, x, fill), _taps(params, tangent, 0), strict=True)
        (best, change), *others = pairs
        for value, own in others:
            stays = best >= value if fill < 0 else best <= value
            best, change = jnp.where(stays, best, value), jnp.where(stays, change, own)
        return change

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        return pool(*args), jax.lax.platform_dependent(*args, *tangents, cpu=by_taps, default=plain)

    pool = for_speed(lambda x: bind([x])[0])
    pool.defjvp(jvp)
    return [pool(operands[0])]


def _taps(params: Mapping[str, Any], x: jax.Array, fill: float) -> list[jax.Array]:
    """For each place in the window, the elements of `x` that the windows have there."""
    x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(a, b, 0) for a, b in params["padding"]])
    window, strides = params["window_dimensions"], params["window_strides"]
    spans = [
        (n - size) // step * step + 1
        for n, size, step in zip(x.shape, window, strides, strict=True)
    ]
    return [
        jax.lax.slice(
            x, tap, [first + span for first, span in zip(tap, spans, strict=True)], strides
        )
        for tap in itertools.product(*map(range, window))
    ]
