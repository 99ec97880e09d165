"""A loss in mixed precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt import _compat
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._common.trees import is_array, split_arrays
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.custom import has_closure
from jaxckpt._graph.equations import equations_of
from jaxckpt._graph.primitives import PRODUCTS
from jaxckpt._loss import Loss
from jaxckpt._rewrites.precision.narrowing import NARROWED, Kind, Narrowing
from jaxckpt._rewrites.precision.patterns import kept_leaves
from jaxckpt._rewrites.trace import Trace, trace
from jaxckpt._settings import StepSettings

_NOT_CAST = (
    "train_step: mixed precision casts the weights, and not the batch. Where the model needs a "
    "16-bit input, cast it in the loss, as in x.astype(w.dtype)."
)


def in_precision(
    loss_fn: Callable[..., Any],
    settings: StepSettings,
    are_weights: Callable[[Any], Any] = lambda state: jax.tree.map(lambda _: False, state),
) -> Callable[..., Any]:
    """`loss_fn` in the `compute_dtype` of `settings`, if there is one. `are_weights` says of each
    leaf of a model state whether it is cast as the parameters are."""
    if (dtype := settings.compute_dtype) is None:
        return loss_fn
    narrowing, patterns = Narrowing(dtype), settings.kept_precise

    def mixed_precision_loss(params: Any, batch: Any, /, **given: Any) -> Any:
        others = {name: x for name, x in given.items() if name != "model_state"}
        parts = given.get("model_state"), params, batch, others
        arrays, skeleton = split_arrays(parts)
        kinds, weights = _kinds(parts, patterns, are_weights)
        # A weakly typed array, as `jnp.full` makes, would take the dtype of whatever it meets.
        arrays = [
            jnp.asarray(x, x.dtype) if _is_weak_data(x, kind) else x
            for x, kind in zip(arrays, kinds, strict=True)
        ]

        def flat(*arrays: Any) -> Any:
            model_state, params, batch, others = skeleton.fill(arrays)
            own = {"model_state": model_state} if "model_state" in given else {}
            return loss_fn(params, batch, **own, **others)

        def attempt(weights: set[int]) -> tuple[Trace, list[Any], list[Kind]]:
            cast = [jnp.asarray(x, dtype) if at in weights else x for at, x in enumerate(arrays)]
            try:
                return trace(flat, cast, {}, settings.memory, "train_step"), cast, kinds
            except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
                # A `lax` operation or a scan's carry may refuse two dtypes, so give it one.
                wide = [x.astype(jnp.float32) if x.dtype == dtype else x for x in cast]
                try:
                    traced = trace(flat, wide, {}, settings.memory, "train_step")
                except Exception:
                    error.add_note(_NOT_CAST)
                    raise error from error.__cause__
                pairs = zip(cast, kinds, strict=True)
                return traced, cast, [NARROWED if x.dtype == dtype else kind for x, kind in pairs]

        flat.__name__ = getattr(loss_fn, "__name__", "the loss")
        traced, cast, own_kinds = attempt(weights)
        if written := weights.intersection(_written(traced)):  # Written weights must stay exact.
            kinds = [Kind(True, True) if at in written else x for at, x in enumerate(kinds)]
            traced, cast, own_kinds = attempt(weights - written)
        graph = build_graph(traced.jaxpr)
        products = (x for x in equations_of(traced.jaxpr) if x.primitive.name in PRODUCTS)
        has_wide = any(narrowing.is_wide(var.aval) for eqn in products for var in eqn.invars)
        if has_closure(graph):
            results = traced.function(*traced.arrays)
        elif has_wide or NARROWED in own_kinds:
            results = narrowing.run(graph, cast, own_kinds)
        else:
            results = list(traced.run_unchanged(cast))
        # A weight that the loss left alone must not come back rounded.
        forwarded = dict(zip(graph.inputs, arrays, strict=True))
        pairs = zip(graph.outputs, results, strict=True)
        return traced.result.fill([forwarded.get(value, x) for value, x in pairs])

    return mixed_precision_loss


def _kinds(
    parts: tuple[Any, ...], patterns: Any, are_weights: Callable[[Any], Any]
) -> tuple[list[Kind], set[int]]:
    """The kind of each array in `parts`, and the positions of the arrays to cast. The parts are the
    model state, the parameters, the batch and the other arguments."""
    model_state, params, batch, others = parts
    is_weight = jax.tree.leaves(are_weights(model_state))
    kept = kept_leaves(model_state, ("params", "model_state"), patterns)
    kinds = [Kind(is_kept=on or not x) for on, x in zip(kept, is_weight, strict=True)]
    kinds += [Kind(is_kept=on) for on in kept_leaves(params, ("params",), patterns)]
    count = len(kinds)
    kinds += [Kind(not on, is_kept=on) for on in kept_leaves(batch, ("batch",), patterns)]
    kinds += [Kind()] * len(jax.tree.leaves(others))
    found = [
        (kind, at < count and not kind.is_kept and jnp.issubdtype(x.dtype, jnp.floating))
        for at, (x, kind) in enumerate(zip(jax.tree.leaves(parts), kinds, strict=True))
        if is_array(x)
    ]
    return [kind for kind, _ in found], {at for at, (_, is_cast) in enumerate(found) if is_cast}


def _is_weak_data(array: Any, kind: Kind) -> bool:
    return kind.of_batch and is_inexact(array) and jax.typeof(array).weak_type


def _written(traced: Trace) -> list[int]:
    """The positions of the model state's arrays for which the loss returns new values."""
    jaxpr = _compat.open_jaxpr(traced.jaxpr)[0]
    result = traced.result.fill(jaxpr.outvars)
    returned = jax.tree.leaves(result.model_state) if isinstance(result, Loss) else []
    pairs = enumerate(zip(returned, jaxpr.invars, strict=False))
    return [at for at, (new, old) in pairs if new is not old]
