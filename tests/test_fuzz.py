"""Seeds of the fuzzer in `tests/fuzz`. Consecutive ones go through the primitives in turn."""

import pytest

from tests.fuzz.halos import LAYERS, run_network
from tests.fuzz.layouts import run_layout
from tests.fuzz.operations import PRIMITIVES, has_operation
from tests.fuzz.parts import run_parts
from tests.fuzz.steps import run_job
from tests.fuzz.trial import run_trial
from tests.models import mostly_slow


def test_every_primitive_in_the_registry_can_be_fuzzed():
    missing = [name for name in PRIMITIVES if not has_operation(name)]
    assert not missing, "Add an operation for each to tests/fuzz/written.py."


@pytest.mark.parametrize("seed", mostly_slow(range(len(PRIMITIVES)), every=9))
@pytest.mark.compiler_bugs
def test_a_random_program_agrees_with_plain_jax(seed):
    run_trial(seed)


@pytest.mark.slow
def test_an_fft_beside_a_loop_over_slices_runs():
    """With no guard, the CPU compiler gives this seed's FFT a layout that it then cannot run."""
    trial = run_trial(2944)
    assert "fft" in [step.primitive for step in trial.program.steps], "Find another such seed."


@pytest.mark.parametrize("seed", mostly_slow([2, 10, *range(20, 44), 204], every=99))
def test_a_random_step_agrees_with_plain_optax(seed):
    run_job(seed)


@pytest.mark.parametrize("seed", mostly_slow(range(0, 180, 4), every=9))
def test_a_random_loss_is_the_same_on_a_mesh_and_in_microbatches(seed):
    run_parts(seed)


@pytest.mark.parametrize("seed", mostly_slow(range(2 * len(LAYERS)), every=19))
def test_a_random_network_is_the_same_in_strips(seed):
    run_network(seed)


@pytest.mark.parametrize("seed", mostly_slow([*range(24), 161, 341], every=26))
def test_a_random_loss_is_the_same_under_a_random_layout(seed):
    run_layout(seed)


@pytest.mark.compiler_bugs
def test_a_minimum_over_microbatches_keeps_its_gradient_where_the_compiler_rounds_twice():
    run_parts(589)
