"""One of two processes that count what their start costs: `python -m tests.restarted RANK PORT`."""

import collections
import contextlib
import json
import sys
from unittest import mock

import jax
import numpy as np
import optax
from jax._src import compiler
from jax.experimental.multihost_utils import sync_global_devices

import jaxckpt
from jaxckpt._search.graph_search import Search
from tests.models import deep
from tests.worker import join


@contextlib.contextmanager
def counting():
    """Count the searches, and the compilations of steps and gradients."""
    counts, compile, search = (
        collections.Counter(),
        compiler.backend_compile_and_load,
        Search.options,
    )

    def compiling(backend, module, *args):
        name = str(module.operation.attributes["sym_name"])
        counts.update(["compilations"] * ("train_step" in name or "loss" in name))
        return compile(backend, module, *args)

    with (
        mock.patch.object(compiler, "backend_compile_and_load", compiling),
        mock.patch.object(Search, "options", lambda *x: counts.update(["searches"]) or search(*x)),
    ):
        yield counts


if __name__ == "__main__":
    join(*map(int, sys.argv[1:]))
    loss, params, x = deep(depth=2, rows=1024)
    mesh, losses = jax.sharding.Mesh(jax.devices(), "data"), []
    with counting() as counts:
        step = jaxckpt.train_step(loss, optax.adam(0.01), mesh=mesh, budget="min")
        state = step.init(jax.device_get(params), batch=np.asarray(x))
        for _ in range(2):
            state, metrics = step(state, np.asarray(x))
            losses.append(float(metrics["loss"]))
    unchecked = jaxckpt.train_step(loss, optax.adam(0.01), mesh=mesh)
    whole = unchecked(unchecked.init(jax.device_get(params)), np.asarray(x))[0]
    if jax.process_index() == 0:  # A report must not wait for the other process.
        str(step.plan(state, np.asarray(x)))
        str(unchecked.plan(whole, np.asarray(x)))
    sync_global_devices("done")
    print("results", json.dumps([counts, losses]), flush=True)
