"""Named axes, and the types that `shard_map` gives to values that vary over them."""

from collections.abc import Collection, Hashable
from typing import Any

import jax
from jax.interpreters.ad import zeros_like_aval

from jaxckpt._errors import ConfigError

AxisNames = tuple[Hashable, ...]


def to_axes(axis_name: Any) -> AxisNames:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not axes or None in axes:
        raise ConfigError(f'axis_name: {axis_name!r} names no axis. Give one such as "data".')
    return axes


def check_bound(axes: AxisNames, caller: str) -> None:
    for axis in axes:
        try:
            jax.lax.axis_size(axis)
        except NameError:
            bound = jax.sharding.get_abstract_mesh().manual_axes
            named = [name for name in bound if isinstance(name, str)]
            raise ConfigError(
                f"{caller}: the axis {axis!r} is not bound"
                + (f" (bound here: {', '.join(map(repr, named))})" if named else "")
                + f". Call this inside jax.pmap(..., axis_name={axis!r}), or inside jax.shard_map "
                "over a mesh with that axis. train_step reduces by itself, and needs no axis_name."
            ) from None


def varying(aval: Any) -> frozenset[Hashable]:
    """The axes over which a type varies, which are none wherever `check_vma` is off."""
    return frozenset(aval.manual_axis_type.varying)


def vary(value: Any, axes: Collection[Hashable]) -> Any:
    """`value`, typed as varying over `axes`. Unlike `pcast`, it accepts axes that vary already."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    missing = tuple(a for a in manual if a in axes and a not in varying(jax.typeof(value)))
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def vary_like(tree: Any, avals: list[Any], also: Collection[Hashable] = ()) -> Any:
    """`tree`, with each leaf varying as its counterpart in `avals` does, and over `also`."""
    types = iter(avals)
    return jax.tree.map(lambda leaf: vary(leaf, {*varying(next(types)), *also}), tree)


def zeros_of(aval: Any) -> Any:
    """An array of zeros that has this very type, with its sharding and its varying axes."""
    if not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return zeros_like_aval(aval)
    # For a key, `zeros_like_aval` would make a zero tangent rather than a key.
    keys = jax.lax.full(aval.shape, 0, aval.dtype)
    keys = jax.reshard(keys, aval.sharding) if any(aval.sharding.spec) else keys
    return vary(keys, varying(aval))


def types_vary() -> bool:
    """Whether types track their varying axes here, so that branches and carries must agree."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual) and bool(varying(jax.typeof(vary(0.0, manual))))
