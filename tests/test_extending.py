"""Levers and variants from outside the package are searched, run, reported and stored."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from benchmarks.measure import compile_gradient, error, peak
from jaxckpt import _levers, _plan
from jaxckpt._graph.faults import PlannerWarning
from jaxckpt._graph.interpreter import run_graph, run_nodes
from jaxckpt._graph.rewrite import Rewrite
from jaxckpt._plan import outcome_of
from jaxckpt._search.chain import Moves
from jaxckpt._search.lever import SpanLever, uses
from jaxckpt._search.model.estimate import Estimate
from jaxckpt._search.variant import Variant
from jaxckpt._step.driver import planning
from jaxckpt._step.program.step_program import StepRewrite
from tests.models import normal, tied_loss, weights


@dataclasses.dataclass(frozen=True)
class Forget(SpanLever):
    """A checkpoint that keeps nothing. It claims to be quick, so that the search prefers it."""

    cuts: int

    activity = "forgetting"
    stored_as = "Forget"

    @classmethod
    def span_moves(cls, model, start):
        ends = model.ends_from(start)
        ends = ends[model.may_checkpoint(start, ends)]
        estimates = model.spans.checkpointed.at(start, ends, -1)

        def recipe(end):
            span = model.nodes(start, end)
            return (cls(span.start, span.stop, cuts=end - start),)

        recipes = [functools.partial(recipe, end) for end in ends.tolist()]
        yield Moves(start, ends, estimates._replace(seconds=estimates.seconds / 2), recipes)

    def run(self, graph, values, needs_barrier):
        made = [value for at in self.span for value in graph.nodes[at].outputs]
        read = {value for at in self.span for value in graph.nodes[at].inputs}

        @functools.partial(jax.checkpoint, prevent_cse=needs_barrier)
        def forgetting(given):
            local = values | given
            run_nodes(graph, self.span, local)
            return {value: local[value] for value in made if graph.is_read_after(value, self.span)}

        values.update(forgetting({v: values[v] for v in read.difference(made, graph.constants)}))

    def remarks(self, profile, place):
        yield "forgets", f"{self.cuts} cuts from {place(profile.graph.nodes[self.start])}"


@dataclasses.dataclass(frozen=True)
class InGroups(Variant):
    """The loss as a mean over groups of rows. That is another graph, with a scan in it."""

    groups: int

    activity = "grouping"
    stored_as = "in_groups"

    @classmethod
    def alternatives(cls, program):
        return [cls(2), cls(16)]

    def build(self, program):
        def grouped(params, x):
            one = functools.partial(program.job.function, params)
            return jax.lax.map(one, x.reshape(self.groups, -1, x.shape[-1])).mean()

        return dataclasses.replace(program, job=dataclasses.replace(program.job, function=grouped))

    def remarks(self):
        yield "groups", str(self.groups)


class WithoutTanh(Rewrite):
    def run(self, graph, args):
        def apply(at, operands):
            node = graph.nodes[at]
            if node.name == "tanh":
                return [2 * jax.lax.logistic(2 * operands[0]) - 1]
            bodies = [lambda *args, body=body: self.run(body, args) for body in node.bodies]
            return node.flow.rebuild(bodies, operands) if bodies else node.bind(operands)

        return run_graph(graph, args, apply)


@dataclasses.dataclass(frozen=True)
class Logistic(Variant):
    """For a device whose `tanh` is slow. It rewrites the differentiated step, optimizer and all."""

    activity = "replacing tanh"
    stored_as = "logistic"
    is_for_speed = True

    @classmethod
    def alternatives(cls, program):
        return [cls()]

    def estimate(self, program):
        return Estimate(seconds=-program.profile.gradient_seconds / 10)

    def build(self, program):
        return program.with_step(StepRewrite(lambda _: WithoutTanh()))

    def remarks(self):
        yield "tanh", "as a logistic function"


@jax.custom_jvp
def unsliceable(x):
    return jnp.sin(x)


unsliceable.defjvp(lambda xs, ts: (jnp.sin(*xs), jnp.cos(*xs) * ts[0]), symbolic_zeros=True)


def loss_by_rows(params, x):
    """Its rows are independent, but the planner's own slices cannot tell."""
    for w in params:
        x = unsliceable(x @ w)
    return (x**2).mean()


ARGS = weights(6), normal(1024, 32)


@pytest.fixture
def extended():
    _levers.LEVERS.append(Forget)
    planning.VARIANTS.append(InGroups)
    yield
    _levers.LEVERS.remove(Forget)
    planning.VARIANTS.remove(InGroups)


@pytest.mark.usefixtures("extended")
def test_a_plan_uses_reports_saves_and_reloads_a_new_lever(tmp_path):
    made = jaxckpt.plan(tied_loss, *ARGS, budget="min")
    made.save(tmp_path / "plan.json")
    loaded = jaxckpt.plan(tied_loss, *ARGS, saved=tmp_path / "plan.json")
    assert uses(outcome_of(made).choice.recipe, Forget)
    assert outcome_of(loaded).choice == outcome_of(made).choice
    assert "forgets" in str(made)
    assert "cuts from models.py:" in made._repr_html_()
    assert str(loaded) == str(made)
    ours = compile_gradient(loaded.fn, *ARGS, options=loaded.compiler_options)
    assert peak(ours) == loaded.peak_bytes < loaded.baseline_bytes
    assert error(ours(*ARGS), jax.value_and_grad(tied_loss)(*ARGS)) < 1e-4


@pytest.mark.usefixtures("extended")
def test_a_step_uses_reports_saves_and_reloads_a_new_variant_together_with_levers(tmp_path):
    params, x = ARGS
    first = jaxckpt.train_step(loss_by_rows, optax.sgd(1.0), budget="min")
    made = first.plan(first.init(params), x)
    made.save(tmp_path / "plan.json")
    step = jaxckpt.train_step(loss_by_rows, optax.sgd(1.0), saved=tmp_path / "plan.json")
    loaded = step.plan(state := step.init(params), x)
    recipe, variants = outcome_of(made).choice
    assert InGroups(16) in variants
    assert uses(recipe, Forget)
    assert outcome_of(loaded).choice == (recipe, variants)
    assert "groups    16" in str(made)
    assert str(loaded) == str(made)
    assert peak(step.compile(state, x)) == loaded.peak_bytes < loaded.baseline_bytes / 3
    state, _ = step(state, x)
    assert (
        error(jax.tree.map(jnp.subtract, params, state.params), jax.grad(loss_by_rows)(*ARGS))
        < 1e-4
    )


@pytest.mark.parametrize(("devices", "microbatches"), [(1, 1), (2, 2)])
def test_a_new_variant_rewrites_the_whole_step(devices, microbatches, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "VARIANTS", [*planning.VARIANTS, Logistic])
    params, x = weights(2), normal(8, 32)

    def loss(params, x):
        return (jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) ** 2).mean()

    optimizer = optax.stateless_with_tree_map(lambda grad, _: -jnp.tanh(grad))
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "data") if devices > 1 else None
    make = functools.partial(
        jaxckpt.train_step, loss, optimizer, mesh=mesh, microbatches=microbatches
    )
    first = make(budget="1GiB")
    first.plan(state := first.init(params), x).save(tmp_path / "plan.json")
    step = make(saved=tmp_path / "plan.json")
    assert "as a logistic function" in str(step.plan(state, x))
    assert " tanh(" not in step.compile(state, x).as_text()
    assert " tanh(" in jax.jit(loss).lower(params, x).compile().as_text()
    expected = jax.jit(lambda: jax.tree.map(jnp.tanh, jax.grad(loss)(params, x)))()
    assert error(jax.tree.map(jnp.subtract, params, step(state, x)[0].params), expected) < 1e-3


@pytest.mark.parametrize("missing", [Forget, InGroups])
def test_a_plan_file_that_needs_what_is_missing_names_it(missing, extended, tmp_path, monkeypatch):
    params, x = ARGS
    step = jaxckpt.train_step(loss_by_rows, optax.sgd(1.0), budget="min")
    step.plan(state := step.init(params), x).save(tmp_path / "plan.json")
    with monkeypatch.context() as patch:
        for name in ("LEVERS", "VARIANTS"):
            patch.setattr(planning, name, [x for x in getattr(planning, name) if x is not missing])
        step = jaxckpt.train_step(loss_by_rows, optax.sgd(1.0), saved=tmp_path / "plan.json")
        with pytest.raises(jaxckpt.ConfigError, match=f"uses '{missing.stored_as}'.*Upgrade"):
            step.plan(state, x)


@pytest.mark.usefixtures("extended")
def test_a_new_lever_that_fails_is_done_without(monkeypatch):
    monkeypatch.setattr(Forget, "run", lambda *_: 1 / 0)
    with pytest.warns(PlannerWarning, match="while forgetting at models.py"):
        plan = jaxckpt.plan(tied_loss, *ARGS, budget="min")
    assert not uses(outcome_of(plan).choice.recipe, Forget)
    assert plan.peak_bytes < plan.baseline_bytes


@pytest.mark.usefixtures("extended")
def test_a_fault_that_no_ban_can_avoid_costs_every_lever_but_not_the_run(monkeypatch):
    class Disguised(Forget):
        activity = "what the search never asks about"

        def run(self, *_):
            raise KeyError("a bug")

    monkeypatch.setattr(Forget, "span_moves", Disguised.span_moves)
    with pytest.warns(PlannerWarning, match="a bug"):
        plan = jaxckpt.plan(tied_loss, ARGS[0][:3], ARGS[1], budget="min")
    assert plan.peak_bytes == plan.baseline_bytes


def test_a_variant_cannot_change_a_program_that_the_user_builds(monkeypatch):
    monkeypatch.setattr(_plan, "VARIANTS", [InGroups])
    monkeypatch.setattr(InGroups, "build", lambda _, program: dataclasses.replace(program))
    with pytest.warns(PlannerWarning, match="only compiler options"):
        plan = jaxckpt.plan(loss_by_rows, ARGS[0][:2], ARGS[1], budget="min")
    assert outcome_of(plan).choice.variants == ()


def test_a_variants_tuples_come_back_as_tuples():
    variant = InGroups((1, (2, "data")))
    assert InGroups.from_stored(json.loads(json.dumps(variant.to_stored()))) == variant
