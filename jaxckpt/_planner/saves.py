"""What to save: minimum cuts between the values that the backward pass reads and the inputs."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxckpt._graph.costs import Profile
from jaxckpt._targets.target import Target

_UNCUTTABLE = 2**30  # SciPy's capacities are 32-bit integers.


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """Which operations may be recomputed when there is no budget to decide it."""

    memory: float
    compute: float

    def allowed(self, profile: Profile, target: Target, trips: int) -> list[bool]:
        """For each node, whether it may run again. The graph itself runs `trips` times."""
        answers = []
        for node, cost in zip(profile.graph.nodes, profile.costs, strict=True):
            size = sum(profile.graph.sizes[value] for value in node.outputs)
            ratio = cost.seconds * target.hardware.bytes_per_second / (2 * max(size, 1))
            # However fast the matrix unit, a matmul's operands and result pass through memory.
            ratio = max(ratio, 2.0) if cost.flops else ratio
            answers.append(size * trips > self.memory and ratio < self.compute)
        return answers


def save_sets(profile: Profile, target: Target) -> list[frozenset[int]]:
    """The best sets of values to save as memory gets dearer. The last one is empty."""
    network = _Network(profile, [True] * len(profile.costs))
    sets: dict[frozenset[int], None] = {}
    for passes in 2.0 ** np.arange(-1, 10):
        if not (saved := network.cut(passes / target.hardware.bytes_per_second)):
            break
        sets[saved] = None
    return [*sets, frozenset()]


def least_saves(profile: Profile, target: Target, allowed: Sequence[bool]) -> frozenset[int]:
    """The fewest bytes to save so that only `allowed` nodes run again."""
    if all(allowed):
        return frozenset()
    return _Network(profile, allowed).cut(1000 / target.hardware.bytes_per_second)


class _Network:
    """Need flows from what the backward pass reads, through producers, towards the inputs.

    Cutting the edge from a value to its producer saves the value, and cutting the edge from a node
    to the sink recomputes the node.
    """

    def __init__(self, profile: Profile, allowed: Sequence[bool]) -> None:
        graph = profile.graph
        first_node = len(graph.avals)
        self.source = first_node + len(graph.nodes)
        self.sink = self.source + 1
        needs: set[tuple[int, int]] = set()
        saves: list[tuple[int, int, float]] = []
        runs: list[tuple[int, int, float]] = []
        for at, (node, cost) in enumerate(zip(graph.nodes, profile.costs, strict=True)):
            if cost.runs_once:  # It stands between segments, so its results are kept in any case.
                continue
            vertex = first_node + at
            needs.update((self.source, v) for v in (node.inputs if cost.reruns else cost.reads))
            if cost.reruns and allowed[at]:  # Running again, it makes its results anew.
                continue
            needs.update((vertex, value) for value in node.inputs)
            saves.extend((value, vertex, graph.sizes[value]) for value in node.outputs)
            if allowed[at]:
                runs.append((vertex, self.sink, cost.seconds))
            else:
                needs.add((vertex, self.sink))
        edges = np.array([*saves, *runs, *((a, b, 0) for a, b in sorted(needs))], float)
        edges = edges.reshape(-1, 3)
        self.tails, self.heads = edges[:, :2].T.astype(np.int32)
        self.weights = edges[: len(saves) + len(runs), 2]
        self.saves = len(saves)

    def cut(self, seconds_per_byte: float) -> frozenset[int]:
        """The saved values that minimize time, when a saved byte costs `seconds_per_byte`."""
        # SciPy takes longer to import than all of jaxckpt.
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import breadth_first_order, maximum_flow

        weights = self.weights.copy()
        weights[: self.saves] *= seconds_per_byte
        capacity = np.full(len(self.tails), _UNCUTTABLE, np.int32)
        capacity[: len(weights)] = np.ceil(weights * (_UNCUTTABLE / 2 / (weights.sum() + 1e-30)))
        network = csr_array((capacity, (self.tails, self.heads)), shape=(self.sink + 1,) * 2)
        spare = network - maximum_flow(network, self.source, self.sink).flow
        needed = np.zeros(self.sink + 1, bool)
        needed[breadth_first_order(spare > 0, self.source, return_predecessors=False)] = True
        values, producers = self.tails[: self.saves], self.heads[: self.saves]
        return frozenset(values[needed[values] & ~needed[producers]].tolist())
