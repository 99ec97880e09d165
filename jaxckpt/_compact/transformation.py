"""`compact`: any optax optimizer, with its moments and its weights' rounding errors in 8 bits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt._accumulate import AccumulateState
from jaxckpt._common import error_text
from jaxckpt._common.dtypes import in_sum_dtype, is_narrow
from jaxckpt._common.shardings import divided_like, named_sharding
from jaxckpt._common.trees import flatten, structure_of
from jaxckpt._compact import codes
from jaxckpt._compact.leaders import leaders_of
from jaxckpt._compact.looped import in_loops
from jaxckpt._compact.moments import constant_results, kinds_of_moments
from jaxckpt._compact.packing import CompactState, compact_states
from jaxckpt._errors import ConfigError
from jaxckpt._graph.zeros import zero_results
from jaxckpt._update import with_extra_args

_LEAST_SIZE = 4096  # A smaller moment stays as it is.


def compact(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Keep the moments of `inner` in 8 bits, and let 16-bit weights lose no small update.

    `inner` itself works in float32. For a 16-bit weight, the state also keeps in 8 bits what
    rounding it has dropped. AdamW on bfloat16 weights then takes 5.1 bytes for each, weights
    included. **This rounds the state,** so a run differs a little from one in float32.

    Args:
        inner: The whole optimizer. Nothing may change the updates after `compact`.

    Returns:
        An optax transformation, whose updates `optax.apply_updates` adds as usual.

    Raises:
        ConfigError: `inner` cannot be used, here or in `init`, or `update` lacks the parameters.

    Examples:
        >>> tx, w = jaxckpt.compact(optax.sgd(0.001)), jnp.ones(2, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(125):  # Without `compact`, each update would be rounded away.
        ...     update, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = optax.apply_updates(w, update)
        >>> float(w[0])
        0.875
    """
    optimizer = with_extra_args(inner, "inner")

    def init(params: optax.Params) -> CompactState:
        make = functools.partial(_first_state, optimizer, _Contents.of(optimizer, params))
        # Under `jit`, no moment is ever made in float32.
        return jax.jit(make, out_shardings=_shardings(params, make))(params)

    def update(
        grads: optax.Updates, state: CompactState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, CompactState]:
        if not isinstance(state, CompactState):
            raise ConfigError(
                f"compact: the state is a {type(state).__name__}, and was not made by this "
                "optimizer. To go on from another optimizer's, use jaxckpt.convert_state."
            )
        remainders = state.remainders_of(params)
        if len(jax.tree.leaves(remainders)) < len(jax.tree.leaves(state.remainders)):
            raise ConfigError(
                "compact: 16-bit weights need update(grads, state, params), with parameters like "
                "those that init was given."
            )
        run = functools.partial(next_state, params, extra)
        return in_loops(run, _by_parameter(grads, state), grads, state)

    def next_state(params: Any, extra: Any, grads: Any, state: CompactState) -> Any:
        # `in_loops` may trace this with a new `state`, so `update`'s remainders cannot be reused.
        weights = _each(true_weight, params, state.remainders_of(params))
        updates, inner_state = optimizer.update(_widened(grads), state.unpacked(), weights, **extra)
        roundings = state.roundings + 1
        thresholds = codes.Thresholds.of_step(roundings)
        updates, left = _for_weights(updates, grads, params, state.remainders, thresholds.remainder)
        pack = functools.partial(codes.packed, thresholds=thresholds)
        new = CompactState.of(inner_state, state.kinds, pack, left)
        return updates, new._replace(roundings=roundings)

    return optax.GradientTransformationExtraArgs(init, update)


def _by_parameter(grads: Any, state: CompactState) -> list[list[int]]:
    """For each gradient, its own position in `(grads, state)` and those of its state."""
    groups = [[at] for at in range(len(jax.tree.leaves(grads)))]
    for at, leader in leaders_of(grads, state).items():
        groups[leader].append(len(groups) + at)
    return groups


def _for_weights(
    updates: Any, grads: Any, params: Any, remainders: Any, threshold: Any
) -> tuple[Any, Any]:
    """The updates, rounded for 16-bit weights, and the next remainders. As in optax, an update has
    16 bits only if both its gradient and its weight have."""
    given, weights, left = (dict(jax.tree.leaves_with_path(x)) for x in (grads, params, remainders))

    def taken(path: Any, update: Any) -> Any:
        grad = given.get(path, update)
        weight = weights.get(path, grad)
        if not _is_half(weight):
            return update
        dtype = weight.dtype if grad.dtype == weight.dtype else np.float32
        if path in left:
            update, left[path] = codes.moved(weight, left[path], update, dtype, threshold)
        return update.astype(dtype)

    updates = jax.tree.map_with_path(taken, updates)
    return updates, structure_of(remainders).unflatten(left.values())


def true_weight(weight: Any, remainder: Any) -> Any:
    """`weight` as the inner optimizer sees it."""
    wide = _widened(weight)
    return wide if remainder is None else wide + codes.dropped(weight, remainder)


def _is_half(leaf: Any) -> bool:
    return is_narrow(leaf) and leaf.dtype.itemsize == 2


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: in_sum_dtype(x) if _is_half(x) else x, tree)


def _each(fun: Any, tree: Any, others: list[Any]) -> Any:
    leaves, treedef = flatten(tree)
    return treedef.unflatten(map(fun, leaves, others))


class _Contents(NamedTuple):
    """What `compact` keeps for one optimizer and some parameters, all by position."""

    kinds: dict[int, np.dtype]  # The dtype of each moment's codes.
    with_remainder: list[bool]

    @classmethod
    def of(cls, optimizer: Any, params: Any) -> "_Contents":
        wide = jax.eval_shape(_widened, jax.tree.map(_plain_shape, params))
        start, state = jax.make_jaxpr(optimizer.init, return_shape=True)(wide)
        if compact_states(state):
            raise ConfigError("compact: the inner optimizer is compact already. Wrap it once.")
        leaves, count = jax.tree.leaves(state), len(jax.tree.leaves(params))
        places = structure_of(state).unflatten(range(len(leaves)))
        is_flat = [x.shape == (optax.tree.size(wide),) for x in leaves]  # As in `optax.flatten`.
        is_constant = constant_results(start)
        candidates = [
            at
            for at in {*leaders_of(wide, state), *np.flatnonzero(is_flat).tolist()} - _sums(places)
            if leaves[at].dtype == np.float32 or _is_half(leaves[at])
            if leaves[at].size >= _LEAST_SIZE and is_constant[at]
        ]
        update = _traced_update(optimizer, wide, state)
        is_fixed = zero_results(update, count)[:count]
        halves = map(_is_half, jax.tree.leaves(params))
        return cls(
            kinds_of_moments(update, count, candidates),
            [is_half and not fixed for is_half, fixed in zip(halves, is_fixed, strict=True)],
        )


def _plain_shape(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf))


def _sums(places: Any) -> set[int]:
    """The positions of the sums of gradients that wait for an update, which must stay exact."""
    fields = {AccumulateState: "accumulator", optax.MultiStepsState: "acc_grads"}
    fields[optax.ApplyEvery] = "grad_acc"
    nodes = jax.tree.leaves(places, is_leaf=lambda node: type(node) in fields)
    sums = [getattr(node, fields[type(node)]) for node in nodes if type(node) in fields]
    return set(jax.tree.leaves(sums))


def _traced_update(optimizer: Any, params: Any, state: Any) -> Any:
    """The jaxpr from gradients, the state, the parameters and the loss to updates and the state."""

    def loss(params: Any, *_: Any, **__: Any) -> jax.Array:
        return jnp.real(optax.tree.vdot(params, params))

    def run(names: tuple[str, ...], grads: Any, state: Any, params: Any, value: Any) -> Any:
        extra = {"value": value, "grad": grads, "value_fn": loss, "obj_fn": loss}
        extra["grad_fn"] = lambda params, *_: params
        return optimizer.update(grads, state, params, **{name: extra[name] for name in names})

    # An optimizer may need any of these keywords, and may refuse those that it does not need.
    wanted = (), ("value",), ("value", "grad", "value_fn"), ("obj_fn",), ("grad_fn",)
    errors = []
    for names in wanted:
        try:
            return jax.make_jaxpr(functools.partial(run, names))(params, state, params, 0.0)
        except Exception as error:
            errors.append(error)
    raise ConfigError(
        "compact: the inner optimizer's update cannot be traced on these parameters, so its "
        f"moments cannot be found ({error_text.first_line(errors[0])}). Put whatever needs a mesh "
        "axis, further arguments or two sets of weights (optax.lookahead) around compact, or "
        "before it in a chain."
    ) from errors[0]


def _first_state(optimizer: Any, contents: _Contents, params: Any) -> CompactState:
    def no_remainder(weight: Any, is_kept: bool) -> Any:
        return jnp.zeros_like(weight, np.int8) if is_kept else None

    remainders = _each(no_remainder, params, contents.with_remainder)
    inner_state = optimizer.init(_widened(params))
    return CompactState.of(inner_state, contents.kinds, codes.packed_constant, remainders)


def _shardings(params: Any, make: Any) -> Any:
    """Shard each leaf of the state like its parameter. `jit` alone would replicate a constant."""
    leaves = jax.tree.leaves(params)
    if not (leaves and all(map(named_sharding, leaves))):
        return None
    shapes, treedef = flatten(state := jax.eval_shape(make, params))
    leaders, whole = leaders_of(params, state), jax.NamedSharding(leaves[0].sharding.mesh, jax.P())
    return treedef.unflatten(
        whole.update(spec=divided_like(x, leaves[leaders[at]])) if at in leaders else whole
        for at, x in enumerate(shapes)
    )
