"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_INITIAL = 2.0**16
_LARGEST = 2.0**48  # Far past any use, and far from where its reciprocal would underflow.
_GOOD_UPDATES_TO_DOUBLE = 2000


class LossScale(NamedTuple):
    scale: jax.Array
    good_updates: jax.Array  # The updates applied since the scale last changed.

    @classmethod
    def start(cls, scaling: bool = True) -> "LossScale":
        return cls(jnp.asarray(_INITIAL if scaling else 1, jnp.float32), jnp.zeros((), jnp.int32))

    def may_be_too_large(self) -> jax.Array:
        """Whether a gradient that is not finite may have overflowed because of the scale."""
        return self.scale > 1

    def after(self, applied: jax.Array, finite: jax.Array) -> "LossScale":
        """The scale after a window. A window that was skipped for a weight of 0 changes nothing."""
        good = self.good_updates + applied.astype(jnp.int32)
        doubles = good >= _GOOD_UPDATES_TO_DOUBLE
        scale = jnp.where(finite, jnp.where(doubles, 2 * self.scale, self.scale), self.scale / 2)
        return LossScale(jnp.clip(scale, 1, _LARGEST), jnp.where(finite & ~doubles, good, 0))
