"""Parameters given as a function, which is traced so that each leaf is created already sharded."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxckpt._common import error_text
from jaxckpt._common.shardings import named_sharding, spec_of
from jaxckpt._common.trees import flatten, is_array, replaced
from jaxckpt._errors import FunctionError, JaxckptError
from jaxckpt._graph.build import build_graph
from jaxckpt._graph.graph import Graph
from jaxckpt._graph.interpreter import run_nodes
from jaxckpt._rewrites.trace import NEEDS_A_VALUE
from jaxckpt._step.inputs.padding import resized
from jaxckpt._step.inputs.placement import without_factor
from jaxckpt._step.inputs.storage import streamed
from jaxckpt._step.start.generators import rewinder
from jaxckpt._step.start.refills import refusing_refills


def is_function(given: object) -> bool:
    """Whether `given` is a function that makes arrays. A callable model that holds some is not."""
    if isinstance(given, jax.tree_util.Partial):
        return _missing_arguments(given) is None
    return callable(given) and not any(map(is_array, jax.tree.leaves(given)))


class _Unmade(NamedTuple):
    shape: jax.ShapeDtypeStruct  # Stands for the leaf, and is known by its identity.
    graph: Graph
    value: int


class Makers:
    """The traced functions given to one call of `init`, which make leaves on its `mesh`, if any."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._unmade: dict[int, _Unmade] = {}
        self._mesh, self._axes_are_auto = mesh, True

    def __contains__(self, leaf: object) -> bool:
        return id(leaf) in self._unmade

    def result_of(self, fun: Callable[[], Any], name: str) -> Any:
        """What `fun()` returns, with shapes for the arrays that JAX would compute."""
        check_no_arguments(fun, name)
        if isinstance(jax.lax.neg(0), jax.core.Tracer):  # The caller's own `jit` makes them.
            return fun()
        rewind = rewinder(fun)  # A second call must draw what the first would have.
        try:
            try:
                return self._traced(fun)
            except NEEDS_A_VALUE:  # Only a plain call gives the right arrays.
                rewind()
                with _on_the_cpu():
                    made = fun()
                return jax.tree.map(lambda x: x if any(spec_of(x)) else jax.device_get(x), made)
            except ValueError as error:
                if not error_text.names_another_mesh(error):
                    raise
                self._axes_are_auto = False  # `fun` closes over an array on the step's own mesh.
                rewind()
                return self._traced(fun)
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

        with self._context(), refusing_refills():
            graph = build_graph(jax.make_jaxpr(computed)())
        leaves, treedef = results
        traced = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        shapes = [self._leaf(graph, value) for value in graph.outputs]
        return treedef.unflatten(replaced(leaves, traced, shapes))

    def _leaf(self, graph: Graph, value: int) -> Any:
        aval, sharding = graph.avals[value], self._asked_for(graph, value)
        if sharding is None and (loaded := _from_numpy(graph, value)) is not None:
            return loaded
        shape = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)
        self._unmade[id(shape)] = _Unmade(shape, graph, value)
        return shape

    def _asked_for(self, graph: Graph, value: int) -> NamedSharding | None:
        """The sharding that the function gives a leaf, in its type or by its last operation."""
        typed = graph.avals[value].sharding
        asked: list[Any] = [typed] if any(typed.spec) else []
        if value in graph.makers:
            node = graph.nodes[graph.makers[value]]
            if node.name == "device_put":
                asked.append(node.params["devices"][node.outputs.index(value)])
            elif node.name in ("sharding_constraint", "reshard"):
                asked.append(node.params.get("sharding", node.params.get("dst_sharding")))
        for each in asked:
            if isinstance(each, NamedSharding):
                meshes = (self._mesh, each.mesh, jax.sharding.get_mesh())
                return NamedSharding(next(m for m in meshes if isinstance(m, Mesh)), each.spec)
        return None

    def _context(self) -> Any:
        """Enter the caller's mesh, or else the step's with Auto axes. Over those, the compiler
        propagates a result's sharding back to the random numbers that it is made from."""
        mesh = jax.sharding.get_mesh()
        if mesh.empty and self._mesh is not None:
            types = (AxisType.Auto,) * len(self._mesh.axis_names)
            mesh = Mesh(self._mesh.devices, self._mesh.axis_names, axis_types=types)
            mesh = mesh if self._axes_are_auto else self._mesh
        return jax.set_mesh(None if mesh.empty else mesh)

    def make(
        self, leaves: Sequence[Any], shapes: Sequence[Any], room: int | None, part_bytes: int
    ) -> list[jax.Array]:
        """Make the arrays for `leaves`, as `shapes` has them. One program makes them all, or if
        that needs more than `room` bytes of temporaries, each half is made by itself."""
        if not leaves:
            return []

        def run() -> list[Any]:
            made = _values_of([self._unmade[id(leaf)] for leaf in leaves])
            pairs = zip(made, shapes, strict=True)
            return [resized(jnp.array(x, shape.dtype), shape.shape) for x, shape in pairs]

        with self._context():
            mesh = jax.sharding.get_mesh()
            wanted = [
                without_factor(x, mesh) if named_sharding(x) and not mesh.empty else x.sharding
                for x in shapes
            ]
            program = jax.jit(streamed(run, shapes, part_bytes), out_shardings=wanted)
            compiled = program.lower().compile()
        sizes: Any = compiled.memory_analysis()
        if room is not None and sizes.temp_size_in_bytes > room and (half := len(leaves) // 2):
            first = self.make(leaves[:half], shapes[:half], room, part_bytes)
            return first + self.make(leaves[half:], shapes[half:], room, part_bytes)
        arrays = jax.block_until_ready(compiled())
        return jax.device_put(arrays, [shape.sharding for shape in shapes])


def _values_of(leaves: Sequence[_Unmade]) -> list[Any]:
    known = {}
    for graph in dict.fromkeys(leaf.graph for leaf in leaves):
        values = known[graph] = dict(graph.constants)
        nodes = graph.nodes_for((leaf.value for leaf in leaves if leaf.graph is graph), values)
        if _reads_a_ref(graph, nodes):  # Any node may have written to it.
            nodes = list(range(len(graph.nodes)))
        run_nodes(graph, nodes, values, graph.bind)
    return [known[leaf.graph][leaf.value] for leaf in leaves]


def _reads_a_ref(graph: Graph, nodes: Sequence[int]) -> bool:
    operands = (graph.avals[value] for at in nodes for value in graph.nodes[at].inputs)
    return any(isinstance(aval, jax.ref.AbstractRef) for aval in operands)


def _on_the_cpu() -> Any:
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def _from_numpy(graph: Graph, value: int) -> np.ndarray | None:
    """Compute `value` on the host if it comes from a NumPy array as large, or else return None. In
    a compiled program, each device would get that array whole."""
    if (loaded := _only_converted(graph, value)) is not None:
        return loaded
    values, size = dict(graph.constants), graph.avals[value].size
    nodes = graph.nodes_for([value], values)
    if _reads_a_ref(graph, nodes):
        return None
    read = [values[v] for at in nodes for v in graph.nodes[at].inputs if v in values]
    if any(isinstance(x, jax.Array) for x in read) or max([1, *map(np.size, read)]) < max(size, 2):
        return None
    with _on_the_cpu():
        for node in (graph.nodes[at] for at in nodes):  # Not on the mesh that it was traced on.
            operands, params = (values[v] for v in node.inputs), node.eqn.params
            made = node.eqn.primitive.bind(*operands, **node.eqn.primitive.get_bind_params(params))
            values.update(zip(node.outputs, jax.tree.leaves(made), strict=True))
    return np.asarray(values[value])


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


def _missing_arguments(fun: Callable[..., Any]) -> TypeError | None:
    try:
        with contextlib.suppress(ValueError):  # `fun` has no signature to check.
            inspect.signature(fun).bind()
    except TypeError as error:
        return error
    return None


def check_no_arguments(fun: Callable[..., Any], name: str) -> None:
    if error := _missing_arguments(fun):
        raise FunctionError(
            f"step.init: the function for {name} is called with no arguments: {error}. "
            "Give them yourself, as in lambda: model.init(key, x)."
        )
