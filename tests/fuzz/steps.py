"""One seed's training step: a model, an optimizer, a mesh and variants, against plain optax."""

import contextlib
import dataclasses
import functools
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import jaxckpt
from jaxckpt._step.variants.early_update import EarlyUpdate
from jaxckpt._step.variants.sharding import Sharding
from jaxckpt._step.variants.streaming import Streaming
from jaxckpt._targets.hardware import Hardware
from tests.forced import forcing, plain_training, with_a_host

ROWS = 24
_rate = optax.cosine_decay_schedule(0.05, 10)


def _in_bfloat16(x):
    return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _muon_on_stacks():
    def dimensions(params):
        numbers = optax.contrib.MuonDimensionNumbers
        return jax.tree.map(
            lambda x: numbers(x.ndim - 2, x.ndim - 1) if x.ndim > 1 else None, params
        )

    return optax.contrib.muon(0.02, muon_weight_dimension_numbers=dimensions)


def _across_layers():
    """Each layer of a stack moves by the running sum of the gradients before it."""
    return optax.stateless_with_tree_map(lambda g, _: -0.02 * jnp.cumsum(g, 0) if g.ndim else -g)


OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1),
    "nesterov": lambda: optax.sgd(_rate, momentum=0.9, nesterov=True),
    "adamw": lambda: optax.adamw(_rate, eps=1e-4, weight_decay=0.1, mask=_matrices),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(_rate, eps=1e-4),
    "adafactor": lambda: optax.adafactor(0.02, min_dim_size_to_factor=4, eps=1e-8),
    "muon": lambda: optax.contrib.muon(0.02),
    "muon on stacks": _muon_on_stacks,
    "lamb": lambda: optax.lamb(0.02, eps=1e-4),
    "novograd": lambda: optax.novograd(0.02, eps=1e-4),
    "sm3": lambda: optax.sm3(0.02),
    "clipped": lambda: optax.chain(optax.clip_by_global_norm(0.05), optax.adam(0.02, eps=1e-4)),
    "unitwise": lambda: optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(0.5)),
    "centralized": lambda: optax.chain(optax.centralize(), optax.sgd(0.1)),
    "averaged": lambda: optax.chain(optax.sgd(0.1), optax.ema(0.9)),
    "noisy": lambda: optax.chain(optax.add_noise(1e-3, 0.5, key=3), optax.sgd(0.1)),
    "flattened": lambda: optax.flatten(optax.adam(0.02, eps=1e-4)),
    "if finite": lambda: optax.apply_if_finite(optax.sgd(0.1, momentum=0.5), 3),
    "every second": lambda: optax.MultiSteps(optax.sgd(0.1), 2),
    "schedule free": lambda: optax.contrib.schedule_free_sgd(0.1),
    "across layers": _across_layers,
}
_SMOOTH = ["sgd", "nesterov", "averaged"]  # Rounding to 16 bits moves their results little.
# The size of "data", and of "model".
MESHES = [None, None, (2,), (3,), (4,), (2, 2), (2, 2)]
LAYERS = ["dense", "dense", "stack", "stack", "indexed", "tied", "shared", "frozen", "mixer"]


@dataclasses.dataclass(frozen=True)
class Job:
    seed: int
    layers: tuple[str, ...]
    width: int
    optimizer: str
    frozen_layer: int | None
    mesh: tuple[int, ...] | None
    explicit: bool
    weighted: bool
    fields: dict
    given_as: str

    @classmethod
    def of(cls, rng, seed):
        mesh, narrow = rng.choice(MESHES), rng.random() < 0.15
        fields = {
            "clip_norm": rng.choice([None, 0.05]),
            "skip_nonfinite": rng.random() < 0.6,
            "microbatches": rng.choice([1, 1, 1, 2, 3, 4]),
        }
        if narrow:
            fields["accumulation"] = "mixed_precision"
        if mesh and rng.random() < 0.2:
            fields |= {"sync": "overlapped", "bucket_size": 2048}
        layers = tuple(rng.choices(LAYERS, k=rng.randint(2, 4)))
        names = _SMOOTH if narrow else list(OPTIMIZERS)
        return cls(
            seed=seed,
            layers=layers,
            width=rng.choice([12, 12, 16, 18]),
            optimizer=names[seed % len(names)],
            frozen_layer=rng.choice([None, None, rng.randrange(len(layers))]),
            mesh=mesh,
            explicit=rng.random() < 0.4,
            weighted=rng.random() < 0.4,
            fields=fields,
            given_as=rng.choice(["numpy", "jax", "taken", "function"]),
        )

    @property
    def is_narrow(self):
        return "accumulation" in self.fields

    def arrays(self):
        """Parameters, frozen weights and four batches. One may hold a NaN, and one is short."""
        rng, width = np.random.default_rng(self.seed), self.width
        dtype = np.float32 if self.is_narrow else np.float64

        def normal(*shape):
            return (rng.normal(size=shape) / np.sqrt(shape[-2:][0])).astype(dtype)

        def layer(kind):
            stack = (int(rng.integers(2, 5)),) if kind in ("stack", "indexed") else ()
            hidden = width if kind in ("shared", "mixer") else int(rng.choice([7, 12, 24]))
            up, down = normal(*stack, width, hidden), normal(*stack, hidden, width)
            return {"up": up, "bias": normal(*stack, hidden), "down": down}

        params = {"embed": normal(13, width), "layers": list(map(layer, self.layers))}
        params |= {
            "unused": normal(4, width),
            "gain": np.ones((1,) * (self.optimizer == "sm3"), dtype),
        }
        batches = [
            {
                "tokens": rng.integers(13, size=ROWS).astype(np.int32),
                "target": normal(ROWS, 13),
                "mask": (np.arange(ROWS) > 7) & (rng.random(ROWS) < 0.8),
            }
            for _ in range(3)
        ]
        if self.fields["skip_nonfinite"]:
            batches[1]["target"][-1], batches[1]["mask"][-1] = np.nan, True
        last = int(rng.integers(1, ROWS))  # The end of an epoch.
        batches.append(jax.tree.map(lambda x: x[-last:].copy(), batches[0]))
        batches[-1]["mask"][-1] = True
        return params, {"base": normal(width, width)}, batches

    def loss(self, params, batch, model_state):
        def block(x, p):
            return x + jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"], None

        x = params["embed"][batch["tokens"]]
        for kind, p in zip(self.layers, params["layers"], strict=True):
            if kind == "stack":
                x = jax.lax.scan(block, x, p)[0]
            elif kind == "indexed":
                for at in range(len(p["up"])):
                    x = block(x, jax.tree.map(lambda leaf, at=at: leaf[at], p))[0]
            elif kind == "tied":
                x = block(block(x, p)[0], p | {"up": p["down"].T})[0]
            elif kind == "shared":
                x = jax.lax.scan(lambda x, _, p=p: block(x, p), x, None, 3)[0]
            elif kind == "frozen":
                x = block(x @ model_state["base"].astype(x.dtype), p)[0]
            elif kind == "mixer":
                x = block(x, p | {"up": p["up"] / jnp.linalg.norm(p["up"]) + p["down"]})[0]
            else:
                x = block(x, p)[0]
        errors = ((params["gain"] * x @ params["embed"].T - batch["target"]) ** 2).mean(1)
        errors = errors.astype(jnp.promote_types(errors.dtype, jnp.float32))
        if not self.weighted:
            return jaxckpt.Loss(errors.mean())
        weight = batch["mask"].sum()
        return jaxckpt.Loss((errors * batch["mask"]).sum() / weight, weight)

    def frozen(self, params):
        return jax.tree.map_with_path(
            lambda path, _: len(path) > 1 and path[1].idx == self.frozen_layer, params
        )

    def transformation(self):
        optimizer = OPTIMIZERS[self.optimizer]()
        if self.frozen_layer is None:
            return optimizer
        return optax.partition(
            {False: optimizer, True: optax.set_to_zero()},
            self.frozen,
        )

    def plain_loss(self, model_state, params, batch):
        """Frozen leaves have no share in the norm."""
        params = jax.tree.map(
            lambda x, is_frozen: jax.lax.stop_gradient(x) if is_frozen else x,
            params,
            self.frozen(params),
        )
        if self.is_narrow:
            params, batch = jax.tree.map(_in_bfloat16, (params, batch))
        return self.loss(params, batch, model_state).value

    def make_mesh(self):
        if self.mesh is None:
            return None
        kind = AxisType.Explicit if self.explicit else AxisType.Auto
        names, devices = ("data", "model")[: len(self.mesh)], jax.devices()[: np.prod(self.mesh)]
        return jax.make_mesh(self.mesh, names, (kind,) * len(names), devices=devices)


def run_job(seed):
    """Raises if the step differs from plain optax. Returns the job, and the planner's choice."""
    rng = random.Random(seed)
    job = Job.of(rng, seed)
    kinds = rng.choice(
        [[Sharding, EarlyUpdate], [Sharding, EarlyUpdate], [Sharding], [EarlyUpdate]]
    )
    # Drawn apart, so that each seed keeps its model.
    kinds += [Streaming] * (random.Random(-seed).random() < 0.6)
    with (
        with_a_host(),
        jax.enable_x64(not job.is_narrow),
        mock.patch.object(Hardware, "overlaps_exchanges", rng.random() < 0.7),
        forcing(kinds, rng.choice, rng.choice) as choices,
    ):
        try:
            _compare(job)
        except Exception as error:
            error.add_note(f"{job}\n{choices}")
            raise
    return job, choices[0]


def _compare(job):
    params, base, batches = job.arrays()
    mesh, fields = job.make_mesh(), job.fields
    step = jaxckpt.train_step(job.loss, job.transformation(), mesh=mesh, budget="1GiB", **fields)
    given = {
        "numpy": lambda: params,
        "function": lambda: lambda: jax.tree.map(lambda x: jnp.asarray(x) * 1, params),
    }.get(job.given_as, lambda: jax.tree.map(jnp.array, params))()
    if job.mesh == (2, 2) and job.given_as == "jax":  # With a sharding of the user's.
        name = "unused" if job.explicit else "embed"
        given[name] = jax.device_put(given[name], jax.NamedSharding(mesh, jax.P(None, "model")))
    state = step.init(given, model_state=base, batch=batches[0], copy=job.given_as != "taken")
    figures = []
    for batch in batches:
        evaluated = step.evaluate(state, batch) if batch is batches[-1] else None
        state, metrics = step(state, batch)
        figures.append((metrics["loss"], metrics["grad_norm"]))
    np.testing.assert_allclose(evaluated["loss"], metrics["loss"], 0.02 if job.is_narrow else 1e-9)
    if job.given_as == "jax":
        jax.tree.map(np.testing.assert_array_equal, given, params)

    plain = functools.partial(job.plain_loss, base)
    expected = plain_training(
        plain, job.transformation(), params, batches, fields["clip_norm"], fields["skip_nonfinite"]
    )
    got = jax.device_get((state.params, state.opt_state, figures))
    moved = [jax.tree.map(np.subtract, each[0], params) for each in (got, expected)]
    # Some optimizers compute in 32 bits whatever they are given.
    tolerance = 0.15 if job.is_narrow else 1e-5
    for ours, plain in zip((moved[0], *got[1:]), (moved[1], *expected[1:]), strict=True):
        pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(plain), strict=True)
        for (path, a), b in pairs:
            with contextlib.suppress(TypeError):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
            size = np.abs(np.nan_to_num(b)).max(initial=0) + (1e-3 if job.is_narrow else 1e-6)
            np.testing.assert_allclose(
                a, b, 0, tolerance * size, err_msg=jax.tree_util.keystr(path)
            )
