import re

import jax
import numpy as np
import pytest

from tests.worker import (
    contrastive,
    masked_mean,
    results_of,
    train,
    train_as_planned,
    train_on_one_row,
    train_whole_batches,
    two_processes,
)


@pytest.mark.slow
def test_two_processes_agree_with_one_and_end_when_a_peer_dies(tmp_path):
    with two_processes("tests.worker", [tmp_path, ""]) as workers:
        mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
        expected = train(mesh, "synchronous", True)[1]
        on_one_device = train_as_planned(mesh, None)[1]
        first, second = map(results_of, workers)
    assert first == second
    assert "segments" in first[0][0]
    for _, losses in first[:2]:
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert re.search(r"params\[\*\] .* P\('data'\)", first[2][0])
    np.testing.assert_allclose(first[2][1], on_one_device, rtol=1e-3)
    for loss, (_, losses) in zip((masked_mean, contrastive), first[3:5], strict=True):
        np.testing.assert_allclose(losses, train_whole_batches(loss), rtol=1e-4)
    assert re.search(r"splits axis 1 of f32\[1,512,", first[5][0])
    np.testing.assert_allclose(first[5][1], train_on_one_row()[1], rtol=1e-4)
    assert workers[0].returncode != 0
