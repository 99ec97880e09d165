"""Which values to save: a minimum cut between what the backward pass reads and the inputs.

Each value that the backward pass needs is either saved, at a price for its bytes, or made again, at
the price of its node's time. A node that runs again needs its own operands in turn. The cheapest
choice is a minimum cut in this network, which SciPy finds by Dinic's maximum-flow algorithm:

    source --(never cut)--> value --(cut: save it)--> its node --(cut: run it again)--> sink
                              ^                          |
                              +-------(never cut)--------+  to each of the node's operands
"""

from collections.abc import Sequence

import numpy as np

from jaxckpt._search.model.costs import Profile
from jaxckpt._targets.hardware import Hardware

_UNCUTTABLE = 2**30  # SciPy's capacities are 32-bit integers.
# Prices of a saved byte, in sweeps over memory: from below any operation's cost to above it.
_PRICES = 2.0 ** np.arange(-1, 10)
_PROHIBITIVE_PRICE = 1000


def save_sets(profile: Profile, hardware: Hardware) -> list[frozenset[int]]:
    """The best sets of values to save as the price of memory rises. The last one is empty."""
    network = SaveNetwork(profile, may_repeat=[True] * len(profile.costs))
    sets: dict[frozenset[int], None] = {}
    for price in _PRICES:
        if not (saved := network.best_saves(price / hardware.bytes_per_second)):
            break
        sets[saved] = None
    return [*sets, frozenset()]


def least_saves(profile: Profile, hardware: Hardware, may_repeat: Sequence[bool]) -> frozenset[int]:
    """The smallest set of values to save so that only nodes that `may_repeat` run again."""
    if all(may_repeat):
        return frozenset()
    network = SaveNetwork(profile, may_repeat)
    return network.best_saves(_PROHIBITIVE_PRICE / hardware.bytes_per_second)


class SaveNetwork:
    """The flow network. Its vertices are the graph's values, its nodes, a source and a sink."""

    def __init__(self, profile: Profile, may_repeat: Sequence[bool]) -> None:
        graph = profile.graph
        first_node = len(graph.avals)
        self._source = first_node + len(graph.nodes)
        self._sink = self._source + 1
        save_bytes: dict[tuple[int, int], float] = {}
        run_seconds: dict[tuple[int, int], float] = {}
        uncuttable: set[tuple[int, int]] = set()
        for at, (node, cost) in enumerate(zip(graph.nodes, profile.costs, strict=True)):
            if cost.runs_once:  # The node stands between segments, so its results are kept anyway.
                continue
            vertex, is_kernel = first_node + at, cost.is_kernel and may_repeat[at]
            needed = node.inputs if cost.reruns else cost.reads
            needed = (*cost.reads, *node.outputs) if is_kernel else needed
            uncuttable.update((self._source, value) for value in needed)
            # A node that runs again makes its results anew, so saving them spares nothing.
            if cost.reruns and may_repeat[at] and not is_kernel:
                continue
            uncuttable.update((vertex, value) for value in node.inputs)
            more = is_kernel * cost.residual_bytes
            save_bytes.update(((v, vertex), graph.sizes[v] + more) for v in node.outputs)
            if may_repeat[at]:
                run_seconds[vertex, self._sink] = cost.seconds
            else:
                uncuttable.add((vertex, self._sink))
        edges = np.array([*save_bytes, *run_seconds, *sorted(uncuttable)], np.int32)
        self._tails, self._heads = edges.reshape(-1, 2).T
        self._bytes = np.array(list(save_bytes.values()), float)
        self._seconds = np.array(list(run_seconds.values()), float)

    def best_saves(self, seconds_per_byte: float) -> frozenset[int]:
        """The saved values that minimize time, when a saved byte costs `seconds_per_byte`."""
        # SciPy takes longer to import than all of jaxckpt.
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order, maximum_flow

        # Prices become integers, scaled so that all together stay below one uncuttable edge.
        prices = np.append(self._bytes * seconds_per_byte, self._seconds)
        capacities = np.full(len(self._tails), _UNCUTTABLE, np.int32)
        capacities[: len(prices)] = np.ceil(prices * (_UNCUTTABLE / 2 / (prices.sum() + 1e-30)))
        vertices = self._sink + 1
        network = csr_array((capacities, (self._tails, self._heads)), shape=(vertices, vertices))

        # The cut lies around what the source still reaches when the flow is at its maximum.
        spare = network - maximum_flow(network, self._source, self._sink).flow
        reached = np.zeros(vertices, bool)
        reached[breadth_first_order(spare > 0, self._source, return_predecessors=False)] = True
        values, makers = self._tails[: len(self._bytes)], self._heads[: len(self._bytes)]
        return frozenset(values[reached[values] & ~reached[makers]].tolist())
