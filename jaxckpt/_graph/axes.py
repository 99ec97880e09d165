"""Which axes pass through each primitive. One that is not in the table lets none pass.

Unlike the costs, this table decides results: a wrong way is a wrong gradient. `tests/test_axes.py`
runs every way of every primitive here in slices, and compares it with the whole.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxckpt import _compat
from jaxckpt._dtypes import is_coarse


class Part(enum.Enum):
    """What one slice holds of a value that has no sliced dimension."""

    SUM = enum.auto()  # A term of it.
    MAX = enum.auto()  # A candidate for it.
    MIN = enum.auto()
    COPY = enum.auto()  # All of it, made again in each slice.


# The dimension along which a value is sliced, or its part, or None for a whole value from outside.
State = int | Part | None
Shape = tuple[int, ...]


class Way(NamedTuple):
    """An axis through an operation: given these slices of the operands, it makes those of the
    results. Dimensions may differ in size, since a slice is the same fraction of each."""

    inputs: tuple[State, ...]
    outputs: tuple[State, ...]
    inside: Any = None  # How it passes through the operation's own programs, if it has any.


class Operation(NamedTuple):
    eqn: JaxprEqn
    params: dict[str, Any]
    inputs: list[Shape]
    outputs: list[Shape]

    def alike(self, mixed: Collection[int] = (), operands: int | None = None) -> Iterator[Way]:
        """Each dimension but the `mixed` ones, through the first `operands` and every result."""
        shapes = self.inputs[:operands]
        rest = (None,) * (len(self.inputs) - len(shapes))
        for dim, size in enumerate(self.outputs[0]):
            if dim not in mixed:
                # A scalar, or a dimension of 1, is broadcast.
                sliced = [dim if shape[dim : dim + 1] == (size,) else None for shape in shapes]
                yield Way((*sliced, *rest), (dim,) * len(self.outputs))

    def resized(self, position: int = 0) -> set[int]:
        """The dimensions in which an operand differs from the result."""
        pairs = zip(self.inputs[position], self.outputs[0], strict=True)
        return {dim for dim, (a, b) in enumerate(pairs) if a != b}


def _others(rank: int, *taken: Collection[int]) -> list[int]:
    return [dim for dim in range(rank) if not any(dim in dims for dims in taken)]


def _elementwise(op: Operation) -> Iterator[Way]:
    if all(len(shape) in (0, len(op.outputs[0])) for shape in op.inputs):
        yield from op.alike()


def _collective(op: Operation) -> Iterator[Way]:
    named = not any(isinstance(axis, int | np.integer) for axis in op.params.get("axes", ()))
    if len(op.inputs) == 1 and named:
        yield from op.alike()


def _leading(op: Operation) -> Iterator[Way]:
    """Keys, and changes of width: dimensions are added or dropped at the end only."""
    for dim in range(min(len(op.inputs[0]), len(op.outputs[0]))):
        yield Way((dim,), (dim,))


def _along(param: str) -> Callable[[Operation], Iterator[Way]]:
    def ways(op: Operation) -> Iterator[Way]:
        mixed = op.params[param]
        return op.alike(mixed if isinstance(mixed, Sequence) else [mixed])

    return ways


def _broadcast(op: Operation) -> Iterator[Way]:
    sources = {to: dim for dim, to in enumerate(op.params["broadcast_dimensions"])}
    for dim, size in enumerate(op.outputs[0]):
        kept = dim in sources and op.inputs[0][sources[dim]] == size
        yield Way((sources[dim] if kept else None,), (dim,))


def _transpose(op: Operation) -> Iterator[Way]:
    return (Way((source,), (dim,)) for dim, source in enumerate(op.params["permutation"]))


def _reshape(op: Operation) -> Iterator[Way]:
    """Dimensions with as many elements before them begin a group that is merged or split."""
    if op.params.get("dimensions") is None:
        before, after = (
            {math.prod(shape[:dim]): dim for dim, size in enumerate(shape) if size > 1}
            for shape in (op.inputs[0], op.outputs[0])
        )
        yield from (Way((dim,), (after[n],)) for n, dim in before.items() if n in after)


def _dropping(param: str) -> Callable[[Operation], Iterator[Way]]:
    def ways(op: Operation) -> Iterator[Way]:
        dropped = op.params[param]
        kept = _others(len(op.inputs[0]), dropped if isinstance(dropped, Sequence) else [dropped])
        return (Way((source,), (dim,) * len(op.outputs)) for dim, source in enumerate(kept))

    return ways


def _stack(op: Operation) -> Iterator[Way]:
    kept = _others(len(op.outputs[0]), [op.params["axis"]])
    return (Way((source,) * len(op.inputs), (dim,)) for source, dim in enumerate(kept))


def _reduction(part: Part, of: Any) -> Callable[[Operation], Iterator[Way]]:
    def ways(op: Operation) -> Iterator[Way]:
        yield from _dropping("axes")(op)
        if any(jnp.issubdtype(_dtype(op.eqn.outvars[0]), kind) for kind in of):
            yield from (Way((dim,), (part,)) for dim in op.params["axes"])

    return ways


def _slice(op: Operation) -> Iterator[Way]:
    return op.alike(op.resized(), operands=1)


def _pad(op: Operation) -> Iterator[Way]:
    return op.alike([dim for dim, pad in enumerate(op.params["padding_config"]) if any(pad)])


def _window(op: Operation) -> Iterator[Way]:
    names = ("window_dimensions", "window_strides", "base_dilation")
    return op.alike(
        [
            dim
            for dim, pad in enumerate(op.params["padding"])
            if any(pad) or any(op.params[name][dim] != 1 for name in names)
        ]
    )


def _dot(op: Operation) -> Iterator[Way]:
    contracted, batch = op.params["dimension_numbers"]
    left, right = (_others(len(op.inputs[i]), contracted[i], batch[i]) for i in (0, 1))
    kept = [*zip(*batch, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    yield from (Way(pair, (dim,)) for dim, pair in enumerate(kept))
    if jnp.issubdtype(_dtype(op.eqn.outvars[0]), jnp.number):
        yield from (Way(pair, (Part.SUM,)) for pair in zip(*contracted, strict=True))


def _convolution(op: Operation) -> Iterator[Way]:
    image, kernel, result = op.params["dimension_numbers"]
    if op.params["batch_group_count"] == 1:
        yield Way((image[0], None), (result[0],))
        if op.params["feature_group_count"] == 1:
            yield Way((None, kernel[0]), (result[1],))
            yield Way((image[1], kernel[1]), (Part.SUM,))


def _gather(op: Operation) -> Iterator[Way]:
    numbers, (operand, indices) = op.params["dimension_numbers"], op.inputs
    batching = numbers.operand_batching_dims
    paired = dict(zip(numbers.start_indices_batching_dims, batching, strict=True))
    for source, dim in enumerate(_others(len(op.outputs[0]), numbers.offset_dims)):
        yield Way((paired.get(source), source), (dim,))
    windows = _others(len(operand), numbers.collapsed_slice_dims, batching)
    for source, dim in zip(windows, numbers.offset_dims, strict=True):
        if op.outputs[0][dim] == operand[source] and source not in numbers.start_index_map:
            yield Way((source, None), (dim,))
    # As in `scores[arange(n), labels]`: each slice looks up the rows that it has, and adds zeros.
    floating = jnp.issubdtype(_dtype(op.eqn.outvars[0]), jnp.floating)
    if floating and indices[-1] > 1 and _dtype(op.eqn.invars[1]) in (jnp.int32, jnp.int64):
        for source in set(numbers.start_index_map).intersection(numbers.collapsed_slice_dims):
            yield Way((source, None), (Part.SUM,))


def _scatter(op: Operation) -> Iterator[Way]:
    numbers, (operand, _, updates) = op.params["dimension_numbers"], op.inputs
    batching = numbers.operand_batching_dims
    rows = _others(len(updates), numbers.update_window_dims)
    for dim, source in zip(batching, numbers.scatter_indices_batching_dims, strict=True):
        yield Way((dim, source, rows[source]), (dim,))
    windows = _others(len(operand), numbers.inserted_window_dims, batching)
    for dim, source in zip(windows, numbers.update_window_dims, strict=True):
        if updates[source] == operand[dim] and dim not in numbers.scatter_dims_to_operand_dims:
            yield Way((dim, None, source), (dim,))


def _from_keys(op: Operation) -> Iterator[Way]:
    """Threefry makes each key's numbers from that key alone. Other generators do not."""
    if not _compat.is_threefry(_dtype(op.eqn.invars[0])):
        return
    if op.eqn.primitive.name == "random_fold_in":
        yield from _elementwise(op)
        return
    if len(op.outputs) == 1:
        yield from _leading(op)
    if op.eqn.primitive.name == "random_bits" and _compat.bits_follow_positions(op.eqn):
        yield from (Way((None,), (d,)) for d in range(len(op.inputs[0]), len(op.outputs[0])))


def _dtype(var: Any) -> Any:
    return var.aval.dtype


def _each(names: str, rule: Callable[[Operation], Iterator[Way]]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


AXES: dict[str, Callable[[Operation], Iterator[Way]]] = {
    **_each(
        "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj "
        "convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor "
        "ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg "
        "nextafter not or pow pvary real reduce_precision rem reshard round rsqrt select_n "
        "sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh "
        "sqrt square stop_gradient sub tan tanh xor",
        _elementwise,
    ),
    **_each("psum psum_invariant", _collective),
    **_each("bitcast_convert_type random_unwrap random_wrap", _leading),
    **_each("random_bits random_fold_in random_split", _from_keys),
    **_each("cumlogsumexp cummax cummin cumprod cumsum split top_k", _along("axis")),
    **_each("concatenate sort", _along("dimension")),
    **_each("slice dynamic_slice tile", _slice),
    **_each("argmax argmin reduce_prod", _dropping("axes")),
    **_each("reduce_window_max reduce_window_min reduce_window_sum", _window),
    **_each("scatter scatter-add", _scatter),
    "reduce_sum": _reduction(Part.SUM, of=[jnp.number]),
    "reduce_max": _reduction(Part.MAX, of=[jnp.floating, jnp.integer]),
    "reduce_min": _reduction(Part.MIN, of=[jnp.floating, jnp.integer]),
    "reduce_or": _reduction(Part.MAX, of=[jnp.bool_]),
    "reduce_and": _reduction(Part.MIN, of=[jnp.bool_]),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": lambda op: op.alike(op.resized(1), operands=2),
    "gather": _gather,
    "iota": lambda op: op.alike(),
    "pad": _pad,
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _dropping("axis"),
}

# For the operations that are linear, the sets of operands that may be terms of a sum.
LINEAR: dict[str, Collection[tuple[int, ...]]] = {
    **dict.fromkeys(["add", "add_any", "sub"], ((0, 1),)),
    **dict.fromkeys(["mul", "dot_general"], ((0,), (1,))),
    **dict.fromkeys(
        ["broadcast_in_dim", "convert_element_type", "div", "name", "neg", "reduce_sum"], ((0,),)
    ),
    **dict.fromkeys(["reshape", "slice", "squeeze", "transpose"], ((0,),)),
}


def is_elementwise(name: str) -> bool:
    return AXES.get(name) is _elementwise


def table_ways(eqn: JaxprEqn) -> list[Way]:
    """The ways through `eqn` that can be cut into at least two slices."""
    name = _compat.name_of(eqn)
    if name not in AXES or _compat.has_effects(eqn.effects):
        return []
    variables: list[Any] = [*eqn.invars, *eqn.outvars]
    if not all(_may_be_sliced(var.aval) for var in variables):
        return []
    shapes = [var.aval.shape for var in variables]
    inputs, outputs = shapes[: len(eqn.invars)], shapes[len(eqn.invars) :]
    ways = AXES[name](Operation(eqn, eqn.params, inputs, outputs))
    ways = (Way(_plain(way.inputs), _plain(way.outputs)) for way in ways)
    return [way for way in ways if way_length(eqn, way) > 1]


def _plain(states: Sequence[Any]) -> tuple[State, ...]:
    """A parameter may name a dimension by a NumPy integer, as it does after `vmap`."""
    return tuple(int(state) if isinstance(state, np.integer) else state for state in states)


def _may_be_sliced(aval: Any) -> bool:
    """An 8-bit gradient is too coarse to sum from parts, and one that awaits a reduction over
    devices has a type that no sum can start from."""
    spec = aval.sharding.spec
    return aval.size > 0 and not (is_coarse(aval.dtype) or spec.reduced or spec.unreduced)


def way_length(eqn: JaxprEqn, way: Way) -> int:
    """Into how many slices a way can be cut at most, or 0 if it slices no dimension."""
    variables: list[Any] = [*eqn.invars, *eqn.outvars]
    pairs = zip(variables, (*way.inputs, *way.outputs), strict=True)
    sizes = [var.aval.shape[state] for var, state in pairs if isinstance(state, int)]
    return math.gcd(*sizes, way.inside.length if way.inside else 0)
