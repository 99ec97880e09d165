"""The rules for which axes go through a primitive. `primitives.py` gives each primitive its rule.

An axis goes through if each slice of the results can be made from the same slice of the operands.
Rules decide results, so `tests/test_axes.py` compares every mapping's slices with the whole.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxckpt import _compat

# The sliced dimension of each of several values, or None for a whole one.
Dims = tuple[int | None, ...]


class Partial(enum.Enum):
    """What one slice holds of a value that has no sliced dimension."""

    SUM = enum.auto()  # A term of the sum.
    MAX = enum.auto()  # A candidate for the maximum.
    MIN = enum.auto()
    SHIFTED_SUM = enum.auto()  # A sum of exponentials, with the shift that this slice took.
    COPY = enum.auto()  # The whole value, made again in each slice.
    LAST = enum.auto()  # A scan's carry so far. It is the whole value after the last slice.


# The dimension along which a value is sliced, or the part of it that a slice holds, or None for a
# whole value from outside the loop.
SliceState = int | Partial | None
Shape = tuple[int, ...]


class AxisMapping(NamedTuple):
    """How one axis runs through an operation: the slice state of each operand and result. The
    sliced dimensions may differ in size, since a slice is the same fraction of each."""

    inputs: tuple[SliceState, ...]
    outputs: tuple[SliceState, ...]
    # The `BodyMappings` of an operation that holds programs: how the axis goes through those.
    inside: Any = None
    # The `Halo` of an operation that reads its neighbours' rows. Only `HaloAxes` gives these.
    halo: Any = None


class Operation(NamedTuple):
    """An equation, with the shapes of its operands and results."""

    eqn: JaxprEqn
    params: dict[str, Any]
    inputs: list[Shape]
    outputs: list[Shape]

    @property
    def result_type(self) -> Any:
        return self.eqn.outvars[0].aval

    def alike(
        self, mixed: Collection[int] = (), operands: int | None = None
    ) -> Iterator[AxisMapping]:
        """Map each dimension but the `mixed` ones through the first `operands` and every result."""
        shapes = self.inputs[:operands]
        rest = (None,) * (len(self.inputs) - len(shapes))
        for dim, size in enumerate(self.outputs[0]):
            if dim not in mixed:
                # A scalar, or a dimension of 1, is broadcast.
                sliced = [dim if shape[dim : dim + 1] == (size,) else None for shape in shapes]
                yield AxisMapping((*sliced, *rest), (dim,) * len(self.outputs))

    def resized(self, position: int = 0) -> set[int]:
        """The dimensions in which an operand differs from the result."""
        pairs = zip(self.inputs[position], self.outputs[0], strict=True)
        return {dim for dim, (a, b) in enumerate(pairs) if a != b}


AxisRule = Callable[[Operation], Iterator[AxisMapping]]


def other_dims(rank: int, *taken: Collection[int]) -> list[int]:
    return [dim for dim in range(rank) if not any(dim in dims for dims in taken)]


def elementwise(op: Operation) -> Iterator[AxisMapping]:
    if all(len(shape) in (0, len(op.outputs[0])) for shape in op.inputs):
        yield from op.alike()


# The primitives of `_rewrites/attention/operation.py`. The last one is found only in a gradient.
ATTENTION_FORWARD, ATTENTION = "attention_forward", "attention"
ATTENTION_BACKWARD = "attention_backward"


def attention(op: Operation) -> Iterator[AxisMapping]:
    """The batch dimensions go through attention, and so do the queries if its spec allows."""
    queries = len(op.outputs[0]) - 2
    yield from op.alike(mixed=(queries, queries + 1))
    if op.params["spec"].slices_queries:
        yield along_queries(op)


def along_queries(op: Operation) -> AxisMapping:
    queries = len(op.outputs[0]) - 2
    made = queries, queries + 1  # The queries' dimension in the result and in the statistics.
    given = made if op.eqn.primitive.name == ATTENTION else ()
    masks = (queries if shape[queries] > 1 else None for shape in op.inputs[len(given) + 3 :])
    return AxisMapping((*given, queries, None, None, *masks), made[: len(op.outputs)])


def collective(op: Operation) -> Iterator[AxisMapping]:
    named = not any(isinstance(axis, int | np.integer) for axis in op.params.get("axes", ()))
    if len(op.inputs) == 1 and named:
        yield from op.alike()


def exchange(*params: str) -> AxisRule:
    """The rule of a collective that moves parts along the dimensions that `params` name."""

    def rule(op: Operation) -> Iterator[AxisMapping]:
        if len(op.inputs) == 1 and len(op.inputs[0]) == len(op.outputs[0]):
            yield from op.alike([op.params[name] for name in params])

    return rule


def leading(op: Operation) -> Iterator[AxisMapping]:
    """The leading dimensions go through a bitcast or a key operation, which changes the last."""
    for dim in range(min(len(op.inputs[0]), len(op.outputs[0]))):
        yield AxisMapping((dim,), (dim,))


def along(param: str) -> AxisRule:
    """The rule of an operation that mixes along the dimensions that its parameter `param` names."""

    def rule(op: Operation) -> Iterator[AxisMapping]:
        mixed = op.params[param]
        return op.alike(mixed if isinstance(mixed, Sequence) else [mixed])

    return rule


def broadcast(op: Operation) -> Iterator[AxisMapping]:
    sources = {to: dim for dim, to in enumerate(op.params["broadcast_dimensions"])}
    for dim, size in enumerate(op.outputs[0]):
        kept = dim in sources and op.inputs[0][sources[dim]] == size
        yield AxisMapping((sources[dim] if kept else None,), (dim,))


def transpose(op: Operation) -> Iterator[AxisMapping]:
    return (AxisMapping((source,), (dim,)) for dim, source in enumerate(op.params["permutation"]))


def reshape(op: Operation) -> Iterator[AxisMapping]:
    """An axis goes through if it is the outermost of a group that is merged or split. It then has
    as many elements before it in the result as in the operand."""
    if op.params.get("dimensions") is None:
        before, after = (
            {
                math.prod(filter(None, shape[:dim])): dim
                for dim, size in enumerate(shape)
                if size > 1
            }
            for shape in (op.inputs[0], op.outputs[0])
        )
        yield from (AxisMapping((dim,), (after[n],)) for n, dim in before.items() if n in after)


def dropping(param: str) -> AxisRule:
    """The rule of an operation whose results lack the dimensions that `param` names."""

    def rule(op: Operation) -> Iterator[AxisMapping]:
        dropped = op.params[param]
        dropped = dropped if isinstance(dropped, Sequence) else [dropped]
        kept = other_dims(len(op.inputs[0]), dropped)
        return (AxisMapping((source,), (dim,) * len(op.outputs)) for dim, source in enumerate(kept))

    return rule


def stack(op: Operation) -> Iterator[AxisMapping]:
    kept = other_dims(len(op.outputs[0]), [op.params["axis"]])
    return (AxisMapping((source,) * len(op.inputs), (dim,)) for source, dim in enumerate(kept))


def _reduction(part: Partial, of: Any) -> AxisRule:
    """The rule of a reduction. A reduced axis can be sliced too, if `of` covers the result's dtype.
    Each slice then holds a `part` of the result."""

    def rule(op: Operation) -> Iterator[AxisMapping]:
        yield from dropping("axes")(op)
        if any(jnp.issubdtype(op.result_type.dtype, kind) for kind in of):
            yield from (AxisMapping((dim,), (part,)) for dim in op.params["axes"])

    return rule


def resize(op: Operation) -> Iterator[AxisMapping]:
    """The dimensions that keep their size go through a slice or a `tile`."""
    return op.alike(op.resized(), operands=1)


def update(op: Operation) -> Iterator[AxisMapping]:
    return op.alike(op.resized(1), operands=2)


def pad(op: Operation) -> Iterator[AxisMapping]:
    return op.alike([dim for dim, edges in enumerate(op.params["padding_config"]) if any(edges)])


def window(op: Operation) -> Iterator[AxisMapping]:
    names = {"window_dimensions", "window_strides", "base_dilation"} & op.params.keys()
    padded = {dim for dim, edges in enumerate(op.params["padding"]) if any(edges)}
    spanned = {dim for name in names for dim, size in enumerate(op.params[name]) if size != 1}
    return op.alike(padded | spanned)


def general_reduction(op: Operation) -> Iterator[AxisMapping]:
    """The rule of `lax.reduce`, whose arrays are followed by an initial value for each."""
    for mapping in dropping("dimensions")(op):
        count = len(op.outputs)
        yield mapping._replace(inputs=mapping.inputs * count + (None,) * count)


def fft(op: Operation) -> Iterator[AxisMapping]:
    rank = len(op.inputs[0])
    return op.alike(range(rank - len(op.params["fft_lengths"]), rank))


def batched(own: int) -> AxisRule:
    """The rule for linear algebra: all but the first operand's last `own` dimensions go through."""

    def rule(op: Operation) -> Iterator[AxisMapping]:
        for dim in range(len(op.inputs[0]) - own):
            yield AxisMapping((dim,) * len(op.inputs), (dim,) * len(op.outputs))

    return rule


def triangular_solve(op: Operation) -> Iterator[AxisMapping]:
    yield from batched(2)(op)
    each_vector = len(op.inputs[1]) - (1 if op.params["left_side"] else 2)
    yield AxisMapping((None, each_vector), (each_vector,))


def placement(op: Operation) -> Iterator[AxisMapping]:
    """Every axis goes through a `device_put` that names no destination."""
    if tuple(op.params["devices"]) == (None,):
        yield from op.alike()


def ragged_dot(op: Operation) -> Iterator[AxisMapping]:
    """The rule for consecutive groups of rows with a matrix each. Slices recount the groups."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    (left, right), batch = numbers.dot_dimension_numbers
    groups, (rows,) = numbers.rhs_group_dimensions, numbers.lhs_ragged_dimensions
    is_plain = list(map(len, op.inputs)) == [2, 3, 1] and op.params["group_offset"] is None
    if is_plain and len(groups) == 1 and tuple(left) == (1 - rows,) and not any(map(len, batch)):
        yield AxisMapping((rows, None, None), (0,))
        yield AxisMapping((None, other_dims(3, groups, right)[0], None), (1,))
        yield AxisMapping((left[0], right[0], None), (Partial.SUM,))


def dot(op: Operation) -> Iterator[AxisMapping]:
    contracted, batch = op.params["dimension_numbers"]
    left, right = (other_dims(len(op.inputs[i]), contracted[i], batch[i]) for i in (0, 1))
    kept = [*zip(*batch, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    yield from (AxisMapping(pair, (dim,)) for dim, pair in enumerate(kept))
    if jnp.issubdtype(op.result_type.dtype, jnp.number):
        yield from (AxisMapping(pair, (Partial.SUM,)) for pair in zip(*contracted, strict=True))


def convolution(op: Operation) -> Iterator[AxisMapping]:
    image, kernel, result = op.params["dimension_numbers"]
    if op.params["batch_group_count"] == 1:
        yield AxisMapping((image[0], None), (result[0],))
        if op.params["feature_group_count"] == 1:
            yield AxisMapping((None, kernel[0]), (result[1],))
            yield AxisMapping((image[1], kernel[1]), (Partial.SUM,))
        elif op.params["feature_group_count"] == op.inputs[0][image[1]]:  # Depthwise.
            yield AxisMapping((image[1], kernel[0]), (result[1],))


def gather(op: Operation) -> Iterator[AxisMapping]:
    numbers, (operand, indices) = op.params["dimension_numbers"], op.inputs
    batching = numbers.operand_batching_dims
    paired = dict(zip(numbers.start_indices_batching_dims, batching, strict=True))
    for source, dim in enumerate(other_dims(len(op.outputs[0]), numbers.offset_dims)):
        yield AxisMapping((paired.get(source), source), (dim,))
    windows = other_dims(len(operand), numbers.collapsed_slice_dims, batching)
    for source, dim in zip(windows, numbers.offset_dims, strict=True):
        if op.outputs[0][dim] == operand[source] and source not in numbers.start_index_map:
            yield AxisMapping((source, None), (dim,))
    # Slice the operand only for picks like `scores[arange(n), labels]`. A table stays whole.
    if indices[-1] > 1 or batching:
        yield from lookup_in_parts(op)


def lookup_in_parts(op: Operation) -> Iterator[AxisMapping]:
    """The mappings of a gather in which each slice looks up its own rows, and adds zeros."""
    numbers = op.params["dimension_numbers"]
    floating = jnp.issubdtype(op.result_type.dtype, jnp.floating)
    if floating and _dtype(op.eqn.invars[1]) in (jnp.int32, jnp.int64):
        for source in set(numbers.start_index_map).intersection(numbers.collapsed_slice_dims):
            yield AxisMapping((source, None), (Partial.SUM,))


def scatter(op: Operation) -> Iterator[AxisMapping]:
    numbers, (operand, _, updates) = op.params["dimension_numbers"], op.inputs
    batching = numbers.operand_batching_dims
    rows = other_dims(len(updates), numbers.update_window_dims)
    for dim, source in zip(batching, numbers.scatter_indices_batching_dims, strict=True):
        yield AxisMapping((dim, source, rows[source]), (dim,))
    windows = other_dims(len(operand), numbers.inserted_window_dims, batching)
    for dim, source in zip(windows, numbers.update_window_dims, strict=True):
        if updates[source] == operand[dim] and dim not in numbers.scatter_dims_to_operand_dims:
            yield AxisMapping((dim, None, source), (dim,))


def scatter_sum(op: Operation) -> Iterator[AxisMapping]:
    """As `scatter`, but each slice may also add its own updates, as in `segment_sum`. Only the
    first slice adds them to the operand."""
    yield from scatter(op)
    numbers = op.params["dimension_numbers"]
    if jnp.issubdtype(op.result_type.dtype, jnp.number):
        for source, dim in enumerate(other_dims(len(op.inputs[2]), numbers.update_window_dims)):
            if source not in numbers.scatter_indices_batching_dims:
                yield AxisMapping((None, source, dim), (Partial.SUM,))


def from_keys(op: Operation) -> Iterator[AxisMapping]:
    """Axes go through Threefry alone: no other generator draws from each key by itself."""
    if not _compat.is_threefry(_dtype(op.eqn.invars[0])):
        return
    if op.eqn.primitive.name == "random_fold_in":
        yield from elementwise(op)
        return
    if len(op.outputs) == 1:
        yield from leading(op)
    if op.eqn.primitive.name == "random_bits" and _compat.bits_follow_positions(op.eqn):
        for dim in range(len(op.inputs[0]), len(op.outputs[0])):
            yield AxisMapping((None,), (dim,))


PART_OF_BITS = "part_of_bits"  # The primitive of `bits.py`.


def part_of_bits(op: Operation) -> Iterator[AxisMapping]:
    for dim in range(len(op.outputs[0])):
        yield AxisMapping((dim if dim < len(op.inputs[0]) else None, None), (dim,))


def _dtype(var: Any) -> Any:
    return var.aval.dtype


iota: AxisRule = Operation.alike
reduce_sum = _reduction(Partial.SUM, of=[jnp.number])
reduce_max = _reduction(Partial.MAX, of=[jnp.floating, jnp.integer])
reduce_min = _reduction(Partial.MIN, of=[jnp.floating, jnp.integer])
reduce_or = _reduction(Partial.MAX, of=[jnp.bool_])
reduce_and = _reduction(Partial.MIN, of=[jnp.bool_])
