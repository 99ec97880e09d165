"""The user's loss, checked and traced on the whole batch. A step derives the rest from that."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxckpt._common.dtypes import in_sum_dtype, is_inexact
from jaxckpt._common.trees import by_path, difference, flatten
from jaxckpt._config import MemoryOptimizationConfig
from jaxckpt._errors import FunctionError
from jaxckpt._graph import custom
from jaxckpt._graph.equations import equations_of, names_axis
from jaxckpt._graph.graph import Node
from jaxckpt._loss import Loss, as_loss, check_scalar, check_weight
from jaxckpt._rewrites.trace import Trace, trace
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.program.metrics import MetricRules
from jaxckpt._step.state import Edited, TrainState

OWN_METRICS = ("loss", "grad_norm", "skipped", "loss_scale", "drift")


def _keywords(key: Any, model_state: Any) -> dict[str, Any]:
    given = {"key": key, "model_state": model_state}
    return {name: value for name, value in given.items() if value is not None}


def inputs_of(state: TrainState, batch: Any, key: Any) -> list[Any]:
    """The arrays that the loss gets, in the order of its graph's inputs."""
    return jax.tree.leaves(((state.params, batch), _keywords(key, state.model_state)))


def trace_whole(
    loss_fn: Callable[..., Any],
    state: TrainState,
    batch: Any,
    rules: MetricRules,
    memory: MemoryOptimizationConfig,
    axis: str | None,
) -> Trace:
    """Trace the loss as a function that returns a `Loss`. Its `model_state` has only the leaves
    that change, by position in `changeable`, so that frozen weights are never copied or carried.
    `axis` is the data axis, which has size 1 for a loss that sees all rows."""

    def normalized(params: Any, batch: Any, **given: Any) -> Loss:
        (before, treedef), feed = flatten((given.get("model_state"), params)), Feed.of(batch)
        with _with_traced_integers(feed.arguments):
            loss = as_loss(loss_fn(params, feed.batch, **given, **feed.keywords))
        after = loss.model_state
        if isinstance(after, Edited):
            loss = loss._replace(model_state=after.model_state)
        loss = _checked(loss, treedef.unflatten(before)[0])
        pairs = enumerate(zip(before, jax.tree.leaves(after), strict=False))
        changed = {at: _like(new, old) for at, (old, new) in pairs if new is not old}
        value = in_sum_dtype(loss.value)
        weight = None if loss.weight is None else jnp.asarray(loss.weight, float)
        return Loss(value, weight, rules.typed(loss.metrics or {}), changed)

    normalized.__name__ = getattr(loss_fn, "__name__", "the loss")
    args, given = (state.params, batch), _keywords(state.key, state.model_state)
    _check_keywords(loss_fn, given | Feed.of(batch).arguments)
    sizes = [] if axis is None else [(axis, 1)]
    traced = trace(normalized, args, given, memory, "train_step", sizes)
    traced = dataclasses.replace(traced, arrays=[])  # The arrays are tracers.
    if axis is None or not _has_collective(traced.jaxpr, axis):
        return traced

    def alone(*arrays: Any) -> Loss:
        run = jax.vmap(jaxpr_as_fun(traced.jaxpr), None, axis_name=axis, axis_size=1)
        return traced.result.fill([x[0] for x in run(*arrays)])

    return traced.replaced_by(alone, traced.jaxpr.in_avals)


def _has_collective(jaxpr: Any, axis: str) -> bool:
    """Whether `jaxpr`, or the rule of a `custom_vjp` in it, has a collective over `axis`."""
    for eqn in equations_of(jaxpr):
        node = Node(eqn, (), (), eqn.source_info)
        rules = custom.rules(node) if node.name == "custom_vjp_call" else []
        inner = (x.eqn for rule in rules for graph in rule.walk() for x in graph.nodes)
        if any(names_axis(each, axis) for each in (eqn, *inner)):
            return True
    return False


@contextlib.contextmanager
def _with_traced_integers(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Add a note on traced integers to any error of the loss, which may use one as a size."""
    try:
        yield
    except Exception as error:
        for name, value in arguments.items():
            is_number = isinstance(value, jax.core.Tracer) and jax.typeof(value).weak_type
            if is_number and not is_inexact(value):
                error.add_note(
                    f"train_step: the integer `{name}` is traced, so that it may change in each "
                    "step. If it is a size, close over it instead."
                )
        raise


def _check_keywords(loss_fn: Callable[..., Any], given: dict[str, Any]) -> None:
    try:
        inspect.signature(loss_fn, follow_wrapped=False).bind("params", "batch", **given)
    except ValueError:  # The loss has no signature to check.
        return
    except TypeError as error:
        raise FunctionError(
            f"train_step: the loss is called with {', '.join(['params', 'batch', *given])}: "
            f"{error}. It gets key and model_state by keyword, each only if step.init was given "
            "it, and whatever else the step is given by keyword."
        ) from None


def _like(new: Any, old: jax.Array) -> jax.Array:
    new = jnp.asarray(new)
    if new.dtype == old.dtype:
        return new
    if is_inexact(new) and not is_inexact(old):
        raise FunctionError(
            f"train_step: the loss returns {new.dtype} for a leaf of model_state that began as "
            f"{old.dtype}, and its fraction would be lost. Give step.init 0.0 rather than 0."
        )
    return new.astype(old.dtype)


def _checked(loss: Loss, model_state: Any) -> Loss:
    several = "To return more than the loss, return it with a dict of metrics, or a jaxckpt.Loss."
    check_scalar(loss.value, "train_step", several)
    check_weight(loss.weight, "train_step")
    if loss.metrics is not None and not isinstance(loss.metrics, Mapping):
        raise FunctionError("train_step: Loss.metrics must be a dict from names to arrays.")
    if taken := [name for name in OWN_METRICS if name in (loss.metrics or {})]:
        raise FunctionError(
            f"train_step: the step reports {taken[0]!r} itself. Rename your metric."
        )
    for path, leaf in by_path(loss.metrics, "Loss.metrics").items():
        if isinstance(leaf, str | bytes) or callable(leaf):
            raise FunctionError(f"train_step: {path} is not a number or an array. Leave it out.")
    if loss.model_state is not None and (
        problem := difference(loss.model_state, "Loss.model_state", model_state, "model_state")
    ):
        raise FunctionError(
            f"train_step: {problem}. Return the model state whole, with the structure and shapes "
            "that step.init(params, model_state=...) was given."
        )
    return loss
