"""Whether two models' static parts do the same, though a builder has made its functions anew."""

import functools
import types
from typing import Any

import jax
import numpy as np

from jaxckpt._common.trees import is_array


def are_alike(first: Any, second: Any) -> bool:
    """Like `==`, but a function or a plain object is compared by what it is made of."""
    pending, seen = [(first, second)], {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair  # Held, so that no id is used again.
        if type(a) is not type(b):
            return False
        if (own := _parts(a)) is None:
            if not _are_equal(a, b):
                return False
        elif len(own) != len(others := _parts(b) or []):
            return False
        else:
            pending += zip(own, others, strict=True)
    return True


def _parts(value: Any) -> list[Any] | None:
    """What `value` is made of, or None if it must be equal as it is."""
    match value:
        case tuple() | list():
            return list(value)
        case dict():
            return [*value, *value.values()]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, id(value.__globals__), defaults, vars(value), *cells]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case jax.tree_util.PyTreeDef():
            return [value.node_data(), *value.children()]
    if is_array(value) or isinstance(value, type | types.ModuleType):
        return None
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return _parts(found) if (found := fields | getattr(value, "__dict__", {})) else None


def _are_equal(a: Any, b: Any) -> bool:
    if not is_array(a):
        return bool(a == b)
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        return a.dtype == b.dtype and _are_equal(*map(jax.random.key_data, (a, b)))
    return a.dtype == b.dtype and np.array_equal(a, b)
