"""`train_step`, and the step that it returns."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt._config import Config, memory_settings, replace, to_settings
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._loss_scale import LossScale
from jaxckpt._plan import Plan, make_plan
from jaxckpt._step.objective import in_compute_dtype
from jaxckpt._step.planning import plan_step
from jaxckpt._step.program import Metrics, Program
from jaxckpt._step.state import TrainState, check_arrays, check_start, own, own_all
from jaxckpt._strategies import GradientAccumulationStrategy
from jaxckpt._targets import find_target
from jaxckpt._trees import by_path
from jaxckpt._update import wide, with_extra_args

_UNSUPPORTED = ("sync", "bucket_size", "snapshots", "snapshot_every", "snapshot_directory")


class _Planned:
    """The step for one shape of state and batch. Each part is made when it is first asked for."""

    def __init__(self, program: Program) -> None:
        self.program, self.found = program, plan_step(program)

    @functools.cached_property
    def plan(self) -> Plan:
        program = self.program
        profile = program.objective(self.found.candidate.choice.microbatches).profile
        return make_plan(program.loss_fn, profile, self.found, program.config.memory)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.found.checker.executable(self.found.candidate.choice)


class TrainStep:
    """A training step. Call it with a state and a batch for the next state and the metrics."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        config: Config,
        target: str | None,
    ) -> None:
        if not callable(loss_fn):
            raise ConfigError(f"loss_fn: {loss_fn!r} is not a function of (params, batch).")
        self.config = config
        self._loss_fn = in_compute_dtype(loss_fn, config)
        self._optimizer = with_extra_args(optimizer, "optimizer")
        self._target = find_target(target)
        self._planned: dict[object, _Planned] = {}
        self._recent: dict[object, jax.stages.Compiled] = {}

    def init(self, params: Any, *, key: Any = None, model_state: Any = None) -> TrainState:
        """The first state. It holds copies, so the caller's arrays stay valid.

        The loss gets `key` and `model_state` by keyword, each only if it is given here.
        """
        check_start(params, key, model_state)
        params = jax.tree.map(own, params)
        mixed = self.config.accumulation is GradientAccumulationStrategy.MIXED_PRECISION
        if mixed:
            params = jax.tree.map(lambda leaf: leaf.astype(wide(leaf.dtype)), params)
        scales = mixed and self.config.compute_dtype == "float16"
        return TrainState(
            params=params,
            opt_state=own_all(lambda: self._optimizer.init(params)),
            model_state=jax.tree.map(own, model_state),
            key=jax.tree.map(own, key),
            step=jnp.zeros((), jnp.int32),
            loss_scale=LossScale.start() if scales else None,
        )

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        # Reading the type of every leaf of the state would cost more than a small step does.
        # A compiled program checks them itself, before it runs or donates anything.
        leaves, treedef = jax.tree.flatten(batch)
        kind = (treedef, *(getattr(leaf, "shape", None) for leaf in leaves))
        recent = self._recent.get(kind)
        if recent is not None:
            try:
                return recent(state, batch)
            except (TypeError, ValueError, RuntimeError) as error:
                if isinstance(error, jax.errors.JaxRuntimeError) and "deleted" not in str(error):
                    raise
                if self._compile_to_run(state, batch) is recent:
                    raise
        self._recent[kind] = self._compile_to_run(state, batch)
        return self._recent[kind](state, batch)

    def plan(self, state: TrainState, batch: Any) -> Plan:
        """The plan of the whole step, optimizer included. Arguments may be shapes."""
        return self._plan_for(state, batch).plan

    def compile(self, state: TrainState, batch: Any) -> jax.stages.Compiled:
        """The program that the step runs. Arguments may be shapes."""
        return self._plan_for(state, batch).compiled

    def _compile_to_run(self, state: TrainState, batch: Any) -> jax.stages.Compiled:
        for path, leaf in by_path(state, "state").items():
            if isinstance(leaf, jax.core.Tracer):
                raise JaxckptError(
                    "train_step: the step is compiled already, and cannot be put under jit, scan "
                    "or vmap. Call it directly, or use jaxckpt.plan in a step of your own."
                )
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise JaxckptError(
                    f"train_step: {path} was donated to an earlier step, and is gone. Use the "
                    "state that the step returned, or turn donation off with "
                    "memory=MemoryOptimizationConfig(enable_in_place_operations=False)."
                ) from None
        return self.compile(state, batch)

    def _plan_for(self, state: TrainState, batch: Any) -> _Planned:
        if not isinstance(state, TrainState):
            raise ConfigError(
                f"train_step: the state is a {type(state).__name__}. Make it with step.init."
            )
        check_arrays(batch, "batch", "Leave it out of the batch, or close over it in the loss.")
        shapes = jax.tree.map(_shape_of, (state, batch))
        leaves, treedef = jax.tree.flatten(shapes)
        key = (treedef, *leaves)
        if key not in self._planned:
            program = Program(self._loss_fn, self._optimizer, self.config, self._target, *shapes)
            self._planned[key] = _Planned(program)
        return self._planned[key]


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """All of a leaf that a compiled program depends on."""
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    sharding = getattr(leaf, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if mesh is not None and not mesh.axis_names and not isinstance(mesh, jax.sharding.Mesh):
        sharding = None
    elif sharding is not None and not getattr(mesh, "axis_names", ()):
        # On the default device, an array is the same to the program whether or not it is committed.
        at_home = sharding.device_set == {jax.local_devices()[0]}
        sharding = sharding if getattr(leaf, "committed", True) and not at_home else None
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, sharding=sharding, weak_type=aval.weak_type)


def step_config(config: object, budget: object, fields: dict[str, Any]) -> Config:
    settings = replace(to_settings(config, "config", Config), fields, "train_step")
    for name in _UNSUPPORTED:
        if getattr(settings, name) != getattr(Config(), name):
            raise ConfigError(f"{name}: train_step does not support this setting. Leave it out.")
    return replace(settings, {"memory": memory_settings(settings.memory, budget)}, "train_step")


def train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    config: Config | None = None,
    *,
    budget: int | float | str | None = None,
    target: str | None = None,
    **fields: Any,
) -> TrainStep:
    """The fastest training step that fits `budget`, optimizer included.

    Args:
        loss_fn: A function of `(params, batch)` that returns a scalar or a `Loss`.
        optimizer: Any optax transformation.
        config: The step's settings.
        budget: Bytes per device, short for `memory.max_memory_usage`. With none, the step
            recomputes what `checkpointing` and its thresholds say.
        target: The back end to plan for, which must be the one that JAX runs on.
        **fields: Settings that override those of `config`, such as `clip_norm=1.0`.
    """
    return TrainStep(loss_fn, optimizer, step_config(config, budget, fields), target)
