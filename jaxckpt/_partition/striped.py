"""Attention on devices that each hold some of the queries, for a model with too few heads.

Each device gathers the keys and values, unless they would fill its memory. Then they go round a
ring. Under a causal mask the last device's queries would see the most keys. So the queries, and a
ring's keys, are dealt out in stripes first, and every device gets as many early ones as late ones
(Brandon et al., 2023).
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._axes.graph_axes import operation_of
from jaxckpt._axes.split import Split
from jaxckpt._common.trees import replaced
from jaxckpt._graph.axis_rules import ATTENTION, ATTENTION_FORWARD, AxisMapping, along_queries
from jaxckpt._graph.graph import Graph, Node, nbytes
from jaxckpt._rewrites.attention.method import with_kernel
from jaxckpt._rewrites.attention.operation import attend
from jaxckpt._rewrites.attention.spec import Ring, Spec
from jaxckpt._rewrites.kernels.kernel import Form
from jaxckpt._rewrites.kernels.reached_keys import Group, OnReachedKeys

_GROUPS = 4  # Each is a kernel to compile. With four, a causal mask leaves 5/8 of the work.
# Keys and values go round a ring if they have this many bytes, so that a block's work hides its
# transfer, and if they are this many times as large as a device's queries and results.
LEAST_RING_BYTES, _LEAST_RING_RATIO = 2**26, 2


class Stripes(NamedTuple):
    """How the devices share `length` queries."""

    split: Split
    length: int
    is_dealt: bool  # If not, the queries stay where they are.
    ring: Ring | None = None

    @property
    def size(self) -> int:
        return self.split.narrow(self.length)

    def dealt(self, x: Any, dim: Any) -> Any:
        """Give each device one stripe of every device's part. Doing so again undoes it."""
        is_dealt = self.is_dealt and dim is not None
        return jax.lax.all_to_all(x, self.split.axis, dim, dim, tiled=True) if is_dealt else x

    def groups(self, form: Form, keys: int) -> Iterator[Group]:
        def reached(span: int, highest: int) -> int:
            """The keys of queries within a `span` of positions that lies below `highest`."""
            return int(min(keys, min(highest, span + form.behind) + form.ahead))

        size, count = self.size, self.split.count
        if not self.is_dealt:
            yield Group(0, size, reached(size, self.length))
            return
        stripe, step = size // count, math.ceil(count / _GROUPS)
        part = stripe if self.ring else size  # Of each device's keys, those that are at hand.
        for first in range(0, count, step):  # Stripe n is from the part of device n.
            stop = min(first + step, count)
            yield Group(first * stripe, stop * stripe, reached((stop - first) * size, stop * part))


class Striped(NamedTuple):
    """A mapping's `inside` that attends with some queries, whose positions are an operand."""

    spec: Spec
    stripes: Stripes

    def bind(self, node: Node, way: AxisMapping, operands: Sequence[Any], index: Any) -> Any:
        first, dim, stripes = _first_array(node), operands[0].ndim - 2, self.stripes
        arrays, dims = list(operands[first:]), list(way.inputs[first:])
        with node.context():
            if not node.params["spec"].has_positions:
                positions = jnp.arange(stripes.length, dtype=np.int32).reshape(*[1] * dim, -1, 1)
                arrays, dims = [*arrays, stripes.split.take(positions, dim, index)], [*dims, dim]
            return [stripes.dealt(attend(self.spec, *map(stripes.dealt, arrays, dims)), dim)]


def attend_anew(node: Node, operands: Sequence[Any]) -> list[Any]:
    """Run both nodes of an attention in the layout of the second. The first may have had another
    layout, and so another kernel, whose statistics would mean something else."""
    with node.context():
        return [attend(node.params["spec"], *operands[_first_array(node) :])]


def is_left_unused(graph: Graph, node: Node) -> bool:
    """Whether `node` is the first node of an attention, which `attend_anew` makes again."""
    if node.name != ATTENTION_FORWARD:
        return False
    readers = (graph.nodes[at] for value in node.outputs for at in graph.readers.get(value, ()))
    is_returned = not set(node.outputs).isdisjoint(graph.outputs)
    return not is_returned and all(x.name == ATTENTION for x in readers)


def _first_array(node: Node) -> int:
    """The position of the queries. Before them come the result and the statistics, if given."""
    return 2 * (node.name == ATTENTION)


def by_queries(graph: Graph, node: Node, split: Split) -> AxisMapping | None:
    is_attention = node.name == ATTENTION or is_left_unused(graph, node)
    if not is_attention or not (operation := operation_of(node)):
        return None
    mapping, length = along_queries(operation), operation.outputs[0][-2]
    if not split.can_split(length):
        return None
    first, spec = _first_array(node), node.params["spec"]
    is_uneven = mapping.outputs[0] in mapping.inputs[first + 3 :]  # The mask depends on the query.
    if spec.standard:
        behind, ahead = spec.standard.form.behind, spec.standard.form.ahead
        is_uneven = min(behind, ahead) < length and behind + ahead > length / split.count
    stripes = Stripes(split.along(length), length, is_uneven and length % split.count**2 == 0)
    types = tuple(graph.avals[value] for value in node.inputs[first:])
    if ring := _ring_for(spec, types, stripes):
        stripes = stripes._replace(is_dealt=ring.stripes > 1, ring=ring)
        dims = replaced(mapping.inputs, [first + 1, first + 2], [mapping.outputs[0]] * 2)
        mapping = mapping._replace(inputs=tuple(dims))
    return mapping._replace(inside=Striped(_for_a_part(spec, types, stripes), stripes))


def _ring_for(spec: Spec, types: tuple[Any, ...], stripes: Stripes) -> Ring | None:
    standard, length, count = spec.standard, stripes.length, stripes.split.count
    if standard is None or standard.has_padding or standard.binary or spec.has_positions:
        return None
    form, whole = standard.form, nbytes(types[1]) + nbytes(types[2])
    is_large = whole >= max(LEAST_RING_BYTES, _LEAST_RING_RATIO * 2 * nbytes(types[0]) / count)
    has_rows = form.leaves_no_row_out(length, length, has_ids=bool(standard.segments))
    is_even = types[1].shape[-2] == length and length % count == 0
    if not (is_large and has_rows and is_even and form.outweighed == math.inf):
        return None
    hops = math.ceil(min(form.behind, length) / stripes.size) + 1 if form.ahead <= 0 else count
    is_dealt = stripes.is_dealt and form.behind >= length  # A kernel's window has no gaps.
    return Ring(str(stripes.split.axis), count, min(hops, count), count if is_dealt else 1)


@functools.lru_cache(16)  # Equal layers share it.
def _for_a_part(whole: Spec, types: tuple[Any, ...], stripes: Stripes) -> Spec:
    """The spec for one device's queries. The whole spec's kernel and static reach are dropped,
    since they assume that the queries start at position 0."""
    ring = whole.ring or stripes.ring
    spec = dataclasses.replace(
        whole, kernel=None, reach=None, falls_back=False, has_positions=True, ring=ring
    )
    if whole.kernel is None or whole.standard is None:
        return spec

    def part(x: Any, rows: int, columns: int) -> Any:
        sizes = map(min, x.shape[-2:], (rows, columns))
        return jax.ShapeDtypeStruct((*x.shape[:-2], *sizes), x.dtype)

    keys = stripes.size if stripes.ring else types[1].shape[-2]
    arrays = [
        part(x, n, x.shape[-1]) for x, n in zip(types, (stripes.size, keys, keys), strict=False)
    ]
    arrays += [part(x, stripes.size, keys) for x in types[3:]]
    groups = [Group(0, stripes.size, keys)]  # If another axis has split the queries already.
    if not whole.has_positions:
        arrays.append(jax.ShapeDtypeStruct((*[1] * (types[0].ndim - 2), stripes.size, 1), np.int32))
        groups = list(stripes.groups(whole.standard.form, keys))
    spec = with_kernel(spec, arrays)
    kernel = spec.kernel and OnReachedKeys(spec.kernel, tuple(groups))
    return dataclasses.replace(spec, kernel=kernel)
