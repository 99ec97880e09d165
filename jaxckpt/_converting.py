"""`convert_state`: converting a run's state into `compact` form, or back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import difference, structure_of
from jaxckpt._compact import codes
from jaxckpt._compact.packing import CompactState, compact_states, is_compact
from jaxckpt._compact.transformation import true_weight
from jaxckpt._errors import ConfigError
from jaxckpt._step.inputs.padding import without_known_padding
from jaxckpt._update import with_extra_args


def convert_state(
    optimizer: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    dtype: DTypeLike | None = None,
) -> tuple[optax.Params, optax.OptState]:
    """Turn a run's parameters and optimizer state into `compact` form, or back out of it.

    Args:
        optimizer: The optimizer to go on with: the old one, with `compact` added or taken away.
        params: The run's parameters. They are left as they are, and so is `opt_state`.
        opt_state: The old optimizer's state.
        dtype: The dtype of the new parameters. By default each keeps its own.

    Returns:
        The new parameters, and the state for `optimizer`.

    Raises:
        ConfigError: The two optimizers differ in more than `compact`.

    Examples:
        >>> adam, w = optax.adam(1e-3), jnp.full(4096, 1.001)
        >>> w, state = jaxckpt.convert_state(jaxckpt.compact(adam), w, adam.init(w), jnp.bfloat16)
        >>> float(w[0])
        1.0
        >>> w, state = jaxckpt.convert_state(adam, w, state, jnp.float32)
        >>> round(float(w[0]), 4)
        1.001
    """
    init = with_extra_args(optimizer, "optimizer").init

    def cast(true: Any, old: Any) -> Any:
        is_real = is_inexact(old) and not jnp.iscomplexobj(old)
        wanted = jnp.dtype(dtype if is_real and dtype is not None else old.dtype)
        is_half = is_real and wanted.itemsize == 2
        return (codes.rounded(true.astype(np.float32), wanted) if is_half else true).astype(wanted)

    @jax.jit
    def convert(params: Any, opt_state: Any) -> tuple[Any, Any]:
        true = params
        for state in compact_states(opt_state):
            pairs = zip(jax.tree.leaves(true), state.remainders_of(params), strict=True)
            true = structure_of(params).unflatten(
                x if r is None else true_weight(x, r) for x, r in pairs
            )
        new = jax.tree.map(cast, true, params)
        wanted, plain = jax.eval_shape(init, new), _without_compact(opt_state)
        like = jax.eval_shape(_without_compact, wanted)
        if problem := difference(plain, "opt_state", like, "the new optimizer's state"):
            raise ConfigError(f"convert_state: {problem}. Only add compact, or take it away.")
        plain = jax.tree.map(lambda x, like: x.astype(like.dtype), plain, like)

        def filled(wanted: Any, plain: Any) -> Any:
            return _packed(wanted, plain, true, new) if is_compact(wanted) else plain

        return new, jax.tree.map(filled, wanted, plain, is_leaf=is_compact)

    return convert(*without_known_padding((params, opt_state)))


def _without_compact(opt_state: Any) -> Any:
    return jax.tree.map(
        lambda x: x.unpacked() if is_compact(x) else x, opt_state, is_leaf=is_compact
    )


def _packed(like: CompactState, inner_state: Any, true: Any, params: Any) -> CompactState:
    weights = zip(*map(jax.tree.leaves, (true, params)), like.remainders_of(params), strict=True)
    remainders = []
    for exact, weight in ((a, b) for a, b, remainder in weights if remainder is not None):
        near = codes.rounded(exact := exact.astype(np.float32), weight.dtype)
        remainders.append(codes.as_remainder(exact - near, near, weight.dtype, threshold=0.5))
    remainders = structure_of(like.remainders).unflatten(remainders)
    pack = functools.partial(codes.packed, thresholds=codes.Thresholds())
    return CompactState.of(inner_state, like.kinds, pack, remainders)
