"""Parameters given as a function. It is traced, and each leaf is later made in its place."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxckpt._common import error_text
from jaxckpt._common.trees import flatten, replaced
from jaxckpt._errors import FunctionError, JaxckptError
from jaxckpt._ir.build import build_graph
from jaxckpt._ir.graph import Graph
from jaxckpt._ir.interpreter import run_nodes
from jaxckpt._ir.trace import NEEDS_A_VALUE


def is_function(given: object) -> bool:
    """A model that can be called is a pytree, and so is not one."""
    return callable(given) and jax.tree_util.all_leaves([given])


class _Unmade(NamedTuple):
    shape: jax.ShapeDtypeStruct  # It stands for the leaf, and is known by its identity.
    graph: Graph
    value: int


class Makers:
    """The functions of one call of `init`, on its `mesh` if it has one."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._unmade: dict[int, _Unmade] = {}
        self._mesh = mesh

    def __contains__(self, leaf: object) -> bool:
        return id(leaf) in self._unmade

    def result_of(self, fun: Callable[[], Any], name: str) -> Any:
        """What `fun()` returns, with shapes for the arrays that JAX would compute."""
        check_no_arguments(fun, name)
        try:
            try:
                return self._traced(fun)
            except NEEDS_A_VALUE:  # It computes with NumPy, so the host must hold the result.
                with jax.default_device(jax.local_devices(backend="cpu")[0]):
                    return jax.device_get(fun())
        except JaxckptError:
            raise
        except Exception as error:
            raise FunctionError(
                f"step.init: the function for {name} raised {type(error).__name__}: "
                f"{error_text.first_line(error)}\nIt must work under jax.jit. Correct it, or "
                "call it yourself and give step.init its arrays."
            ) from error

    def _traced(self, fun: Callable[[], Any]) -> Any:
        results: list[Any] = []

        def computed() -> list[Any]:
            results.extend(flatten(fun()))
            return [leaf for leaf in results[0] if isinstance(leaf, jax.core.Tracer)]

        with self._context():
            graph = build_graph(jax.make_jaxpr(computed)(), lambda graph: graph)
        leaves, treedef = results
        traced = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        return treedef.unflatten(
            replaced(leaves, traced, [self._leaf(graph, v) for v in graph.outputs])
        )

    def _leaf(self, graph: Graph, value: int) -> Any:
        aval, sharding = graph.avals[value], self._asked_for(graph, value)
        if sharding is None and (loaded := _only_converted(graph, value)) is not None:
            return loaded
        shape = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        self._unmade[id(shape)] = _Unmade(shape, graph, value)
        return shape

    def _asked_for(self, graph: Graph, value: int) -> NamedSharding | None:
        """The sharding that the function gives a leaf, in its type or by its last operation."""
        asked: list[Any] = [graph.avals[value].sharding]
        if value in graph.makers:
            node = graph.nodes[graph.makers[value]]
            if node.name == "device_put":
                asked.append(node.params["devices"][node.outputs.index(value)])
            asked.append(node.params.get("sharding"))
        for each in asked:
            if isinstance(each, NamedSharding) and any(each.spec):
                meshes = (self._mesh, each.mesh, jax.sharding.get_mesh())
                return NamedSharding(next(m for m in meshes if isinstance(m, Mesh)), each.spec)
        return None

    def _context(self) -> Any:
        """The caller's mesh, or else the step's with Auto axes. Over those, the compiler carries a
        result's sharding back to the random numbers that it is made from."""
        mesh = jax.sharding.get_mesh()
        if mesh.empty and self._mesh is not None:
            types = (AxisType.Auto,) * len(self._mesh.axis_names)
            mesh = Mesh(self._mesh.devices, self._mesh.axis_names, axis_types=types)
        return jax.set_mesh(None if mesh.empty else mesh)

    def make(
        self, leaves: Sequence[Any], shapes: Sequence[Any], room: int | None
    ) -> list[jax.Array]:
        """The arrays for `leaves`, as `shapes` has them. They are made by one program, or if that
        needs more than `room` bytes of temporaries, in halves."""
        if not leaves:
            return []

        def run() -> list[Any]:
            made = _values_of([self._unmade[id(leaf)] for leaf in leaves])
            return [jnp.array(x, shape.dtype) for x, shape in zip(made, shapes, strict=True)]

        with self._context():
            mesh = jax.sharding.get_mesh()
            wanted = [
                x.sharding if x.sharding is None or mesh.empty else x.sharding.update(mesh=mesh)
                for x in shapes
            ]
            compiled = jax.jit(run, out_shardings=wanted).lower().compile()
        sizes: Any = compiled.memory_analysis()
        if room is not None and sizes.temp_size_in_bytes > room and (half := len(leaves) // 2):
            first = self.make(leaves[:half], shapes[:half], room)
            return first + self.make(leaves[half:], shapes[half:], room)
        arrays = jax.block_until_ready(compiled())
        return jax.device_put(arrays, [shape.sharding for shape in shapes])


def _values_of(leaves: Sequence[_Unmade]) -> list[Any]:
    known = {}
    for graph in dict.fromkeys(leaf.graph for leaf in leaves):
        values = known[graph] = dict(graph.constants)
        nodes = graph.nodes_for((leaf.value for leaf in leaves if leaf.graph is graph), values)
        run_nodes(graph, nodes, values, graph.bind)
    return [known[leaf.graph][leaf.value] for leaf in leaves]


def _only_converted(graph: Graph, value: int) -> np.ndarray | None:
    """The NumPy array that `value` is, if the function only passed one to `jnp.asarray`."""
    dtypes = [graph.avals[value].dtype]
    while (at := graph.makers.get(value)) is not None:
        node = graph.nodes[at]
        if node.name not in ("convert_element_type", "copy", "device_put", "stage"):
            return None
        dtypes.append(graph.avals[value].dtype)
        value = node.inputs[node.outputs.index(value)]
    constant = graph.constants[value]
    if isinstance(constant, jax.Array):
        return None
    return functools.reduce(np.asarray, reversed(dtypes), constant)


def check_no_arguments(fun: Callable[..., Any], name: str) -> None:
    try:
        inspect.signature(fun).bind()
    except ValueError:  # It has no signature to check.
        return
    except TypeError as error:
        raise FunctionError(
            f"step.init: the function for {name} is called with no arguments: {error}. "
            "Give them yourself, as in lambda: model.init(key, x)."
        ) from None
