"""Each test provokes a real error whose wording jaxckpt reads, and fails if that has changed."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxckpt._common import error_text


def raised(call):
    try:
        call()
    except Exception as error:
        return error
    pytest.fail("It no longer raises.")


def test_an_argument_that_is_gone_is_told_from_a_failure_while_running():
    x = jnp.ones(2)
    twice = jax.jit(lambda a, b: (a + 1, b + 1), donate_argnums=(0, 1))
    assert error_text.names_a_deleted_array(raised(lambda: twice(x, x)))


def test_running_out_of_memory():
    error = raised(lambda: jax.jit(lambda x: jnp.full((2**30, 2**27), x))(1.0).block_until_ready())
    assert error_text.is_out_of_memory(error)
    assert not error_text.is_out_of_memory(ValueError(str(error)))


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("RESOURCE_EXHAUSTED: for HLO temporaries (1.50G) exceeds", ("hbm", 3 * 2**29)),
        ("RESOURCE_EXHAUSTED: in memory space hbm. Used 2.00G of 1.00G hbm.", ("hbm", 2**31)),
        ("RESOURCE_EXHAUSTED: in memory space host. Used 2.00G of 1.00G host.", ("host", 2**31)),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while", ("vmem", 0)),
        ("RESOURCE_EXHAUSTED: E1001: CompileTimeScopedVmemOom:", ("vmem", 0)),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00 GiB.", ("hbm", 0)),
        ("INTERNAL: Autotuning failed for HLO: dot with error: Out of memory", ("hbm", 0)),
        ("NOT_FOUND: All configs failed during profiling.\n  Out of memory while", ("hbm", 0)),
    ],
)
def test_an_accelerators_refusal(text, refusal):
    """These need the hardware, or its compiler, to provoke."""
    error = jax.errors.JaxRuntimeError(text)
    assert error_text.is_out_of_memory(error)
    assert error_text.refusal_in(error) == refusal


def test_autotuning_that_fails_for_another_reason_is_no_refusal():
    error = jax.errors.JaxRuntimeError("INTERNAL: Autotuning failed: no kernel for this dtype")
    assert not error_text.is_out_of_memory(error)


def test_keywords():
    def update(*, needed):
        pass

    surplus, lacking = raised(lambda: update(needed=1, value=2)), raised(update)
    assert error_text.refuses_keyword(surplus, "value")
    assert error_text.lacks_a_keyword(lacking)
    assert not error_text.refuses_keyword(surplus, "needed")
    assert not error_text.lacks_a_keyword(surplus)


def test_changing_a_module_that_is_closed_over():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    error = raised(lambda: jax.make_jaxpr(lambda x: dropout(x))(jnp.ones(4)))
    assert error_text.changes_a_closed_over_module(error)
