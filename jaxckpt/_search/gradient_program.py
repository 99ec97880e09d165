"""The program that `plan` fits to a budget: the value and gradient of one function, or with
nothing to differentiate, the function itself."""

import dataclasses
import functools
from typing import Any, Self

import jax
from jax.experimental import checkify

from jaxckpt._common.shardings import device_bytes, shape_of
from jaxckpt._common.trees import split_arrays
from jaxckpt._graph.equations import makes_checks
from jaxckpt._rewrites.trace import LossRewrite, Trace
from jaxckpt._search.lever import Recipe
from jaxckpt._search.model.costs import Profile, Profiler
from jaxckpt._search.run_recipe import run_traced
from jaxckpt._search.variant import Contents, Program


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GradientProgram(Program):
    loss: Trace
    arguments: list[Any]  # The arrays that the loss is called on, or their shapes.
    varied: tuple[int, ...]  # The positions of the arrays that are differentiated.
    has_aux: bool

    returns_gradients = True

    @functools.cached_property
    def profile(self) -> Profile:
        graph = self.loss.graph
        varied = {graph.inputs[at] for at in self.varied}
        return Profiler(self.target).profile(graph, varied, set(graph.outputs[:1]))

    @property
    def traced_loss(self) -> Trace:
        return self.loss

    def with_loss(self, rewrite: LossRewrite) -> Self:
        return dataclasses.replace(self, loss=rewrite(self.loss))

    @property
    def fixed_bytes(self) -> int:
        return device_bytes([self.arguments, [self.arguments[at] for at in self.varied]])

    @property
    def rows(self) -> int:
        """The least first dimension of the undifferentiated arguments, or else of all of them."""
        others = [x for at, x in enumerate(self.arguments) if at not in self.varied and x.shape]
        return min((x.shape[0] for x in others or self.arguments if x.shape), default=1)

    @property
    def contents(self) -> Contents:
        weights = [shape_of(self.arguments[at]) for at in self.varied]
        return Contents({"weights": weights}, gradients=weights, leaves={})

    def trace(self, recipe: Recipe) -> jax.stages.Traced:
        traced, has_aux = self.loss, self.has_aux
        if self.profile.closure is not None:
            traced = dataclasses.replace(traced, replays=False)

        def loss(params: dict[int, Any], rest: dict[int, Any]) -> Any:
            arrays = [array for _, array in sorted((params | rest).items())]
            result = run_traced(traced, recipe, arrays)
            if not self.varied:
                return split_arrays(result)[0]
            return (result[0], split_arrays(result[1])[0]) if has_aux else result

        gradient = jax.value_and_grad(loss, has_aux=has_aux) if self.varied else loss
        checked = checkify.checkify(gradient) if makes_checks(traced.jaxpr) else gradient
        return jax.jit(checked).trace(*self.split_arguments())

    def split_arguments(self) -> tuple[dict[int, Any], dict[int, Any]]:
        """The differentiated arguments and the others, by position, as the program takes them."""
        rest = dict(enumerate(self.arguments))
        return {at: rest.pop(at) for at in self.varied}, rest

    def without_arrays(self) -> Self:
        program = dataclasses.replace(self, arguments=list(map(shape_of, self.arguments)))
        vars(program)["profile"] = self.profile
        return program
