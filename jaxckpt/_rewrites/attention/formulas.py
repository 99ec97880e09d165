"""What is done to each score or weight: a tree of elementwise operations, which a tile can run."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.varying import vary, varying
from jaxckpt._graph.graph import Node

# The leaves: the scores or weights, an array such as segment ids by its index, and a number.
INPUT, OPERAND, CONSTANT = "input", "operand", "constant"
CAST = "convert_element_type"

# Within a `shard_map`, JAX itself can compute nothing while it traces.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs", "pow", "xor"]},
    **{name: getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "div": operator.truediv},
    **{"max": np.maximum, "min": np.minimum, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **dict.fromkeys([CAST, "stop_gradient"], lambda x: x),
    "select_n": lambda which, *cases: cases[int(which)],
}


class Formula(NamedTuple):
    name: str  # The name of a leaf or of a primitive.
    dtype: Any
    args: tuple["Formula", ...] = ()
    detail: Any = None  # An operand's index, a constant, or a primitive with its parameters.

    @classmethod
    def of(cls, node: Node, args: Sequence[Any]) -> Any:
        result: Any = node.eqn.outvars[0].aval
        detail = None if node.name == CAST else (node.eqn.primitive, tuple(node.params.items()))
        return cls(node.name, result.dtype, tuple(args), detail)

    def parts(self) -> Iterator["Formula"]:
        yield self
        for arg in self.args:
            yield from arg.parts()

    def on_input(self) -> list["Formula"]:
        """The input, and each operation that is applied to it in turn."""
        found = (arg.on_input() for arg in self.args)
        before = next(filter(None, found), [])
        return [*before, self] if before or self.name == INPUT else []

    def widened(self, dtype: Any) -> "Formula":
        """This formula, with each operation that depends on the input computed in `dtype`."""
        if not self.on_input():
            return Formula(CAST, dtype, (self,)) if self.dtype.kind not in "biu" else self
        return self._replace(dtype=dtype, args=tuple(arg.widened(dtype) for arg in self.args))

    def inverted(self) -> "Formula":
        """The negation of this formula, which must be boolean."""
        if self.name == "not":
            return self.args[0]
        return Formula("not", self.dtype, (self,), (jax.lax.not_p, ()))

    def operands(self) -> set[int]:
        return {part.detail for part in self.parts() if part.name == OPERAND}

    def evaluate(self, given: Any, operands: Sequence[Any]) -> jax.Array:
        """Run on the input `given`. All arrays have one rank, and size 1 where they do not vary."""

        @functools.cache
        def value(part: Formula) -> Any:
            if part.name == INPUT:
                return given.astype(part.dtype)
            if part.name == OPERAND:
                return operands[part.detail]
            if part.name == CONSTANT:
                return np.asarray(part.detail, part.dtype)
            return part.apply([value(arg) for arg in part.args])

        return value(self)

    def apply(self, args: Sequence[Any]) -> jax.Array:
        """Run only the formula's last operation, on `args`."""
        with np.errstate(all="ignore"):  # NumPy would warn of -1e30 in float16.
            if self.name == CAST:
                return cast(args[0], self.dtype)
            axes = {axis for arg in args for axis in varying(jax.typeof(arg))}
            primitive, params = self.detail
            args = [vary(arg, axes) for arg in jnp.broadcast_arrays(*args)]
            return primitive.bind(*args, **dict(params))

    def number(self) -> Any:
        """The formula's value, or None unless it follows from constants."""
        if self.name == CONSTANT:
            return self.detail
        numbers = [arg.number() for arg in self.args] if self.name in _IN_NUMPY else [None]
        if None in numbers or (self.name == "div" and self.dtype.kind in "iu"):
            return None
        with np.errstate(all="ignore"):
            args = (np.asarray(x, arg.dtype) for x, arg in zip(numbers, self.args, strict=True))
            return np.asarray(_IN_NUMPY[self.name](*args)).astype(self.dtype).item()


def cast(x: Any, dtype: Any) -> jax.Array:
    """Cast `x`, and force its rounding if it has 16 bits. A compiler may round in the forward pass
    and not in the backward pass. Beside a mask of -1e4, that would move a score by tens."""
    if x.dtype in (jnp.bfloat16, jnp.float16) and np.dtype(dtype).itemsize > 2:
        info = jnp.finfo(x.dtype)
        x = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    return jax.lax.convert_element_type(x, dtype)
