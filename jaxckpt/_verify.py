"""Checking a planned gradient against plain JAX, in far less memory than the plain gradient needs.

Forward mode keeps no activations. For a direction `v` it gives the number `gradient . v`, which is
compared with the same product of the planned gradient. If `v` is standard normal, the difference of
the two has the size of the gradient's error, so a few directions estimate that error.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from jaxckpt._dtypes import wide
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._graph.derivative import is_inexact
from jaxckpt._graph.primitives import equations, makes_checks
from jaxckpt._loss import Loss
from jaxckpt._trees import by_path, is_array, split_arrays, types_by_path

_DIRECTIONS = 4
_LARGEST_STEP = 2**-4  # Of a direction's elements, so that float16 tangents stay in range.
_SMALL_METRIC = 1e-2  # A metric may be 0 but for rounding, so one below this is judged by this.

# From the arrays that are differentiated and all the others, to the loss and the other results.
Function = Callable[[list[Any], Any], tuple[jax.Array, dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `Plan.verify` found. An error is relative, and None if it could not be measured.

    Attributes:
        value_error: That of the loss, or of another result if that is larger.
        gradient_error: That of the gradient, as the root mean square over its leaves.
        unchecked: A sentence for each thing that could not be checked.
    """

    value_error: float | None
    gradient_error: float | None
    unchecked: tuple[str, ...]


class Comparison(NamedTuple):
    """A planned function and the plain one, with the arrays to call them on."""

    planned: Function
    plain: Function
    params: list[Any]
    rest: Any
    types: dict[str, str]  # Of the arguments, as a saved plan names them.
    context: Callable[[], Any] = contextlib.nullcontext  # What they are traced in, such as a mesh.


class _Tolerance(NamedTuple):
    value: float
    gradient: float
    # A leaf's gradient may be 0 but for rounding, so one below this share of the largest leaf's is
    # judged by that share.
    small_leaf: float


_TOLERANCE_BY_BYTES = {
    8: _Tolerance(value=1e-9, gradient=1e-6, small_leaf=1e-6),
    4: _Tolerance(value=1e-4, gradient=1e-3, small_leaf=1e-2),
    2: _Tolerance(value=2e-2, gradient=1e-1, small_leaf=1e-1),
}


class _CannotRun(Exception):
    """A plain program is of no use here. The text says why."""


def comparison_of(
    planned: Callable[..., Any], plain: Callable[..., Any], args: Sequence[Any], kwargs: Any
) -> Comparison:
    """For two functions that are differentiated in their first argument."""
    arrays, skeleton = split_arrays((args, kwargs))
    first = split_arrays(args[0])[0]
    varied = [at for at, array in enumerate(first) if is_inexact(array)]

    def call(fun: Callable[..., Any], params: list[Any], rest: dict[int, Any]) -> Any:
        merged = rest | dict(zip(varied, params, strict=True))
        args, kwargs = skeleton.fill([merged[at] for at in sorted(merged)])
        return loss_and_others(fun(*args, **kwargs))

    rest = dict(enumerate(arrays))
    params = [rest.pop(at) for at in varied]
    functions = (functools.partial(call, fun) for fun in (planned, plain))
    return Comparison(next(functions), next(functions), params, rest, types_by_path(args, "args"))


def loss_and_others(result: Any) -> tuple[jax.Array, dict[str, Any]]:
    loss, others = result, None
    if isinstance(result, Loss):
        loss, others = result.value, result._replace(value=None)
    elif isinstance(result, tuple | list):
        loss, others = result
    return loss, {path: x for path, x in by_path(others, "aux").items() if is_array(x)}


def verify(comparison: Comparison, options: dict[str, Any], room: int) -> Verification:
    """`options` are for the compiler. No plain program runs that needs more than `room` bytes."""
    leaves = jax.tree.leaves((comparison.params, comparison.rest))
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in leaves):
        raise ConfigError(
            "plan.verify: it runs the gradient, so it needs real arrays rather than shapes, and "
            "cannot be under jit or another transformation."
        )
    with comparison.context():
        return _Verifier(comparison, options, room).run()


class _Verifier:
    def __init__(self, comparison: Comparison, options: dict[str, Any], room: int) -> None:
        self.planned, self.plain, self.params, self.rest = comparison[:4]
        self.options, self.room = options, room
        jaxpr = jax.make_jaxpr(self.plain)(self.params, self.rest)
        self.has_checks = makes_checks(jaxpr)
        self.tolerance = _TOLERANCE_BY_BYTES[_least_precision(jaxpr)]

    def run(self) -> Verification:
        results, gradient = self._compile(jax.value_and_grad(self.planned, has_aux=True), room=0)()
        norms, rounding = jax.device_get(_sizes(gradient, self.params))
        floor = self.tolerance.small_leaf * max(norms, default=0)
        # Each leaf counts alike, however small its gradient is.
        judged_by = np.maximum(np.array(norms, float), floor or 1)
        steps = _LARGEST_STEP * judged_by.min() / judged_by
        slopes = [float(_slope(gradient, seed, steps)) for seed in range(_DIRECTIONS)]
        del gradient  # Its room goes to the directions.

        unchecked, value_error, gradient_error = [], None, None
        try:
            value_error = self._value_error(results, float(rounding))
        except _CannotRun as cause:
            unchecked.append(f"The value: the plain loss {cause}.")
        try:
            size = float(np.linalg.norm(np.array(norms) * steps))
            gradient_error = self._gradient_error(slopes, steps, size)
        except _CannotRun as cause:
            unchecked.append(f"The gradient: {cause}.")
        return Verification(value_error, gradient_error, tuple(unchecked))

    def _compile(self, fun: Callable[..., Any], *more: Any, room: int) -> Callable[..., Any]:
        """`fun(params, rest, *more)` as a function of `more`, if it fits in `room` or that is 0."""
        checked = checkify.checkify(fun) if self.has_checks else fun
        compiled = jax.jit(checked).lower(self.params, self.rest, *more).compile(self.options)
        sizes: Any = compiled.memory_analysis()
        peak = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        if 0 < room < peak:
            raise _CannotRun("does not fit the device")

        def run(*more: Any) -> Any:
            result = jax.block_until_ready(compiled(self.params, self.rest, *more))
            if not self.has_checks:
                return result
            result[0].throw()
            return result[1]

        return run

    def _plain(self, fun: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """What a plain program gives for each of `calls`."""
        try:
            run = self._compile(fun, *calls[0], room=self.room)
            return [run(*more) for more in calls]
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("RESOURCE_EXHAUSTED"):
                raise
            raise _CannotRun("does not fit the device") from error

    def _value_error(self, results: Any, rounding: float) -> float:
        (loss, others), (plain_loss, plain_others) = results, self._plain(self.plain, [()])[0]
        errors = {"the loss": _distance(loss, plain_loss, rounding)}
        errors |= {
            path: _distance(x, plain_others[path], _SMALL_METRIC) for path, x in others.items()
        }
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] > self.tolerance.value:
            values = f" ({loss} against {plain_loss})" if worst == "the loss" else ""
            raise _differs(f"{worst}{values}", errors[worst], self.tolerance.value)
        return errors[worst]

    def _gradient_error(self, slopes: list[float], steps: np.ndarray, size: float) -> float:
        """Forward mode decides if it agrees. It may rightly differ, where cotangents are rounded or
        are NaN, so the plain gradient has the last word wherever that fits."""
        error = None
        try:
            error = _slope_error(slopes, self._forward_slopes(steps), size)
            if error <= self.tolerance.gradient:
                return error
        except _CannotRun as cause:
            excuse = f"plain forward mode {cause}"
        try:
            error = _slope_error(slopes, self._reverse_slopes(steps), size)
        except _CannotRun as cause:
            if error is None:
                raise _CannotRun(f"{excuse}, and the plain gradient {cause}") from None
        if error > self.tolerance.gradient:
            raise _differs("the gradient", error, self.tolerance.gradient)
        return error

    def _forward_slopes(self, steps: np.ndarray) -> list[Any]:
        def slope(params: list[Any], rest: Any, seed: int) -> jax.Array:
            direction = _direction(params, seed, steps)
            return jax.jvp(lambda params: self.plain(params, rest)[0], [params], [direction])[1]

        try:
            return self._plain(slope, [(seed,) for seed in range(_DIRECTIONS)])
        except (TypeError, NotImplementedError) as error:  # The loss itself has been traced.
            cause = str(error).strip().split("\n")[0].rstrip(".")
            raise _CannotRun(f"is not defined for this loss ({cause})") from error

    def _reverse_slopes(self, steps: np.ndarray) -> list[Any]:
        ((gradient, _),) = self._plain(jax.grad(self.plain, has_aux=True), [()])
        return [_slope(gradient, seed, steps) for seed in range(_DIRECTIONS)]


def _least_precision(jaxpr: Any) -> int:
    """The bytes of the narrowest float that a program computes with, and 2 at least."""
    eqns = [inner for eqn in jaxpr.eqns for inner in equations(eqn)]
    avals: list[Any] = [var.aval for eqn in eqns for var in eqn.outvars]
    least = min((jnp.finfo(a.dtype).bits // 8 for a in avals if is_inexact(a)), default=4)
    # By default, an accelerator multiplies float32 matrices with fewer bits.
    return 2 if least == 4 and jax.default_backend() != "cpu" else max(least, 2)


def _direction(like: list[Any], seed: Any, steps: Any) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(like))
    # The zeros give it the leaf's sharding.
    return [
        jnp.zeros_like(x) + (jax.random.normal(key, x.shape, wide(x.dtype)) * step).astype(x.dtype)
        for x, key, step in zip(like, keys, map(float, steps), strict=True)
    ]


def _slope(gradient: list[Any], seed: int, steps: np.ndarray) -> jax.Array:
    return _jitted_slope(gradient, seed, tuple(steps.tolist()))


@functools.partial(jax.jit, static_argnums=2)
def _jitted_slope(gradient: list[Any], seed: int, steps: tuple[float, ...]) -> jax.Array:
    pairs = zip(gradient, _direction(gradient, seed, steps), strict=True)
    return _total([jnp.sum(_widen(g) * _widen(v)).real for g, v in pairs])


@jax.jit
def _sizes(gradient: list[Any], params: list[Any]) -> tuple[list[jax.Array], jax.Array]:
    """The norm of each leaf's finite part, and how far the loss moves for a relative change of the
    parameters: its rounding error is in proportion to that, even if the loss itself is near 0."""
    finite = [jnp.nan_to_num(_widen(g), posinf=0, neginf=0) for g in gradient]
    moves = [_norm(g * _widen(p)) ** 2 for g, p in zip(finite, params, strict=True)]
    return list(map(_norm, finite)), jnp.nan_to_num(jnp.sqrt(_total(moves)), posinf=0)


def _norm(x: jax.Array) -> jax.Array:
    largest = jnp.abs(x).max(initial=0)  # Its square could leave the dtype's range.
    return largest * jnp.sqrt(jnp.sum((jnp.abs(x) / jnp.where(largest > 0, largest, 1)) ** 2))


def _total(terms: list[jax.Array]) -> jax.Array:
    return jnp.sum(jnp.array([term.astype(float) for term in terms]))


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(wide(x.dtype))


def _slope_error(slopes: list[float], expected: list[Any], size: float) -> float:
    """`size` is what the planned slopes' root mean square would be, over many directions."""
    ours, theirs = np.array(slopes), np.array(expected, float)
    if not np.isfinite(theirs).all():
        raise _CannotRun("is not finite for these arguments")
    if not np.isfinite(ours).all():
        return math.inf
    difference = math.sqrt(np.mean((ours - theirs) ** 2))
    return difference and difference / (size or math.sqrt(np.mean(theirs**2)))


def _distance(got: Any, expected: Any, floor: float) -> float:
    """Relative to the norm of `expected`, or to `floor`. Infinities and NaNs must match."""
    if jax.dtypes.issubdtype(got.dtype, jax.dtypes.prng_key):
        got, expected = jax.random.key_data(got), jax.random.key_data(expected)
    ours, theirs = (np.asarray(x).astype(complex).ravel() for x in (got, expected))
    finite = np.isfinite(theirs)
    same = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    if not (same and np.isfinite(ours[finite]).all()):
        return math.inf
    difference = float(np.linalg.norm(ours[finite] - theirs[finite]))
    return difference and difference / max(float(np.linalg.norm(theirs[finite])), floor, 1e-300)


def _differs(what: str, error: float, tolerance: float) -> JaxckptError:
    how = f"by {error:.2g}, where rounding explains {tolerance:.0g}"
    if not math.isfinite(error):
        how = "in being finite"
    return JaxckptError(
        f"plan.verify: {what} differs from plain JAX's {how}. Do not train with this plan. If the "
        "loss gives the same result each time that it is called, this is a bug in jaxckpt: please "
        "report it, with the printed plan."
    )
