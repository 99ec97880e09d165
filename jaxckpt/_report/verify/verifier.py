"""Checking a planned gradient against plain JAX, in far less memory than the plain gradient needs.

Forward mode keeps no activations. For a direction `v` it gives the slope `gradient . v`, which is
compared with the same product of the planned gradient. If `v` is standard normal, the difference of
the two has the size of the gradient's error, so a few directions estimate that error.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt import _compat
from jaxckpt._common import error_text
from jaxckpt._common.dtypes import is_inexact
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._graph.equations import equations_of, makes_checks
from jaxckpt._report.verify.comparison import Comparison
from jaxckpt._report.verify.numbers import direction, distance, finite_norms, nudged, slopes_by_leaf

_SEEDS = range(4)
_MOST_GROUPS = 16  # Each group of leaves has directions of its own, so that no error is diluted.
_LARGEST_STEP = 2**-4  # The scale of a direction's elements, which keeps float16 in range.
_NOISE_MARGIN = 4


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `Plan.verify` found. An error is relative, and None if it could not be measured.

    Attributes:
        value_error: That of the loss, or of another result if that is larger.
        gradient_error: That of the gradient, in the group of leaves where it is largest.
        unchecked: A sentence for each thing that could not be checked.
    """

    value_error: float | None
    gradient_error: float | None
    unchecked: tuple[str, ...]


class _Precision(NamedTuple):
    eps: float
    value: float  # This and `gradient` are the relative errors that rounding explains.
    gradient: float
    # A leaf's gradient may be 0 but for rounding, so each is judged as if its norm were at least
    # this share of the largest leaf's.
    small_leaf: float


_PRECISION_BY_BYTES = {
    8: _Precision(eps=2**-52, value=1e-9, gradient=1e-6, small_leaf=1e-6),
    4: _Precision(eps=2**-23, value=1e-4, gradient=1e-3, small_leaf=1e-2),
    2: _Precision(eps=2**-10, value=2e-2, gradient=5e-2, small_leaf=1e-1),
}


class _UncheckedError(Exception):
    """A value or a gradient cannot be checked here. The message says why."""


def verify(comparison: Comparison, options: dict[str, Any], room: int) -> Verification:
    """Run the check, compiling with `options`. Skip any plain program of over `room` bytes."""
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
        self.planned, self.plain = comparison.planned, comparison.plain
        self.arguments = comparison.params, comparison.rest
        self.options, self.room, self.unchecked = options, room, list(comparison.left_out)
        self.fetching, self.has_whole_gradient = comparison.fetching, comparison.has_whole_gradient
        jaxpr = jax.make_jaxpr(self.fetching(self.plain))(*self.arguments)
        self.has_checks = makes_checks(jaxpr)
        self.of_loss, self.of_others = _precision(jaxpr, 1), _precision(jaxpr, len(jaxpr.out_avals))

    def run(self) -> Verification:
        if not self.arguments[0]:
            return self._verify_value_alone()
        both = jax.value_and_grad(self.planned, has_aux=True)
        try:
            if self.has_whole_gradient:
                results, gradient = self._compile(both, room=0)()
            else:
                results, gradient = self._run_if_it_fits(both, [()])[0]
        except _UncheckedError:
            self.unchecked.append("The gradient: as a whole, it does not fit the device.")
            return self._verify_value_alone()
        probes = _Probes(np.asarray(finite_norms(gradient), float), self.of_loss)
        slopes = probes.slopes_of(gradient)
        del gradient  # The directions need the gradient's memory.

        value_error, gradient_error = self._checked_value(results), None
        try:
            gradient_error = self._gradient_error(probes, slopes)
        except _UncheckedError as cause:
            self.unchecked.append(f"The gradient: {cause}.")
        return Verification(value_error, gradient_error, tuple(self.unchecked))

    def _verify_value_alone(self) -> Verification:
        value_error = self._checked_value(self._compile(self.planned, room=0)())
        return Verification(value_error, None, tuple(self.unchecked))

    def _checked_value(self, results: Any) -> float | None:
        try:
            return self._value_error(results)
        except _UncheckedError as cause:
            self.unchecked.append(f"The value: the plain loss {cause}.")
            return None

    def _compile(self, fun: Callable[..., Any], *more: Any, room: int) -> Callable[..., Any]:
        """Compile `fun(params, rest, *more)` to a function of `more`. A `room` of 0 is no limit."""
        fun = self.fetching(fun)
        checked = checkify.checkify(fun) if self.has_checks else fun
        compiled = jax.jit(checked).lower(*self.arguments, *more).compile(self.options)
        sizes: Any = compiled.memory_analysis()
        peak = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        if 0 < room < peak:
            raise _UncheckedError("does not fit the device")

        def run(*more: Any) -> Any:
            result = jax.block_until_ready(compiled(*self.arguments, *more))
            if not self.has_checks:
                return result
            result[0].throw()
            return result[1]

        return run

    def _run_if_it_fits(self, fun: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
        """The result of `fun` for each of `calls`. Raises `_UncheckedError` if it does not fit."""
        try:
            run = self._compile(fun, *calls[0], room=self.room)
            return [run(*more) for more in calls]
        except jax.errors.JaxRuntimeError as error:
            if not error_text.is_out_of_memory(error):
                raise
            raise _UncheckedError("does not fit the device") from error

    def _nearby(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `fun` to take a seed after `rest`, and to nudge the last bits of its arguments."""

        def nearby(params: list[Any], rest: Any, seed: Any, *more: Any) -> Any:
            return fun(*nudged((params, rest), seed, self.of_loss.eps), *more)

        return nearby

    def _value_error(self, results: Any) -> float | None:
        ours, plain = _named(results), _named(self._run_if_it_fits(self.plain, [()])[0])
        calls = [(seed,) for seed in _SEEDS]
        nearby = functools.cache(lambda: self._run_if_it_fits(self._nearby(self.plain), calls))
        errors = []
        for name, expected in plain.items():
            error, what = distance(ours[name], expected), name
            tolerance = (self.of_loss if name == "the loss" else self.of_others).value
            if error <= tolerance:
                errors.append(error)
                continue
            noise = max(distance(_named(each)[name], expected) for each in nearby())
            if is_inexact(expected) and not expected.shape:
                what = f"{name} ({ours[name]} against {expected})"
            self._excuse_or_raise(what, error, tolerance, noise)
        return max(errors, default=None)

    def _gradient_error(self, probes: "_Probes", slopes: np.ndarray) -> float | None:
        """The gradient's error against forward mode. The two modes may rightly differ where
        cotangents are rounded or NaN, so on a mismatch the plain gradient decides, if it fits."""
        excuse, measure, expected = "", self._forward_slopes, None
        try:
            expected = measure(probes, nearby=False)
        except _UncheckedError as cause:
            excuse = f"plain forward mode {cause}"
        if expected is None or not probes.error(slopes, expected) <= self.of_loss.gradient:
            try:
                expected, measure = self._reverse_slopes(probes, nearby=False), self._reverse_slopes
            except _UncheckedError as cause:
                if expected is None:
                    raise _UncheckedError(f"{excuse}, and the plain gradient {cause}") from None
        if not np.isfinite(expected).all():
            raise _UncheckedError("in plain JAX it is not finite for these arguments")
        if (error := probes.error(slopes, expected)) <= self.of_loss.gradient:
            return error
        if not math.isfinite(error) and measure == self._forward_slopes:
            raise JaxckptError(
                "plan.verify: the gradient is not finite, although plain forward mode is. The "
                "plain gradient may not be finite either, as with jnp.where around a square root, "
                "but it does not fit here. Verify a plan for a smaller batch to find out."
            )
        try:
            noise = probes.error(measure(probes, nearby=True), expected)
        except _UncheckedError:
            noise = 0
        self._excuse_or_raise("the gradient", error, self.of_loss.gradient, noise)
        return None

    def _excuse_or_raise(self, what: str, error: float, tolerance: float, noise: float) -> None:
        """Raise, unless `noise` explains `error`, as it may where terms cancel at an optimum."""
        if math.isfinite(error) and error <= _NOISE_MARGIN * noise < math.inf:
            self.unchecked.append(
                f"The exactness of {what}: it differs by {error:.2g}, but plain JAX's own moves by "
                f"{noise:.2g} when the arguments change in their last bits."
            )
            return
        how = f"by {error:.2g}, where rounding explains {tolerance:.0g}"
        raise JaxckptError(
            f"plan.verify: {what} differs from plain JAX's "
            f"{how if math.isfinite(error) else 'in being finite'}. Do not train with this plan. "
            "If the loss gives the same result each time that it is called, this is a bug in "
            "jaxckpt: please report it, with the printed plan."
        )

    def _forward_slopes(self, probes: "_Probes", nearby: bool) -> np.ndarray:
        def slope(params: list[Any], rest: Any, seed: Any, steps: Any) -> jax.Array:
            tangents = direction(params, seed, steps)
            return jax.jvp(lambda params: self.plain(params, rest)[0], [params], [tangents])[1]

        calls = [(seed, probes.steps * group) for seed in _SEEDS for group in probes.groups]
        try:
            if nearby:
                found = self._run_if_it_fits(self._nearby(slope), [(x[0], *x) for x in calls])
            else:
                found = self._run_if_it_fits(slope, calls)
        except (TypeError, NotImplementedError) as error:  # The loss traces, so jvp is at fault.
            cause = error_text.first_line(error).rstrip(".")
            raise _UncheckedError(f"is not defined for this loss ({cause})") from error
        return np.array(found, float).reshape(len(_SEEDS), -1)

    def _reverse_slopes(self, probes: "_Probes", nearby: bool) -> np.ndarray:
        fun = jax.grad(self.plain, has_aux=True)
        if nearby:
            found = self._run_if_it_fits(self._nearby(fun), [(0,)])
        else:
            found = self._run_if_it_fits(fun, [()])
        return probes.slopes_of(found[0][0])


class _Probes:
    """A direction for each seed and group, for a gradient whose leaves have these `norms`."""

    def __init__(self, norms: np.ndarray, precision: _Precision) -> None:
        # Scale the directions so that each leaf counts alike, however small its gradient is.
        judged_by = np.maximum(norms, precision.small_leaf * norms.max() or 1)
        self.steps = _LARGEST_STEP * judged_by.min() / judged_by
        count = min(len(norms), _MOST_GROUPS)
        self.groups = np.arange(len(norms)) % count == np.arange(count)[:, None]
        # The root mean square of each group's slope over many directions, or 0 with no gradient.
        self.sizes = np.sqrt(self.groups @ (self.steps * judged_by) ** 2) * norms.any()

    def slopes_of(self, gradient: list[Any]) -> np.ndarray:
        by_leaf = np.array([slopes_by_leaf(gradient, seed, self.steps) for seed in _SEEDS], float)
        with np.errstate(invalid="ignore"):
            return np.stack([by_leaf[:, group].sum(1) for group in self.groups], 1)

    def error(self, slopes: np.ndarray, expected: np.ndarray) -> float:
        if not (np.isfinite(slopes).all() and np.isfinite(expected).all()):
            return math.inf
        differences = np.sqrt(np.mean((slopes - expected) ** 2, 0))
        return float((differences / self.sizes).max() if self.sizes.all() else differences.any())


def _named(results: tuple[Any, dict[str, Any]]) -> dict[str, Any]:
    return {"the loss": results[0], **results[1]}


def _precision(closed: Any, results: int) -> _Precision:
    """The tolerances for the narrowest float that a program's first `results` are computed with."""
    jaxpr, _ = _compat.open_jaxpr(closed)
    jaxpr, _ = dce_jaxpr(jaxpr, [at < results for at in range(len(jaxpr.outvars))])
    eqns = equations_of(jaxpr)
    avals: list[Any] = [var.aval for eqn in eqns for var in (*eqn.invars, *eqn.outvars)]
    least = min((jnp.finfo(a.dtype).bits // 8 for a in avals if is_inexact(a)), default=4)
    # By default, an accelerator multiplies float32 matrices with fewer bits.
    reduced = least == 4 and jax.default_backend() != "cpu"
    return _PRECISION_BY_BYTES[2 if reduced else max(least, 2)]
