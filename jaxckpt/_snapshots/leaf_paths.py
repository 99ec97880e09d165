"""Where a leaf is in its tree: as keys that JSON can hold, and as a path for people."""

import json
import numbers
from collections.abc import Container, Iterable
from typing import Any

import jax

from jaxckpt._common.trees import structure_of
from jaxckpt._errors import ConfigError


def keyed_leaves(tree: Any, name: str) -> tuple[list[tuple[str, Any]], Any]:
    """Flatten `tree` to `(keys, leaf)` pairs and its structure. Keys are JSON, so 1 is not "1"."""
    try:
        leaves = jax.tree.leaves_with_path(tree)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name}: JAX cannot flatten this tree. {error}") from error
    keyed = [(json.dumps([_encode(_key(entry)) for entry in path]), x) for path, x in leaves]
    return keyed, structure_of(tree)


def path_of(keys: str, taken: Container[str] = ()) -> str:
    """The path for `keys`, such as `encoder/0/kernel`, with a suffix if it is already `taken`."""
    texts = (str(_decode(key)) for key in json.loads(keys))
    path = "/".join(text.replace("\\", "\\\\").replace("/", "\\/") for text in texts)
    while path in taken:
        path += "\\#"
    return path


def ancestors(keys: str) -> list[str]:
    """The keys of each subtree that contains the leaf at `keys`."""
    parts = json.loads(keys)
    return [json.dumps(parts[:length]) for length in range(len(parts))]


def nest(leaves: Iterable[tuple[str, Any]]) -> Any:
    """Nested dicts from leaves and their keys. A leaf with no keys is the whole tree."""
    top: dict[Any, Any] = {}
    for keys, leaf in leaves:
        *parents, last = ["tree", *map(_decode, json.loads(keys))]
        node = top
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return top["tree"]


def _key(entry: Any) -> Any:
    names = (name for name in ("key", "idx", "name") if hasattr(entry, name))
    return next((getattr(entry, name) for name in names), entry)


def _encode(key: Any) -> Any:
    if key is None or isinstance(key, bool | str):
        return key
    if isinstance(key, numbers.Integral):
        return int(key)
    if isinstance(key, float):
        return {"float": repr(float(key))}
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if isinstance(key, tuple):
        return [_encode(part) for part in key]
    return str(key)  # Only pickle could bring any other object back.


def _decode(key: Any) -> Any:
    if isinstance(key, dict):
        return float(key["float"]) if "float" in key else bytes.fromhex(key["bytes"])
    return tuple(map(_decode, key)) if isinstance(key, list) else key
