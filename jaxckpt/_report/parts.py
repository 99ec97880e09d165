"""What fills a plan's peak, and where each part lives.

The weights and the optimizer's state are counted by their shapes, and the total is the compiler's.
Gradients and then activations get what their shapes add up to, as long as bytes are left.
"""

import collections
import math
import re
from typing import Any, NamedTuple

import jax

from jaxckpt._common.dtypes import array_bytes
from jaxckpt._common.shardings import device_bytes, is_on_host, named_sharding, spec_of
from jaxckpt._common.sizes import format_bytes
from jaxckpt._graph.graph import type_text
from jaxckpt._report.values import fates
from jaxckpt._search.lever import Fate, Recipe
from jaxckpt._search.measurements import Memory
from jaxckpt._search.variant import Program
from jaxckpt._text import printable

SPEC_COLUMNS = ("leaf", "count", "shape", "spec")
UNLISTED = "Unless it is listed, a moment has its weight's spec, and any other leaf is whole."
_LAYER = re.compile(r"(?<!opt_state\[)(?<!\d)\d+")  # `opt_state[0]` is a transformation, no layer.
_LEAST_GROUP = 4  # This many leaves that differ in a number only are shown as one.


class Part(NamedTuple):
    name: str
    size: int  # On one device.
    where: str


def parts_of(program: Program, recipe: Recipe, memory: Memory) -> list[Part]:
    """The parts of the peak, which add up to it exactly."""
    contents, parts, left = program.contents, [], memory.peak

    def add(name: str, size: float, where: str) -> None:
        nonlocal left
        parts.append(Part(name, min(int(size), left), where))
        left -= parts[-1].size

    for name, leaves in contents.state.items():
        add(name, contents.copies * _on_device(leaves), _where(leaves))
    unspent = left if program.returns_gradients else min(left, memory.temporaries)
    gradients = min(contents.gradient_share * _on_device(contents.gradients), unspent)
    at_once = ", a few at a time" if contents.gradient_share < 1 else ""
    add("gradients", gradients, _where(contents.gradients) + at_once)
    values = fates(program.profile, recipe)
    needed = sum(v.size * v.copies for v in values if v.fate != Fate.OFFLOADED)
    unspent = memory.temporaries - (0 if program.returns_gradients else parts[-1].size)
    offloaded = memory.host - sum(map(_on_host, (*contents.state.values(), contents.gradients)))
    on_host = f", and {format_bytes(offloaded)} on the host" if offloaded > 0 else ""
    add("activations", min(needed, unspent), f"on the device{on_host}")
    add("the rest", left, "on the device: the batch, and other temporaries")
    return parts


def _on_host(leaves: list[Any]) -> int:
    return device_bytes(list(filter(is_on_host, leaves)))


def _on_device(leaves: list[Any]) -> int:
    return device_bytes(leaves) - _on_host(leaves)


def _where(leaves: list[Any]) -> str:
    whole = sum(array_bytes(math.prod(leaf.shape), leaf.dtype) for leaf in leaves)
    places = ["on the device"]
    if device_bytes(leaves) < whole:
        axes = dict.fromkeys(jax.tree.leaves([tuple(spec_of(leaf)) for leaf in leaves]))
        names = " and ".join(f'"{printable(str(axis))}"' for axis in axes)
        places = [f"sharded over {names}, of {format_bytes(whole)} in all"]
    elif any(each.mesh.size > 1 for each in filter(None, map(named_sharding, leaves))):
        places = ["whole on each device"]
    if host := _on_host(leaves):
        places.append(f"and {format_bytes(host)} on the host")
    return ", ".join(places)


def sharded_leaves(program: Program) -> dict[str, Any]:
    return {path: leaf for path, leaf in program.contents.leaves.items() if any(spec_of(leaf))}


def spec_rows(program: Program) -> list[tuple[str, ...]]:
    """The rows for `SPEC_COLUMNS`. Like layers share a row, with `*` for their numbers."""
    leaves, groups = program.contents.leaves, collections.defaultdict(list)
    for path, leaf in leaves.items():
        spec = f"P({', '.join(map(repr, spec_of(leaf)))})"
        is_listed = spec_of(leaf) != _implied_spec(path, leaves)
        groups[_LAYER.sub("*", path)].append((path, type_text(leaf), spec, is_listed))
    rows: list[tuple[Any, ...]] = []
    for pattern, found in groups.items():
        if len(found) >= _LEAST_GROUP and len({each[1:] for each in found}) == 1:
            rows.append((pattern, len(found), *found[0][1:]))
        else:
            rows += [(path, 1, *others) for path, *others in found]
    return [
        (printable(path), str(count), shape, printable(spec))
        for path, count, shape, spec, is_listed in rows
        if is_listed
    ]


def _implied_spec(path: str, leaves: dict[str, Any]) -> jax.P:
    """The spec that `UNLISTED` gives a leaf. A moment's path ends with that of its weight."""
    if not path.startswith("opt_state"):
        return jax.P()
    weights = (leaves.get("params" + path[at:]) for at in range(len(path) + 1))
    alike = (x for x in weights if x is not None and x.shape == leaves[path].shape)
    return spec_of(next(alike, None))
