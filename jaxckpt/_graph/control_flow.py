"""One adapter for each primitive that holds programs which a plan may reach into.

An adapter says what the bodies are and how they run, and builds the operation again around other
bodies, through JAX's public functions. Other modules ask it, rather than test a primitive's name.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import jax
from jax.extend.core import JaxprEqn

from jaxckpt import _compat

Body = Callable[..., Sequence[Any]]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ControlFlow:
    """The base of all adapters, and itself the adapter of an operation that has no bodies."""

    params: Mapping[str, Any]
    own_operands: ClassVar[int] = 0  # How many of the first operands its bodies do not get.

    @property
    def jaxprs(self) -> Sequence[Any]:
        """The jaxprs of the bodies, or none if the operation cannot be built again."""
        return []

    @property
    def trips(self) -> int:
        """How often the operation runs a body."""
        return 1

    @property
    def carries(self) -> range:
        """The positions of the operands that each trip hands to the next, as its first results."""
        return range(0)

    def rebuild(self, bodies: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        """The results of this operation, with `bodies` in place of its own."""
        functions = [lambda *args, body=body: tuple(body(*args)) for body in bodies]
        return self._around(functions)(*operands)

    def _around(self, bodies: Sequence[Body]) -> Body:
        raise NotImplementedError


class Scan(ControlFlow):
    @property
    def jaxprs(self) -> Sequence[Any]:
        return [self.params["jaxpr"]]

    @property
    def trips(self) -> int:
        return self.params["length"]

    @property
    def carries(self) -> range:
        consts, carries = _compat.scan_arity(self.params)
        return range(consts, consts + carries)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Part a scan's `operands` into constants, initial carries and stacked inputs."""
        items, carries = list(operands), self.carries
        return items[: carries.start], items[carries.start : carries.stop], items[carries.stop :]

    def scan(
        self,
        trip: Callable[[list[Any], Any], Sequence[Any]],
        carry: list[Any],
        xs: Any,
        length: int,
    ) -> tuple[list[Any], list[Any]]:
        """Scan with this `reverse` and `unroll`. `trip(carry, x)` lists carries, then results."""

        def body(carry: list[Any], x: Any) -> tuple[list[Any], list[Any]]:
            results = list(trip(carry, x))
            return results[: len(carry)], results[len(carry) :]

        reverse, unroll = self.params["reverse"], self.params["unroll"] or True
        return jax.lax.scan(body, carry, xs, length, reverse, unroll)

    def rebuild(self, bodies: Sequence[Body], operands: Sequence[Any]) -> Sequence[Any]:
        (body,), (consts, carry, xs) = bodies, self.split(operands)
        carry, ys = self.scan(lambda carry, x: body(*consts, *carry, *x), carry, xs, self.trips)
        return [*carry, *ys]


class Cond(ControlFlow):
    own_operands = 1  # The index of the branch.

    @property
    def jaxprs(self) -> Sequence[Any]:
        by_platform = self.params.get("branches_platforms") is not None
        return [] if by_platform else self.params["branches"]

    def _around(self, bodies: Sequence[Body]) -> Body:
        return lambda index, *operands: jax.lax.switch(index, bodies, *operands)


class Checkpoint(ControlFlow):
    """A `jax.checkpoint` that was in the function when it was traced."""

    @property
    def jaxprs(self) -> Sequence[Any]:
        return [] if self.params["differentiated"] else [self.params["jaxpr"]]

    def _around(self, bodies: Sequence[Body]) -> Body:
        def run(*operands: Any) -> Sequence[Any]:
            policy, prevent_cse = self.params["policy"], self.params["prevent_cse"]
            if isinstance(prevent_cse, tuple):  # The body may have gained operands.
                prevent_cse += (True,) * (len(operands) - len(prevent_cse))
            return jax.checkpoint(bodies[0], policy=policy, prevent_cse=prevent_cse)(*operands)

        return run


class Jit(ControlFlow):
    @property
    def jaxprs(self) -> Sequence[Any]:
        layouts = (*self.params["in_layouts"], *self.params["out_layouts"])
        return [self.params["jaxpr"]] if all(layout is None for layout in layouts) else []

    @property
    def is_bare(self) -> bool:
        """Whether the call asks for no sharding and no layout, so that it can be inlined."""
        shardings = (*self._shardings("in_shardings"), *self._shardings("out_shardings"))
        return bool(self.jaxprs) and all(sharding is None for sharding in shardings)

    def _shardings(self, side: str) -> tuple[Any, ...]:
        """The shardings in the parameter `side`, with None where the user gave none."""
        return tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in self.params[side])

    def _around(self, bodies: Sequence[Body]) -> Body:
        ins, outs = self._shardings("in_shardings"), self._shardings("out_shardings")
        return jax.jit(bodies[0], in_shardings=ins, out_shardings=outs)


class ShardMap(ControlFlow):
    @property
    def jaxprs(self) -> Sequence[Any]:
        return [self.params["jaxpr"]]

    def _around(self, bodies: Sequence[Body]) -> Body:
        return jax.shard_map(
            bodies[0],
            mesh=self.params["mesh"],
            in_specs=tuple(self.params["in_specs"]),
            out_specs=tuple(self.params["out_specs"]),
            axis_names=self.params["newly_manual_axes"],
            check_vma=self.params["check_vma"],
        )


ADAPTERS: dict[str, type[ControlFlow]] = {
    "scan": Scan,
    "cond": Cond,
    "remat2": Checkpoint,
    "jit": Jit,
    "shard_map": ShardMap,
}


def control_flow(eqn: JaxprEqn) -> ControlFlow:
    return ADAPTERS.get(_compat.name_of(eqn), ControlFlow)(_compat.params_of(eqn))
