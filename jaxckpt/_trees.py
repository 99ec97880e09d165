"""Small questions about pytrees, such as how to name their leaves in an error."""

from collections.abc import Callable
from typing import Any

import jax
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


def spans_processes(tree: Any) -> bool:
    """Whether any leaf, an array or a shape, is sharded over devices of several processes."""
    concrete = (x for x in jax.tree.leaves(tree) if not isinstance(x, jax.core.Tracer))
    meshes = {getattr(getattr(x, "sharding", None), "mesh", None) for x in concrete}
    return any(isinstance(mesh, jax.sharding.Mesh) and mesh.is_multi_process for mesh in meshes)
