"""The lever of checkpoints: a span whose backward pass makes its values again."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxckpt import _compat
from jaxckpt._axes.sliced_graph import SlicedGraph
from jaxckpt._common.dtypes import is_coarse
from jaxckpt._common.trees import replaced
from jaxckpt._graph.custom import KERNEL_RESULT, differentiable
from jaxckpt._graph.graph import Graph, Node
from jaxckpt._graph.interpreter import Values
from jaxckpt._graph.primitives import Trait
from jaxckpt._levers.ordering import gradients_together, unpacking_in_turn
from jaxckpt._search.chain import Chain, Moves, MoveTable
from jaxckpt._search.lever import Fate, InnerRecipe, Recipe, Remark, SpanLever, all_levers
from jaxckpt._search.model.costs import Profile
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.model.graph_model import RECOMPUTING, Enclosure, GraphModel
from jaxckpt._search.model.span_memory import SECONDS_PER_SEGMENT
from jaxckpt._search.run_recipe import run_span

SAVED = "jaxckpt.saved"
_SAVE_NAMED = jax.checkpoint_policies.save_only_these_names(SAVED)
_SAVE_KERNELS = jax.checkpoint_policies.save_only_these_names(KERNEL_RESULT)
_POINTS_WITHIN, _NESTS_PER_SPAN = 24, 6


@dataclasses.dataclass(frozen=True)
class Segment(SpanLever):
    """One `jax.checkpoint`. It keeps its inputs and `saved`, or else holds a recipe of its own."""

    saved: tuple[int, ...] = ()
    inner: Recipe = ()
    # Whether its backward pass, weights' gradients included, ends before the next segment's begins.
    ordered: bool = False
    # The kernels' results that are saved with their residuals, even around an `inner` recipe.
    kernels: tuple[int, ...] = ()

    activity = RECOMPUTING
    stored_as = "Segment"
    follows_thresholds = only_recomputes = True

    @classmethod
    def span_moves(cls, model: GraphModel, start: int) -> Iterable[Moves]:
        ends, save_sets, estimates = best_checkpoints(model, start)
        recipes = [
            functools.partial(_recipe, model, start, end, saved)
            for end, saved in zip(ends, save_sets, strict=True)
        ]
        return [Moves(start, ends, estimates, recipes)]

    @classmethod
    def enclosing_moves(
        cls, model: GraphModel, table: MoveTable, table_within: Callable[[Enclosure], MoveTable]
    ) -> Iterable[Moves]:
        """Yield checkpoints around chains of moves. One that ends early can be a move within one
        that ends later, so nests may have any depth."""
        for start, chain in chains_to_nest(model, table):
            yield from nests(model, chain, start)

    def run(self, graph: Graph, values: Values, needs_barrier: bool) -> None:
        nodes = graph.nodes[self.start : self.stop]
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
        constants = {value: values[value] for value in read if value in graph.constants}
        inputs = [value for value in read if value not in constants]
        outputs = [value for value in made if graph.is_read_after(value, self.span)]
        names = self.names()
        # A checkpoint keeps its inputs in any case, so they are named only to be kept elsewhere.
        input_names = {value: name for value, name in names.items() if value in inputs}

        def apply(at: int, operands: list[Any]) -> list[Any]:
            node = graph.nodes[at]
            if _names_results(node) and self.inner:
                return list(graph.apply(at, operands))
            is_kernel = node.name == "custom_vjp_call" and set(node.outputs) & set(self.kernels)
            if is_kernel and _compat.can_save_residuals() and not isinstance(graph, SlicedGraph):
                name = functools.partial(_named, name=names[node.outputs[0]])
                return [_with_named_residuals(node, operands, name)]
            return _with_names(node.outputs, graph.apply(at, operands), names)

        def recomputed(*args: Any) -> list[Any]:
            named = _with_names(inputs, args, input_names)
            local = constants | dict(zip(inputs, named, strict=True))
            if needs_barrier:
                local = unpacking_in_turn(graph, self.span, local)
            run_span(graph, self.span, self.inner, local, apply=apply)
            return [local[value] for value in outputs]

        checkpoint = jax.checkpoint(recomputed, policy=self.policy(), prevent_cse=needs_barrier)
        args = [values[value] for value in inputs]
        if self.ordered and needs_barrier:
            args = gradients_together(graph, inputs, args)
        values.update(zip(outputs, checkpoint(*args), strict=True))

    def names(self) -> dict[int, str]:
        """The values that `policy` keeps, each with the name that the policy knows it by."""
        kernel_name = KERNEL_RESULT if self.inner else SAVED
        return dict.fromkeys(self.saved, SAVED) | dict.fromkeys(self.kernels, kernel_name)

    def policy(self) -> Callable[..., Any] | None:
        if self.inner and self.kernels:
            return _SAVE_KERNELS
        return _SAVE_NAMED if self.saved else None

    def inner_recipes(self) -> list[InnerRecipe]:
        return [InnerRecipe(self.inner)]

    def with_inner_recipes(self, recipes: Sequence[Recipe]) -> Self:
        return dataclasses.replace(self, inner=recipes[0])

    @classmethod
    def summary(cls, recipe: Recipe) -> Iterator[Remark]:
        if count := sum(isinstance(lever, Segment) for lever in all_levers(recipe)):
            depth = _depth(recipe)
            yield "segments", str(count) + (f", up to {depth} levels deep" if depth > 1 else "")

    def fates(self, profile: Profile) -> Mapping[int, Fate]:
        return dict.fromkeys((*self.saved, *self.kernels), Fate.KEPT)


def best_checkpoints(
    model: GraphModel, start: int
) -> tuple[np.ndarray, list[frozenset[int]], Estimate]:
    """The end, the save set and the estimate of each checkpoint from `start` that is worth having:
    no other set for the same span is as good in every respect."""
    ends = model.ends_from(start)
    ends = ends[model.has_repeatable(start, ends) & model.may_checkpoint(start, ends)]
    estimates = model.spans.checkpointed.at(start, ends)
    fields = np.array(estimates)  # By field, span and set.
    # Indexed by span, and then by two sets: whether the first is as good as the second.
    as_good = (fields[..., :, None] <= fields[..., None, :]).all(0)
    is_earlier = np.triu(np.ones(as_good.shape[1:], bool), 1)  # Of equal sets, the first stays.
    is_beaten = (as_good & (~as_good.swapaxes(1, 2) | is_earlier)).any(1)
    spans, sets = np.nonzero(~is_beaten)
    return ends[spans], [model.save_sets[index] for index in sets], estimates.at(spans, sets)


def segment_for(model: GraphModel, start: int, end: int, save_set: frozenset[int]) -> Segment:
    span, graph = model.nodes(start, end), model.graph
    made = (value for at in span for value in graph.nodes[at].outputs)
    # What later nodes read is kept in any case, so this segment need not make it again.
    saved = (v for v in made if v in save_set or graph.last_use.get(v, -1) >= span.stop)
    kernels = (graph.nodes[at].outputs[0] for at in span if model.profile.costs[at].is_kernel)
    kept = tuple(value for value in kernels if value in save_set)
    return Segment(span.start, span.stop, tuple(saved), ordered=model.ordered, kernels=kept)


def _recipe(model: GraphModel, start: int, end: int, save_set: frozenset[int]) -> Recipe:
    return (segment_for(model, start, end, save_set),)


def chains_to_nest(
    model: GraphModel, table: MoveTable, offloaded: float = 0
) -> Iterator[tuple[int, Chain]]:
    """Yield each start of a checkpoint that may hold other moves, with the chain to its end. The
    chain leaves room on the host for the bytes that the checkpoint itself has `offloaded`."""
    most_host = max(model.limits.most_host / model.context.trips - offloaded, 0)
    for end in model.narrow_cuts[1:] if model.limits.thresholds is None else ():
        chain = Chain(
            table, end, most_points=_POINTS_WITHIN, most_flops=model.most_flops, most_host=most_host
        )
        starts = (x for x in model.narrow_cuts if x < end and model.may_checkpoint(x, end))
        yield from ((start, chain) for start in starts)


def nests(model: GraphModel, chain: Chain, start: int) -> Iterator[Moves]:
    """Yield checkpoints from `start` to the end of `chain`, each around one point of its frontier.
    If the span has kernels, a second set of checkpoints also saves their results."""
    end, within = chain.end, chain.estimates(start)
    points = frontier(within.peak, within.seconds, _NESTS_PER_SPAN)
    span, again = model.nodes(start, end), model.forward_pass(start, end)
    # A nest costs a little more than its parts, so that of equal recipes the flatter one wins.
    seconds = 1.001 * again.seconds + 2 * SECONDS_PER_SEGMENT
    estimates = within.at(points).plus(seconds=seconds, flops=again.flops)
    estimates = estimates._replace(kept=np.full(len(points), model.spans.crossing[start, end]))

    def moves(estimates: Estimate, kernels: tuple[int, ...]) -> Moves:
        def recipe(point: int) -> Recipe:
            inner = chain.recipe(start, point)
            saved = () if inner else kernels
            return (Segment(span.start, span.stop, saved, inner, model.ordered, kernels),)

        return Moves.between(start, end, estimates, [functools.partial(recipe, x) for x in points])

    yield moves(estimates, ())
    if nodes := [at for at in model.cached(kernels_of) if at in span]:
        costs = [model.profile.costs[at] for at in nodes]
        results = tuple(value for at in nodes for value in model.graph.nodes[at].outputs)
        spared = Estimate(
            kept=model.graph.total_size(results) + sum(cost.residual_bytes for cost in costs),
            seconds=-sum(cost.seconds for cost in costs),
            flops=-float(sum(cost.flops for cost in costs)),
        )
        yield moves(estimates.plus(**spared._asdict()), results)


def kernels_of(model: GraphModel) -> list[int]:
    """The nodes that run attention, or a kernel of the user's."""
    pairs = enumerate(zip(model.graph.nodes, model.profile.costs, strict=True))
    return [at for at, (node, cost) in pairs if cost.is_kernel or _names_results(node)]


def _names_results(node: Node) -> bool:
    return Trait.NAMES_RESULTS in node.primitive.traits


def _with_names(values: Sequence[int], arrays: Sequence[Any], names: dict[int, str]) -> list[Any]:
    pairs = zip(values, arrays, strict=True)
    return [_named(x, names[value]) if value in names else x for value, x in pairs]


def _named(x: Any, name: str) -> Any:
    """Name `x` for a checkpoint's policy to save. JAX applies `reduce_precision` to what it saves,
    which refuses a complex value and changes an 8-bit one. The latter is recomputed instead."""
    dtype = jax.typeof(x).dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(_named(jax.lax.real(x), name), _named(jax.lax.imag(x), name))
    return x if is_coarse(dtype) else checkpoint_name(x, name)


def _with_named_residuals(node: Node, operands: Sequence[Any], name: Callable[[Any], Any]) -> Any:
    """Run a `custom_vjp` node, and apply `name` to its one result and to its residuals. A policy
    saves values by name, and those that a rule keeps for its backward pass have none."""
    varied, _ = differentiable(node)

    def run(*args: Any) -> Any:
        return node.bind(args)[0]

    def forward(*args: Any) -> tuple[Any, Any]:
        some = [args[at] for at in varied]
        result, pull_back = jax.vjp(lambda *xs: run(*replaced(args, varied, xs)), *some)
        # The result is usually a residual too, and must be saved only once.
        made = {id(x): x for x in jax.tree.leaves((result, pull_back))}
        given = set(map(id, args))
        named = {key: x if key in given else name(x) for key, x in made.items()}
        return jax.tree.map(lambda x: named[id(x)], (result, pull_back))

    def backward(pull_back: Any, cotangent: Any) -> tuple[Any, ...]:
        return tuple(replaced([None] * len(operands), varied, pull_back(cotangent)))

    kernel = jax.custom_vjp(run)
    kernel.defvjp(forward, backward)
    return kernel(*operands)


def _depth(recipe: Recipe) -> int:
    """How many segments lie within each other, at most."""
    depths = [0]
    for lever in recipe:
        within = (_depth(inner.recipe) for inner in lever.inner_recipes())
        depths.append(isinstance(lever, Segment) + max(within, default=0))
    return max(depths)
