"""Which dimension of the scores each dimension of a value stands for, through any reshapes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp


class NotAttentionError(Exception):
    """These nodes are not proven to be attention, and so stay as they are."""


class Digit(NamedTuple):
    """A part of an axis. At position `i` of the axis, it is at `i // stride % size`."""

    axis: int
    stride: int
    size: int


Dimension = tuple[Digit, ...]  # In row-major order. Empty if nothing varies along the dimension.
Layout = tuple[Dimension, ...]


def new_layout(shape: Sequence[int], first_axis: int = 0) -> Layout:
    sizes = enumerate(shape, first_axis)
    return tuple((Digit(axis, 1, size),) if size > 1 else () for axis, size in sizes)


def size_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def shape_of(layout: Layout) -> tuple[int, ...]:
    return tuple(map(size_of, layout))


def joined(dimensions: Iterable[Dimension]) -> Dimension:
    """Merge `dimensions` into one. Digits that continue each other become one digit."""
    digits: list[Digit] = []
    for digit in itertools.chain(*dimensions):
        if digits and digits[-1][:2] == (digit.axis, digit.stride * digit.size):
            digit = digit._replace(size=digits.pop().size * digit.size)
        digits.append(digit)
    return tuple(digits)


def axes_in(dimensions: Iterable[Dimension]) -> set[int]:
    return {digit.axis for dimension in dimensions for digit in dimension}


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The layout after a reshape, or None if a dimension would end within a digit (2x3 to 3x2)."""
    left, dimensions = list(joined(layout)), []
    if size_of(left) != math.prod(shape):
        return None
    for size in shape:
        digits: list[Digit] = []
        while (wanted := size // size_of(digits)) > 1:
            axis, stride, whole = left.pop(0)
            part = min(wanted, whole)
            if max(wanted, whole) % part:
                return None
            digits.append(Digit(axis, stride * (whole // part), part))
            if part < whole:
                left.insert(0, Digit(axis, stride, whole // part))
        dimensions.append(tuple(digits))
    return tuple(dimensions)


class Refinement:
    """The common refinement of several layouts: each digit is cut wherever any layout cuts it."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._cuts: dict[int, set[int]] = {}
        for axis, stride, size in itertools.chain(*itertools.chain(*layouts)):
            self._cuts.setdefault(axis, set()).update((stride, stride * size))
        pairs = (pair for cuts in self._cuts.values() for pair in itertools.pairwise(sorted(cuts)))
        if any(high % low for low, high in pairs):
            raise NotAttentionError

    def digits(self, dimensions: Iterable[Dimension]) -> Dimension:
        found = []
        for axis, stride, size in itertools.chain(*dimensions):
            within = (cut for cut in self._cuts[axis] if stride <= cut <= stride * size)
            cuts = sorted(within, reverse=True)
            found += [Digit(axis, low, high // low) for high, low in itertools.pairwise(cuts)]
        return tuple(found)

    def arranged(self, array: Any, layout: Layout, wanted: Layout, numpy: Any = jnp) -> Any:
        """Rearrange `array` from `layout` to `wanted`, with size 1 where it does not vary."""
        own = self.digits(layout)
        groups = [self.digits([dimension]) for dimension in wanted]
        groups = [group if set(group) & set(own) else () for group in groups]
        order = list(itertools.chain(*groups))
        array = numpy.reshape(array, [digit.size for digit in own])
        array = array.transpose([own.index(digit) for digit in order if digit in own])
        array = array.reshape([digit.size if digit in own else 1 for digit in order])
        array = numpy.broadcast_to(array, [digit.size for digit in order])
        return array.reshape(shape_of(tuple(groups)))
