"""The interface of a fused kernel for attention, and what a kernel is told of its task."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax

from jaxckpt._common.trees import flatten, replaced
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.interpreter import first_values, run_nodes
from jaxckpt._graph.opened import opened_graph


class Form(NamedTuple):
    """What is known of an attention before it runs. Query `i` may see key `j` only within the
    band `-ahead <= i - j <= behind`."""

    scale: float = 1
    cap: float | None = None  # Scaled scores `x` become `cap * tanh(x / cap)`.
    behind: float = math.inf
    ahead: float = math.inf
    has_same_ids: bool = False  # Each query's segment id is that of the key at its position.
    has_sorted_ids: bool = False  # The keys' ids never fall along a row.
    # The result of a query that sees no key, over the mean of the values: 1, 0 or NaN. It is None
    # where that result depends on the hidden scores.
    empty_factor: float | None = 1
    # With an additive mask, `empty_factor` holds only for scores below this, which are rounded away
    # when the mask's fill value is added.
    swallowed: float | None = None
    outweighed: float = math.inf  # A mild fill, such as -1e4, hides only scores below this.
    is_block: bool = False  # The keys are one block of a ring. The totals are over all blocks.

    def leaves_no_row_out(self, queries: int, keys: int, has_ids: bool = False) -> bool:
        """Whether every query's band is sure to hold a key, of its own segment if there are any."""
        if has_ids:
            return self.has_same_ids and min(self.behind, self.ahead) >= 0
        return self.ahead >= 0 and self.behind >= max(queries - keys, -self.ahead)

    def keys_per_query(self, queries: int, keys: int) -> float:
        """How many keys a query sees on average, by the band alone."""

        def beyond(reach: float, rows: int, columns: int) -> float:
            """The area of a rectangle that lies more than `reach` above its diagonal."""
            side = max(columns - reach, 0)
            return (side**2 - max(side - rows, 0) ** 2) / 2

        hidden = beyond(self.ahead, queries, keys) + beyond(self.behind, keys, queries)
        return max(keys - hidden / queries, 1)


class Heads(NamedTuple):
    """The arrays of an attention. Consecutive heads of queries share a head of keys. A mask that
    is None hides nothing."""

    query: Any  # [rows, queries, heads, depth]
    key: Any  # [rows, keys, key heads, depth]
    value: Any
    query_ids: Any = None  # [rows, queries]. A query sees only keys that have its id.
    key_ids: Any = None  # [rows, keys]
    valid_queries: Any = None  # [rows, queries], of booleans.
    valid_keys: Any = None  # [rows, keys]
    positions: Any = None  # [1, queries], if these are only some of a row's queries.

    @property
    def lengths(self) -> tuple[int, int]:
        return self.query.shape[1], self.key.shape[1]

    def with_arrays(self, query: Any, key: Any, value: Any) -> "Heads":
        return self._replace(query=query, key=key, value=value)


class Made(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    result: Any  # [rows, queries, heads, depth]
    log_totals: Any  # [rows, heads, queries]: the log-sum-exp of each query's scores, in float32.


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """A fused kernel. It may give any result for a query that sees no key, and need not read
    `valid_queries`. `empty_rows.py` mends those rows, and gives them no cotangent."""

    title: ClassVar[str]
    platform: ClassVar[str]  # As JAX's lowering rules name it.
    takes_positions: ClassVar[bool] = False  # Whether it reads `Heads.positions`.
    backward_slowdown: ClassVar[float] = 1  # Relative to the fastest kernel of its platform.

    @classmethod
    @abc.abstractmethod
    def fitted(cls, device: Any, is_present: bool, form: Form, types: Heads) -> Self | None:
        """The kernel with its block sizes for this attention, or None if it cannot run it."""

    @abc.abstractmethod
    def forward(self, form: Form, heads: Heads) -> Made: ...

    @abc.abstractmethod
    def backward(self, form: Form, heads: Heads, made: Made, cotangent: Any) -> tuple[Any, ...]:
        """The cotangents of the queries, keys and values."""

    def slots(self, is_packed: bool) -> int:
        """For how many copies of each row's gradients the backward pass needs a workspace."""
        return 0

    def runs_on(self, device: Any) -> bool:
        """Whether the kernel was fitted for such a device, given that the platform is its own."""
        return True

    def flaw_when_absent(self) -> str:
        """Why this process cannot compile the kernel for an absent device, or "" if it can."""
        return ""

    def lowering(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the kernel must be traced and lowered."""
        return contextlib.nullcontext()

    def takes_batch(self, heads: Heads) -> jax.Array | None:
        """Whether the kernel can run this batch's masks, or None if it can run any batch's."""
        return None


Run = Callable[[Any, Any, Any], jax.Array]  # From queries, keys and values to the result.


def forward_of(run: Run, *arrays: Any) -> tuple[Any, Any]:
    """The result of a `custom_vjp`, and the log-sum-exp that it keeps among its residuals."""
    result, pull_back = jax.vjp(run, *arrays)
    return result, jax.tree.leaves(pull_back)[_own_residuals(run, arrays)[1]]


def backward_of(run: Run, arrays: Any, made: tuple[Any, Any], cotangent: Any) -> tuple[Any, ...]:
    """The cotangents of `arrays` by the VJP of `run`, with `made` in place of a second run."""

    def backward() -> tuple[Any, ...]:
        leaves, tree = flatten(jax.vjp(run, *arrays)[1])
        return tree.unflatten(replaced(leaves, _own_residuals(run, arrays), made))(cotangent)

    graph = build_graph(jax.make_jaxpr(backward)())
    values = first_values(graph, ())
    run_nodes(graph, graph.nodes_for(graph.outputs, values), values)  # Without the second run.
    return tuple(graph.results(values))


def _own_residuals(run: Run, arrays: Any) -> tuple[int, int]:
    """The positions of the result and of the log-sum-exp among the residuals of `run`."""
    traced = jax.make_jaxpr(lambda *xs: jax.vjp(run, *xs), return_shape=True)
    closed, (_, residuals) = traced(*arrays)
    graph, leaves = opened_graph(closed), jax.tree.leaves(residuals)
    # No other residual is computed from both the queries and the keys.
    from_both = graph.made_from([graph.inputs[0]]) & graph.made_from([graph.inputs[1]])
    own = [at for at, value in enumerate(graph.outputs[1:]) if value in from_both]
    log_totals, result = sorted(own, key=lambda at: leaves[at].ndim)
    return result, log_totals
