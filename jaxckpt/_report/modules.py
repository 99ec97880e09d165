"""Which module of the user's model made a value, by the name scopes that were open then."""

import re
from collections.abc import Iterable

from jaxckpt._graph.graph import Node
from jaxckpt._text import printable, shorten

_NUMBER = re.compile(r"(\d+)")
_MOST_LETTERS = 56

ModulePath = tuple[str, ...]


def module_of(node: Node) -> ModulePath:
    """Within the node's own graph. The names of a loop's body start again from nothing."""
    # The stack also holds transformations such as `vmap`, and `einsum` adds its subscripts.
    scopes = (each.name for each in node.source.name_stack.stack if type(each).__name__ == "Scope")
    return tuple(name for name in map(str, scopes) if "->" not in name)


def without_numbers(module: ModulePath) -> tuple[str, ...]:
    """What layers that are alike have in common."""
    return tuple(_NUMBER.split("/".join(module))[::2])


def shared_name(modules: Iterable[ModulePath]) -> str:
    """One name for modules that differ only in numbers, with `*` for each number that differs."""
    pieces = zip(*(_NUMBER.split("/".join(module)) for module in modules), strict=True)
    name = "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
    return shorten(printable(name), _MOST_LETTERS)
