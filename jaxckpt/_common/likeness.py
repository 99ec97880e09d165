"""Comparing models' static parts by value, since each build of a model creates new functions."""

import functools
import hashlib
import sys
import types
from typing import Any

import jax
import numpy as np

from jaxckpt._common.trees import IdentityKey, has_hash, is_array

_MOST_COMPARED = 2**22  # A larger JAX array is known by its identity, and not copied to the host.


def description(root: Any) -> list[Any]:
    """A list that is equal for two objects made of equal parts, as those parts are now."""
    found: list[Any] = []
    # `opened` holds each object that was visited, so that no other object can reuse its id.
    pending, opened = [root], dict[int, tuple[int, Any]]()
    while pending:
        if id(value := pending.pop()) in opened:
            found.append(opened[id(value)][0])
        elif (parts := _parts(value)) is None:
            found.append((type(value), _leaf(value)))
        else:
            if not isinstance(value, tuple):  # Equal tuples may or may not be one object.
                opened[id(value)] = len(found), value
            found.append((type(value), len(parts)))
            pending += parts
    return found


def _parts(value: Any) -> list[Any] | None:
    """What `value` is made of, or None if it is compared as a whole."""
    match value:
        case types.MethodType():
            return [value.__func__, value.__self__]
        case _ if (
            _is_global(value) or is_array(value) or isinstance(value, type | types.ModuleType)
        ):
            return None
        case tuple() | list():
            return [*value, *_fields(value)]
        case dict() | types.MappingProxyType():
            factory = getattr(value, "default_factory", None)
            return [factory, *sorted(value.items(), key=lambda x: repr(x[0])), *_fields(value)]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, id(value.__globals__), defaults, *cells]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case jax.stages.Wrapped() if hasattr(value, "__wrapped__"):  # From `jax.jit`.
            return [value.__wrapped__]
        case jax.tree_util.PyTreeDef():
            return [value.node_data(), *value.children()]
    return _fields(value) or None


def _is_global(value: Any) -> bool:
    """Whether `value` is defined once, in its module. A wrapper has only that one's name."""
    module = sys.modules.get(str(getattr(value, "__module__", "")))
    path = str(getattr(value, "__qualname__", "<")).split(".")
    return functools.reduce(lambda x, name: getattr(x, name, None), path, module) is value


def _is_set(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _fields(value: Any) -> list[Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return sorted((fields | getattr(value, "__dict__", {})).items(), key=lambda x: x[0])


def _is_small_array(value: Any) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    is_readable = not (is_key or value.is_deleted()) and value.is_fully_addressable
    return is_readable and value.size <= _MOST_COMPARED


def _leaf(value: Any) -> Any:
    if _is_small_array(value):  # Such as the frequencies that a rotary embedding closes over.
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return value if has_hash(value) else IdentityKey(value)
