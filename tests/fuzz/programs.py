"""Random losses, their arguments, and the settings of JAX that they run under."""

import contextlib
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType

from tests.fuzz.operations import PRIMITIVES, Scope, operations
from tests.fuzz.written import DEVICES, MESH_NEEDED

DTYPES = ["float32"] * 5 + ["float64", "float64", "bfloat16", "float16"]
KEYS = ["threefry2x32", "threefry2x32", "raw", "rbg", "unsafe_rbg"]
MESHES = [None] * 12 + ["auto", "explicit", "checked", "unchecked"]
EXTREMES = [None] * 15 + ["huge", "tiny", "one large", "zeros", "infinite", "nan"]
CALLS = ("scan", "cond", "remat2", "jit")
# Real models are mostly these, and most ways to go wrong need one of them.
_COMMON = ["dot_general"] * 3 + ["custom_jvp_call", "custom_vjp_call", "random_bits", "mul", "div"]
_COMMON += ["convert_element_type", "reduce_sum", "reduce_max", "stop_gradient", *CALLS]

ENDINGS = {  # From the last array, the other terms, the mask and a count to the loss.
    "mean": lambda h, rest, mask, n: jnp.mean(h**2) + rest / 8,
    "masked mean": lambda h, rest, mask, n: jnp.sum(jnp.sin(h) * mask) / mask.sum() + rest,
    "over a count": lambda h, rest, mask, n: jnp.sum(jnp.tanh(h)) / n + rest,
    "log of a sum": lambda h, rest, mask, n: jnp.log(jnp.sum(jnp.exp(h))) + rest,
    "maximum": lambda h, rest, mask, n: _without_nans(h).max() * 3 + rest,
}


def _without_nans(x):
    """On the CPU, plain JAX's maximum drops a NaN if the array is large or on several devices."""
    return jnp.where(jnp.isnan(x), 0, x)


@dataclasses.dataclass(frozen=True)
class Step:
    primitive: str
    seed: int
    operands: tuple[int, int]  # How far back each is.
    body: tuple["Step", ...]


def _random_steps(rng, names, mesh, depth=0):
    steps = []
    for name in names:
        count = rng.randint(1, 2) if name in (*CALLS, "totals", "wide") and depth < 2 else 0
        body = _random_steps(
            rng, [_any_primitive(rng, mesh) for _ in range(count)], mesh, depth + 1
        )
        operands = rng.choice([0, 0, 0, 1]), rng.choice([0, 1, 2])
        steps.append(Step(name, rng.randrange(10**6), operands, body))
    return tuple(steps)


def _any_primitive(rng, mesh):
    while MESH_NEEDED.get(name := rng.choice(rng.choice([PRIMITIVES, _COMMON])), mesh) != mesh:
        pass
    operations(name)  # Deriving them runs JAX, which cannot be done while a program is traced.
    return name


def _as_real(x, dtype):
    return (x.real + x.imag / 2 if jnp.iscomplexobj(x) else x).astype(dtype)


def _run(steps, x, w, key, flag):
    """The last array, and a sum over every result that has another shape."""
    values, rest = [x], []
    for step in steps:

        def body(x, w, step=step, key=key):
            last, others = _run(step.body, x, w, key, flag)
            return last + others.astype(x.dtype) / 8 if step.seed % 4 == 0 else last

        key, own = jax.random.split(key)
        scope = Scope(random.Random(step.seed), w, own, flag, body)
        a, b = (values[max(len(values) - 1 - back, 0)] for back in step.operands)
        last = values[-1]
        for result in jax.tree.leaves(scope.rng.choice(operations(step.primitive))(scope, a, b)):
            result = _as_real(result, x.dtype)
            if result.ndim == 3 and all(
                n in (1, m) for n, m in zip(result.shape, x.shape, strict=True)
            ):
                last = last / 2 + result
            elif result.size:  # The weights tell a result from one with its elements swapped.
                weights = np.cos(np.arange(result.size)).reshape(result.shape)
                rest.append(jnp.mean(jnp.sin(result.astype(float)) * weights))
        values.append(last)
    return values[-1], sum(rest, start=jnp.zeros(()))


@dataclasses.dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    shape: tuple[int, int, int]
    dtype: str
    key: str
    partitionable: bool
    strict: bool  # No dtype is promoted in silence.
    mesh: str | None
    extreme: str | None
    ending: str
    seed: int

    @classmethod
    def around(cls, primitive, rng, also=(), scale=1):
        """A program that uses `primitive`, and those in `also`. `scale` lengthens its rows."""
        mesh = MESH_NEEDED.get(primitive) or rng.choice(MESHES)
        names = [primitive, *also, *(_any_primitive(rng, mesh) for _ in range(rng.randint(1, 3)))]
        for name in names:
            operations(name)
        rng.shuffle(names)
        rows = rng.choice([4, 12] if mesh else [4, 5, 6, 6])
        return cls(
            steps=_random_steps(rng, names, mesh),
            shape=(rows * scale, rng.choice([1, 4, 6, 6]), rng.choice([1, 4, 5, 6, 6, 6])),
            dtype=rng.choice(DTYPES),
            key=rng.choice(KEYS),
            partitionable=rng.random() < 0.8,
            strict=rng.random() < 0.1,
            mesh=mesh,
            extreme=rng.choice(EXTREMES),
            ending=rng.choice([*ENDINGS, "mean"]),
            seed=rng.randrange(10**6),
        )

    @contextlib.contextmanager
    def settings(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.enable_x64(self.dtype == "float64"))
            stack.enter_context(jax.threefry_partitionable(self.partitionable))
            stack.enter_context(jax.numpy_dtype_promotion("strict" if self.strict else "standard"))
            if self.mesh:
                kind = AxisType.Explicit if self.mesh == "explicit" else AxisType.Auto
                stack.enter_context(jax.set_mesh(jax.make_mesh((2,), (DEVICES,), (kind,))))
            yield

    def arguments(self, jitter=0.0, draw=0):
        """With `jitter`, each number is off by about that share, as rounding would leave it."""
        numbers, noise = np.random.default_rng(self.seed), np.random.default_rng(draw)
        width, count = self.shape[-1], 7.0
        x, w = numbers.normal(size=self.shape), numbers.normal(size=(width, width)) / width**0.5
        mask = numbers.random(self.shape) < 0.8
        limits = jnp.finfo(self.dtype)
        if self.extreme in ("huge", "tiny"):
            x *= float(limits.max) ** (0.4 if self.extreme == "huge" else -0.4)
        elif self.extreme == "zeros":
            x[1], count, mask = 0, 0.0, mask & (self.seed % 2 == 0)
        elif self.extreme:
            large = np.log(float(limits.max)) - 2
            x[2, 0, 0] = {"one large": large, "infinite": -np.inf, "nan": np.nan}[self.extreme]
        x, w = (y * (1 + jitter * noise.normal(size=y.shape)) for y in (x, w))
        key = jax.random.PRNGKey(1) if self.key == "raw" else jax.random.key(1, impl=self.key)
        params = {"x": jnp.asarray(x, self.dtype), "w": jnp.asarray(w, self.dtype)}
        batch = {"mask": jnp.asarray(mask, float), "count": jnp.asarray(count, float)}
        if self.mesh:
            params["x"], batch["mask"] = jax.device_put(
                (params["x"], batch["mask"]), jax.P(DEVICES)
            )
        return params, batch | {"key": key, "flag": jnp.asarray(self.seed % 3 > 0)}

    def loss(self, params, batch):
        """The loss, and metrics."""
        if self.mesh not in ("checked", "unchecked"):
            return self._local_loss(params, batch)

        def on_device(params, batch):
            loss, metrics = self._local_loss(params, batch)
            return lax.pmean(loss, DEVICES), jax.tree.map(lambda x: x[None], metrics)

        rows, whole = jax.P(DEVICES), jax.P()
        specs = {"x": rows, "w": whole}, dict.fromkeys(batch, whole) | {"mask": rows}
        checked = self.mesh == "checked"
        return jax.shard_map(on_device, in_specs=specs, out_specs=(whole, rows), check_vma=checked)(
            params, batch
        )

    def _local_loss(self, params, batch):
        first = params["x"] + jnp.tanh(params["x"] @ params["w"]) / 4
        h, rest = _run(self.steps, first, params["w"], batch["key"], batch["flag"])
        h = h.astype(float)
        metrics = {}
        if self.seed % 2:  # The derivative of the first is infinite, and nobody asks for it.
            metrics["singular"] = jnp.sqrt(jax.nn.relu(h) * batch["mask"]).mean()
            metrics["rows"] = _without_nans(h).max((1, 2))
        return ENDINGS[self.ending](h, rest, batch["mask"], batch["count"]), metrics
