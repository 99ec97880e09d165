"""Letting a checkpoint save what a `custom_vjp` keeps, so that a user's kernel does not run twice.

A policy saves values by name, and those that a rule keeps for its backward pass have none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt._common.trees import replaced
from jaxckpt._graph.custom import differentiable
from jaxckpt._graph.graph import Node


def with_named_residuals(node: Node, operands: Sequence[Any], name: Callable[[Any], Any]) -> Any:
    """The one result of `node`. `name` is applied to that, and to all else that its rule makes."""
    varied, _ = differentiable(node)

    def run(*args: Any) -> Any:
        return node.bind(args)[0]

    def forward(*args: Any) -> tuple[Any, Any]:
        some = [args[at] for at in varied]
        result, pull_back = jax.vjp(lambda *xs: run(*replaced(args, varied, xs)), *some)
        # The result is usually a residual too, and must be saved only once.
        made = {id(x): x for x in jax.tree.leaves((result, pull_back))}
        given = set(map(id, args))
        named = {key: x if key in given else name(x) for key, x in made.items()}
        return jax.tree.map(lambda x: named[id(x)], (result, pull_back))

    def backward(pull_back: Any, cotangent: Any) -> tuple[Any, ...]:
        return tuple(replaced([None] * len(operands), varied, pull_back(cotangent)))

    kernel = jax.custom_vjp(run)
    kernel.defvjp(forward, backward)
    return kernel(*operands)
