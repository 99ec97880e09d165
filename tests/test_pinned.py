"""The host memory that XLA pins for a GPU, and the overlap that is read from a schedule."""

import itertools

import numpy as np
import pytest

from jaxckpt._search.overlapped import overlapped_bytes
from jaxckpt._targets import target
from jaxckpt._targets.hardware import HARDWARE
from jaxckpt._targets.pinned import (
    LIMIT_VARIABLE,
    PREALLOCATE_VARIABLE,
    pinned_limit,
    pool_for,
    setting_for,
)

MIB, GIB = 2**20, 2**30


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)
    monkeypatch.delenv(PREALLOCATE_VARIABLE, raising=False)


def is_served(sizes, limit):
    """A best-fit pool whose regions double, and whose last one ends at the limit."""
    free, region = [], 2 * MIB
    for size in sizes:
        if max(free, default=0) < size:
            if size > limit:
                return False
            fitting = next(region << n for n in itertools.count() if region << n >= size)
            free.append(min(fitting, limit))
            limit, region = limit - free[-1], 2 * region if fitting == region else fitting
        free.sort()
        at = np.searchsorted(free, size)
        free[at] = free[at] - size if free[at] - size >= min(size, 128 * MIB) else 0
    return True


def test_regions_double_and_leave_gaps():
    assert pool_for([], 5 * GIB) == (5 * GIB, 8 * GIB)
    assert pool_for([5 * GIB] * 2) == (13 * GIB, 16 * GIB)
    assert pool_for([5 * GIB] * 20).taken == pinned_limit() == 64 * GIB


def test_every_array_finds_a_place_under_the_advised_limit():
    random, too_tight = np.random.default_rng(0), 0
    for _ in range(200):
        arrays = [int(x) for x in 2 ** random.uniform(20, 33, random.integers(1, 12))] * 3
        temporaries = int(2 ** random.uniform(10, 33))
        needed = pool_for(arrays, temporaries).needed
        limit = int(setting_for(needed).partition("=")[2]) * GIB
        assert is_served([*arrays, temporaries], limit) and needed < 4 * (sum(arrays) + temporaries)
        too_tight += not is_served([*arrays, temporaries], sum(arrays) + temporaries + GIB)
    assert too_tight > 50


def test_a_preallocated_pool_is_one_region(monkeypatch):
    monkeypatch.setenv(PREALLOCATE_VARIABLE, "true")
    assert pool_for([5 * GIB] * 2, GIB) == (11 * GIB, 16 * GIB)


def test_a_pool_that_would_outgrow_this_machine_counts_whole(monkeypatch):
    monkeypatch.setattr(target.Target, "host_share", 14 * GIB)
    here, absent = (target.Target("", HARDWARE["gpu-l4"], (), present=x) for x in (True, False))
    assert [x.host_needs([5 * GIB] * 2) for x in (here, absent)] == [16 * GIB, 13 * GIB]
    monkeypatch.setenv(LIMIT_VARIABLE, "14")
    assert here.host_needs([5 * GIB] * 2) == 13 * GIB


SCHEDULE = """
%product (a: f32[8,8]) -> f32[8,8] {
  %a = f32[8,8]{1,0} parameter(0)
  ROOT %d = f32[8,8]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%trip (x: f32[8,8]) -> f32[8,8] {
  %x = f32[8,8]{1,0} parameter(0)
  %late = (f32[100]{0}, f32[100]{0:S(5)}, u32[]) copy-start(%h)
  %cheap = f32[8,8]{1,0} negate(%x)
  %waited = f32[100]{0} copy-done(%late)
  %early = ((f32[9,10]{1,0:S(5)}, s32[]), f32[1,10]{1,0}, u32[]) fusion-start(%stack, %i)
  %local = ((f32[9,10]{1,0}, s32[]), f32[1,10]{1,0}, u32[]) fusion-start(%other, %i)
  %one = f32[8,8]{1,0} fusion(%x), kind=kCustom, calls=%product
  %two = f32[8,8]{1,0} fusion(%one), kind=kCustom, calls=%product
  ROOT %row = f32[1,10]{1,0} fusion-done(%early)
}

ENTRY %main (y: f32[8,8]) -> f32[8,8] {
  %out = (f32[2]{0:S(5)}, f32[2]{0}, u32[]) copy-start(%y)
  %loop = f32[8,8]{1,0} while(%y), body=%trip, backend_config={"known_trip_count":{"n":"9"}}
  ROOT %sent = f32[2]{0:S(5)} copy-done(%out)
}
"""


def test_a_transfer_overlaps_only_if_a_matmul_runs_before_it_is_waited_for():
    assert overlapped_bytes(SCHEDULE) == 9 * 40 + 8
