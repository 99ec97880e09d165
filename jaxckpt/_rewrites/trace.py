"""Tracing a call of the user's function. Whatever is not an array stays static."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import _compat
from jaxckpt._common import error_text
from jaxckpt._common.shardings import is_on_host
from jaxckpt._common.trees import Skeleton, split_arrays
from jaxckpt._config import MemoryOptimizationConfig
from jaxckpt._errors import FunctionError
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.cotangents import UNKNOWN, with_cotangents
from jaxckpt._graph.equations import equations_of
from jaxckpt._graph.faults import Faults
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.vmapped import watching_vmaps
from jaxckpt._rewrites.tidying import Tidying
from jaxckpt._text import printable

NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """One call of a function, as a program from its array arguments to its array results."""

    jaxpr: Any
    arrays: list[Any]
    result: Skeleton
    memory: MemoryOptimizationConfig
    function: Callable[..., list[Any]]  # What was traced, from arrays to arrays.
    faults: Faults
    replays: bool = True  # If False, `run_unchanged` calls the function again.
    is_loss: bool = True  # The first result is differentiated, and the others are metrics.
    at_any_cost: bool = False  # As in `Tidying`.

    @property
    def tidying(self) -> Tidying:
        return Tidying(
            reuse=self.memory.enable_tensor_reuse,
            make_late=self.memory.enable_lifetime_optimization,
            faults=self.faults,
            at_any_cost=self.at_any_cost,
        )

    @functools.cached_property
    def graph(self) -> Graph:
        graph = build_graph(self.jaxpr, self.tidying)
        given = [float(at == 0) if self.is_loss else UNKNOWN for at in range(len(graph.outputs))]
        with self.faults.tolerated("following the gradient", graph.nodes):
            graph = with_cotangents(graph, given)
        return graph

    @property
    def result_shapes(self) -> Any:
        return self.result.fill(self.jaxpr.out_avals)

    def run_unchanged(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if not self.replays:
            return self.function(*arrays)
        jaxpr, constants = _compat.open_jaxpr(self.jaxpr)
        # The rule of a `custom_vjp` may index a constant by a traced value.
        if any(_compat.name_of(eqn) == "custom_vjp_call" for eqn in equations_of(jaxpr)):
            constants = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in constants]
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    def replaced_by(self, fun: Callable[..., Any], avals: Sequence[Any]) -> "Trace":
        """The trace of `fun(*arrays)`, which runs this loss in another way."""
        found: list[Trace] = []

        def named(*arrays: Any) -> Any:
            return fun(*arrays)

        def capture(*arrays: Any) -> None:
            found.append(trace(named, arrays, {}, self.memory, "train_step"))

        named.__name__ = self.function.__name__
        jax.make_jaxpr(capture)(*avals)
        new = found[0]
        return dataclasses.replace(self, jaxpr=new.jaxpr, result=new.result, function=new.function)


# A rewrite before differentiation. `_graph/rewrite.py` has those that come after it.
LossRewrite = Callable[[Trace], Trace]


def trace(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    memory: MemoryOptimizationConfig,
    caller: str,
    axis_sizes: Sequence[tuple[str, int]] = (),
) -> Trace:
    """Trace `fun(*args, **kwargs)`. `caller` is the public name that errors begin with."""
    arrays, skeleton = split_arrays((args, kwargs))
    results = []

    # A fresh function each time, because `make_jaxpr` caches by function.
    def flat(*tracers: Any) -> list[Any]:
        args, kwargs = skeleton.fill(tracers)
        before = _module_state((args, kwargs))
        outputs, result = split_arrays(fun(*args, **kwargs))
        if _changed(before):
            raise _stateful_module(caller)
        results.append(result)
        return outputs

    name = printable(str(getattr(fun, "__name__", type(fun).__name__)))
    flat.__name__ = flat.__qualname__ = name
    try:
        with watching_vmaps():
            jaxpr = jax.make_jaxpr(flat, axis_env=axis_sizes or None)(*arrays)
    except NEEDS_A_VALUE as error:
        cause = error_text.first_line(error)
        raise FunctionError(
            f"{caller}: {name} cannot be traced, because it needs the value of an array: {cause}\n"
            "It must work under jax.jit. Branch with jnp.where or jax.lax.cond, use jax.numpy "
            "instead of NumPy, or make the value static by closing over it."
        ) from error
    except Exception as error:
        if error_text.changes_a_closed_over_module(error):
            raise _stateful_module(caller) from error
        if any(map(is_on_host, arrays)):
            error.add_note(
                f"{caller}: some arguments are in host memory. Try jax.device_get on them."
            )
        raise
    return Trace(
        jaxpr, arrays, result=results[0], memory=memory, function=flat, faults=Faults(caller)
    )


def _module_state(tree: Any) -> list[tuple[Any, list[Any]]]:
    """Each NNX object in `tree`, with the arrays that it holds now."""
    nnx = sys.modules.get("flax.nnx")  # Without NNX loaded, there are no NNX objects.
    if nnx is None:
        return []

    def is_module(node: object) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    modules = filter(is_module, jax.tree.leaves(tree, is_leaf=is_module))
    return [(module, jax.tree.leaves(module)) for module in modules]


def _changed(before: list[tuple[Any, list[Any]]]) -> bool:
    return any(
        list(map(id, jax.tree.leaves(module))) != list(map(id, leaves)) for module, leaves in before
    )


def _stateful_module(caller: str) -> FunctionError:
    return FunctionError(
        f"{caller}: the function changes the state of an NNX module (batch statistics or a random "
        "stream, say), and that change would be lost. Use jaxckpt.nnx, with the module as the "
        "model or a part of it, or call nnx.merge inside the function and return the new state."
    )
