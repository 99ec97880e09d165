"""Pytrees: naming their leaves in an error, and separating their arrays from the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# JAX's own annotations for these name a type that mypy cannot find.
flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten
structure_of: Callable[[Any], Any] = jax.tree.structure


def by_path(tree: Any, root: str) -> dict[str, Any]:
    """The leaves of `tree`, under names such as `params['dense']['kernel']`."""
    return {root + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def difference(tree: Any, name: str, reference: Any, reference_name: str) -> str | None:
    """The first way in which `tree` differs from `reference` in structure or shapes, if any."""
    leaves, expected = by_path(tree, ""), by_path(reference, "")
    for path in (*expected, *leaves):
        if path not in leaves:
            return f"{reference_name}{path} has no counterpart in {name}"
        if path not in expected:
            return f"{name}{path} has no counterpart in {reference_name}"
        if (shape := np.shape(leaves[path])) != (wanted := np.shape(expected[path])):
            return f"{name}{path} has shape {shape}, but {reference_name}{path} has shape {wanted}"
    structure, other = map(structure_of, (tree, reference))
    if structure != other:
        return f"{name} is a {structure}, but {reference_name} is a {other}"
    return None


def types_by_path(tree: Any, root: str) -> dict[str, str]:
    """The type of each array or shape in `tree` by path, as text such as `float32[8, 128]`."""
    leaves = by_path(tree, root).items()
    return {path: f"{x.dtype}{list(x.shape)}" for path, x in leaves if hasattr(x, "shape")}


def replaced(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """A copy of `items` with the `new` ones at `positions`."""
    merged = list(items)
    for position, item in zip(positions, new, strict=True):
        merged[position] = item
    return merged


@dataclasses.dataclass(frozen=True, eq=False)
class IdentityKey:
    """A dict key that compares by identity. It holds its object, so the `id` stays unique."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def has_hash(value: object) -> bool:
    """Whether `hash(value)` works. A `Hashable` class may still hold an unhashable array."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays."""

    treedef: Any
    static: dict[int, Any]

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.treedef.unflatten(
            self.static[at] if at in self.static else next(rest)
            for at in range(self.treedef.num_leaves)
        )


def split_arrays(tree: Any) -> tuple[list[Any], Skeleton]:
    leaves, treedef = flatten(tree)
    static = {at: leaf for at, leaf in enumerate(leaves) if not is_array(leaf)}
    return [leaf for at, leaf in enumerate(leaves) if at not in static], Skeleton(treedef, static)
