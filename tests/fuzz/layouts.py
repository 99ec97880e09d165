"""One seed's random loss under a random layout, against plain JAX on one device."""

import contextlib
import math
import random
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType

import jaxckpt
from benchmarks.measure import error
from jaxckpt._partition import striped
from jaxckpt._rewrites.kernels.choice import KERNELS
from jaxckpt._search.layouts import solving
from jaxckpt._step.driver import planning
from jaxckpt._step.driver.layout_offers import LayoutOffers
from jaxckpt._step.inputs.placement import FACTOR
from jaxckpt._step.variants.sharding import Sharding
from tests.forced import forcing
from tests.fuzz import attention, halos
from tests.fuzz.parts import KEEPING, gradient_in, run_parts
from tests.fuzz.trial import unless_refused
from tests.kernel_stand_ins import standing_in

MESHES = [(2,), (3,), (4,), (4,), (2, 2), (2, 2), (1, 3)]


def random_ways(rng, sites):
    """Mostly a way that splits, and that reads its operands as they are made."""
    made, found, loyalty = {}, {}, rng.choice([0.5, 0.9, 0.97])
    for site in sites:
        held = [made.get(value) for value in site.reads]
        ways = site.ways[1:] or site.ways
        fitting = [
            way
            for way in ways
            if all(a == b for a, b in zip(held, way.inputs, strict=True) if isinstance(a, int))
        ]
        found[site] = rng.choice(fitting if fitting and rng.random() < loyalty else site.ways)
        made.update(zip(site.makes, found[site].outputs, strict=True))
    return found


@contextlib.contextmanager
def forcing_layouts(rng=None, factors=None):
    """Steps take a layout: a random one, or with no `rng` the solver's. Yields those taken."""
    taken = []

    def choose(program, decide, searched):
        if (offers := LayoutOffers.of(program)) is None:
            return decide(None)
        sizes, axis = dict(program.job.placement.mesh.shape), program.job.placement.axis
        if sizes == {axis: 4} and (rng.random() < 0.3 if factors is None and rng else factors):
            sizes = {axis: 2, FACTOR: 2}
        taken.append(offers.on_mesh(tuple(sizes.items()), is_lean=False).spreading)
        return decide(taken[-1])

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(planning, "in_best_layout", choose))
        if rng:
            ways = lambda sites, prices: random_ways(rng, sites)  # noqa: E731
            stack.enter_context(mock.patch.object(solving, "cheapest_ways", ways))
        yield taken


@contextlib.contextmanager
def with_kernel(way):
    """Steps run attention as `standing_in` has it, and with a kernel if `way` names one."""
    names = [way] * (way in KERNELS)
    with standing_in(way), mock.patch("jaxckpt._variants.attention.names_for", lambda *_: names):
        yield


def with_rings(are_on=True):
    """Keys of any size go round a ring."""
    least = 0 if are_on else math.inf
    return mock.patch.multiple(striped, LEAST_RING_BYTES=least, _LEAST_RING_RATIO=0)


def random_mesh(rng):
    shape, kind = rng.choice(MESHES), rng.choice([AxisType.Auto, AxisType.Explicit])
    names = rng.sample(["rows", "dp"], len(shape))
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)


def run_layout(seed):
    """Raises if the step differs. Half of all seeds are `parts.py`'s losses, which have every
    primitive. The others have halos or attention. Returns the kind of loss, and the layouts."""
    rng = random.Random(f"layout {seed}")
    with forcing_layouts(rng) as taken:
        if seed % 2:
            run_parts(seed // 2, random_mesh(rng))
            return "primitives", taken
        kind = _network if seed % 4 == 0 else _attention
        for _ in range(40):
            if kind(seed // 4, rng):
                return kind.__name__[1:], taken
    raise AssertionError(f"Seed {seed} found no loss that plain JAX runs.")


def _network(number, rng):
    names = list(halos.LAYERS)
    layers = [names[number % len(names)], *rng.choices(names, k=rng.randint(1, 2))]
    space = rng.choice([[45], [64], [37], [48], [24, 20], [19, 26]])
    shape = rng.choice([1, 1, 2]), *space, halos.CHANNELS
    network = halos.Network(2 * rng.randrange(10**6), shape, rng.sample(layers, len(layers)), False)
    with jax.enable_x64(True):
        return _compare(
            lambda *args: network.loss(*args)[0], *network.arguments(), rng, 1e-8, network
        )


def _attention(number, rng):
    case = attention.draw(rng)._replace(dtype="float32", scaling="scale", fill=-1e30)
    case = case._replace(masking="where") if case.masking == "add" else case
    loss, params, data = attention.build(case, number)
    with attention.at_small_sizes(), with_kernel(case.way), with_rings(number % 2):
        return _compare(loss, params, data, rng, 5e-4, case)


def _compare(loss, params, batch, rng, tolerance, case):
    """False if plain JAX cannot run the loss, or gets no finite gradient."""
    expected = unless_refused(lambda: jax.jit(jax.value_and_grad(loss))(params, batch))
    if expected is None or not all(np.isfinite(x).all() for x in jax.tree.leaves(expected)):
        return False
    if not any(map(np.any, jax.tree.leaves(expected))):  # The network has cropped all its rows.
        return False
    fields = {"mesh": random_mesh(rng), "microbatches": rng.choice([1, 1, 1, 2])}
    fields |= {"budget": "1GiB"} if rng.random() < 0.3 else {}
    try:
        with forcing([Sharding], rng.choice, rng.choice, pads=True):
            step = jaxckpt.train_step(loss, KEEPING, skip_nonfinite=False, **fields)
            state = step.init(params, batch=batch)
            assert "peak" in str(step.plan(state, batch))
            state, metrics = step(state, batch)
        got = metrics["loss"], gradient_in(state)
        assert (found := error(got, expected)) < tolerance, f"Off by {found}"
    except Exception as failure:
        failure.add_note(f"{case} with {fields}")
        raise
    return True
