"""`plan`: the fastest gradient that fits a budget."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt._config import MemoryOptimizationConfig, memory_settings
from jaxckpt._errors import ConfigError, FunctionError
from jaxckpt._graph.costs import Profile, Profiler
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.trace import Trace, is_array, split_arrays, trace
from jaxckpt._loss import check_pair, check_scalar
from jaxckpt._planner import estimate, rewrite
from jaxckpt._planner.fit import Fit, Problem, fit
from jaxckpt._planner.recipe import Choice, Recipe
from jaxckpt._remat import rewritten
from jaxckpt._sizes import to_budget
from jaxckpt._targets import Target, find_target
from jaxckpt._trees import spans_processes


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A way to compute a gradient, with its memory as the compiler reports it. Print it to see
    what is kept and what is recomputed.

    Attributes:
        fn: The function, rewritten. Under other shapes it stays correct, but may not fit.
        compiler_options: What the outermost `jax.jit` must be given.
        peak_bytes: Arguments, results and temporaries on each device.
        baseline_bytes: The same for the plain program.
        overhead: The estimated extra time, as a fraction of the plain gradient's.
    """

    fn: Callable[..., Any] = dataclasses.field(repr=False)
    compiler_options: dict[str, Any]
    peak_bytes: int
    baseline_bytes: int
    overhead: float
    _budget_bytes: int | None = dataclasses.field(repr=False)
    _profile: Profile = dataclasses.field(repr=False)
    _choice: Choice = dataclasses.field(repr=False)
    _savings: dict[str, int] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        from jaxckpt._report.table import plan_table

        figures = (self._budget_bytes, self.peak_bytes, self.baseline_bytes, self.overhead)
        return plan_table(self._profile, self._choice, *figures, self._savings)


def _savings(profile: Profile, found: Fit) -> dict[str, int]:
    """The bytes that each of the memory settings saved, under the names that the table shows."""
    choice, measure = found.candidate.choice, found.checker.measure
    usual_order = measure(choice._replace(lean_schedule=False)).peak
    graphs = list(profile.graph.walk()) if choice.recipe else []  # The plain program is not tidied.
    return {
        "checkpointing": measure(found.checker.plain).peak - usual_order,
        "in place": measure(choice).aliased,
        "reuse": sum(graph.shared_bytes for graph in graphs),
        "late values": sum(graph.delayed_bytes for graph in graphs),
        "scheduler": usual_order - measure(choice).peak,
    }


def make_plan(
    fun: Callable[..., Any], profile: Profile, found: Fit, memory: MemoryOptimizationConfig
) -> Plan:
    (_, overhead, choice), checker = found.candidate, found.checker
    recipe = choice.recipe

    def for_other_shapes(profile: Profile, target: Target) -> Recipe:
        return estimate.by_overhead(profile, target, overhead).recipe

    known = {profile.graph.fingerprint: recipe}
    return Plan(
        fn=rewritten(fun, for_other_shapes, known, memory, "plan") if recipe else fun,
        compiler_options=checker.target(choice).compiler_options,
        peak_bytes=checker.measure(choice).peak,
        baseline_bytes=checker.measure(checker.plain).peak,
        overhead=overhead,
        _budget_bytes=found.budget_bytes,
        _profile=profile,
        _choice=choice,
        _savings=_savings(profile, found),
    )


def plan(
    fun: Callable[..., Any],
    *args: Any,
    budget: int | float | str | None = None,
    target: str | None = None,
    has_aux: bool = False,
    memory: MemoryOptimizationConfig | None = None,
) -> Plan:
    """The fastest plan found for which `jax.jit(jax.value_and_grad(plan.fn))` fits `budget`.

    Args:
        fun: A loss function, to be differentiated in its first argument.
        *args: Its arguments, or `jax.ShapeDtypeStruct`s for them. They are never computed with.
        budget: Bytes per device: a number, text such as `"8GiB"`, `"min"` or `"device"`. The
            default is `memory.max_memory_usage`, or else `"device"`.
        target: The back end to plan for, which must be the one that JAX runs on.
        has_aux: Whether `fun` returns a pair of the loss and something else.
        memory: What may be done to save memory.

    Raises:
        BudgetError: No plan fits. Its `smallest_bytes` is a budget that does.
    """
    settings, hardware = memory_settings(memory, budget), find_target(target)
    if not callable(fun) or not args:
        raise ConfigError(
            "plan: give a function and its arguments, as in plan(loss_fn, params, batch)."
        )
    traced, args, numbers_vary = _trace_as_jit_would(fun, args, settings)
    _check_result(traced.result_shapes, has_aux)
    graph = traced.graph
    first = graph.inputs[: len(split_arrays(args[0])[0])]
    varied = [at for at, value in enumerate(first) if is_inexact(graph.avals[value])]
    if not varied:
        raise FunctionError(
            "plan: the first argument holds no floating-point array, so there is no gradient to "
            "plan. Put the parameters first."
        )

    def program(choice: Choice) -> jax.stages.Traced:
        def loss(params: dict[int, Any], rest: dict[int, Any]) -> Any:
            arrays = [array for _, array in sorted((params | rest).items())]
            result = rewrite.run(traced, choice.recipe, arrays)
            return (result[0], split_arrays(result[1])[0]) if has_aux else result

        rest = dict(enumerate(traced.arrays))
        params = {at: rest.pop(at) for at in varied}
        return jax.jit(jax.value_and_grad(loss, has_aux=has_aux)).trace(params, rest)

    profile = Profiler(hardware).profile(graph, set(first), set(graph.outputs[:1]))
    traced = dataclasses.replace(traced, replays=profile.closure is None)
    problem = Problem(
        caller="plan",
        profile=profile,
        program=program,
        target=hardware,
        may_recompute=settings.enable_gradient_checkpointing,
        may_reschedule=settings.enable_lifetime_optimization,
        spans_processes=spans_processes(traced.arrays),
    )
    found = fit(problem, to_budget(settings.max_memory_usage or "device", "budget"))
    made = make_plan(fun, profile, found, settings)
    if numbers_vary and found.candidate.choice.recipe:
        return dataclasses.replace(made, fn=_with_numbers_as_arrays(made.fn))
    return made


def _trace_as_jit_would(
    fun: Callable[..., Any], args: tuple[Any, ...], memory: MemoryOptimizationConfig
) -> tuple[Trace, tuple[Any, ...], bool]:
    """Trace with Python numbers and bools as arrays, which they become under the user's `jit`,
    unless they have to stay static. Returns the trace, its arguments, and whether any did."""
    others = {type(leaf) for leaf in jax.tree.leaves(args) if not is_array(leaf)}
    if others <= {bool, int, float}:
        for kinds in filter(None, dict.fromkeys([frozenset(others), frozenset(others - {bool})])):
            # Whatever goes wrong for another reason goes wrong again below.
            with contextlib.suppress(Exception):
                arrays = _as_arrays(args, kinds)
                return trace(fun, arrays, {}, memory, "plan"), arrays, True
    return trace(fun, args, {}, memory, "plan"), args, False


def _as_arrays(tree: Any, kinds: Collection[type]) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if type(leaf) in kinds else leaf, tree)


def _with_numbers_as_arrays(fun: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fun)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return fun(*_as_arrays(args, (int, float)), **kwargs)

    return wrapped


def _check_result(result: Any, has_aux: bool) -> None:
    several = "To return more than the loss, return (loss, aux) and pass has_aux=True."
    check_scalar(check_pair(result, "plan")[0] if has_aux else result, "plan", several)
