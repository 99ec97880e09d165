"""Running attention by its kernel, or by tiles wherever that cannot be used: on another platform,
and for a batch in which some row is masked entirely, which a kernel gives another result for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._attention import kernels, tiles
from jaxckpt._attention.formulas import Formula
from jaxckpt._attention.spec import Spec
from jaxckpt._attention.standard import HIDDEN

_BY_KERNEL = -1  # As the first tile in a row's statistics. Tiles take it for 0.
_NO_SEGMENT = np.iinfo(np.int32).min


def forward(spec: Spec, *arrays: Any) -> tuple[Any, Any]:
    """As `tiles.forward`."""
    by_tiles = functools.partial(tiles.forward, spec, *arrays)
    if not spec.kernel:
        return by_tiles()
    groups, (query, key, _, *operands) = _Groups(spec, *arrays), arrays

    def by_kernel() -> tuple[Any, Any]:
        result, rows = kernels.forward(groups.kernel, groups.standard, groups.heads())
        rows = groups.ungrouped(rows[..., None])
        others = (
            jnp.full_like(rows, x) for x in (1, _BY_KERNEL, math.ceil(key.shape[-2] / spec.tile))
        )
        statistics = jnp.concatenate([rows, *others], -1).astype(spec.wide)
        return groups.ungrouped(result).astype(spec.dtype), statistics

    def every_row_sees_a_key() -> Any:
        return tiles.least_best_score(spec, query, key, operands) > HIDDEN / 2

    return groups.choose(every_row_sees_a_key, by_kernel, by_tiles)


def backward(
    spec: Spec, varied: Sequence[int], cotangent: Any, result: Any, statistics: Any, *arrays: Any
) -> list[Any]:
    """As `tiles.backward`. A kernel's masks have no derivative."""
    given = cotangent, result, statistics
    by_tiles = functools.partial(tiles.backward, spec, varied, *given, *arrays)
    if not spec.kernel:
        return by_tiles()
    groups = _Groups(spec, *arrays)

    def by_kernel() -> list[Any]:
        heads, pull_back = jax.vjp(groups.grouped_arrays, *arrays[:3])
        own, of_result = (groups.grouped(x).astype(heads[0].dtype) for x in (result, cotangent))
        made = own, groups.grouped(statistics)[..., 0].astype(jnp.float32)
        found = kernels.backward(groups.kernel, groups.standard, groups.heads(), made, of_result)
        found = pull_back(tuple(found))
        return [found[at] if at < 3 else jnp.zeros_like(arrays[at]) for at in varied]

    return groups.choose(lambda: (statistics[..., 2] == _BY_KERNEL).all(), by_kernel, by_tiles)


class _Groups:
    """From the layout of `Spec` to `kernels.Heads`, and back."""

    def __init__(self, spec: Spec, query: Any, key: Any, value: Any, *operands: Any) -> None:
        assert spec.standard
        self.kernel, self.standard = kernels.KERNELS[spec.kernel], spec.standard
        self._arrays, self._operands = (query, key, value), operands
        self._batch, others = query.shape[:-2], (key, value, *operands)
        dims = range(len(self._batch))
        self._shared = [dim for dim in dims if all(x.shape[dim] == 1 for x in others)]
        self._order = [*(dim for dim in dims if dim not in self._shared), *self._shared]
        self._heads = math.prod(self._batch[dim] for dim in self._shared)

    def choose(self, may_use_kernel: Callable[[], Any], by_kernel: Any, by_tiles: Any) -> Any:
        def on_its_platform() -> Any:
            if self.standard.depends_on_data:
                return jax.lax.cond(may_use_kernel(), by_kernel, by_tiles)
            return by_kernel()

        return jax.lax.platform_dependent(
            default=by_tiles, **{self.kernel.platform: on_its_platform}
        )

    def grouped(self, array: Any) -> Any:
        """For an array like the queries."""
        return array.transpose(*self._order, -2, -1).reshape(-1, self._heads, *array.shape[-2:])

    def ungrouped(self, array: Any) -> Any:
        array = array.reshape(*(self._batch[dim] for dim in self._order), *array.shape[-2:])
        return array.transpose(*np.argsort(self._order).tolist(), -2, -1)

    def grouped_arrays(self, query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
        return self.grouped(query), *(self._for_each_group(x, x.shape[-2:]) for x in (key, value))

    def heads(self) -> kernels.Heads:
        return kernels.Heads(*self.grouped_arrays(*self._arrays), self._ids())

    def _for_each_group(self, array: Any, shape: Sequence[int]) -> Any:
        batch = (1 if dim in self._shared else size for dim, size in enumerate(self._batch))
        return jnp.broadcast_to(array, (*batch, *shape)).reshape(-1, *shape)

    def _ids(self) -> tuple[Any, Any] | None:
        """A key that is padding belongs to no query's segment."""
        if not self.standard.depends_on_data:
            return None

        def evaluated(formula: Formula) -> Any:
            return formula.evaluate(None, self._operands)

        segments = self.standard.segments
        queries, keys = (evaluated(x).astype(np.int32) for x in segments) if segments else (0, 0)
        for formula in self.standard.valid_keys:
            keys = jnp.where(evaluated(formula), keys, _NO_SEGMENT)
        query, key, _ = self._arrays
        return (
            self._for_each_group(jnp.int32(queries), (query.shape[-2], 1))[:, :, 0],
            self._for_each_group(jnp.int32(keys), (1, key.shape[-2]))[:, 0],
        )
