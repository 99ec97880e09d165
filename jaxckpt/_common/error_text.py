"""The one place that reads what another library's exception says.

These errors have no type of their own. `tests/test_error_text.py` provokes the real ones, and so
fails when their wording changes.
"""

import re

import jax

_SIZE_IN_REFUSAL = re.compile(r"(?:temporaries \(|HLO temp +|to allocate )([\d.]+) ?([KMGT])")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a compiler or a device ran out of memory."""
    is_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return is_xla and str(error).startswith("RESOURCE_EXHAUSTED")


def bytes_asked_for(refusal: BaseException) -> int:
    """The temporaries that a compiler's refusal names, or 0."""
    found = _SIZE_IN_REFUSAL.search(str(refusal))
    return int(float(found[1]) * 1024 ** (1 + "KMGT".index(found[2]))) if found else 0


def names_a_manual_axis(error: BaseException) -> bool:
    """Whether JAX refused a sharding because a `shard_map` has already split one of its axes."""
    return isinstance(error, ValueError | AssertionError) and "Manual" in str(error)


def names_another_mesh(error: ValueError) -> bool:
    """Whether JAX refused an array because its mesh is not the one that is set."""
    return "should match the aval mesh" in str(error)


def refuses_keyword(error: TypeError, name: str) -> bool:
    return f"unexpected keyword argument {name!r}" in str(error)


def lacks_a_keyword(error: TypeError) -> bool:
    return "required keyword-only argument" in str(error)


def changes_a_closed_over_module(error: BaseException) -> bool:
    """Whether Flax refused that. Its class is known by name, so that Flax need not be imported."""
    return type(error).__name__ == "TraceContextError"
