"""What a step is given besides its state: the batch, with any arguments and padding."""

import dataclasses
from collections.abc import Hashable, Mapping
from numbers import Number
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt._common.trees import Same, by_path, flatten, has_hash, is_array
from jaxckpt._errors import ConfigError

_DEEPEST = 3  # Of objects within an argument.
PADDING_NEEDS_ROOM = (
    "train_step: this batch's rows do not divide over the {0} devices, so its last microbatch runs "
    "at two sizes, whose sum needs room. A multiple of {0} rows needs less: drop some rows, or add "
    "some that have no weight."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """An argument that is not traced. Each value has a program of its own."""

    value: Hashable
    contents: Hashable  # Of an object that is known by its identity, and so may have changed.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feed:
    """Where there is only a batch, a step's program takes that bare."""

    batch: Any
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    # On this many devices, the last ones, the last row is only there to make the shapes equal.
    padding: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, given: Any) -> "Feed":
        return given if isinstance(given, Feed) else cls(given)

    @property
    def as_given(self) -> Any:
        """The inverse of `of`."""
        return self if self.arguments or self.padding else self.batch

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments, as the loss gets them."""
        return jax.tree.map(
            lambda x: x.value if isinstance(x, _Static) else x,
            self.arguments,
            is_leaf=lambda x: isinstance(x, _Static),
        )

    def with_batch(self, batch: Any) -> Any:
        return dataclasses.replace(self, batch=batch).as_given


def as_arguments(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays and numbers are traced. A flag is not, since a loss branches on it in Python."""

    def is_traced(leaf: Any) -> bool:
        return is_array(leaf) or (isinstance(leaf, Number) and not isinstance(leaf, bool))

    for name, value in keywords.items():
        if name in ("key", "model_state"):
            raise ConfigError(
                f"train_step: the loss gets `{name}` from the state. Give it to step.init, or "
                "choose another name for this argument."
            )
        for path, leaf in by_path(value, name).items():
            if not (is_traced(leaf) or has_hash(leaf)):
                raise ConfigError(
                    f"train_step: {path} is a {type(leaf).__name__}, which can be neither traced "
                    "nor hashed. Give an array, or close over it in the loss."
                )
            if type(leaf) is int and abs(leaf) > jnp.iinfo(jnp.result_type(int)).max:
                raise ConfigError(
                    f"train_step: {path} is {leaf}, which is too large for JAX's integers. Give it "
                    "as a float."
                )
    return jax.tree.map(lambda x: x if is_traced(x) else _Static(x, _contents(x)), dict(keywords))


def _contents(value: Any, around: tuple[int, ...] = ()) -> Hashable:
    """The attributes of an object that is hashed by its identity, as they are now."""
    is_by_identity = type(value).__hash__ is object.__hash__
    if not (is_by_identity and hasattr(value, "__dict__")) or isinstance(value, type | ModuleType):
        return value if has_hash(value) else Same(value)
    if id(value) in around or len(around) == _DEEPEST:
        return value
    leaves, treedef = flatten(dict(vars(value)))
    return value, treedef, *(_contents(leaf, (*around, id(value))) for leaf in leaves)


def padded(batch: Any, rows: int, devices: int) -> tuple[Any, int]:
    """`batch` with a multiple of `devices` rows, and how many were added. The rows keep their
    order, and each device that is one short ends with a copy of the first."""
    each, full = divmod(rows, devices)
    order = np.insert(np.arange(rows), full + each * np.arange(full + 1, devices + 1), 0)

    def pad(leaf: Any) -> Any:
        if not getattr(leaf, "shape", ()):
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(shape=(len(order), *leaf.shape[1:]))
        return leaf[order] if isinstance(leaf, np.ndarray) else jnp.take(leaf, order, axis=0)

    return jax.tree.map(pad, batch), devices - full
