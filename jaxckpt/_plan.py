"""`plan`: the fastest gradient that fits a budget."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxckpt import _compat
from jaxckpt._config import MemoryOptimizationConfig, memory_settings
from jaxckpt._errors import BudgetError, ConfigError, FunctionError
from jaxckpt._files import to_destination, write_text
from jaxckpt._graph.costs import Profile, Profiler
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.heads import HeadMoves
from jaxckpt._graph.primitives import makes_checks
from jaxckpt._graph.trace import Trace, trace
from jaxckpt._loss import USE_HAS_AUX, check_pair, check_scalar
from jaxckpt._planner import estimate, rewrite
from jaxckpt._planner import saved as _saved
from jaxckpt._planner.check import Subject
from jaxckpt._planner.figures import Figures
from jaxckpt._planner.fit import Fit, Problem, fit
from jaxckpt._planner.recipe import Choice, Recipe
from jaxckpt._remat import rewritten
from jaxckpt._shardings import (
    device_bytes,
    mesh_of,
    partitioned_devices,
    shape_of,
    spans_processes,
    spec_of,
)
from jaxckpt._sizes import to_budget
from jaxckpt._targets.target import Target, find_target
from jaxckpt._trees import is_array, split_arrays, types_by_path
from jaxckpt._verify.comparison import Comparison, comparison_of
from jaxckpt._verify.verifier import Verification, verify

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A way to compute a gradient, with its memory as the compiler reports it. Print it to see
    what is kept and what is recomputed. In a notebook it shows itself, with a picture.

    Attributes:
        fn: The function, rewritten. Under other shapes it stays correct, but may not fit.
        compiler_options: What the outermost `jax.jit` must be given.
        peak_bytes: Arguments, results and temporaries on each device.
        baseline_bytes: The same for the plain program.
        overhead: The estimated extra time, as a fraction of the plain gradient's.
        host_bytes: What is offloaded to host memory.
    """

    fn: Callable[..., Any] = dataclasses.field(repr=False)
    compiler_options: dict[str, Any]
    peak_bytes: int
    baseline_bytes: int
    overhead: float
    host_bytes: int
    _figures: Figures = dataclasses.field(repr=False)
    _profile: Profile = dataclasses.field(repr=False)
    _choice: Choice = dataclasses.field(repr=False)
    _document: dict[str, Any] = dataclasses.field(repr=False)
    _found: Fit = dataclasses.field(repr=False)
    # What `verify` compares, given `fn` and its arguments and keywords.
    _compare: Callable[[Callable[..., Any], Any, Any], Comparison] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        from jaxckpt._report.table import plan_table

        return plan_table(self._profile, self._choice, self._figures)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as a file. `plan` and `train_step` take it as `saved=`, on any machine."""
        _saved.write(path, self._document)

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

        Example:
            >>> def loss(w, x):
            ...     return jnp.tanh(x @ w).mean()
            >>> w, x = jnp.ones((8, 256)) / 8, jnp.ones((1024, 8))
            >>> report = plan(loss, w, x, budget="min").verify(w, x)
            >>> report.gradient_error < 1e-3, report.unchecked
            (True, ())
        """
        if not args:
            raise ConfigError("plan.verify: give the arguments, as in plan.verify(params, batch).")
        comparison, here = self._compare(self.fn, args, kwargs), find_target(mesh=mesh_of(args))
        options, unchecked = self.compiler_options, []
        if not self._found.problem.subject.target.present:
            options = here.compiler_options
            unchecked.append(f"The compiler for {self._figures.target}: it ran on {here.name}.")
        made_for = self._document["made_for"]
        if any(made_for.get(path, given) != given for path, given in comparison.types.items()):
            unchecked.append("The planned shapes: for these arguments, it chose another recipe.")
        room = here.memory_limit() if here.hardware.platform == "cpu" else here.room
        found = verify(comparison, options, room)
        return dataclasses.replace(found, unchecked=(*found.unchecked, *unchecked))

    def plot(self) -> "Figure":
        """A matplotlib figure of memory over the step, plain beside planned, by source line.

        It is read from the two compiled programs. Those that planning did not compile, because
        the plan was cached or saved, are compiled now.
        """
        from jaxckpt._report.memory import MemoryPicture

        return MemoryPicture(self._found, self._profile).figure()

    def plot_frontier(self) -> "Figure":
        """A matplotlib figure of what other budgets would cost: memory against extra time.

        It repeats the search, and compiles nothing.
        """
        from jaxckpt._report.frontier import frontier_figure

        return frontier_figure(self._found)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the figures, both pictures and the table as one page that needs no other file."""
        from jaxckpt._report.page import page

        file = to_destination(path, "save_html")  # Before drawing, which may compile.
        write_text(file, page(self._found, self._profile, self._figures), "save_html")

    def _repr_html_(self) -> str:
        from jaxckpt._report.page import notebook_view

        return notebook_view(self._found, self._profile, self._figures)


def fit_or_refuse(problem: Problem, memory: MemoryOptimizationConfig) -> Fit:
    found = fit(problem, to_budget(memory.max_memory_usage or "device", "budget"))
    budget, needed = found.budget_bytes, found.checker.measure(found.candidate.choice)
    if needed.fits(needed.peak if budget is None else budget):
        return found
    from jaxckpt._report.refusal import refusal

    raise BudgetError(refusal(budget, needed, problem, found.checker), needed.peak)


def make_plan(
    fun: Callable[..., Any],
    profile: Profile,
    found: Fit,
    memory: MemoryOptimizationConfig,
    identity: _saved.Identity,
    heads: HeadMoves,
) -> Plan:
    figures, choice = Figures.of(found, profile), found.candidate.choice

    def trace_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
        traced = trace(fun, args, kwargs, memory, "plan")
        return dataclasses.replace(traced, faults=profile.graph.faults, heads=heads)

    def for_other_shapes(profile: Profile, target: Target) -> Recipe:
        return estimate.by_overhead(profile, target, figures.overhead).recipe

    known: dict[str, Recipe | None] = {profile.graph.fingerprint: choice.recipe}
    return Plan(
        fn=rewritten(fun, trace_call, for_other_shapes, known) if choice.recipe else fun,
        compiler_options=found.checker.target(choice).compiler_options,
        peak_bytes=figures.memory.peak,
        baseline_bytes=figures.plain.peak,
        overhead=figures.overhead,
        host_bytes=figures.memory.host,
        _figures=figures,
        _profile=profile,
        _choice=choice,
        _document=_saved.to_document(found, identity),
        _found=_for_pictures(found),
        _compare=lambda planned, args, kwargs: comparison_of(planned, fun, args, kwargs),
    )


def _for_pictures(found: Fit) -> Fit:
    """`found`, without the caller's arrays, which a plan must not keep alive."""
    checker = found.checker.keep_only(found.candidate.choice)
    problem = dataclasses.replace(found.problem, subject=checker.subject)
    return found._replace(checker=checker, problem=problem)


def plan(
    fun: Callable[..., Any],
    *args: Any,
    budget: int | float | str | None = None,
    target: str | None = None,
    has_aux: bool = False,
    memory: MemoryOptimizationConfig | None = None,
    saved: str | os.PathLike[str] | None = None,
) -> Plan:
    """The fastest plan found for which `jax.jit(jax.value_and_grad(plan.fn))` fits `budget`.

    Args:
        fun: A loss function, to be differentiated in its first argument.
        *args: Its arguments, or `jax.ShapeDtypeStruct`s for them. They are never computed with.
        budget: Bytes per device: a number, text such as `"8GiB"`, `"min"` or `"device"`. The
            default is `memory.max_memory_usage`, or else `"device"`.
        target: Hardware to plan for, present or not, such as `"tpu-v5e"`, `"tpu-v5e:2x4"` or
            `"gpu-h100"`. The default is where the arguments are.
        has_aux: Whether `fun` returns a pair of the loss and something else.
        memory: What may be done to save memory.
        saved: A file from `Plan.save`, to use in place of a search.

    Raises:
        BudgetError: No plan fits. Its `smallest_bytes` is what the leanest one needs.
    """
    settings, hardware = memory_settings(memory, budget), find_target(target, mesh=mesh_of(args))
    if not callable(fun) or not args:
        raise ConfigError(
            "plan: give a function and its arguments, as in plan(loss_fn, params, batch)."
        )
    traced, args, numbers_vary = _trace_as_jit_would(fun, args, settings)
    _check_result(traced.result_shapes, has_aux)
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
    document = None if saved is None else _saved.read(saved)
    if document is not None:
        traced, document = _as_saved_for(traced, document)
    graph = traced.graph
    first = graph.inputs[: len(split_arrays(args[0])[0])]
    varied = [at for at, value in enumerate(first) if is_inexact(graph.avals[value])]
    if not varied:
        raise FunctionError(
            "plan: the first argument holds no floating-point array, so there is no gradient to "
            "plan. Put the parameters first."
        )

    shapes, mesh = traced.arrays, None
    if not hardware.is_default:
        mesh = hardware.mesh_like(mesh_of(shapes))
    if mesh is not None:
        shapes = [shape_of(x).update(sharding=jax.NamedSharding(mesh, spec_of(x))) for x in shapes]

    has_checks = makes_checks(traced.jaxpr)

    def program(choice: Choice) -> jax.stages.Traced:
        def loss(params: dict[int, Any], rest: dict[int, Any]) -> Any:
            arrays = [array for _, array in sorted((params | rest).items())]
            result = rewrite.run(traced, choice.recipe, arrays)
            return (result[0], split_arrays(result[1])[0]) if has_aux else result

        rest = dict(enumerate(shapes))
        params = {at: rest.pop(at) for at in varied}
        gradient = jax.value_and_grad(loss, has_aux=has_aux)
        return jax.jit(checkify.checkify(gradient) if has_checks else gradient).trace(params, rest)

    profile = Profiler(hardware).profile(graph, set(first), set(graph.outputs[:1]))
    traced = dataclasses.replace(traced, replays=profile.closure is None)
    fixed = device_bytes([shapes, [shapes[at] for at in varied]])
    problem = Problem(
        caller="plan",
        profile=profile,
        subject=Subject(program, hardware, graph.fingerprint, fixed),
        may_recompute=settings.enable_gradient_checkpointing,
        may_reschedule=settings.enable_lifetime_optimization,
        spans_processes=spans_processes(traced.arrays),
        devices=partitioned_devices(mesh_of(shapes) or jax.sharding.get_abstract_mesh()),
        resident=device_bytes([x for x in traced.arrays if isinstance(x, jax.Array)]),
    )
    identity = types_by_path(args, "args") | {
        "the hardware": hardware.kind,
        "program": graph.fingerprint,
    }
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        if document is None:
            found = fit_or_refuse(problem, settings)
        else:
            _saved.check_identity(document, identity, "plan")
            found = _saved.confirm(document, problem, settings.max_memory_usage)
        made = make_plan(fun, profile, found, settings, identity, traced.heads)
    if numbers_vary and found.candidate.choice.recipe:
        return dataclasses.replace(made, fn=_with_numbers_as_arrays(made.fn))
    return made


def _as_saved_for(traced: Trace, document: dict[str, Any]) -> tuple[Trace, dict[str, Any]]:
    """The trace whose graph a saved plan indexes, and the plan, migrated to it."""
    with_heads = functools.cache(lambda heads: dataclasses.replace(traced, heads=heads))
    document, heads = _saved.migrated(document, lambda heads: with_heads(heads).graph.fingerprint)
    return with_heads(heads), document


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
    check_scalar(check_pair(result, "plan")[0] if has_aux else result, "plan", USE_HAS_AUX)
