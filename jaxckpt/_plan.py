"""`plan`: the fastest gradient that fits a budget."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp

from jaxckpt import _compat
from jaxckpt._common.files import to_destination, write_text
from jaxckpt._common.shardings import (
    mesh_of,
    partitioned_devices,
    resident_bytes,
    shape_of,
    spans_processes,
    spec_of,
)
from jaxckpt._common.trees import is_array, types_by_path
from jaxckpt._config import MemoryOptimizationConfig, memory_settings, to_flag
from jaxckpt._errors import BudgetError, ConfigError, FunctionError
from jaxckpt._levers import LEVERS
from jaxckpt._loss import USE_HAS_AUX, check_pair, check_scalar
from jaxckpt._remat import rewritten
from jaxckpt._report.verify.comparison import Comparison, comparison_of, differentiated
from jaxckpt._report.verify.verifier import Verification, verify
from jaxckpt._rewrites.trace import Trace, trace
from jaxckpt._search.fit import Decision, fit
from jaxckpt._search.gradient_program import GradientProgram
from jaxckpt._search.lever import Option, Recipe
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.outcome import Outcome
from jaxckpt._search.plan_files import Identity, read_plan, write_plan
from jaxckpt._search.problem import Problem
from jaxckpt._search.remembered import remembered
from jaxckpt._search.reopening import reopened
from jaxckpt._search.tuning import check_tunable, is_real, tuned
from jaxckpt._search.unchecked import UncheckedSearch
from jaxckpt._search.variant import Variant, loss_in
from jaxckpt._targets.target import Target, find_target
from jaxckpt._variants.attention import FusedAttention, TiledAttention
from jaxckpt._variants.remade import Remaking
from jaxckpt._variants.scheduler import LeanSchedule, Unpipelined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VARIANTS: list[type[Variant[Any]]] = [
    FusedAttention,
    TiledAttention,
    Remaking,
    LeanSchedule,
    Unpipelined,
]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A way to compute a gradient, with its memory as the compiler reports it. Print it to see
    what is kept and what is recomputed. In a notebook it shows itself, with a picture.

    Attributes:
        fn: The function, rewritten. Under other shapes it stays correct, but may not fit.
        compiler_options: What the outermost `jax.jit` must be given.
        peak_bytes: Arguments, results and temporaries on each device.
        overhead: The extra time, as a fraction of the plain gradient's, so negative if the plan is
            faster. It is measured if the plan was tuned, and otherwise an estimate.
        host_bytes: What is offloaded to host memory.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.tanh(x @ w).mean()
        >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
        >>> print(jaxckpt.plan(loss, w, x, budget="1GiB"))
        Plan for cpu, in a budget of 1.0 GiB
        ...
          jaxckpt recomputes nothing.
        ...
    """

    fn: Callable[..., Any] = dataclasses.field(repr=False)
    compiler_options: dict[str, Any]
    peak_bytes: int
    overhead: float
    host_bytes: int
    _outcome: Outcome = dataclasses.field(repr=False)
    _made_for: Identity = dataclasses.field(repr=False)
    # Makes what `verify` compares, from `fn` and its arguments and keywords.
    _compare: Callable[[Callable[..., Any], Any, Any], Comparison] = dataclasses.field(repr=False)

    @property
    def baseline_bytes(self) -> int:
        """`peak_bytes` for the plain program, which is compiled now if planning had no need to."""
        return self._outcome.plain_memory.peak

    def __str__(self) -> str:
        from jaxckpt._report.table import plan_table

        return plan_table(self._outcome)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a file. `plan` and `train_step` take it as `saved=`, on any machine.

        Args:
            path: The file. One that exists is replaced whole.

        Raises:
            ConfigError: The file cannot be written.

        Examples:
            >>> def loss(w, x):
            ...     return jnp.tanh(x @ w).mean()
            >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
            >>> jaxckpt.plan(loss, w, x, budget="512KiB").save("plan.json")
            >>> jaxckpt.plan(loss, w, x, saved="plan.json").peak_bytes <= 512 * 1024
            True
        """
        write_plan(path, self._outcome, self._made_for)

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """Check the plan against plain JAX on real arguments, even where the plain gradient does
        not fit: the results directly, and the gradient along random directions by forward mode.

        Args:
            *args: Those of `fn`. For a step's plan, the state and the batch. None is changed.
            **kwargs: Further arguments of `fn`.

        Returns:
            The relative `value_error` and `gradient_error`, and in `unchecked`, a sentence for
            each thing that could not be checked.

        Raises:
            JaxckptError: The plan differs from plain JAX by more than rounding.

        Examples:
            >>> def loss(w, x):
            ...     return jnp.tanh(x @ w).mean()
            >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
            >>> report = jaxckpt.plan(loss, w, x, budget="min").verify(w, x)
            >>> report.gradient_error < 1e-3, report.unchecked
            (True, ())
        """
        if not args:
            raise ConfigError("plan.verify: give the arguments, as in plan.verify(params, batch).")
        comparison, here = self._compare(self.fn, args, kwargs), find_target(mesh=mesh_of(args))
        options, unchecked = self.compiler_options, []
        if not (target := self._outcome.program.target).present:
            options = here.compiler_options
            unchecked.append(f"The compiler for {target.name}: it ran on {here.name}.")
        made_for = self._made_for
        if any(made_for.get(path, given) != given for path, given in comparison.types.items()):
            unchecked.append("The planned shapes: for these arguments, it chose another recipe.")
        room = here.memory_limit() if here.hardware.platform == "cpu" else here.room
        found = verify(comparison, options, room)
        return dataclasses.replace(found, unchecked=(*found.unchecked, *unchecked))

    def plot(self) -> "Figure":
        """A matplotlib figure of memory over the step, plain beside planned, by source line.

        It is read from the two compiled programs. Those that planning did not compile, because
        the plan was cached or saved, are compiled now.

        Returns:
            The figure. It is made without pyplot, and opens no window.

        Examples:
            >>> def loss(w, x):
            ...     return jnp.tanh(x @ w).mean()
            >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
            >>> jaxckpt.plan(loss, w, x).plot().savefig("memory.png")
        """
        from jaxckpt._report.memory_plot import MemoryPicture

        return MemoryPicture(self._outcome).figure()

    def plot_frontier(self) -> "Figure":
        """A matplotlib figure of what other budgets would cost: memory against extra time.

        It repeats the search, and compiles nothing.

        Returns:
            The figure. It is made without pyplot, and opens no window.

        Examples:
            >>> def loss(w, x):
            ...     return jnp.tanh(x @ w).mean()
            >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
            >>> jaxckpt.plan(loss, w, x).plot_frontier().savefig("frontier.png")
        """
        from jaxckpt._report.frontier import frontier_figure

        return frontier_figure(self._outcome)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the figures, both pictures and the table as one page that needs no other file.

        Args:
            path: The file. One that exists is replaced whole.

        Raises:
            ConfigError: The file cannot be written.

        Examples:
            >>> def loss(w, x):
            ...     return jnp.tanh(x @ w).mean()
            >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
            >>> jaxckpt.plan(loss, w, x).save_html("plan.html")
        """
        from jaxckpt._report.page import page

        file = to_destination(path, "save_html")  # Before drawing, which may compile.
        write_text(file, page(self._outcome), "save_html")

    def _repr_html_(self) -> str:
        from jaxckpt._report.page import notebook_view

        return notebook_view(self._outcome)


def outcome_of(plan: Plan) -> Outcome:
    """The `Outcome` of a plan, for the rest of the package."""
    return plan._outcome


def fit_or_refuse(problem: Problem) -> Decision:
    decision = fit(problem, problem.budget)
    needed = decision.compiler.measure(decision.choice)
    if needed.fits(decision.budget):
        return decision
    from jaxckpt._report.refusal import refusal

    raise BudgetError(refusal(decision), needed.peak)


def make_plan(
    fun: Callable[..., Any], decision: Decision, identity: Identity, argnums: tuple[int, ...] = (0,)
) -> Plan:
    """Turn `decision` into a `Plan`. `identity` has the types and hardware that it is for."""
    outcome = Outcome.of(decision)
    graph, memory = outcome.profile.graph, outcome.program.memory
    recipe, variants = outcome.choice

    def trace_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
        traced = trace(fun, args, kwargs, memory, "plan")
        traced = dataclasses.replace(traced, faults=graph.faults, is_loss=bool(argnums))
        return loss_in(variants, traced)

    def for_other_shapes(search: UncheckedSearch) -> Recipe:
        return search.by_overhead(overhead).recipe

    # Other shapes get the recipe's own overhead, without the time that a kernel saves.
    problem = decision.problem
    saved = min(problem.overhead(problem.candidate(Option(Estimate(), ()), variants)), 0)
    overhead = max(outcome.overhead - saved, 0) / (1 + saved)
    known: dict[str, Recipe | None] = {graph.fingerprint: recipe}
    is_rewritten = outcome.choice.changes_loss
    return Plan(
        fn=rewritten(fun, trace_call, for_other_shapes, known) if is_rewritten else fun,
        compiler_options=outcome.compiler_options,
        peak_bytes=outcome.memory.peak,
        overhead=outcome.best_known_overhead,
        host_bytes=outcome.memory.host,
        _outcome=outcome,
        _made_for=identity | {"program": graph.fingerprint},
        _compare=lambda planned, args, kwargs: comparison_of(planned, fun, args, kwargs, argnums),
    )


def plan(
    fun: Callable[..., Any],
    *args: Any,
    budget: int | float | str | None = None,
    target: str | None = None,
    has_aux: bool = False,
    memory: MemoryOptimizationConfig | None = None,
    saved: str | os.PathLike[str] | None = None,
    argnums: int | Sequence[int] = 0,
    tune: bool = False,
) -> Plan:
    """The fastest plan found for which `jax.jit(jax.value_and_grad(plan.fn))` fits `budget`.

    Args:
        fun: A loss function, or with `argnums=()`, any jittable function.
        *args: Its arguments, or `jax.ShapeDtypeStruct`s for them. Only `tune` computes with them.
        budget: Bytes per device: a number, text such as `"8GiB"`, `"min"` or `"device"`. The
            default is `memory.max_memory_usage`, or else `"device"`.
        target: Hardware to plan for, present or not, such as `"tpu-v5e"`, `"tpu-v5e:2x4"` or
            `"gpu-h100"`. The default is where the arguments are.
        has_aux: Whether `fun` returns a pair of the loss and something else.
        memory: What may be done to save memory.
        saved: A file from `Plan.save`, to use in place of a search.
        argnums: The arguments to differentiate in, as in `jax.grad`. With `()` the budget covers
            `jax.jit(plan.fn)` itself, as for evaluation or inference.
        tune: Whether to time a few plans that fit on `args`, and take the fastest.

    Returns:
        A `Plan`. Differentiate its `fn` in place of `fun`.

    Raises:
        BudgetError: No plan fits. Its `smallest_bytes` is what the leanest one needs.
        ConfigError: An argument cannot be used, `saved` was made for another program, or
            `tune` cannot run `fun`.
        JaxckptError: The function does not work under `jax.jit`, or does not return a scalar loss.

    Examples:
        >>> def loss(w, x):
        ...     return jnp.tanh(x @ w).mean()
        >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
        >>> plan = jaxckpt.plan(loss, w, x, budget="512KiB")
        >>> plan.peak_bytes <= 512 * 1024 < plan.baseline_bytes
        True
        >>> grad_fn = jax.jit(jax.grad(plan.fn), compiler_options=plan.compiler_options)
        >>> bool(jnp.allclose(grad_fn(w, x), jax.grad(loss)(w, x), rtol=1e-4))
        True
    """
    settings, hardware = memory_settings(memory, budget), find_target(target, mesh=mesh_of(args))
    if not callable(fun) or not args:
        raise ConfigError(
            "plan: give a function and its arguments, as in plan(loss_fn, params, batch)."
        )
    argnums, tune = to_argnums(argnums, len(args)), to_flag(tune, "tune")
    traced, args, numbers_vary = _trace_as_jit_would(fun, args, settings)
    if argnums:
        result = traced.result_shapes
        check_scalar(check_pair(result, "plan")[0] if has_aux else result, "plan", USE_HAS_AUX)
    else:
        traced = dataclasses.replace(traced, is_loss=False)
    if _compat.uses_named_axes(traced.jaxpr.effects):
        raise FunctionError(
            "plan: the loss uses an axis of a pmap or shard_map around it, so it cannot be "
            "compiled alone. Use jaxckpt.remat on it, or jaxckpt.train_step with a mesh."
        )
    if settings.max_memory_usage != "min" and _compat.is_under_vmap():
        warnings.warn(
            "plan: it is called under jax.vmap, where it sees one example, so the budget does not "
            "count the batch. Divide the budget by the size of the batch, or put the vmap inside "
            "the loss and plan that.",
            stacklevel=2,
        )
    file = None if saved is None else read_plan(saved)
    mesh = None if hardware.is_default else hardware.mesh_like(mesh_of(traced.arrays))
    problem = Problem(
        caller="plan",
        program=_gradient_program(traced, args, argnums, hardware, mesh, has_aux),
        levers=LEVERS,
        variants=VARIANTS,
        may_recompute=settings.enable_gradient_checkpointing,
        spans_processes=spans_processes(traced.arrays),
        resident_bytes=resident_bytes(traced.arrays),
    )
    identity = types_by_path(args, "args") | {"the hardware": hardware.kind}
    identity |= {} if argnums == (0,) else {"argnums": str(argnums)}
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        if file is None:
            decision = _tuned(problem, identity, traced) if tune else _untuned(problem, identity)
        else:
            decision = reopened(file, problem, identity)
        made = make_plan(fun, decision, identity, argnums)
    return _with_numbers_as_arrays(made) if numbers_vary else made


def _untuned(problem: Problem, identity: Identity) -> Decision:
    program = cast(GradientProgram, problem.program)
    places = [getattr(x, "sharding", None) for x in map(shape_of, program.arguments)]
    return remembered(
        functools.partial(fit_or_refuse, problem),
        problem,
        (identity, program.profile.graph.fingerprint, places, program.varied, program.has_aux),
        lambda _: (problem, contextlib.nullcontext),
    )


def _tuned(problem: Problem, identity: Identity, traced: Trace) -> Decision:
    check_tunable(problem)
    if not is_real([traced.arrays, _compat.open_jaxpr(traced.jaxpr)[1]]):
        raise ConfigError(
            "plan: tune=True runs the function, so it needs real arrays. Give those in place of "
            "shapes, and call plan outside of jax.jit."
        )
    params, rest = cast(GradientProgram, problem.program).split_arguments()
    # Convert NumPy's arrays once, so that no timed run copies them.
    params, rest = jax.tree.map(jnp.asarray, (params, rest))
    return tuned(_untuned(problem, identity), lambda compiled: compiled(params, rest))


def to_argnums(argnums: Any, count: int) -> tuple[int, ...]:
    """Check `argnums` against `count` arguments, and return them sorted and non-negative."""
    given = list(argnums) if isinstance(argnums, tuple | list | range) else [argnums]
    are_places = all(
        isinstance(x, Integral) and not isinstance(x, bool) and -count <= int(x) < count
        for x in given
    )
    if not are_places or len({x % count for x in given}) < len(given):
        raise ConfigError(
            f"argnums: {argnums!r} does not name some of the {count} arguments, each once. Give a "
            "position, a tuple of them, or () for no gradient."
        )
    return tuple(sorted(int(x) % count for x in given))


def _gradient_program(
    traced: Trace,
    args: Sequence[Any],
    argnums: tuple[int, ...],
    target: Target,
    mesh: jax.sharding.Mesh | None,
    has_aux: bool,
) -> GradientProgram:
    """The program to plan. `mesh` is given if the arguments are not on the target's devices."""
    arguments, varied = traced.arrays, tuple(differentiated(args, argnums))
    if argnums and not varied:
        which = "the first argument" if argnums == (0,) else f"what argnums={argnums} names"
        raise FunctionError(
            f"plan: {which} holds no floating-point array, so there is no gradient to plan. Put "
            "the parameters first, or name them with argnums, which is () for no gradient."
        )
    if mesh is not None:
        arguments = [
            shape_of(x).update(sharding=jax.NamedSharding(mesh, spec_of(x))) for x in arguments
        ]
    return GradientProgram(
        target=target,
        memory=traced.memory,
        devices=partitioned_devices(mesh_of(arguments) or jax.sharding.get_abstract_mesh()),
        loss=dataclasses.replace(traced, arrays=[]),
        arguments=arguments,
        varied=varied,
        has_aux=has_aux,
    )


def _trace_as_jit_would(
    fun: Callable[..., Any], args: tuple[Any, ...], memory: MemoryOptimizationConfig
) -> tuple[Trace, tuple[Any, ...], bool]:
    """Trace with Python numbers and bools as arrays, as under the user's `jit`, unless they have to
    stay static. Return the trace, its arguments, and whether any became arrays."""
    others = {type(leaf) for leaf in jax.tree.leaves(args) if not is_array(leaf)}
    if others <= {bool, int, float}:
        for kinds in filter(None, dict.fromkeys([frozenset(others), frozenset(others - {bool})])):
            # An error with any other cause is raised again by the last trace.
            with contextlib.suppress(Exception):
                arrays = _as_arrays(args, kinds)
                return trace(fun, arrays, {}, memory, "plan"), arrays, True
    return trace(fun, args, {}, memory, "plan"), args, False


def _as_arrays(tree: Any, kinds: Collection[type]) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if type(leaf) in kinds else leaf, tree)


def _with_numbers_as_arrays(plan: Plan) -> Plan:
    @functools.wraps(plan.fn)
    def fn(*args: Any, **kwargs: Any) -> Any:
        return plan.fn(*_as_arrays(args, (int, float)), **kwargs)

    def compare(planned: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
        return plan._compare(planned, _as_arrays(args, (int, float)), kwargs)

    is_rewritten = plan._outcome.choice.changes_loss
    return dataclasses.replace(plan, fn=fn if is_rewritten else plan.fn, _compare=compare)
