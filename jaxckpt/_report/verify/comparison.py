"""A planned function and the plain one, in the one form that `verify` takes for any plan."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import by_path, is_array, split_arrays, types_by_path
from jaxckpt._loss import Loss

# Maps (differentiated arrays, other arrays) to (the loss, other results by name).
Function = Callable[[list[Any], Any], tuple[jax.Array, dict[str, Any]]]


class Comparison(NamedTuple):
    """A planned function and the plain one, with the arrays to call them on."""

    planned: Function
    plain: Function
    params: list[Any]
    rest: Any
    types: dict[str, str]  # The arguments' types, as a saved plan names them.
    context: Callable[[], Any] = contextlib.nullcontext  # The context to trace in, such as a mesh.
    left_out: tuple[str, ...] = ()  # A sentence for each part of the plan that is not compared.
    # Wraps a function of `(params, rest, ...)` to fetch its arguments from wherever they are kept.
    fetching: Callable[[Any], Any] = lambda fun: fun
    has_whole_gradient: bool = True  # If False, a whole gradient may not fit the device.


def differentiated(args: Sequence[Any], argnums: Sequence[int]) -> list[int]:
    """The positions, among all arrays of `args`, of the floats in the arguments `argnums`."""
    arrays = ((at, x) for at, arg in enumerate(args) for x in split_arrays(arg)[0])
    return [place for place, (at, x) in enumerate(arrays) if at in argnums and is_inexact(x)]


def comparison_of(
    planned: Callable[..., Any],
    plain: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Any,
    argnums: Sequence[int] = (0,),
) -> Comparison:
    """Compare two functions' gradients in `argnums`, or with no `argnums` just their results."""
    arrays, skeleton = split_arrays((args, kwargs))
    varied = differentiated(args, argnums)

    def call(fun: Callable[..., Any], params: list[Any], rest: dict[int, Any]) -> Any:
        merged = rest | dict(zip(varied, params, strict=True))
        args, kwargs = skeleton.fill([merged[at] for at in sorted(merged)])
        result = fun(*args, **kwargs)
        return loss_and_others(result) if argnums else (jnp.zeros(()), _arrays(result, "result"))

    rest = dict(enumerate(arrays))
    params = [rest.pop(at) for at in varied]
    ours, theirs = functools.partial(call, planned), functools.partial(call, plain)
    return Comparison(ours, theirs, params, rest, types_by_path(args, "args"))


def loss_and_others(result: Any) -> tuple[jax.Array, dict[str, Any]]:
    loss, others = result, None
    if isinstance(result, Loss):
        loss, others = result.value, result._replace(value=None)
    elif isinstance(result, tuple | list):
        loss, others = result
    return loss, _arrays(others, "aux")


def _arrays(tree: Any, name: str) -> dict[str, Any]:
    return {path: x for path, x in by_path(tree, name).items() if is_array(x)}
