"""What a step is given besides its state: the batch, with any arguments."""

import dataclasses
from collections.abc import Hashable, Mapping
from numbers import Number
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.trees import IdentityKey, by_path, flatten, has_hash, is_array
from jaxckpt._errors import ConfigError

_DEEPEST = 3  # How deep `_contents` looks into nested objects.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """An argument that is not traced. Each value has a program of its own."""

    value: Hashable
    contents: Hashable  # An object that is hashed by its identity may have changed its attributes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feed:
    """A batch with the loss's extra arguments. With none, a program takes the bare batch."""

    batch: Any
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, given: Any) -> "Feed":
        return given if isinstance(given, Feed) else cls(given)

    @classmethod
    def for_call(cls, batch: Any, keywords: Mapping[str, Any]) -> Any:
        """What a step's program takes for a call with this batch and these keywords."""
        return cls(batch, _as_arguments(keywords)).as_given if keywords else batch

    @property
    def as_given(self) -> Any:
        """The inverse of `of`."""
        return self if self.arguments else self.batch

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


def _as_arguments(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check `keywords`. Only arrays and numbers are traced, so that a loss can branch on a flag."""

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
        return value if has_hash(value) else IdentityKey(value)
    if id(value) in around or len(around) == _DEEPEST:
        return value
    leaves, treedef = flatten(dict(vars(value)))
    return value, treedef, *(_contents(leaf, (*around, id(value))) for leaf in leaves)
