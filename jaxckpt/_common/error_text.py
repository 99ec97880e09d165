"""The one place that reads what another library's exception says.

These errors have no type of their own. `tests/test_error_text.py` provokes the real ones, and so
fails when their wording changes.
"""

import re
from typing import NamedTuple

import jax

# A TPU's compiler reports the total in two forms. Its "temporaries" include the arguments.
_TPU_TOTAL = re.compile(r"(?:HLO temporaries \(|Used )([\d.]+)([KMGT])")
_TPU_SPACE = re.compile(r"memory space (\w+)|(?i:(vmem)oom)")
_AUTOTUNING = re.compile(r"Autotuning failed|All configs failed")


class Refusal(NamedTuple):
    """A compiler's report that some memory ran out."""

    space: str  # "hbm" for device memory, or else "host", "vmem" and the like.
    total: int  # The bytes that the program needs there, or 0 if the report does not say.


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def last_line(error: BaseException) -> str:
    """The last line of `error`. For a callback's error, that is the exception that it raised."""
    return str(error).strip().rpartition("\n")[2]


def names_a_deleted_array(error: BaseException) -> bool:
    """Whether a program refused to start because an argument was deleted or donated."""
    return bool(re.search("deleted|donat", first_line(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a compiler or a device ran out of memory, also while a GPU autotuned kernels."""
    text = str(error) if isinstance(error, jax.errors.JaxRuntimeError) else ""
    in_autotuning = bool(_AUTOTUNING.search(text)) and "out of memory" in text.lower()
    return text.startswith("RESOURCE_EXHAUSTED") or in_autotuning


def refusal_in(error: BaseException) -> Refusal:
    """The memory space and the size that an out-of-memory error reports."""
    space, size = _TPU_SPACE.search(first_line(error)), _TPU_TOTAL.search(str(error))
    return Refusal(
        (space[1] or space[2]).lower() if space else "hbm",
        int(float(size[1]) * 1024 ** (1 + "KMGT".index(size[2]))) if size else 0,
    )


def names_another_mesh(error: ValueError) -> bool:
    """Whether JAX refused an array because its mesh is not the one that is set."""
    return "should match the aval mesh" in str(error)


def refuses_keyword(error: TypeError, name: str) -> bool:
    return f"unexpected keyword argument {name!r}" in str(error)


def lacks_a_keyword(error: TypeError) -> bool:
    return "required keyword-only argument" in str(error)


def changes_a_closed_over_module(error: BaseException) -> bool:
    """Whether Flax refused a change to a closed-over module. Matching by name saves an import."""
    return type(error).__name__ == "TraceContextError"
