"""The program that `plan` fits to a budget: the value and gradient of one function."""

import dataclasses
from typing import Any, Self

import jax
from jax.experimental import checkify

from jaxckpt._common.shardings import device_bytes, shape_of
from jaxckpt._common.trees import split_arrays
from jaxckpt._ir.equations import makes_checks
from jaxckpt._ir.trace import Trace
from jaxckpt._model.costs import Profile
from jaxckpt._search.lever import Recipe
from jaxckpt._search.rewrite import run_traced
from jaxckpt._search.variant import Contents, Program


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GradientProgram(Program):
    loss: Trace
    arguments: list[Any]  # The arrays that it is called on, or their shapes.
    loss_profile: Profile
    varied: tuple[int, ...]  # The positions of the arrays that are differentiated.
    has_aux: bool

    returns_gradients = True

    @property
    def profile(self) -> Profile:
        return self.loss_profile

    @property
    def fixed_bytes(self) -> int:
        return device_bytes([self.arguments, [self.arguments[at] for at in self.varied]])

    @property
    def contents(self) -> Contents:
        weights = [shape_of(self.arguments[at]) for at in self.varied]
        return Contents({"weights": weights}, gradients=weights, leaves={})

    def trace(self, recipe: Recipe) -> jax.stages.Traced:
        traced, has_aux = self.loss, self.has_aux

        def loss(params: dict[int, Any], rest: dict[int, Any]) -> Any:
            arrays = [array for _, array in sorted((params | rest).items())]
            result = run_traced(traced, recipe, arrays)
            return (result[0], split_arrays(result[1])[0]) if has_aux else result

        rest = dict(enumerate(self.arguments))
        params = {at: rest.pop(at) for at in self.varied}
        gradient = jax.value_and_grad(loss, has_aux=has_aux)
        checked = checkify.checkify(gradient) if makes_checks(traced.jaxpr) else gradient
        return jax.jit(checked).trace(params, rest)

    def without_arrays(self) -> Self:
        return dataclasses.replace(self, arguments=list(map(shape_of, self.arguments)))
