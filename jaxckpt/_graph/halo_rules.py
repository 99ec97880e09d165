"""The rules for which axes go through a primitive with a halo. `primitives.py` names each one's.

By `axis_rules.py` alone, these axes would end at the primitive. These rules decide results too, so
`tests/test_halos.py` compares each rule's windows with the whole.
"""

import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxckpt._common.dtypes import is_narrow
from jaxckpt._common.trees import replaced
from jaxckpt._graph import halos
from jaxckpt._graph.axis_rules import AxisMapping, Operation, Partial, other_dims
from jaxckpt._graph.halos import Params

# From an operand's position to its value, or to None unless that follows from constants.
Constants = Callable[[int], np.ndarray | None]
HaloRule = Callable[[Operation, Constants], Iterator[AxisMapping]]

_THIN = 1 / 8  # A crop is an `Edge` if it lies within this share of the rows from one end.
_WIDEST_BAND = 1 / 2  # A table mixes everything if one result reads more than this share of rows.


def _stencil(
    op: Operation,
    dims: tuple[int, int],
    *,
    low: int,
    stride: int = 1,
    extent: int = 1,
    dilation: int = 1,
    **more: Any,
) -> Iterator[AxisMapping]:
    """The mapping of a sliding window, from the operand's `dims[0]` to the result's `dims[1]`.
    There is none if the window leaves each row as it is."""
    length = op.inputs[0][dims[0]]
    if (low, stride, extent, dilation, length) != (0, 1, 1, 1, op.outputs[0][dims[1]]):
        halo = halos.Stencil(
            dim=dims[0],
            unit=int(dilation),
            pace=Fraction(int(dilation), int(stride)),
            length=length,
            low=int(low),
            stride=int(stride),
            extent=int(extent),
            dilation=int(dilation),
            **more,
        )
        yield AxisMapping((dims[0], *[None] * (len(op.inputs) - 1)), dims[1:], halo=halo)


def _padding_at(index: int) -> Callable[[Params, int, int, int], Params]:
    return lambda params, low, high, _: {"padding": _with(params["padding"], index, (low, high))}


def _with(items: Any, index: int, item: Any) -> tuple[Any, ...]:
    return tuple(replaced(items, [index], [item]))


def convolution(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    image, kernel, result = (dims[2:] for dims in op.params["dimension_numbers"])
    for index, dims in enumerate(zip(image, result, strict=True)):
        low, extent = op.params["padding"][index][0], op.inputs[1][kernel[index]]
        sliding = _stencil(
            op,
            dims,
            low=low,
            stride=op.params["window_strides"][index],
            extent=(extent - 1) * op.params["rhs_dilation"][index] + 1,
            dilation=op.params["lhs_dilation"][index],
            fill=lambda operands: 0,
            repadded=_padding_at(index),
        )
        yield next(sliding, AxisMapping((dims[0], None), dims[1:], halo=halos.Halo(dim=dims[0])))


def pool(fill: float) -> HaloRule:
    """The rule of a reduction over windows, whose padding is `fill`."""

    def rule(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
        params, dtype = op.params, op.result_type.dtype
        for dim, extent in enumerate(params["window_dimensions"]):
            if jnp.issubdtype(dtype, jnp.floating):
                yield from _stencil(
                    op,
                    (dim, dim),
                    low=params["padding"][dim][0],
                    stride=params["window_strides"][dim],
                    extent=(extent - 1) * params["window_dilation"][dim] + 1,
                    dilation=params["base_dilation"][dim],
                    fill=lambda operands: fill,
                    repadded=_padding_at(dim),
                )

    return rule


def pad(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    for dim, (low, _, between) in enumerate(op.params["padding_config"]):

        def repadded(params: Params, low: int, high: int, rows: int, dim: int = dim) -> Params:
            config = params["padding_config"]
            return {"padding_config": _with(config, dim, (low, high, config[dim][2]))}

        yield from _stencil(
            op,
            (dim, dim),
            low=low,
            dilation=between + 1,
            fill=lambda operands: operands[1],
            repadded=repadded,
            only_moves=True,
        )


def crop(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    for dim in sorted(op.resized()):
        first, stop = op.params["start_indices"][dim], op.params["limit_indices"][dim]
        length = op.inputs[0][dim]
        if min(stop, length - first) <= max(_THIN * length, 2) < length:
            edge = halos.Edge(dim=dim, first=first, stop=stop, is_at_start=stop < length - first)
            yield AxisMapping((dim,), (Partial.COPY,), halo=edge)
            continue

        def repadded(params: Params, low: int, high: int, rows: int, dim: int = dim) -> Params:
            starts, limits = params["start_indices"], params["limit_indices"]
            return {
                "start_indices": _with(starts, dim, 0),
                "limit_indices": _with(limits, dim, rows),
            }

        stride = op.params["strides"][dim] if op.params["strides"] else 1
        yield from _stencil(
            op, (dim, dim), low=-first, stride=stride, fill=None, repadded=repadded, only_moves=True
        )


def concatenation(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    dim = op.params["dimension"]
    offsets = tuple(itertools.accumulate((shape[dim] for shape in op.inputs[:-1]), initial=0))
    halo = halos.Joined(dim=dim, offsets=offsets, only_moves=True)
    yield AxisMapping((dim,) * len(op.inputs), (dim,), halo=halo)


def update(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    """The rule of a scatter that sets or adds one block, which lies within the operand."""
    numbers, (shape, indices, block) = op.params["dimension_numbers"], op.inputs
    if len(indices) != 1 or numbers.operand_batching_dims or (places := constants(1)) is None:
        return
    windows = other_dims(len(shape), numbers.inserted_window_dims)
    for column, dim in enumerate(numbers.scatter_dims_to_operand_dims):
        own = windows.index(dim) if dim in windows else None
        first = int(places[column])
        stop = first + (1 if own is None else block[own])
        if first >= 0 and stop <= shape[dim]:
            halo = halos.Update(dim=dim, first=first, stop=stop, column=column, only_moves=True)
            yield AxisMapping((dim, None, own), (dim,), halo=halo)


def _resampled(
    inputs: tuple[int | None, ...],
    output: int,
    length: int,
    firsts: np.ndarray,
    lasts: np.ndarray,
    part: Callable[[slice, slice], np.ndarray],
) -> Iterator[AxisMapping]:
    """The mapping of a table by which each result reads from its `firsts` to its `lasts` row."""
    firsts, lasts = np.minimum.accumulate(firsts[::-1])[::-1], np.maximum.accumulate(lasts)
    if (lasts - firsts).max() < _WIDEST_BAND * length and (lasts >= firsts).all():
        halo = halos.Resampled(
            dim=next(dim for dim in inputs if dim is not None),
            pace=Fraction(len(firsts), length),
            length=length,
            firsts=firsts,
            lasts=lasts,
            table=inputs.index(None),
            part=part,
        )
        yield AxisMapping(inputs, (output,), halo=halo)


def lookup(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    """The rule of a gather of whole rows at constant places, which mostly rise."""
    numbers, (shape, indices) = op.params["dimension_numbers"], op.inputs
    picked = tuple(numbers.start_index_map)
    is_simple = len(indices) == 2 and indices[1] == 1 and not numbers.operand_batching_dims
    if not is_simple or picked != tuple(numbers.collapsed_slice_dims):
        return
    if (table := constants(1)) is None or table.min() < 0 or table.max() >= shape[picked[0]]:
        return
    (output,), rows = other_dims(len(op.outputs[0]), numbers.offset_dims), table[:, 0].astype(int)

    def part(made: slice, read: slice) -> np.ndarray:
        return (table[made] - read.start).astype(table.dtype)

    yield from _resampled((picked[0], None), output, shape[picked[0]], rows, rows, part)


def banded_product(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
    """The rule of a matmul with a constant matrix that is zero outside a band."""
    contracted, batch = op.params["dimension_numbers"]
    for side in (0, 1):
        if len(op.inputs[side]) != 2 or len(contracted[side]) != 1 or len(batch[side]):
            continue
        if (matrix := constants(side)) is None:
            continue
        (own,), (other,) = contracted[side], contracted[1 - side]
        is_read = np.moveaxis(matrix, own, 0) != 0  # By the operand's row, and the result's.
        if not is_read.any(0).all():
            continue

        def part(made: slice, read: slice, matrix: Any = matrix, own: int = own) -> np.ndarray:
            return matrix[made, read] if own else matrix[read, made]

        inputs, output = ((other, None), len(op.outputs[0]) - 1) if side else ((None, other), 0)
        firsts, lasts = is_read.argmax(0), len(is_read) - 1 - is_read[::-1].argmax(0)
        yield from _resampled(inputs, output, len(is_read), firsts, lasts, part)


def cumulative(combine: Callable[[Any, Any], Any]) -> HaloRule:
    """The rule of a running total. In 16 bits, a state would be rounded once for every window."""

    def rule(op: Operation, constants: Constants) -> Iterator[AxisMapping]:
        dim, reverse = op.params["axis"], op.params["reverse"]
        if not is_narrow(op.result_type):
            halo = halos.Cumulative(dim=dim, reverse=reverse, combine=combine)
            yield AxisMapping((dim,), (dim,), halo=halo)

    return rule
