"""Running a loss on weights that are sharded over a named axis, with no device holding them all.

Each weight is gathered just before the operation that uses it, and gathered again in the backward
pass rather than kept. The derivative of a gather reduces and scatters that weight's gradient.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxckpt import _compat
from jaxckpt._axes.deferred import Deferred, DeferredCall, Reader
from jaxckpt._axes.linearity import has_linear_vjp
from jaxckpt._axes.node_parts import bind_part, mapping_in_parts
from jaxckpt._axes.split import Split
from jaxckpt._common.dtypes import sum_dtype
from jaxckpt._graph.axis_rules import AxisMapping
from jaxckpt._graph.control_flow import Checkpoint, Scan
from jaxckpt._graph.equations import runs_once
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import run_graph
from jaxckpt._graph.primitives import Fusion, Trait
from jaxckpt._partition.stages import SCOPE

PICKS = ("slice", "dynamic_slice", "squeeze", "unstack")
_MOST_WAITING = 8  # Waiting operations run again at each use of the weight.
_GATHERED = object()  # Stands for the gathered weight among the operands of a waiting call.


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a weight, with the cheap operations that wait for it to be gathered."""

    array: jax.Array
    dimension: int
    waiting: tuple[DeferredCall, ...] = ()  # Each reads the result of the one before.
    length: int | None = None  # The weight's size in that dimension, if the shards have padding.

    @property
    def result(self) -> Any:
        return Deferred(call=self.waiting[-1]) if self.waiting else _GATHERED

    @property
    def is_only_cast(self) -> bool:
        """Whether only casts are waiting, which apply to a slice of the weight just as well."""
        return all(call.node.name == "convert_element_type" for call in self.waiting)

    def of(self, array: jax.Array, dimension: Any = None) -> "Shard":
        dimension = self.dimension if dimension is None else dimension
        return dataclasses.replace(self, array=array, dimension=dimension)


class _Exchange(NamedTuple):
    axis: str
    dimension: int
    stored: Any  # The shard's dtype.
    sent: Any  # The dtype in which the shard is gathered. Its gradient is summed in a wide one.


@has_linear_vjp
def _all_gather(how: _Exchange, array: jax.Array) -> jax.Array:
    return jax.lax.all_gather(array.astype(how.sent), how.axis, axis=how.dimension, tiled=True)


def _gather_backward(how: _Exchange, _: None, whole: jax.Array) -> Any:
    terms = whole.astype(sum_dtype(how.stored))
    return (_compat.psum_scatter(terms, how.axis, how.dimension).astype(how.stored),)


_gather = jax.custom_vjp(_all_gather, nondiff_argnums=(0,))
_gather.defvjp(lambda how, array: (_all_gather(how, array), None), _gather_backward)


class Gatherer:
    """Gathers shards during one run of a graph. A weight that is first cast to fewer bits is sent
    in that narrower dtype."""

    def __init__(self, graph: Graph, split: Split, alike: Iterable[int] | None = None) -> None:
        """`alike` are the inputs that are the same on all devices. By default, scalars are."""
        self._graph, self._split, self._axis = graph, split, cast(str, split.axis)
        scalars = (v for v in graph.inputs if graph.sizes[v] and not graph.avals[v].shape)
        self._alike = _alike_on_devices(graph, scalars if alike is None else alike)
        self._trades: dict[int, tuple[Shard, Shard]] = {}
        self._previous: Sequence[jax.Array] = []  # A result of the latest node that gathered.

    def as_shards(self, arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
        """Wrap each input that has a dimension in a `Shard`. Those beyond `dims` are whole."""

        def shard(value: int, array: Any, dim: int) -> Shard:
            length = self._graph.avals[value].shape[dim]
            return Shard(array, dim, length=length if length % self._split.count else None)

        found = itertools.zip_longest(self._graph.inputs, arrays, dims)
        return [array if dim is None else shard(value, array, dim) for value, array, dim in found]

    def run(self, args: Sequence[Any]) -> list[Any]:
        """The outputs of the graph, traced on whole arrays, for `args` that may be shards."""
        return list(map(self.whole, run_graph(self._graph, args, self.apply)))

    def apply(self, at: int, operands: list[Any]) -> Sequence[Any]:
        """Run one node, as the interpreter's hook. Its results may be shards too."""
        with self._graph.nodes[at].context(scoped=False):
            return self._bind(self._graph.nodes[at], operands)

    def whole(self, value: Any) -> Any:
        if not isinstance(value, Shard):
            return value
        stored = sent = value.array.dtype
        if value.waiting and value.waiting[0].node.name == "convert_element_type":
            dtype = value.waiting[0].node.params["new_dtype"]
            is_narrower = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < stored.itemsize
            sent = dtype if is_narrower and jnp.issubdtype(stored, jnp.floating) else stored
        whole = _gather(_Exchange(self._axis, value.dimension, stored, sent), value.array)
        if value.length is not None:
            whole = jax.lax.slice_in_dim(whole, 0, value.length, axis=value.dimension)
        reader = Reader(lambda x, _: whole if x is _GATHERED else self.whole(x))
        if sent != stored:
            reader.known[value.waiting[0]] = [whole]
        return reader.read(value.result)

    def _bind(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        # A vector costs less to keep than to gather twice.
        operands = [self.whole(x) if _is_vector(x) else x for x in operands]
        shards = [x for x in operands if isinstance(x, Shard)]
        if not shards:
            return node.bind(operands)
        if isinstance(node.flow, Scan):
            return self._scan(node, node.flow, operands)
        # Devices may take different branches of a `cond`, so no gather moves into one.
        if node.bodies and isinstance(node.flow, Checkpoint):
            body = functools.partial(self._run_body, node, operands)
            return node.flow.rebuild([body], _arrays(operands))
        if runs_once(node.eqn):
            return node.bind([self.whole(x) for x in operands])
        first = shards[0]
        if operands[0] is first and (picked := self._pick(node, operands)) is not None:
            return picked
        if _can_wait(self._graph, node, operands, first):
            call = DeferredCall(node, [first.result if x is first else x for x in operands])
            return [dataclasses.replace(first, waiting=(*first.waiting, call))]

        def use(*arrays: Any) -> Sequence[Any]:
            return node.bind([self.whole(x) for x in _with_arrays(operands, arrays)])

        # The barrier keeps the compiler from gathering every weight before the first layer runs.
        # An operation on weights alone, such as a norm, waits for the previous one that gathered.
        after = jax.lax.stop_gradient(list(self._previous)) if len(shards) == len(operands) else []
        arrays, _ = jax.lax.optimization_barrier((_arrays(operands), after))
        results = jax.checkpoint(use)(*arrays)
        self._previous = results[:1]
        return results

    def _run_body(self, node: Node, operands: list[Any], *arrays: Any) -> list[Any]:
        """Run a checkpoint's body or one trip, with `arrays` in place of those of `operands`."""
        (body,), carries = node.bodies, node.flow.carries
        alike = {
            v for v, outer in zip(body.inputs, node.inputs, strict=True) if outer in self._alike
        }
        for _ in carries:  # A carry may come to differ in a later trip.
            made, pairs = _alike_on_devices(body, alike), zip(carries, body.outputs, strict=False)
            if not (differing := alike & {body.inputs[at] for at, v in pairs if v not in made}):
                break
            alike -= differing
        return Gatherer(body, self._split, alike).run(_with_arrays(operands, arrays))

    def _scan(self, node: Node, flow: Scan, operands: list[Any]) -> list[Any]:
        """Run a scan, gathering stacks a trip at a time. A weight that every trip reads whole is
        gathered once, unless the trips are microbatches, each of which reads all weights."""
        (body,), (consts, carry, xs) = node.bodies, flow.split(operands)
        carry = [self.whole(x) for x in carry]
        read_whole = {v for n in body.nodes if n.name != "dynamic_slice" for v in n.inputs}
        if not str(node.source.name_stack).endswith(SCOPE):
            consts = [
                self.whole(x) if value in read_whole else self._by_trip(x)
                for value, x in zip(body.inputs, consts, strict=False)
            ]
        xs = [self._by_trip(x) for x in xs]
        rows = [x.of(x.array, x.dimension - 1) if isinstance(x, Shard) else x for x in xs]

        def trip(carry: list[Any], arrays: list[Any]) -> list[Any]:
            return self._run_body(node, [*consts, *carry, *rows], *_arrays(consts), *carry, *arrays)

        carry, ys = flow.scan(trip, carry, _arrays(xs), flow.trips)
        return [*carry, *ys]

    def _pick(self, node: Node, operands: list[Any]) -> list[Shard] | None:
        """The results of an operation that picks layers from a stack, with no gather."""
        shard, others = operands[0], operands[1:]
        # Devices that picked different layers would gather parts that do not belong together.
        if not (node.name in PICKS and shard.is_only_cast and self._alike >= {*node.inputs[1:]}):
            return None

        def mapping_of(shard: Shard) -> AxisMapping | None:
            dims = [shard.dimension, *[None] * len(others)]
            return mapping_in_parts(self._graph, node, dims, self._split.count)

        shard = shard if mapping_of(shard) else self._traded(shard)
        if (mapping := mapping_of(shard)) is None:
            return None
        parts = bind_part(node, mapping, [shard.array, *others], self._split.window(0))
        return [shard.of(*each) for each in zip(parts, mapping.outputs, strict=True)]

    def _by_trip(self, stack: Any) -> Any:
        """`stack`, sharded within each layer if that is possible, and otherwise gathered."""
        if not isinstance(stack, Shard) or not stack.is_only_cast:
            return self.whole(stack)
        stack = self._traded(stack)
        return stack if stack.dimension else self.whole(stack)

    def _traded(self, stack: Shard) -> Shard:
        """Reshard a stack from whole layers to a part of each layer, if a dimension divides."""
        devices = self._split.count
        even = [at for at, size in enumerate(stack.array.shape) if at and size % devices == 0]
        if stack.dimension or stack.length or not even:
            return stack
        if id(stack) not in self._trades:
            traded = jax.lax.all_to_all(stack.array, self._axis, even[0], 0, tiled=True)
            # The barrier has the layers' gradients joined once, not once for each device.
            traded = jax.lax.optimization_barrier(traded)
            self._trades[id(stack)] = stack, stack.of(traded, even[0])
        return self._trades[id(stack)][1]


def _alike_on_devices(graph: Graph, inputs: Iterable[int]) -> set[int]:
    """The values that are surely the same on all devices, if these `inputs` are."""
    found = {*graph.constants, *inputs}
    for node in graph.nodes:
        traits = node.primitive.traits
        if Trait.PURE in traits and Trait.COMMUNICATES not in traits and found >= {*node.inputs}:
            found.update(node.outputs)
    return found


def _can_wait(graph: Graph, node: Node, operands: list[Any], shard: Shard) -> bool:
    """Whether `node` cheaply makes a weight from `shard`, as a cast or a normalization does."""
    if len(node.outputs) != 1 or not node.primitive.is_movable(Fusion.CHEAP):
        return False
    weight = next(v for v, x in zip(node.inputs, operands, strict=True) if x is shard)
    same_size = graph.avals[node.outputs[0]].size == graph.avals[weight].size
    return same_size and len(shard.waiting) < _MOST_WAITING


def _is_vector(value: Any) -> bool:
    return isinstance(value, Shard) and value.array.ndim < 2


def _arrays(values: Sequence[Any]) -> list[Any]:
    return [x.array if isinstance(x, Shard) else x for x in values]


def _with_arrays(values: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [x.of(a) if isinstance(x, Shard) else a for x, a in zip(values, arrays, strict=True)]
