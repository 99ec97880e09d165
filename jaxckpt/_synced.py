"""`synced_value_and_grad`: one gradient for all devices, inside `pmap` or `shard_map`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._common.varying import check_bound, to_axes, vary
from jaxckpt._config import to_positive_size
from jaxckpt._errors import FunctionError
from jaxckpt._loss import USE_HAS_AUX, Loss, check_pair, check_scalar, check_weight
from jaxckpt._schedule.sync import Sync
from jaxckpt._strategies import GradSyncStrategy, to_member
from jaxckpt._update import add_weighted, empty_sums, in_dtypes_of, mean_of

_CALLER = "synced_value_and_grad"


def synced_value_and_grad(
    fun: Callable[..., Any],
    axis_name: Hashable | Sequence[Hashable],
    strategy: GradSyncStrategy | str = GradSyncStrategy.SYNCHRONOUS,
    *,
    has_aux: bool = False,
    bucket_size: int | str = "25MiB",
) -> Callable[..., Any]:
    """`jax.value_and_grad` for use inside `pmap` or `shard_map`: the mean over devices.

    Args:
        fun: One device's loss, as a scalar or as a `Loss`, whose weight then weighs the mean.
            Its first argument must be the same on all devices.
        axis_name: The axis to average over, or several.
        strategy: `"synchronous"` reduces after the backward pass, `"overlapped"` bucket by bucket
            during it, and `"no_sync"` leaves each device its own value and gradient. Compile
            `"overlapped"` with `compiler_options(sync="overlapped")`.
        has_aux: Whether `fun` returns a pair of the loss and something else, which stays local.
        bucket_size: The most bytes in one overlapped reduction. A larger leaf goes alone.

    Returns:
        A function with the arguments of `fun`. It returns the value, or `(value, aux)`, and the
        gradient in the first argument.

    Raises:
        ConfigError: An argument cannot be used, or the result is called where the axis is unbound.

    Examples:
        >>> grad_fn = jaxckpt.synced_value_and_grad(lambda w, x: (w * x).mean(), "data")
        >>> x = jnp.full((jax.device_count(), 2), 3.0)
        >>> values, grads = jax.pmap(grad_fn, "data", in_axes=(None, 0))(2.0, x)
        >>> values.tolist()[0], grads.tolist()[0]
        (6.0, 3.0)
    """
    axes, member = to_axes(axis_name), to_member(strategy, "strategy", GradSyncStrategy)
    size = to_positive_size(bucket_size, "bucket_size")
    sync = Sync(axes, size if member is GradSyncStrategy.OVERLAPPED else None)

    @functools.wraps(fun, updated=())
    def value_and_grad(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_bound(axes, _CALLER)

        def local(params: Any) -> tuple[jax.Array, Any]:
            result = fun(params, *args, **kwargs)
            result, aux = check_pair(result, _CALLER) if has_aux else (result, None)
            loss = result if isinstance(result, Loss) else Loss(result)
            check_scalar(loss.value, _CALLER, USE_HAS_AUX)
            check_weight(loss.weight, _CALLER)
            if loss.model_state is not None:
                raise FunctionError(f"{_CALLER}: Loss.model_state would be lost. {USE_HAS_AUX}")
            return vary(jnp.asarray(loss.value), axes), (loss.weight, aux)

        # JAX sums the gradient of an argument that does not vary, before it could be weighted.
        params = jax.tree.map(lambda leaf: vary(leaf, axes), params)
        value, pull_back, (weight, aux) = jax.vjp(local, params, has_aux=True)
        if member is GradSyncStrategy.NO_SYNC:
            (grads,) = pull_back(jnp.ones_like(value))
        else:
            own = vary(jnp.asarray(1 if weight is None else weight, float), axes)
            factor = 1.0 if weight is None else own
            (sums,) = sync.add_gradient(None, pull_back, value, factor, reduce=True)
            total, weights = jax.lax.psum((add_weighted(empty_sums(value), value, own), own), axes)
            value, grads = in_dtypes_of((value, params), mean_of((total, sums), weights))
        return (value, aux) if has_aux else value, grads

    return value_and_grad
