"""Arithmetic on host arrays of any dtype: widening, narrowing and statistics."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

BLOCK = 2**18  # Values to work on at a time, so that they and their temporaries stay in cache.


def host_sum_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values of `dtype` are summed and scaled."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.float64)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def narrow(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast `values` to `dtype`, rounding them first if it is not a float."""
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    with np.errstate(all="ignore"):
        return (values if is_float else np.rint(values)).astype(dtype, copy=False)


class Summary(NamedTuple):
    """An array's statistics. The minimum and maximum are of its finite values, or else None."""

    norm: float
    minimum: float | None
    maximum: float | None
    nans: int
    infinities: int

    def fits(self, dtype: np.dtype, factor: float) -> bool:
        """Whether `dtype` has the range for the finite values, times `factor`."""
        if self.minimum is None or self.maximum is None or dtype == np.bool_:
            return True
        limits: Any = (jnp.finfo if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo)(dtype)
        low, high = self.minimum * factor, self.maximum * factor
        return float(limits.min) <= low and high <= float(limits.max)


def summarize(block: np.ndarray) -> Summary:
    """The statistics of a flat array that is not empty. Complex values count by magnitude."""
    with np.errstate(all="ignore"):
        x = np.abs(block) if block.dtype.kind == "c" else block
        x = x.astype(host_sum_dtype(x.dtype), copy=False)
        low, high = float(x.min()), float(x.max())
        if math.isfinite(low) and math.isfinite(high):
            scale = 1.0
            if x.itemsize > 4:  # There is no wider float to hold the squares.
                scale = max(-low, high) or 1.0
                x = (x / scale).astype(np.float64, copy=False)
            squares = np.einsum("i,i", x, x, dtype=np.float64)
            return Summary(scale * math.sqrt(squares), low, high, 0, 0)
        finite, nans = x[np.isfinite(x)], int(np.isnan(x).sum())
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    return Summary(math.nan if nans else math.inf, least, most, nans, x.size - finite.size - nans)


def _total_norm(norms: Iterable[float]) -> float:
    norms = list(norms)
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def merge(summaries: Iterable[Summary]) -> Summary:
    parts = list(summaries)
    return Summary(
        _total_norm(part.norm for part in parts),
        min((part.minimum for part in parts if part.minimum is not None), default=None),
        max((part.maximum for part in parts if part.maximum is not None), default=None),
        sum(part.nans for part in parts),
        sum(part.infinities for part in parts),
    )


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """The L2 norm of `a - b`, computed a block at a time."""
    if a.nbytes == 0 or b.nbytes == 0:
        return 0.0
    dtype = np.result_type(host_sum_dtype(a.dtype), host_sum_dtype(b.dtype), np.float64)
    a, b = a.reshape(-1), b.reshape(-1)
    blocks = (slice(start, start + BLOCK) for start in range(0, a.size, BLOCK))
    with np.errstate(all="ignore"):
        return _total_norm(summarize(a[s].astype(dtype) - b[s].astype(dtype)).norm for s in blocks)
