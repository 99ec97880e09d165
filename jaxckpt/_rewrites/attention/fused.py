"""Running attention by its kernel, or by tiles for a batch that the kernel cannot take."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._rewrites.attention import tiles
from jaxckpt._rewrites.attention.formulas import Formula
from jaxckpt._rewrites.attention.spec import STATISTICS, Spec
from jaxckpt._rewrites.kernels import empty_rows
from jaxckpt._rewrites.kernels.kernel import Heads, Made


def forward(spec: Spec, *arrays: Any) -> tuple[Any, Any]:
    """The result and the statistics, as `tiles.forward` gives them. A kernel's statistics are its
    log-sum-exp, padded with -1. Those of tiles never end in -1, so `backward` knows which ran."""
    assert spec.kernel and spec.standard
    kernel, form, layout = spec.kernel, spec.standard.form, HeadsLayout(spec, *arrays)

    def by_kernel() -> tuple[Any, Any]:
        made = empty_rows.forward(kernel, form, layout.heads)
        statistics = layout.from_heads(made.log_totals.mT[..., None])
        statistics = jnp.where(np.arange(STATISTICS) == 0, statistics, -1)
        return layout.from_heads(made.result).astype(spec.dtype), statistics

    if not spec.falls_back:
        return by_kernel()
    is_taken = functools.reduce(operator.and_, _conditions(spec, layout))
    return jax.lax.cond(is_taken, by_kernel, functools.partial(tiles.forward, spec, *arrays))


def backward(
    spec: Spec, varied: Sequence[int], cotangent: Any, result: Any, statistics: Any, *arrays: Any
) -> list[Any]:
    """The cotangents of the `varied` arrays, as `tiles.backward` gives them."""
    assert spec.kernel and spec.standard
    kernel, form, layout = spec.kernel, spec.standard.form, HeadsLayout(spec, *arrays)
    if any(at - 3 in spec.standard.binary for at in varied):  # A kernel's masks have no derivative.
        return tiles.backward(spec, varied, cotangent, *tiles.forward(spec, *arrays), *arrays)

    def by_kernel() -> list[Any]:
        own, given = (layout.to_heads(x).astype(arrays[0].dtype) for x in (result, cotangent))
        made = Made(own, layout.to_heads(statistics)[..., 0].mT)
        found = empty_rows.backward(kernel, form, layout.heads, made, given)
        found = jax.vjp(layout.arrays_as_heads, *arrays[:3])[1](tuple(found))
        return [found[at] if at < 3 else jnp.zeros_like(arrays[at]) for at in varied]

    if not spec.falls_back:
        return by_kernel()
    args = cotangent, result, statistics, *arrays
    by_tiles = functools.partial(tiles.backward, spec, varied, *args)
    return jax.lax.cond(statistics[(-1,) * statistics.ndim] < 0, by_kernel, by_tiles)


def takes_every_batch(spec: Spec, *types: Any) -> bool:
    """Whether the kernel of `spec` can run every batch of these `types`, with no test."""
    layout = functools.partial(HeadsLayout, spec)
    return not jax.eval_shape(lambda *arrays: _conditions(spec, layout(*arrays)), *types)


def _conditions(spec: Spec, layout: "HeadsLayout") -> list[jax.Array]:
    assert spec.kernel and spec.standard
    masks = (layout.operands[at] for at in spec.standard.binary)
    are_binary = [((mask == 0) | (mask == 1)).all() for mask in masks]
    return empty_rows.conditions(spec.kernel, spec.standard.form, layout.heads) + are_binary


class HeadsLayout:
    """Converts between the layout of `Spec` and a kernel's `Heads`. The compiler cancels these
    transposes against the model's own, if the model's arrays are by row, position and head."""

    def __init__(self, spec: Spec, query: Any, key: Any, value: Any, *operands: Any) -> None:
        standard = spec.standard
        assert standard
        self.operands, self._batch = operands, query.shape[:-2]
        dims = [dim for dim, size in enumerate(self._batch) if size > 1]
        unmasked = [dim for dim in dims if all(x.shape[dim] == 1 for x in operands)]
        self._shared = [dim for dim in unmasked if key.shape[dim] == value.shape[dim] == 1]
        self._key_heads = [dim for dim in unmasked if dim not in self._shared][-1:]
        self._key_batch = [1 if dim in self._shared else n for dim, n in enumerate(self._batch)]
        heads = [*self._key_heads, *self._shared]
        self._rows = [dim for dim in range(len(self._batch)) if dim not in heads]
        self._order = [*self._rows, len(self._batch), *heads, len(self._batch) + 1]

        queries, keys = (query.shape[-2], 1), (1, key.shape[-2])
        ids = [None, None]
        if standard.segments:
            pairs = zip(standard.segments, (queries, keys), strict=True)
            ids = [self._by_row([x], shape).astype(np.int32) for x, shape in pairs]
        valid_queries = self._by_row(standard.valid_queries, queries)
        valid_keys = self._by_row(standard.valid_keys, keys)
        arrays = self.arrays_as_heads(query, key, value)
        positions = operands[-1].reshape(1, -1) if spec.has_positions else None
        self.heads = Heads._make([*arrays, *ids, valid_queries, valid_keys, positions])

    def to_heads(self, array: Any) -> Any:
        rows = math.prod(self._batch[dim] for dim in self._rows)
        return array.transpose(self._order).reshape(rows, array.shape[-2], -1, array.shape[-1])

    def from_heads(self, array: Any, is_of_keys: bool = False) -> Any:
        """The inverse of `to_heads`, for an array with the queries' or the keys' heads."""
        shape = *(self._key_batch if is_of_keys else self._batch), array.shape[1], array.shape[-1]
        array = array.reshape([shape[dim] for dim in self._order])
        return array.transpose(np.argsort(self._order).tolist())

    def arrays_as_heads(self, query: Any, key: Any, value: Any) -> tuple[Any, ...]:
        others = (jnp.broadcast_to(x, (*self._key_batch, *x.shape[-2:])) for x in (key, value))
        return tuple(map(self.to_heads, (query, *others)))

    def _by_row(self, formulas: Sequence[Formula], shape: tuple[int, int]) -> Any:
        """Where all the masks `formulas` hold, as `[rows, length]`, or None if there are none."""
        if not formulas:
            return None
        array = functools.reduce(operator.and_, (x.evaluate(None, self.operands) for x in formulas))
        batch = [size if dim in self._rows else 1 for dim, size in enumerate(self._batch)]
        return jnp.broadcast_to(array, (*batch, *shape)).reshape(-1, math.prod(shape))
