"""What a user calls an operation, which is not always the name of its primitive."""

from typing import Any

from jaxckpt import _compat
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.graph import Node
from jaxckpt._graph.vmapped import holds_foreign_loop
from jaxckpt._text import printable

_FUNCTIONS = {"remat2": "checkpoint", "while": "while_loop"}
# These functions become many primitives, none of which says what they are.
_TRACED_AWAY = ("associative_scan", "diffeqsolve")


def traced_away(node: Node) -> str | None:
    """The function that made `node` among many others, if it is one that users know by name."""
    traceback: Any = node.eqn.source_info.traceback
    called = {frame.function_name for frame in (traceback.frames if traceback else ())}
    return next((name for name in _TRACED_AWAY if name in called), None)


def operation_name(node: Node) -> str:
    if node.name not in CUSTOM_DERIVATIVES:
        return printable(_FUNCTIONS.get(node.name, node.name))
    if holds_foreign_loop(node.eqn):
        return traced_away(node) or "while_loop"
    name = _compat.normalizer_in(node.eqn) or _compat.function_of(node.eqn).func_name
    return printable(name) if name.isidentifier() else node.name.removesuffix("_call")
