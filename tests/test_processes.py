import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.worker import (
    contrastive,
    masked_mean,
    train,
    train_as_planned,
    train_on_one_row,
    train_whole_batches,
)


@pytest.mark.slow
def test_two_processes_agree_with_one_and_end_when_a_peer_dies(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.worker", str(rank), str(port)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"JAXCKPT_CACHE_DIR": cache},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, cache in enumerate([str(tmp_path), ""])
    ]
    try:
        mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
        expected = train(mesh, "synchronous", True)[1]
        on_one_device = train_as_planned(mesh, None)[1]
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (json.loads(out.split("results ")[1].splitlines()[0]) for out in outputs)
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
