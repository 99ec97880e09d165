"""The cheapest way for each site, as an integer program (Zheng et al., "Alpa", 2022).

There is a variable for each way of each key. For each read of a value there is one for each pair
of states, the one that it is made in and the one that it is read in. A change of state is paid for
once, however many readers need it.
"""

import collections
import functools
import itertools
from collections.abc import Hashable, Sequence

import numpy as np
from scipy import optimize, sparse

from jaxckpt._graph.axis_rules import SliceState
from jaxckpt._search.layouts.prices import Prices
from jaxckpt._search.layouts.sites import Site, Value, Way

# A weight that is needed whole is better given whole: the step then gathers it where it is used.
_GATHERING_A_WEIGHT = 4
_GAP = 0.002  # The solver stops this near to the best possible time.
_MOST_BRANCHES = 200  # A time limit instead would let processes reach different layouts.

Side = dict[SliceState, list[int]]  # For each state of a value, the variables that give it.


class _Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.entries: list[tuple[int, int, int]] = []
        self.bounds: list[tuple[float, float]] = []

    def variable(self, cost: float = 0) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def require(self, low: float, plus: Sequence[int], minus: Sequence[int], high: float) -> None:
        row = len(self.bounds)
        self.entries += [(row, x, 1) for x in plus] + [(row, x, -1) for x in minus]
        self.bounds.append((low, high))

    def solved(self, integers: int, unit: float) -> np.ndarray:
        """The best value of each variable. The first `integers` of them must be 0 or 1."""
        rows, columns, signs = np.array(self.entries, np.int32).T
        matrix = sparse.csr_array((signs, (rows, columns)), (len(self.bounds), len(self.costs)))
        solve = functools.partial(
            optimize.milp,
            np.array(self.costs) / unit,
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(matrix, *np.array(self.bounds).T),
            options={"mip_rel_gap": _GAP, "node_limit": _MOST_BRANCHES},
        )
        relaxed = solve().x  # The relaxation is several times faster, and usually integral.
        if np.allclose(relaxed[:integers], relaxed[:integers].round(), atol=1e-6):
            return relaxed
        return solve(integrality=np.arange(len(self.costs)) < integers).x


def cheapest_ways(sites: Sequence[Site], prices: Prices) -> dict[Site, Way]:
    program, numbers = _Program(), dict[Hashable, int]()
    groups = {site: numbers.setdefault(site.key, len(numbers)) for site in sites}
    ways = {group: site.ways for site, group in groups.items()}
    chosen = [[program.variable() for _ in ways[group]] for group in range(len(numbers))]
    integers = len(program.costs)
    for variables in chosen:
        program.require(1, variables, (), 1)
    readers = collections.defaultdict[Value, dict[tuple[int, int], None]](dict)
    for site, group in groups.items():
        for variable, way in zip(chosen[group], site.ways, strict=True):
            program.costs[variable] += site.times * way.seconds
        for place, value in enumerate(site.reads):
            if value is not None:
                readers[value][group, place] = None

    def side(group: int, place: int, are_inputs: bool) -> Side:
        found = collections.defaultdict(list)
        for variable, way in zip(chosen[group], ways[group], strict=True):
            found[(way.inputs if are_inputs else way.outputs)[place]].append(variable)
        return found

    alike = collections.defaultdict(list)
    for site, group in groups.items():
        for place, value in enumerate(site.makes):
            alike[(group, place), tuple(readers[value])].append(value)
    for (maker, reads), values in alike.items():
        made = side(*maker, are_inputs=False)
        _add_changes(program, prices, values, made, [side(*x, are_inputs=True) for x in reads])
    unit = sum(program.costs[variables[0]] for variables in chosen) / prices.split.count
    solution = program.solved(integers, unit / 1e3 or 1)
    best = [int(solution[variables].argmax()) for variables in chosen]
    return {site: site.ways[best[group]] for site, group in groups.items()}


def _add_changes(
    program: _Program, prices: Prices, values: Sequence[Value], made: Side, reads: Sequence[Side]
) -> None:
    """Charge for bringing equal `values` from the state that they are `made` in to each read's."""
    if made.keys() == {None}:
        return
    first, times = values[0], sum(value.times for value in values)
    shared: dict[tuple[SliceState, SliceState], int] = {}
    for read in reads:
        pairs = {}
        for held, wanted in itertools.product(made, read):
            cost = times * prices.of_change(first.aval, held, wanted, first.is_varied)
            cost *= _GATHERING_A_WEIGHT if first.is_weight and wanted is None else 1
            pairs[held, wanted] = program.variable(0 if reads[1:] else cost)
            if cost and reads[1:]:
                if (held, wanted) not in shared:
                    shared[held, wanted] = program.variable(cost)
                program.require(0, [shared[held, wanted]], [pairs[held, wanted]], np.inf)
        for held, variables in made.items():
            program.require(0, [pairs[held, wanted] for wanted in read], variables, 0)
        for wanted, variables in read.items():
            program.require(0, [pairs[held, wanted] for held in made], variables, 0)
