"""Updating only those rows of a table that the batch has looked up.

The gradient of a lookup is a scatter into a table of zeros. Here that table, and every value of its
shape that is made from it, has only the rows that were looked up. That is right if the graph shows
that it leaves all other rows as they were, as plain SGD and Adagrad do.

At least one extra row belongs to no lookup. In a sum over the table, it stands for all unread rows.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node, elements
from jaxckpt._graph.interpreter import Values, first_values, run_nodes
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._graph.zeros import zero_values
from jaxckpt._schedule.streaming.lazy import looks_up_rows

_MOST_READ = 1 / 4  # The largest share of a table's rows that a batch may look up.
_SUMS_OVER_DEVICES = "psum", "psum_invariant"


@dataclasses.dataclass(frozen=True)
class Table:
    shape: tuple[int, ...]
    scatters: list[int]  # The nodes that make its gradient.
    values: set[int]  # The values of the table's shape that are cut down to the looked-up rows.
    axes: tuple[str, ...]  # The mesh axes over which the gradient is summed.
    size: int  # How many rows those values have.

    def rows(self, graph: Graph, values: Values) -> jax.Array:
        """The indices that were looked up, sorted, and padded with the table's length."""
        found = jnp.concatenate(
            [self.read_by(graph.nodes[at], values).ravel() for at in self.scatters]
        )
        found = jax.lax.all_gather(found, self.axes, tiled=True) if self.axes else found
        return jnp.unique(found, size=self.size, fill_value=self.shape[0])

    def read_by(self, scatter: Node, values: Values) -> jax.Array:
        """The scatter's indices, with the table's length for each that it drops."""
        indices, length = jnp.asarray(values[scatter.inputs[1]]), self.shape[0]
        nearest = jnp.clip(indices, 0, length - 1).astype(jnp.int32)
        clips = scatter.params["mode"] == jax.lax.GatherScatterMode.CLIP
        return nearest if clips else jnp.where(nearest == indices, nearest, length)


@dataclasses.dataclass(frozen=True)
class OnReadRows(Rewrite):
    """Runs a graph whose first `overwritten` results take the places of its first arguments."""

    overwritten: int

    def tables(self, graph: Graph) -> list[Table]:
        """The tables whose update needs only the rows that were looked up."""
        zeros = zero_values(graph, set())
        replaced = dict(zip(graph.outputs[: self.overwritten], graph.inputs, strict=False))
        firsts = (x for x in graph.nodes if _is_gradient_of_lookup(x) and x.inputs[0] in zeros)
        found: list[Table] = []
        for first in firsts:
            if not any(first.outputs[0] in table.values for table in found):
                found += filter(None, [_Analysis(graph, first, zeros).table(replaced)])
        later = _after_scatters(graph, found)
        indices = (graph.nodes[at].inputs[1] for table in found for at in table.scatters)
        is_stuck = any(graph.makers.get(value) in later for value in indices)
        return [] if is_stuck or any(runs_once(graph.nodes[at].eqn) for at in later) else found

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values, tables = first_values(graph, args), self.tables(graph)
        later = _after_scatters(graph, tables)
        run_nodes(
            graph, [at for at in range(len(graph.nodes)) if at not in later], values, graph.bind
        )
        owners = {value: table for table in tables for value in table.values}
        rows = {id(table): table.rows(graph, values) for table in tables}

        def apply(at: int, operands: list[Any]) -> Sequence[Any]:
            node = graph.nodes[at]
            table = next(filter(None, map(owners.get, (*node.outputs, *node.inputs))), None)
            if table is None:
                return node.bind(operands)
            with node.context():
                return _on_rows(table, rows[id(table)], node, operands, values)

        run_nodes(graph, sorted(later), values, apply)
        results = graph.results(values)
        for at, value in enumerate(graph.outputs):
            if table := owners.get(value):
                places = jnp.asarray(args[at]).at[rows[id(table)]]
                results[at] = places.set(results[at], mode="drop", indices_are_sorted=True)
        return results


def _on_rows(table: Table, rows: Any, node: Node, operands: list[Any], values: Values) -> Any:
    def cut(value: int, x: Any) -> Any:
        is_whole = value not in table.values and jnp.shape(x)[:1] == table.shape[:1]
        return jnp.take(x, rows, 0, mode="clip") if is_whole else x

    if node.name == "reduce_sum":
        unread = (table.shape[0] - table.size) * node.bind([operands[0][-1:]])[0]
        return [node.bind(operands)[0] + unread]
    if node.name == "scatter-add":
        read = table.read_by(node, values)
        places = jnp.where(read < table.shape[0], jnp.searchsorted(rows, read), table.size)
        promises = {"unique_indices": False, "indices_are_sorted": False}
        scatter = node.with_params(mode=jax.lax.GatherScatterMode.FILL_OR_DROP, **promises)
        return scatter.bind([cut(node.inputs[0], operands[0]), places, operands[2]])
    return node.bind(list(map(cut, node.inputs, operands)))


def _is_gradient_of_lookup(node: Node) -> bool:
    return node.name == "scatter-add" and looks_up_rows(node)


def _after_scatters(graph: Graph, tables: Sequence[Table]) -> set[int]:
    """The tables' scatters, and all nodes that need one."""
    scatters = [at for table in tables for at in table.scatters]
    return graph.with_descendants(scatters, range(len(graph.nodes)))


class _Analysis:
    """What a graph does to the rows that no lookup has read, from the scatter `first` on."""

    def __init__(self, graph: Graph, first: Node, zeros: set[int]) -> None:
        self._graph, self._shape = graph, graph.avals[first.outputs[0]].shape
        self._values, self._all_zeros = {first.outputs[0]}, zeros
        while more := self._neighbours() - self._values:
            self._values |= more
        self._nodes = sorted({*self._readers(), *(graph.makers[value] for value in self._values)})

    def _readers(self) -> set[int]:
        return {at for value in self._values for at in self._graph.readers.get(value, ())}

    def _neighbours(self) -> set[int]:
        """The results of the table's shape that read a known value, and other lookups' gradients
        that are added to one."""
        graph, nodes = self._graph, [self._graph.nodes[at] for at in self._readers()]
        made = {value for node in nodes for value in node.outputs}
        added = (graph.made_by(value, "scatter-add") for node in nodes for value in node.inputs)
        made.update(node.outputs[0] for node in added if node)
        return {value for value in made if getattr(graph.avals[value], "shape", ()) == self._shape}

    def table(self, replaced: Mapping[int, int]) -> Table | None:
        graph, nodes = self._graph, [self._graph.nodes[at] for at in self._nodes]
        scatters = [at for at in self._nodes if _is_gradient_of_lookup(graph.nodes[at])]
        zeros = zero_values(graph, {graph.nodes[at].outputs[0] for at in scatters})
        # In unread rows: the input that a value equals, and whether all its rows are alike.
        equals, alike = {value: value for value in graph.inputs}, set(self._all_zeros)
        for node in nodes:
            if not self._has_rows_apart(node, zeros, alike):
                return None
            whole = [
                v
                for v in node.inputs
                if getattr(graph.avals[v], "shape", ())[:1] == self._shape[:1]
            ]
            is_zero = node.outputs[0] in zeros or self._tests_unchanged_rows(node, equals)
            if is_zero or all(v in alike or self._is_filled(v) for v in whole):
                alike.add(node.outputs[0])
            if (same := self._equal_input(node, zeros, equals)) is not None:
                equals[node.outputs[0]] = same
        results = self._values.intersection(graph.outputs)
        is_kept = all(
            equals.get(v) == replaced.get(v, -1) and graph.outputs.count(v) == 1 for v in results
        )
        axes = tuple(
            dict.fromkeys(
                x for n in nodes if n.name in _SUMS_OVER_DEVICES for x in n.params["axes"]
            )
        )
        read = sum(elements(graph, graph.nodes[at].inputs[1]) for at in scatters)
        size = read * (jax.lax.axis_size(axes) if axes else 1) + 1
        is_sparse = size <= _MOST_READ * self._shape[0]
        return (
            Table(self._shape, scatters, self._values, axes, size)
            if is_kept and is_sparse and results
            else None
        )

    def _has_rows_apart(self, node: Node, zeros: set[int], alike: set[int]) -> bool:
        if node.name == "reduce_sum":
            return 0 in node.params["axes"] and node.inputs[0] in alike
        if _is_gradient_of_lookup(node):
            return node.inputs[0] in zeros and self._values.isdisjoint(node.inputs[1:])
        is_sum = node.name in _SUMS_OVER_DEVICES and not node.params["axis_index_groups"]
        is_local = node.primitive.is_elementwise and "shard" not in node.name
        return len(node.outputs) == 1 and node.outputs[0] in self._values and (is_local or is_sum)

    def _tests_unchanged_rows(self, node: Node, equals: dict[int, int]) -> bool:
        """Whether `node` is `isfinite(old) & ~isfinite(new)`, as in `Hazards.stays_finite`, with
        `new` equal to `old` in unread rows. The result is then False in all of those."""
        graph = self._graph
        if node.name != "and" or not (negation := graph.made_by(node.inputs[1], "not")):
            return False
        old, new = (graph.made_by(x.inputs[0], "is_finite") for x in (node, negation))
        return bool(old and new and equals.get(new.inputs[0]) == old.inputs[0])

    def _is_filled(self, value: int) -> bool:
        maker = self._graph.made_by(value, "broadcast_in_dim")
        return maker is not None and elements(self._graph, maker.inputs[0]) == 1

    def _equal_input(self, node: Node, zeros: set[int], equals: dict[int, int]) -> int | None:
        given = [equals.get(value) for value in node.inputs]
        if node.name == "select_n":
            return given[1] if len(set(given[1:])) == 1 else None
        if node.name in ("add", "sub") and node.inputs[1] in zeros:
            return given[0]
        if node.name == "add" and node.inputs[0] in zeros:
            return given[1]
        if node.name == "convert_element_type" and given[0] is not None:
            own, new = (self._graph.avals[v].dtype for v in (given[0], node.outputs[0]))
            return given[0] if new == own or new.itemsize > own.itemsize else None
        return given[0] if node.name in ("copy", "name") else None
