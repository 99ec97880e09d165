"""One seed's random loss in a step with a mesh or microbatches, against plain JAX on one device."""

import dataclasses
import random
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType

import jaxckpt
from jaxckpt._graph.equations import equations_of
from jaxckpt._step.inputs.padding import unpadded
from jaxckpt._step.variants.sharding import Sharding
from tests.forced import forcing
from tests.fuzz.operations import PRIMITIVES, primitives_in
from tests.fuzz.programs import Program
from tests.fuzz.trial import Trial, assert_close, rounding_of, unless_refused
from tests.fuzz.written import MESH_NEEDED

ON_ONE_DEVICE = [name for name in PRIMITIVES if name not in MESH_NEEDED]
# Its state is the last gradient.
KEEPING = optax.GradientTransformation(optax.tree.zeros_like, lambda g, *_: (g, g))
_compile = jax.stages.Lowered.compile


@dataclasses.dataclass(frozen=True)
class Parts:
    program: Program
    devices: int
    explicit: bool
    microbatches: int
    is_planned: bool  # With sharded weights, and a recipe from the planner's frontier.

    def arguments(self, *jitter):
        """The rows are in the batch, and a parameter of zeros gets their cotangent."""
        params, batch = self.program.arguments(*jitter)
        return params | {"x": jnp.zeros_like(params["x"])}, batch | {"x": params["x"]}

    def loss(self, params, batch):
        return self.program.loss(params | {"x": params["x"] + batch["x"]}, batch)


def gradient_in(state):
    return jax.device_get(unpadded(state).opt_state)


def run_parts(seed, mesh=None):
    """Raises if the step differs from plain JAX. Returns the case, and what its plan says."""
    rng, primitive = random.Random(seed), ON_ONE_DEVICE[seed % len(ON_ONE_DEVICE)]
    for _ in range(200):
        program = Program.around(primitive, rng, ["totals"] * (rng.random() < 0.2))
        if program.mesh:
            continue
        program = dataclasses.replace(
            program, shape=(rng.choice([3, 4, 6, 7, 12, 12]), *program.shape[1:])
        )
        devices, microbatches = rng.choice([(2, 1), (3, 1), (4, 1), (1, 2), (1, 3), (2, 2), (2, 3)])
        case = Parts(program, devices, rng.random() < 0.5, microbatches, rng.random() < 0.3)
        try:
            with program.settings(), mock.patch.object(jax.stages.Lowered, "compile", _strictly):
                if (plan := _compare(case, primitive, rng, mesh)) is not None:
                    return case, plan
        except Exception as error:
            error.add_note(f"Seed {seed}: {case}")
            raise
    raise AssertionError(f"Seed {seed} found no program with {primitive} that plain JAX runs.")


def _strictly(lowered, compiler_options=None):
    """Otherwise the compiler rounds a narrow float or not, depending on what it fuses."""
    return _compile(lowered, (compiler_options or {}) | {"xla_allow_excess_precision": False})


def _compare(case, primitive, rng, mesh):
    args, both = case.arguments(), jax.value_and_grad(case.loss, has_aux=True)
    traced = unless_refused(lambda: jax.jit(both).trace(*args))
    plain = traced and unless_refused(lambda: traced.lower().compile(jaxckpt.compiler_options()))
    if plain is None or primitive not in primitives_in(jax.make_jaxpr(case.loss)(*args).eqns):
        return None
    kind = AxisType.Explicit if case.explicit else AxisType.Auto
    if case.devices > 1 and mesh is None:
        mesh = jax.make_mesh(
            (case.devices,), ("rows",), (kind,), devices=jax.devices()[: case.devices]
        )
    fields = {"mesh": mesh, "microbatches": case.microbatches, "skip_nonfinite": False}
    fields |= {"budget": "1GiB"} if case.is_planned else {}
    with forcing([Sharding], rng.choice, rng.choice, pads=True):
        step = jaxckpt.train_step(case.loss, KEEPING, **fields)
        state = step.init(args[0], batch=args[1])
        plan = str(step.plan(state, args[1]))
        state, metrics = step(state, args[1])
    expected, metrics = plain(*args), jax.device_get(metrics)
    got = (metrics["loss"], {name: metrics[name] for name in expected[0][1]}), gradient_in(state)
    jitter = float(jnp.finfo(case.program.dtype).eps) * 4
    nearby = [plain(*case.arguments(jitter, draw)) for draw in range(4)]
    rounding = rounding_of(
        Trial(primitive, "", "grad", case.program), list(equations_of(traced.jaxpr))
    )
    assert_close(got, expected, nearby, rounding)
    return plan
