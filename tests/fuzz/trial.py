"""One seed's trial: a program, a lever, a transformation, and the comparison with plain JAX."""

import contextlib
import dataclasses
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxckpt
from jaxckpt._graph.equations import equations
from jaxckpt._plan import outcome_of
from jaxckpt._rewrites.trace import trace
from jaxckpt._search.run_recipe import run_traced
from tests.fuzz.operations import PRIMITIVES, primitives_in
from tests.fuzz.programs import Program
from tests.fuzz.recipes import random_recipe, watching

_FORCED = ["slices"] * 4 + ["early", "early", "nested", "checkpoint", "checkpoint", "scan", "call"]
_FORCED += ["passes"] * 2
_SEARCHED = ["plan", "remat"]  # These are slower, so they are drawn less often.
LEVERS = _FORCED * 2 + _SEARCHED
_MOST_DRAWS = 60
_EVERYTHING = jaxckpt.MemoryOptimizationConfig(checkpoint_memory_threshold=0)


def _gradient(loss):
    return jax.value_and_grad(loss, has_aux=True)


def _forward(loss):
    def run(params, batch):
        results, (tangent, _) = jax.jvp(lambda p: loss(p, batch), [params], [_direction(params)])
        return results, tangent

    return run


def _mapped(loss):
    def run(params, batch):
        both = jax.tree.map(lambda x: jnp.stack([x, -x / 2]), params)
        return jax.vmap(_gradient(loss), (0, None))(both, batch)

    return run


def _forward_over_reverse(loss):
    def run(params, batch):
        first, (_, second) = jax.jvp(
            lambda p: _gradient(loss)(p, batch), [params], [_direction(params)]
        )
        return first[0], second

    return run


def _reverse_over_reverse(loss):
    def slope(params, batch):
        results, gradient = _gradient(loss)(params, batch)
        return jnp.sum(jnp.sin(gradient["w"]).astype(float)), results

    def run(params, batch):
        second, results = jax.grad(slope, has_aux=True)(params, batch)
        return results, second

    return run


def _direction(params):
    return jax.tree.map(lambda x: jnp.cos(jnp.nan_to_num(x)), params)


# Each makes a function that returns the results and a derivative.
TRANSFORMATIONS = {
    "grad": _gradient,
    "jvp": _forward,
    "vmap": _mapped,
    "jvp of grad": _forward_over_reverse,
    "grad of grad": _reverse_over_reverse,
}


@dataclasses.dataclass
class Trial:
    primitive: str
    lever: str
    transformation: str
    program: Program
    recipe: tuple = ()
    sliced: frozenset = frozenset()  # The primitives that ran in slices.
    is_sharp: bool = False  # The derivative was finite, and compared to within a tenth or better.
    needed_no_jit: bool = False  # Compiling changes plain JAX's result, so neither was compiled.
    needed_float64: bool = False  # Only that showed how far rounding moves plain JAX's result.


def run_trial(seed):
    """Raises if jaxckpt differs from plain JAX. Seeds go through the primitives in turn."""
    rng = random.Random(seed)
    primitive = PRIMITIVES[seed % len(PRIMITIVES)]
    for draw in range(_MOST_DRAWS):
        if draw % 10 == 0:  # Some do not go together, as an early gradient and a `custom_vjp`.
            lever = rng.choice(LEVERS)
            transformation = rng.choice([*TRANSFORMATIONS, *["grad"] * 5])
        call = rng.choice(["cond", "remat2"])
        also = {"scan": ["scan"], "call": [call], "passes": ["totals"]}.get(lever, [])
        also += ["wide"] * (rng.random() < 0.25)
        # A plan needs something worth saving. A wide value grows with the square of the rows.
        scale = 1 if lever != "plan" else 4 if "wide" in also else 64
        program = Program.around(primitive, rng, also, scale)
        trial = Trial(primitive, lever, transformation, program)
        try:
            with program.settings():
                if _compare(trial, rng):
                    return trial
        except Exception as error:
            error.add_note(f"Seed {seed}: {trial}")
            raise
    raise AssertionError(f"Seed {seed} found no program with {primitive} that a lever applies to.")


def _compare(trial, rng):
    """False if plain JAX cannot run the program, or if the lever has no place in it."""
    program, transform = trial.program, TRANSFORMATIONS[trial.transformation]
    args = program.arguments()
    traced = unless_refused(lambda: _traced(program, args))
    if traced is None or trial.primitive not in primitives_in(traced.jaxpr.eqns):
        return False
    if trial.lever not in _SEARCHED:
        trial.recipe = random_recipe(rng, traced.graph, trial.primitive, trial.lever)
        if not trial.recipe:
            return False
    if (plain := unless_refused(lambda: jax.jit(transform(program.loss)).trace(*args))) is None:
        return False
    eqns = [inner for eqn in plain.jaxpr.eqns for inner in equations(eqn)]
    # Any checkpoint clips a value's cotangent and its copy's apart. `docs/verifying.md` says so.
    if trial.transformation == "grad of grad" and any(e.params.get("name") == "clip" for e in eqns):
        return False
    rounding = rounding_of(trial, eqns)
    # Otherwise the compiler rounds a narrow float or not, depending on what it fuses.
    options = jaxckpt.compiler_options() | {"xla_allow_excess_precision": False}
    if (plain := unless_refused(lambda: plain.lower().compile(options))) is None:
        return False
    if (ours := _rewritten(trial, rng, args)) is None:
        return False
    with watching() as (fired, sliced):
        lowered = jax.jit(transform(ours)).lower(*args)
    trial.sliced = frozenset(sliced)
    if trial.lever == "remat" and not fired:
        return False
    # A `shard_map` hides from the recipe which of its inputs are constants, and if it is checked,
    # that an axis passes a custom rule. Either can rule these levers out when the region runs.
    hidden = program.mesh in ("checked", "unchecked") and trial.lever in (
        "early",
        "nested",
        "passes",
    )
    if hidden and trial.lever not in fired:
        return False
    assert fired if trial.lever in _SEARCHED else trial.lever in fired, "It did not fire."

    got = lowered.compile(options)(*args)
    jitter = float(jnp.finfo(program.dtype).eps) * 4
    nearby = [plain(*program.arguments(jitter, draw)) for draw in range(4)]
    try:
        trial.is_sharp = assert_close(got, plain(*args), nearby, rounding)
    except AssertionError:
        with jax.disable_jit():  # A scan of no trips cannot run so.
            uncompiled = unless_refused(lambda: transform(program.loss)(*args))
        if uncompiled is None or _is_finite_and_close(plain(*args), uncompiled, rounding):
            trial.needed_float64 = _rounding_explains(trial, args, got, plain(*args), rounding)
            if trial.needed_float64:
                return True
            raise
        # The compiler takes liberties with this program in plain JAX too: with NaNs, or with casts
        # that undo each other.
        trial.needed_no_jit = True
        with jax.disable_jit():
            assert_close(transform(ours)(*args), uncompiled, [uncompiled], rounding)
    return True


def _rounding_explains(trial, args, got, expected, rounding):
    """Where terms cancel and the result hardly depends on the arguments, nudging those does not
    show the rounding. Then ours may be 16 times as far from plain JAX as that is from float64."""
    if trial.program.dtype != "float32":
        return False
    program = dataclasses.replace(trial.program, dtype="float64")
    with program.settings():
        wide = jax.tree.map(lambda x: x.astype(float) if x.dtype == "float32" else x, args)
        exact = jax.device_get(jax.jit(TRANSFORMATIONS[trial.transformation](program.loss))(*wide))
    pairs = zip(*(jax.tree.leaves(jax.device_get(each)) for each in (expected, exact)), strict=True)
    # It is another function if it draws random numbers, which differ in float64.
    if not all(np.abs(x - y).max() <= 1e-3 * np.abs(y).max() + 1e-6 for x, y in pairs):
        return False
    further = jax.tree.map(lambda x, y: y + 3 * (y - np.asarray(x)), expected, exact)
    with contextlib.suppress(AssertionError):
        assert_close(got, expected, [further], rounding)
        return True
    return False


def _is_finite_and_close(got, expected, rounding):
    with contextlib.suppress(AssertionError):
        assert_close(got, expected, [expected], rounding)
        return all(np.isfinite(np.asarray(x, np.float64)).all() for x in jax.tree.leaves(got))
    return False


def unless_refused(plain_jax):
    with contextlib.suppress(Exception), warnings.catch_warnings(action="error"):
        return plain_jax()
    return None


def _traced(program, args):
    traced = trace(program.loss, args, {}, _EVERYTHING, "fuzz")
    return dataclasses.replace(traced, at_any_cost=program.seed % 3 == 0)


def _rewritten(trial, rng, args):
    loss = trial.program.loss
    if trial.lever == "remat":
        return jaxckpt.remat(loss, rng.choice(["balanced", "checkpointing"]), memory=_EVERYTHING)
    if trial.lever == "plan":
        if unless_refused(lambda: jax.jit(_gradient(loss)).lower(*args)) is None:
            return None
        plan = jaxckpt.plan(loss, *args, budget="min", has_aux=True)
        trial.recipe = outcome_of(plan).choice.recipe
        return plan.fn if trial.recipe else None

    def rewritten(*args):
        with jax.disable_jit(False):  # The recipe is for that graph.
            traced = _traced(trial.program, args)
        return run_traced(traced, trial.recipe, traced.arrays)

    return rewritten


def rounding_of(trial, eqns):
    """The relative error that a change in the order of sums explains. Rounding to 8 bits explains
    none, since it must happen to the same numbers as in plain JAX. The exception is a second
    reverse pass, where any checkpoint rounds a value's cotangent and its copy's apart."""
    dtypes = {str(var.aval.dtype) for eqn in eqns for var in eqn.outvars} | {trial.program.dtype}
    if trial.transformation == "grad of grad" and (
        any("float8" in dtype for dtype in dtypes) or "reduce_precision" in primitives_in(eqns)
    ):
        return 0.5
    errors = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 5e-5, "float64": 1e-11}
    return max(errors.get(dtype, 0) for dtype in dtypes)


def assert_close(got, expected, nearby, rounding):
    """Results must be finite, infinite and NaN in the same places. A derivative must be finite
    wherever plain JAX's is. Where `nearby` arguments move a result far, so may rounding."""
    is_sharp = True
    paths = [path for path, _ in jax.tree.leaves_with_path(expected)]
    sides = (
        [np.asarray(x, np.float64) for x in jax.tree.leaves(t)] for t in (got, expected, *nearby)
    )
    for path, ours, plain, *others in zip(paths, *sides, strict=True):
        name, is_derivative = jax.tree_util.keystr(path), path[0].idx == 1
        finite = np.isfinite([plain, *others]).all(0)
        if not is_derivative:
            alike = np.array([(x == plain) | np.isnan(x) & np.isnan(plain) for x in others]).all(0)
            np.testing.assert_array_equal(ours[~finite & alike], plain[~finite & alike], name)
        size = np.abs(plain[finite]).max(initial=0)
        moved = max(np.abs(x[finite] - plain[finite]).max(initial=0) for x in others)
        tolerance = rounding * size + 4 * moved + 1e-37
        np.testing.assert_allclose(ours[finite], plain[finite], 0, tolerance, err_msg=name)
        if is_derivative:
            is_sharp &= bool(finite.any()) and tolerance <= size / 10 + 1e-37
    return bool(is_sharp)
