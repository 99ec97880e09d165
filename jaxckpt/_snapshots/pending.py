"""Gradients that wait for a flush, as running sums in host buffers from a pool."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._errors import ConfigError, SnapshotError
from jaxckpt._snapshots.arithmetic import BLOCK, host_sum_dtype
from jaxckpt._snapshots.leaf_paths import ancestors, keyed_leaves, path_of
from jaxckpt._snapshots.peers import processes_of
from jaxckpt._snapshots.pool import BufferPool
from jaxckpt._strategies import AccumulationMode

Region = tuple[tuple[int, int], ...]  # A start and a stop on each axis.


def region_of(index: Any, shape: tuple[int, ...]) -> Region:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


class Term(NamedTuple):
    """One leaf of one gradient, on the host. Its `pieces` may be the caller's own memory."""

    keys: str
    shape: tuple[int, ...]
    dtype: np.dtype
    processes: set[int]
    owned: dict[Region, bool]
    pieces: dict[Region, np.ndarray]


@dataclasses.dataclass
class LeafSum:
    """One leaf's running sum, which is `pieces * factor` so that a lone term keeps its bits."""

    keys: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    owned: dict[Region, bool]  # Of the processes that hold a region, exactly one owns it.
    pieces: dict[Region, np.ndarray] = dataclasses.field(default_factory=dict)
    factor: float = 1.0
    weight: float = 0.0


class Pending:
    """Each leaf's running sum. Callers guard all but `fetch` against threads and interrupts."""

    def __init__(self, mode: object, pool: BufferPool, keep_replicas: bool) -> None:
        self.mode, self._pool, self._keep_replicas = mode, pool, keep_replicas
        self.sums: dict[str, LeafSum] = {}
        self.processes: set[int] = set()
        self.calls = 0
        self._paths: set[str] = set()
        self._subtrees: set[str] = set()

    def fetch(self, grads: Any) -> list[Term]:
        """Wait for `grads`, and bring them to the host for `add`. No sum changes."""
        leaves = [(keys, _to_array(keys, x)) for keys, x in keyed_leaves(grads, "accumulate")[0]]
        if len(dict(leaves)) < len(leaves):
            raise ConfigError("accumulate: two keys of one dict print alike. Use text or numbers.")
        terms = []
        for keys, leaf in leaves:
            dtype, owned = np.dtype(leaf.dtype), self._regions(leaf)
            pieces = {region: _on_host(leaf, region) for region in owned}
            terms.append(Term(keys, leaf.shape, dtype, processes_of(leaf), owned, pieces))
        return terms

    def add(self, terms: list[Term], weight: float) -> None:
        for term in terms:
            self._check(term)  # Check all terms first, so that an error changes nothing.
        weight = weight if self.mode is AccumulationMode.WEIGHTED_MEAN else 1.0
        for term in terms:
            if term.keys not in self.sums:
                path = path_of(term.keys, self._paths)
                self.sums[term.keys] = LeafSum(term.keys, path, term.shape, term.dtype, term.owned)
                self._paths.add(path)
                self._subtrees.update(ancestors(term.keys))
            self.processes |= term.processes
            with np.errstate(all="ignore"):
                self._add_term(self.sums[term.keys], term, weight)
        self.calls += 1

    @property
    def has_weight(self) -> bool:
        """Whether any leaf has a term with a positive weight."""
        return any(total.weight for total in self.sums.values())

    def scale(self, total: LeafSum) -> float:
        """The factor that turns the pieces of `total` into the combined gradient."""
        if self.mode is AccumulationMode.SUM or total.weight == 0:
            return total.factor
        return total.factor / total.weight

    def clear(self) -> None:
        """Drop the sums, and give their buffers back to the pool."""
        buffers = [piece for total in self.sums.values() for piece in total.pieces.values()]
        self.sums, self.calls = {}, 0
        self.processes, self._paths, self._subtrees = set(), set(), set()
        self._pool.give_back(buffers)

    def _regions(self, leaf: Any) -> dict[Region, bool]:
        """The regions of `leaf` that this process keeps, and whether it owns each."""
        if leaf.size == 0 or leaf.dtype == jax.dtypes.float0:
            return {}
        if not processes_of(leaf):
            return {tuple((0, length) for length in leaf.shape): True}
        owned: dict[Region, bool] = {}
        for shard in leaf.addressable_shards:
            region = region_of(shard.index, leaf.shape)
            owned[region] = owned.get(region, False) or shard.replica_id == 0
        return {region: own for region, own in owned.items() if own or self._keep_replicas}

    def _check(self, term: Term) -> None:
        keys = term.keys
        if (total := self.sums.get(keys)) is None:
            clashes = [keys] if keys in self._subtrees else self.sums.keys() & ancestors(keys)
            if not clashes:
                return
            cause = f"{path_of(min(clashes))!r} is an array in one call and a subtree in another"
        elif term.shape != total.shape:
            cause = f"{total.path!r} has shape {term.shape}, but is pending with {total.shape}"
        elif term.owned != total.owned:
            cause = f"{total.path!r} is not spread over the processes as its pending sum is"
        else:
            return
        raise _MismatchError(f"accumulate: {cause}. Nothing was added. Flush between the two.")

    def _add_term(self, total: LeafSum, term: Term, weight: float) -> None:
        if total.weight == 0:
            total.dtype = term.dtype
            self._pool.give_back(list(total.pieces.values()))
            for region in total.owned:
                piece = self._pool.take(tuple(b - a for a, b in region), total.dtype)
                piece[...] = term.pieces[region] if weight else 0
                total.pieces[region] = piece
            total.factor = weight or 1.0
        elif weight:
            if term.dtype != total.dtype:
                total.dtype = np.result_type(*map(host_sum_dtype, (total.dtype, term.dtype)))
            for region, piece in total.pieces.items():
                if piece.dtype != (dtype := host_sum_dtype(total.dtype)):
                    wider = total.pieces[region] = self._pool.take(piece.shape, dtype)
                    wider[...] = piece
                    self._pool.give_back([piece])
                sums, values = total.pieces[region].reshape(-1), term.pieces[region].reshape(-1)
                # Weights are relative to the largest so far, so that none overflows a sum.
                old, new = (w / max(total.factor, weight) for w in (total.factor, weight))
                for start in range(0, sums.size, BLOCK):
                    block = sums[start : start + BLOCK]
                    if old != 1:
                        block *= old
                    block += values[start : start + BLOCK].astype(sums.dtype, copy=False) * new
            total.factor = max(total.factor, weight)
        total.weight += weight


class _MismatchError(SnapshotError, ConfigError):
    """A leaf's shape, place in the tree or sharding does not match the pending sums."""


def _to_array(keys: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        cause = "is traced. Return the gradients from jit, and accumulate them outside it"
    elif isinstance(leaf, jax.Array) and leaf.is_deleted():
        cause = "was deleted or donated. Accumulate it before the call that donates it"
    else:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if isinstance(array, np.ndarray) and not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        if jnp.issubdtype(array.dtype, jnp.number) or array.dtype in (bool, jax.dtypes.float0):
            return array
        cause = f"is a {type(leaf).__name__} of {array.dtype}, not of numbers. Leave it out"
    raise ConfigError(f"accumulate: {path_of(keys)!r} {cause}.")


def _on_host(leaf: Any, region: Region) -> np.ndarray:
    if not processes_of(leaf):
        return np.asarray(leaf)
    shards = leaf.addressable_shards
    return np.asarray(next(s.data for s in shards if region_of(s.index, leaf.shape) == region))
