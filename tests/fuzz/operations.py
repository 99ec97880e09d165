"""For each primitive in the planner's registry, ways to use it.

An operation takes a `Scope` and two real arrays of one shape with three axes, which may be the same
array. It returns any arrays. Most are derived from the primitive's function in `jax.lax`, so a new
rule is fuzzed as soon as it is in the registry. `tests/test_fuzz.py` fails if that cannot be done.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxckpt import _compat
from jaxckpt._graph import primitives
from jaxckpt._graph.axis_rules import ATTENTION, ATTENTION_BACKWARD, ATTENTION_FORWARD, PART_OF_BITS
from jaxckpt._graph.control_flow import ADAPTERS
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.equations import equations
from jaxckpt._graph.held import HELD
from tests.fuzz.written import WRITTEN

_PURE = {n for n, each in primitives.PRIMITIVES.items() if primitives.Trait.PURE in each.traits}
_WITH_BODIES = {*ADAPTERS, *CUSTOM_DERIVATIVES, *HELD, "optimization_barrier"}
# Those that this release of JAX has. `lax.expand_dims` is a broadcast in every one.
_KNOWN = {each.name for each in gc.get_objects() if type(each) is Primitive}
# Only a rewrite makes these, so they are in `attention.py` and `parts.py`.
OWN = {ATTENTION, ATTENTION_FORWARD, ATTENTION_BACKWARD, PART_OF_BITS}
PRIMITIVES = sorted(_PURE & _KNOWN - OWN | _WITH_BODIES)


@dataclasses.dataclass
class Scope:
    """What an operation may use besides its operands."""

    rng: random.Random
    w: Any  # A square matrix, as wide as the last axis.
    key: Any
    flag: Any  # A boolean that is not known while tracing.
    body: Callable  # More operations, from an array and a `w` to an array like the first.

    def axis(self):
        return self.rng.randrange(3)

    def pick(self, *choices):
        return self.rng.choice(choices)

    def indices(self, shape, low, high):
        return np.random.default_rng(self.rng.randrange(99)).integers(low, high, shape, np.int32)


def primitives_in(eqns):
    return {_compat.name_of(inner) for eqn in eqns for inner in equations(eqn)}


def _integers(x):
    return (jnp.tanh(x) * 3.7 + 4).astype(jnp.int32)


# How a real array becomes an operand. The narrower domains are for functions such as `acosh`.
OPERANDS = {
    "real": lambda x: x,
    "fraction": lambda x: jnp.tanh(x) * 0.4 + 0.5,
    "above one": lambda x: jnp.tanh(x) * 0.4 + 1.6,
    "complex": lambda x: lax.complex(*(y.astype(float) for y in (jnp.cos(x) / 2, jnp.sin(x)))),
    "integer": _integers,
    "boolean": lambda x: x > 0.1,
}
_REAL = ("real", "fraction", "above one")

# Arguments other than operands, by the names that `jax.lax` has for them.
ARGUMENTS = {
    **dict.fromkeys(["axis", "dimension"], Scope.axis),
    **dict.fromkeys(["axes", "dimensions"], lambda s: tuple(s.rng.sample(range(3), s.pick(1, 2)))),
    "permutation": lambda s: s.rng.sample(range(3), 3),
    "index_dtype": lambda s: jnp.int32,
    "reverse": lambda s: s.pick(False, True),
    "k": lambda s: 1,
}


def _call(function, kind, scope, a, b):
    operands, keywords = [], {}
    arrays = itertools.cycle([a, b, a * b])
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ARGUMENTS and parameter.kind is not parameter.POSITIONAL_ONLY:
            keywords[name] = ARGUMENTS[name](scope)
        elif parameter.default is parameter.empty:
            operands.append(OPERANDS[kind](next(arrays)))
    if kind == "integer" and function in (lax.div, lax.rem):
        operands[1] += 1  # What a division by 0 gives is up to the compiler.
    return function(*operands, **keywords)


def _is_usable(name, operation):
    """Whether it traces to the primitive, and has finite results on ordinary numbers."""
    x = np.linspace(-3, 3, 8, dtype=np.float32).reshape(2, 2, 2)

    def run(x):
        return jax.tree.leaves(operation(Scope(random.Random(0), *[None] * 4), x, x[::-1] / 2))

    with contextlib.suppress(Exception):  # JAX refuses a dtype in many ways.
        traced = jax.jit(run).trace(x)
        if name in primitives_in(traced.jaxpr.eqns):
            return all(np.isfinite(y).all() for y in traced.lower().compile()(x))
    return False


@functools.cache
def _derived(name, kind):
    """The operation from `jax.lax` on that kind of operand, if it is usable."""
    spellings = (name, f"bitwise_{name}")
    modules = itertools.product((lax, lax.linalg), spellings)
    function = next(filter(None, (getattr(module, each, None) for module, each in modules)), None)
    operation = functools.partial(_call, function, kind)
    with jax.enable_x64(False):
        return operation if function and _is_usable(name, operation) else None


def has_operation(name):
    """It tries no more kinds of operand than it must, since each takes a compilation."""
    return bool(WRITTEN[name]) if name in WRITTEN else any(_derived(name, x) for x in OPERANDS)


@functools.cache
def operations(name):
    """Those that use the primitive of that name."""
    if name in WRITTEN:
        return WRITTEN[name]
    found = []
    for kind in OPERANDS:
        if not (kind in _REAL and found) and (operation := _derived(name, kind)):
            found.append(operation)
    return found
