"""The leaves that mixed precision leaves exact."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax

from jaxckpt._errors import ConfigError, did_you_mean

# Flax's collection for the scales and histories of float8. Their "gradient" is their next value.
_OVERWRITTEN = "_overwrite_with_gradient"


def _text(path: Any, root: str) -> str:
    return f"{root}/{jax.tree_util.keystr(path, simple=True, separator='/')}".removesuffix("/")


def _matches(path: str, pattern: str) -> bool:
    """Whether `pattern` names the leaf at `path`, or a subtree that holds it."""
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}/*")


def kept_leaves(tree: Any, roots: Sequence[str], patterns: Sequence[str]) -> list[bool]:
    """For each leaf, whether it keeps its dtype. A pattern may start with any of `roots`."""

    def is_kept(path: Any) -> bool:
        texts = [_text(path, root) for root in roots]
        return _OVERWRITTEN in texts[0] or any(_matches(t, p) for t in texts for p in patterns)

    return [is_kept(path) for path, _ in jax.tree.leaves_with_path(tree)]


def check_patterns(patterns: Sequence[str], params: Any, model_state: Any, batch: Any) -> None:
    """Refuse a pattern that matches no array. `model_state` also goes by the name "params", since
    an NNX model's frozen weights lie there."""
    if not patterns:
        return
    trees = [("params", params), ("batch", batch)]
    trees += [("params", model_state), ("model_state", model_state)]
    paths = [_text(at, root) for root, tree in trees for at, _ in jax.tree.leaves_with_path(tree)]
    for pattern in patterns:
        if not any(_matches(path, pattern) for path in paths):
            hint = did_you_mean(pattern, paths) or f" A path looks like {paths[0]!r}."
            raise ConfigError(f"keep_precision: {pattern!r} matches no array.{hint}")


def overwritten(params: Any) -> frozenset[int]:
    """The positions of the leaves in flax's collection for float8."""
    paths = (_text(path, "") for path, _ in jax.tree.leaves_with_path(params))
    return frozenset(at for at, path in enumerate(paths) if _OVERWRITTEN in path)
