"""Quantizing to 8 bits: moments, and *remainders*, which are 16-bit weights' rounding errors.

A moment is cut into groups of neighbours. Each group keeps its largest magnitude as a scale, and
each number keeps the 4th or 8th root of its ratio to the scale, so that small ones keep some digits
too (Dettmers et al., "8-bit Optimizers", 2022).

Every rounding goes up or down by a `threshold` between 0 and 1, which differs from step to step. A
number that lies a tenth of the way to the next code goes up in a tenth of all steps. So no change
is too small to count, and errors do not add up.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.trees import replaced

SIGNED, NEVER_NEGATIVE = np.dtype(np.int8), np.dtype(np.uint8)  # The dtypes of a moment's codes.
_GROUP, _LEAST_GROUP = 32, 16
_STEPS_PER_DIGIT = 252  # A remainder lies within half a weight's last digit, or a step more.
_LEAST_DIGIT = 2.0**-100  # So that a step of the remainder is still a normal float32.
_LARGEST = 2.0**126
_SCALE_BITS = 3  # A coarse scale seldom changes, and each change rounds its whole group anew.
_GOLDEN_RATIO = np.uint32(2654435769)  # Its fraction, in 32 bits.


class Thresholds(NamedTuple):
    """The rounding threshold for each kind of code. The defaults round to the nearest."""

    signed: Any = 0.5
    never_negative: Any = 0.5
    remainder: Any = 0.5

    @classmethod
    def of_step(cls, count: Any) -> "Thresholds":
        """The thresholds depend on `count` alone, so a resumed or a sharded run rounds alike."""
        even = jnp.asarray(count, np.uint32) * _GOLDEN_RATIO
        # Evenly spread thresholds suit the remainders, which are plain sums. Moments get hashed
        # ones, since a moment's scale would fall into step with an even sequence.
        turns = _scrambled(even), _scrambled(~even), even
        return cls(*(((x >> np.uint32(9)).astype(np.float32) + 0.5) * 2.0**-23 for x in turns))


def _scrambled(x: jax.Array) -> jax.Array:
    """A hash of 32 bits. `jax.random` would depend on the user's flags, and be a loop on a CPU."""
    for _ in range(3):
        x = (x ^ (x >> np.uint32(15))) * _GOLDEN_RATIO
    return x


class Groups(NamedTuple):
    """Neighbours along `dim`, of which `size` share a scale."""

    dim: int
    size: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Groups":
        """Group along the last dimension that a size from 16 to 32 divides, or else the longest."""
        for dim in reversed(range(len(shape))):
            for size in range(_GROUP, _LEAST_GROUP - 1, -1):
                if shape[dim] % size == 0:
                    return cls(dim, size)
        return cls(shape.index(max(shape)), min(_GROUP, max(shape)))

    def apart(self, x: jax.Array) -> jax.Array:
        """`x` with a dimension for the groups and one within them. Zeros fill the last group."""
        sharding = jax.typeof(x).sharding
        shards = math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(sharding.spec[self.dim]))
        if shards > 1 and x.shape[self.dim] % (shards * self.size):  # A group would span devices.
            spec = jax.P(*replaced(sharding.spec, [self.dim], [None]))
            x = jax.sharding.reshard(x, sharding.update(spec=spec))
        if missing := -x.shape[self.dim] % self.size:
            x = jnp.pad(x, replaced([(0, 0)] * x.ndim, [self.dim], [(0, missing)]))
        return x.reshape(*x.shape[: self.dim], -1, self.size, *x.shape[self.dim + 1 :])

    def joined(self, x: jax.Array, like: jax.Array) -> jax.Array:
        x, sharding = jax.lax.collapse(x, self.dim, self.dim + 2), jax.typeof(like).sharding
        if x.shape != like.shape:
            x = jax.lax.slice_in_dim(x, 0, like.shape[self.dim], axis=self.dim)
        return (
            x if jax.typeof(x).sharding.spec == sharding.spec else jax.sharding.reshard(x, sharding)
        )


def _share(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """What `codes` stand for, over their scale. A second moment spans twice as many digits."""
    root = codes * (1 / np.iinfo(dtype).max)
    square = root * abs(root)
    return square * abs(square) if dtype == SIGNED else jnp.square(jnp.square(square))


def unpacked(codes: jax.Array, scales: jax.Array) -> jax.Array:
    groups = Groups.of(codes.shape)
    shares = _share(groups.apart(codes).astype(np.float32), codes.dtype)
    scales = jnp.expand_dims(scales.astype(np.float32), groups.dim + 1)
    return groups.joined(shares * scales, codes)


def packed(moment: jax.Array, dtype: np.dtype, thresholds: Thresholds) -> tuple[Any, Any]:
    """The codes of `moment` in `dtype`, and its scales."""
    groups, most = Groups.of(moment.shape), np.iinfo(dtype).max
    x = groups.apart(moment.astype(np.float32))
    # A compiler may skip a cast's rounding, but not that of `reduce_precision`.
    above = abs(x).max(groups.dim + 1) * (1 + 2 ** -(_SCALE_BITS + 1))
    above = jnp.minimum(above, _LARGEST)  # An infinite scale would make NaN of its whole group.
    scales = jax.lax.reduce_precision(above, exponent_bits=8, mantissa_bits=_SCALE_BITS)
    share = abs(x) * jnp.expand_dims(1 / jnp.where(scales > 0, scales, 1), groups.dim + 1)
    root = jnp.sqrt(jnp.sqrt(share if dtype == SIGNED else jnp.sqrt(share)))
    below = jnp.minimum(jnp.floor(root * most), most - 1)
    low, high = _share(below, dtype), _share(below + 1, dtype)
    threshold = thresholds.signed if dtype == SIGNED else thresholds.never_negative
    if not isinstance(threshold, float):  # So that a group's numbers do not all go up at once.
        places = np.arange(groups.size, dtype=np.float32) / groups.size
        threshold = (threshold + places.reshape(-1, *[1] * (x.ndim - groups.dim - 2))) % 1
        threshold = jnp.expand_dims(threshold, range(groups.dim + 1))
    codes = jnp.where(share > low + threshold * (high - low), below + 1, below)
    if dtype == SIGNED:
        codes = jnp.where(x < 0, -codes, codes)
    else:  # An optimizer may divide by this moment, so no positive number rounds to 0.
        codes = jnp.where(x > 0, jnp.maximum(codes, 1), 0)
    codes = groups.joined(codes.astype(dtype), moment)
    return codes, scales.astype(jnp.bfloat16)


def packed_constant(moment: jax.Array, dtype: np.dtype) -> tuple[Any, Any]:
    """`packed` for a constant moment. XLA would constant-fold `packed` element by element."""
    groups = Groups.of(moment.shape)
    sharding = jax.typeof(moment).sharding
    whole = (
        jax.sharding.reshard(moment, sharding.update(spec=jax.P()))
        if any(sharding.spec)
        else moment
    )
    code, scale = packed(whole[(0,) * moment.ndim][None], dtype, Thresholds())
    like = jax.eval_shape(lambda: groups.apart(moment).max(groups.dim + 1))
    return jnp.full_like(moment, code[0], dtype), jnp.full_like(like, scale[0], scale.dtype)


def _last_digit(x: jax.Array, dtype: Any) -> jax.Array:
    """The spacing of `dtype` at the float32 `x`."""
    exponent = jax.lax.bitcast_convert_type(x, np.uint32) & np.uint32(0x7F800000)
    info = jnp.finfo(dtype)
    digit = jax.lax.bitcast_convert_type(exponent, np.float32) * float(info.eps)
    return jnp.clip(digit, max(float(info.smallest_subnormal), _LEAST_DIGIT), _LARGEST)


def rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """The float32 `x` at the nearest number of `dtype`, in a way that no compiler skips."""
    if dtype == np.float32:
        return x
    info = jnp.finfo(dtype)
    normal = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype != np.float16:
        return normal
    least = float(info.smallest_subnormal)  # Many float16 weights are subnormal.
    return jnp.where(abs(x) < float(info.smallest_normal), jnp.round(x / least) * least, normal)


def dropped(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """What the codes of `remainder` add to `weight`, in float32."""
    step = _last_digit(weight.astype(np.float32), weight.dtype) * (1 / _STEPS_PER_DIGIT)
    return remainder.astype(np.float32) * step


def as_remainder(rest: jax.Array, weight: jax.Array, dtype: Any, threshold: Any) -> jax.Array:
    """The codes for the `rest` of a `weight` that has been `rounded` to `dtype`."""
    steps = jnp.floor(rest * _STEPS_PER_DIGIT / _last_digit(weight, dtype) + threshold)
    return jnp.clip(steps, -127, 127).astype(np.int8)


def moved(
    weight: jax.Array, remainder: jax.Array, update: jax.Array, dtype: Any, threshold: Any
) -> tuple[jax.Array, jax.Array]:
    """The change, `rounded` to `dtype`, that takes `weight` nearest to its true next value, and the
    remainder once that change is added."""
    most = float(jnp.finfo(weight.dtype).max)
    old = jnp.clip(weight.astype(np.float32), -most, most)  # An infinite weight stays as it is.
    change = dropped(weight, remainder) + update.astype(np.float32)
    step = rounded(rounded(old + change, weight.dtype) - old, dtype)
    new = rounded(old + step, weight.dtype)
    return step, as_remainder(old - new + change, new, weight.dtype, threshold)
