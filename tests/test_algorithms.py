"""The minimum cut, the chain and the memory model, against brute force on small graphs."""

import dataclasses
import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.measure import work
from jaxckpt._levers.segment import segment_for
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.chain import Chain, Moves, MoveTable
from jaxckpt._search.model.costs import Profiler
from jaxckpt._search.model.estimate import Estimate, frontier
from jaxckpt._search.model.graph_model import Context, GraphModel, Limits
from jaxckpt._search.model.min_cut import SaveNetwork
from jaxckpt._search.run_recipe import run_traced
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.target import find_target
from tests import memory_oracle
from tests.models import EVERYTHING, deep_loss, normal, weights

OPERATIONS = [  # Each takes two arrays of one shape, and a square weight.
    lambda a, b, w: a @ w,
    lambda a, b, w: a @ w,
    lambda a, b, w: a * b,
    lambda a, b, w: a + b,
    lambda a, b, w: jax.lax.sin(a),
    lambda a, b, w: jax.lax.tanh(a),
    lambda a, b, w: jax.lax.sin(a.astype(jnp.bfloat16)).astype(a.dtype),
    lambda a, b, w: a * b.sum(),
    lambda a, b, w: (a.reshape(2, -1, len(w)) @ w).reshape(a.shape),
]


def random_profile(seed, size, hardware="cpu"):
    rng = random.Random(seed)
    steps = [(rng.choice(OPERATIONS), rng.randint(0, at)) for at in range(size)]

    def loss(w, x):
        values = [x @ w]
        for operation, other in steps:
            values.append(operation(values[-1], values[other], w))
        return values[-1].sum()

    width = rng.choice([4, 64, 512])
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(width, width), (64, width)]]
    return profile_of(trace(loss, shapes, {}, EVERYTHING, "test").graph, hardware)


def profile_of(graph, hardware="cpu"):
    target = dataclasses.replace(find_target(), hardware=HARDWARE[hardware])
    return Profiler(target).profile(graph, set(graph.inputs), set(graph.outputs))


def price_of_saving(profile, saved, seconds_per_byte, may_repeat):
    """What `saved` costs in all, found by making each value that the backward pass needs."""
    graph, costs = profile.graph, profile.costs
    # A node whose derivative reads its result runs again whatever is saved, so it is no cost here.
    free = {at for at, cost in enumerate(costs) if cost.reruns and may_repeat[at]}
    due = [
        v
        for n, c in zip(graph.nodes, costs, strict=True)
        for v in (n.inputs if c.reruns else c.reads)
    ]
    again = set()
    while due:
        value = due.pop()
        if value in graph.makers and value not in saved and graph.makers[value] not in again | free:
            again.add(graph.makers[value])
            due += graph.nodes[graph.makers[value]].inputs
    if not all(may_repeat[at] for at in again):
        return np.inf
    return seconds_per_byte * graph.total_size(saved) + sum(costs[at].seconds for at in again)


@pytest.mark.parametrize("seed", range(12))
def test_the_minimum_cut_is_the_cheapest_of_all_sets_of_saves(seed):
    profile, rng = random_profile(seed, size=4), random.Random(seed)
    values = list(profile.graph.makers)
    subsets = [set(s) for n in range(len(values) + 1) for s in itertools.combinations(values, n)]
    may_repeat = [seed % 2 == 0 or rng.random() < 0.7 for _ in profile.costs]
    network = SaveNetwork(profile, may_repeat)
    for passes in (0.1, 1, 4, 30, 1000):
        price = functools.partial(
            price_of_saving, profile, seconds_per_byte=passes / 1e10, may_repeat=may_repeat
        )
        cheapest = min(map(price, subsets))
        assert price(network.best_saves(passes / 1e10)) == pytest.approx(cheapest, rel=1e-5)


def every_way(moves, start, end):
    """The estimate and the recipe of each sequence of moves from `start` to `end`."""
    if start == end:
        yield Estimate(0, 0, 0, 0), ()
    for name, (first, last, estimate) in enumerate(moves):
        if first == start and last <= end:
            for (kept, peak, seconds, flops, host), rest in every_way(moves, last, end):
                peak = max(estimate.peak, estimate.kept + peak)
                sums = estimate.seconds + seconds, estimate.flops + flops, estimate.host + host
                yield Estimate(estimate.kept + kept, peak, *sums), (name, *rest)


def random_chain(seed, **options):
    rng, table, moves = random.Random(seed), MoveTable(6), []
    spans = [(start, start + 1) for start in range(6)] * 2
    spans += [tuple(sorted(rng.sample(range(7), 2))) for _ in range(8)]
    for name, (start, end) in enumerate(spans):
        kept, flops = rng.randint(0, 40), rng.randint(0, 9) * (name >= 6)
        estimate = Estimate(
            kept, kept + rng.randint(0, 60), rng.randint(0, 99), flops, host=flops % 4
        )
        table.add(Moves.between(start, end, estimate, [functools.partial(tuple, [name])]))
        moves.append((start, end, estimate))
    return Chain(table, 6, **options), moves


@pytest.mark.parametrize("seed", range(20))
def test_the_chain_finds_the_whole_frontier_from_every_cut(seed):
    chain, moves = random_chain(seed, most_points=200, most_flops=np.inf)
    for start in range(6):
        ways = {recipe: estimate for estimate, recipe in every_way(moves, start, 6)}
        points = {(each.peak, each.seconds) for each in ways.values()}
        unbeaten = [
            p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)
        ]
        found = chain.estimates(start).unstack()
        assert [(each.peak, each.seconds) for each in found] == sorted(unbeaten)
        assert [ways[chain.recipe(start, point)] for point in range(len(found))] == found


def test_a_chain_offloads_no_more_than_the_host_holds():
    def most_offloaded(**options):
        chains = (
            random_chain(seed, most_points=200, most_flops=np.inf, **options) for seed in range(10)
        )
        return max(chain.estimates(0).host.max() for chain, _ in chains)

    assert most_offloaded(most_host=2) == 2 < most_offloaded()


@pytest.mark.parametrize("seed", range(10))
def test_a_thinned_chain_keeps_both_ends_and_a_limited_one_keeps_to_its_flops(seed):
    chain, moves = random_chain(seed, most_points=3, most_flops=np.inf)
    ways = {recipe: estimate for estimate, recipe in every_way(moves, 0, 6)}
    found = chain.estimates(0)
    assert len(found.peak) <= 3
    assert found.peak[0] == min(each.peak for each in ways.values())
    assert found.seconds[-1] == min(each.seconds for each in ways.values())
    chain, _ = random_chain(seed, most_points=200, most_flops=12)
    recipes = [chain.recipe(0, point) for point in range(len(chain.estimates(0).peak))]
    assert recipes
    assert all(ways[recipe].flops <= 12 for recipe in recipes)


def test_of_points_with_one_size_the_frontier_takes_the_faster():
    assert frontier(np.array([5.0, 2, 2, 9]), np.array([3.0, 8, 6, 4]), 9).tolist() == [2, 0]


@pytest.mark.parametrize("hardware", ["cpu", "tpu-v5e", "gpu-h100"])
@pytest.mark.parametrize("seed", range(6))
def test_one_sweep_gives_what_each_span_gives_by_itself(seed, hardware):
    model = GraphModel(random_profile(seed, 8, hardware), Context(), Limits(HARDWARE[hardware]))
    assert model.last_cut > 4
    for start, end in itertools.combinations(range(model.last_cut + 1), 2):
        for index, saved in enumerate(model.save_sets):
            span, backward = model.nodes(start, end), model.backward_bytes
            expected = memory_oracle.checkpointed(
                model.profile, model.hardware, span, saved, backward, model.ordered
            )
            assert model.spans.checkpointed.at(start, end, index) == pytest.approx(expected)


def test_the_model_knows_what_jax_keeps_and_repeats_in_a_checkpoint():
    args = weights(3), normal(512, 32)
    traced = trace(deep_loss, args, {}, EVERYTHING, "test")
    model = GraphModel(profile_of(traced.graph), Context(), Limits(HARDWARE["cpu"]))
    assert len(model.save_sets) > 1
    for index, saved in enumerate(model.save_sets):
        recipe = (segment_for(model, 0, model.last_cut, saved),)

        def rewritten(*args, recipe=recipe):
            return run_traced(traced, recipe, jax.tree.leaves(args))

        residuals = jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(rewritten, *xs)[1], *args))
        given = sum(leaf.nbytes for leaf in jax.tree.leaves(args))
        estimate = model.spans.checkpointed.at(0, model.last_cut, index)
        kept = sum(x.size * x.dtype.itemsize for x in residuals) - given
        assert estimate.kept == pytest.approx(kept, abs=4)  # It may count one scalar more.
        assert estimate.flops == work(rewritten, *args) - work(deep_loss, *args)
