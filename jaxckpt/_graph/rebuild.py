"""Building a node with bodies again, around other bodies, through JAX's public functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from jaxckpt import _compat
from jaxckpt._graph.build import placements
from jaxckpt._graph.ir import Node

Body = Callable[..., Sequence[Any]]
T = TypeVar("T")


def scan_operands(node: Node, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """A scan's constants, first carries and stacked inputs."""
    consts, carries = _compat.scan_arity(node.eqn.params)
    items = list(operands)
    return items[:consts], items[consts : consts + carries], items[consts + carries :]


def rescan(
    node: Node,
    trip: Callable[[list[Any], Any], Sequence[Any]],
    carry: list[Any],
    xs: Any,
    length: int,
) -> tuple[list[Any], list[Any]]:
    """A scan like `node`. `trip(carry, x)` returns the carries and the results as one list."""

    def body(carry: list[Any], x: Any) -> tuple[list[Any], list[Any]]:
        results = list(trip(carry, x))
        return results[: len(carry)], results[len(carry) :]

    params = node.eqn.params
    return jax.lax.scan(body, carry, xs, length, params["reverse"], params["unroll"] or True)


def _cond(params: Mapping[str, Any], bodies: list[Body]) -> Body:
    return lambda index, *operands: jax.lax.switch(index, bodies, *operands)


def _checkpoint(params: Mapping[str, Any], bodies: list[Body]) -> Body:
    return jax.checkpoint(bodies[0], policy=params["policy"], prevent_cse=params["prevent_cse"])


def _jit(params: Mapping[str, Any], bodies: list[Body]) -> Body:
    ins, outs = placements(params["in_shardings"]), placements(params["out_shardings"])
    return jax.jit(bodies[0], in_shardings=ins, out_shardings=outs)


def _shard_map(params: Mapping[str, Any], bodies: list[Body]) -> Body:
    return jax.shard_map(
        bodies[0],
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


CALLS = {"cond": _cond, "remat2": _checkpoint, "jit": _jit, "shard_map": _shard_map}


def recall(node: Node, bodies: list[Body], operands: Sequence[Any]) -> Sequence[Any]:
    """One of `CALLS` like `node`, around `bodies`, which return tuples."""
    return CALLS[node.name](node.params, bodies)(*operands)


def rebind(node: Node, bodies: list[Body], operands: Sequence[Any]) -> Sequence[Any]:
    """Any node with bodies like `node`, around `bodies`."""
    if node.name != "scan":
        return recall(node, [lambda *xs, body=body: tuple(body(*xs)) for body in bodies], operands)
    consts, carry, xs = scan_operands(node, operands)
    carry, ys = rescan(node, lambda carry, x: bodies[0](*consts, *carry, *x), carry, xs, node.trips)
    return [*carry, *ys]
