"""Operations whose programs no recipe reaches into, though an axis may go through them.

Unlike those of `control_flow.py`, their nodes have no `bodies`. Each kind gives its programs, and
is built again around other functions, one for each program, through JAX's public functions.
"""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxckpt._graph.control_flow import Body
from jaxckpt._graph.graph import Node
from jaxckpt._graph.vmapped import OneRow, one_row

T = TypeVar("T")


class Held:
    """The base of the adapters for operations that hold programs but have no `bodies`."""

    def __init__(self, node: Node) -> None:
        self.params = node.params

    @property
    def jaxprs(self) -> list[Any]:
        return []

    def operands(self, own: Sequence[T]) -> list[list[T]]:
        """Which of the operation's `own` operands each program gets."""
        raise NotImplementedError

    def rebuild(self, functions: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError


class While(Held):
    """A `while_loop`, whose programs are the condition and the body."""

    @property
    def jaxprs(self) -> list[Any]:
        return [self.params["cond_jaxpr"], self.params["body_jaxpr"]]

    @property
    def first_carry(self) -> int:
        return self.params["cond_nconsts"] + self.params["body_nconsts"]

    def operands(self, own: Sequence[T]) -> list[list[T]]:
        count = self.params["cond_nconsts"]
        return [[*own[:count], *own[self.first_carry :]], list(own[count:])]

    def rebuild(self, functions: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        """Rebuild the loop. After `vmap`, a row whose condition is false keeps its carry."""

        def run(program: int, carry: list[Any]) -> Sequence[Any]:
            own = [*operands[: self.first_carry], *carry]
            return functions[program](*self.operands(own)[program])

        def trip(carry: list[Any]) -> list[Any]:
            (goes_on,), made = run(0, carry), run(1, carry)
            if not jnp.ndim(goes_on):
                return list(made)
            masks = (jnp.expand_dims(goes_on, range(goes_on.ndim, x.ndim)) for x in carry)
            return list(map(jnp.where, masks, made, carry))

        first = list(operands[self.first_carry :])
        return jax.lax.while_loop(lambda carry: jnp.any(run(0, carry)[0]), trip, first)


class LinearSolve(Held):
    """A `custom_linear_solve`: the matrix product, the solver, and any solver of the transpose."""

    @property
    def jaxprs(self) -> list[Any]:
        product, _, *solvers = self.params["jaxprs"]
        return [product, *(each for each in solvers if each is not None)]

    @property
    def first_vector(self) -> int:
        return sum(self.params["const_lengths"])

    def operands(self, own: Sequence[T]) -> list[list[T]]:
        ends = itertools.pairwise([0, *itertools.accumulate(self.params["const_lengths"])])
        product, _, *solvers = ([*own[a:b], *own[self.first_vector :]] for a, b in ends)
        return [product, *solvers][: len(self.jaxprs)]

    def rebuild(self, functions: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        vector = list(operands[self.first_vector :])

        def run(program: int, x: list[Any]) -> list[Any]:
            own = [*operands[: self.first_vector], *x]
            return list(functions[program](*self.operands(own)[program]))

        def solver(program: int) -> Any:
            def solve(_: Any, x: list[Any]) -> tuple[list[Any], list[Any]]:
                made = run(program, x)
                return made[: len(vector)], made[len(vector) :]

            return solve if program < len(functions) else None

        solution, others = jax.lax.custom_linear_solve(
            lambda x: run(0, x), vector, solver(1), solver(2), has_aux=True
        )
        return [*solution, *others]


class ByPlatform(Held):
    """A `platform_dependent`: all its branches but the one for the inside of a Pallas kernel."""

    @property
    def _branches(self) -> dict[Any, Any]:
        pairs = zip(self.params["branches_platforms"], self.params["branches"], strict=True)
        return {names: branch for names, branch in pairs if names != ("mosaic",)}

    @property
    def jaxprs(self) -> list[Any]:
        return list(self._branches.values())

    def operands(self, own: Sequence[T]) -> list[list[T]]:
        return [list(own[1:]) for _ in self._branches]

    def rebuild(self, functions: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(self._branches, functions, strict=True)
        by_name = {name: function for names, function in pairs for name in names or ["default"]}
        if by_name.keys() == {"default"}:
            return by_name["default"](*operands[1:])
        return jax.lax.platform_dependent(*operands[1:], **by_name)


class Vmapped(Held):
    """A call that `vmapped.py` has noted. It has no programs to replace, since `vmap` runs its
    function on any number of rows."""

    def __init__(self, row: OneRow) -> None:
        self.row = row

    def rebuild(self, functions: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        return jax.vmap(self.row.function, self.row.inputs, list(self.row.outputs))(*operands)


HELD: dict[str, type[Held]] = {"while": While, "custom_linear_solve": LinearSolve}


def held_by(node: Node) -> Held | None:
    if node.name == "cond" and node.params.get("branches_platforms") is not None:
        return ByPlatform(node)
    if not node.bodies and (row := one_row(node.eqn)) is not None:
        return Vmapped(row)
    return HELD[node.name](node) if node.name in HELD else None
