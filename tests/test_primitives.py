"""Every primitive that JAX registers has a rule, or a reason to have none."""

import subprocess
import sys

from jaxckpt._graph.control_flow import ADAPTERS
from jaxckpt._graph.custom import CUSTOM_DERIVATIVES
from jaxckpt._graph.held import HELD
from jaxckpt._graph.primitives import PRIMITIVES
from jaxckpt._graph.without_rules import REASONS

# In a process of its own, since other libraries and Pallas's kernels register theirs too.
LISTING = """
import gc, jax, jax.experimental.checkify, jax.export, jax.nn, jax.scipy.linalg, jax.scipy.special
from jax.extend.core import Primitive
print(*(each.name for each in gc.get_objects() if isinstance(each, Primitive)))
"""
WITH_RULES = {name for name, each in PRIMITIVES.items() if each.axis_rule}


def test_every_primitive_has_a_verdict():
    names = set(subprocess.check_output([sys.executable, "-c", LISTING], text=True).split())
    followed = {*ADAPTERS, *HELD, *CUSTOM_DERIVATIVES, "optimization_barrier"}
    assert len(names) > 200
    assert not names - WITH_RULES - followed - REASONS.keys(), "See CONTRIBUTING.md."


def test_none_has_both():
    assert not WITH_RULES & REASONS.keys()
