"""`train_step`, and the step that it returns."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxckpt._config import Config, memory_settings, replace, to_settings
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._graph.faults import Faults
from jaxckpt._plan import Plan, make_plan
from jaxckpt._planner.saved import read
from jaxckpt._shardings import device_bytes
from jaxckpt._snapshots.store import GradientCheckpointer
from jaxckpt._step.objective import in_compute_dtype
from jaxckpt._step.placement import Placement, check_mesh
from jaxckpt._step.planning import as_saved_for, identity, plan_step
from jaxckpt._step.program import CHECKS, Program
from jaxckpt._step.recording import Recorder
from jaxckpt._step.replicas import drift
from jaxckpt._step.start import first_state
from jaxckpt._step.state import TrainState, check_arrays
from jaxckpt._step.update import GRADIENT, UPDATES, Metrics
from jaxckpt._strategies import GradSyncStrategy
from jaxckpt._targets.target import Target, find_target
from jaxckpt._trees import Skeleton, by_path, flatten, is_array, split_arrays
from jaxckpt._update import with_extra_args
from jaxckpt._verify.comparison import Comparison

OTHER_MODEL = (
    "train_step: this step was started with a model of another structure or mode. "
    "Make a step for each."
)


class _Planned:
    """The step for one shape of state and batch. Each part is made when it is first asked for."""

    def __init__(self, program: Program, resident: int, document: dict[str, Any] | None) -> None:
        with program.placement.context():
            if document is not None:
                program, document = as_saved_for(program, document)
            self.found = plan_step(program, resident, document)
        self.program = program
        self.choice = self.found.candidate.choice

    @functools.cached_property
    def plan(self) -> Plan:
        program, count = self.program, self.choice.microbatches
        profile, made_for = program.objective(count).profile, identity(program, count)
        with program.placement.context():
            memory = program.config.memory
            plan = make_plan(program.loss_fn, profile, self.found, memory, made_for, program.heads)
        choice = self.choice

        def compare(planned: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
            if len(args) == 2 and isinstance(args[0], TrainState) and not kwargs:
                _check_usable(args[0])
                return program.comparison(choice, *args)
            if not kwargs and not (program.state.key is None and program.state.model_state is None):
                raise ConfigError(
                    "plan.verify: this is a step's plan, so give it the state from step.init and a "
                    "batch, as in plan.verify(state, batch)."
                )
            return plan._compare(planned, args, kwargs)

        return dataclasses.replace(plan, _compare=compare)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        with self.program.placement.context():
            return self.found.checker.executable(self.choice)

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if self.program.placement.data_parallel:
            batch = jax.device_put(batch, jax.tree.map(lambda x: x.sharding, self.program.batch))
        if self.choice.offload_optimizer:  # It moves once, and then stays.
            shapes = self.program.state_for(self.choice).opt_state
            host = jax.tree.map(lambda shape: shape.sharding, shapes)
            before, moved = jax.tree.leaves(state.opt_state), jax.device_put(state.opt_state, host)
            state = state.replace(opt_state=moved)
            for old, new in zip(before, jax.tree.leaves(moved), strict=True):
                left = old.sharding.memory_kind != new.sharding.memory_kind
                if left and self.program.config.memory.enable_in_place_operations:
                    old.delete()  # JAX cannot donate from one kind of memory to another.
        return self.compiled(state, batch)


class TrainStep:
    """A training step. Call it with a state and a batch for the next state and the metrics."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        config: Config,
        mesh: Mesh | None,
        target: str | None,
        saved: str | os.PathLike[str] | None,
    ) -> None:
        if not callable(loss_fn):
            raise ConfigError(f"loss_fn: {loss_fn!r} is not a function of (params, batch).")
        check_mesh(mesh)
        self.config, self._mesh = config, mesh
        self._user_loss = loss_fn
        self._skeleton: Skeleton | None = None  # Of a model whose leaves are not all arrays.
        self._optimizer = with_extra_args(optimizer, "optimizer")
        self._target_name, self._saved = target, None if saved is None else read(saved)
        if target is not None:
            find_target(target)
        self._planned: dict[object, _Planned] = {}
        self._recent: dict[object, _Planned] = {}
        self._faults = Faults("train_step")
        self._recorder = None if config.snapshots is None else Recorder(config)

    @property
    def snapshots(self) -> GradientCheckpointer | None:
        """The recorded gradients, if the setting `snapshots` is on."""
        return None if self._recorder is None else self._recorder.store

    def init(self, params: Any, *, key: Any = None, model_state: Any = None) -> TrainState:
        """The first state. It holds copies, so the caller's arrays stay valid.

        The loss gets `key` and `model_state` by keyword, each only if it is given here.
        """
        given = self._arrays_of(params), key, model_state
        return first_state(given, self._optimizer, self.config, self._placement(given))

    def model(self, state: TrainState) -> Any:
        """What `init` was given as `params`, with the arrays of `state`, which it shares."""
        return self._whole(state.params)

    def _whole(self, params: Any) -> Any:
        return params if self._skeleton is None else self._skeleton.fill(jax.tree.leaves(params))

    def _arrays_of(self, params: Any) -> Any:
        """`params`, with None for what is not an array if it has flags, functions or strings."""
        skeleton = split_arrays(params)[1]
        if all(type(leaf) in (int, float, complex) for leaf in skeleton.static.values()):
            return params
        if self._skeleton is not None and vars(self._skeleton) != vars(skeleton):
            raise ConfigError(OTHER_MODEL)
        self._skeleton = skeleton
        return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, params)

    @property
    def _loss_fn(self) -> Callable[..., Any]:
        def whole_model_loss(params: Any, batch: Any, **given: Any) -> Any:
            return self._user_loss(self._whole(params), batch, **given)

        fun = self._user_loss if self._skeleton is None else whole_model_loss
        return in_compute_dtype(fun, self.config)

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """The next state, and the metrics. By default `state` is donated, and so used up."""
        if self._recorder is not None:
            self._recorder.make_room()
        state, metrics = self._run(state, batch)
        if CHECKS in metrics:
            jax.device_get(metrics.pop(CHECKS)).throw()
        if self._recorder is not None:
            grads, updates = metrics.pop(GRADIENT), metrics.pop(UPDATES)
            self._recorder.offer(grads, metrics["grad_norm"], metrics["skipped"], updates)
        if "drift" in metrics:
            metrics["drift"] = drift(metrics["drift"])
        return state, metrics

    def _run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        # Reading the type of every leaf of the state would cost more than a small step does.
        # A compiled program checks them itself, before it runs or donates anything.
        leaves, treedef = flatten(batch)
        kind = (treedef, *(getattr(leaf, "shape", None) for leaf in leaves))
        recent = self._recent.get(kind)
        if recent is not None:
            try:
                return recent.run(state, batch)
            except (TypeError, ValueError, RuntimeError):
                _check_usable(state)
                if self._plan_for(state, batch) is recent:
                    raise
        _check_usable(state)
        if not (target := self._target(self._placement((state, batch)))).present:
            raise JaxckptError(
                f"train_step: this step is planned for {target.name}, which is not here, so it "
                "cannot run. Use step.plan(state, batch) and save that for the job, or leave "
                "`target` out."
            )
        self._recent[kind] = self._plan_for(state, batch)
        return self._recent[kind].run(state, batch)

    def plan(self, state: TrainState, batch: Any) -> Plan:
        """The plan of the whole step, optimizer included. Arguments may be shapes."""
        return self._plan_for(state, batch).plan

    def compile(self, state: TrainState, batch: Any) -> jax.stages.Compiled:
        """The program that the step runs. Arguments may be shapes."""
        return self._plan_for(state, batch).compiled

    def _placement(self, arguments: Any) -> Placement:
        return Placement.of(self._mesh, self.config.sync is GradSyncStrategy.NO_SYNC, arguments)

    def _target(self, placement: Placement) -> Target:
        sync = self.config.sync if placement.data_parallel else GradSyncStrategy.SYNCHRONOUS
        return find_target(self._target_name, sync, placement.mesh)

    def _plan_for(self, state: TrainState, batch: Any) -> _Planned:
        if not isinstance(state, TrainState):
            library = "flax " if type(state).__module__.startswith("flax") else ""
            raise ConfigError(
                f"train_step: the state is a {library}{type(state).__name__}. Make it with "
                "step.init, or keep your own state and step, and use jaxckpt.plan on the loss."
            )
        check_arrays(batch, "batch", "Leave it out of the batch, or close over it in the loss.")
        placement = self._placement((state, batch))
        target = self._target(placement)
        placement = dataclasses.replace(placement, mesh=target.mesh_like(placement.mesh))
        shapes = placement.state_shapes(state), placement.batch_shapes(batch)
        leaves, treedef = flatten(shapes)
        key = (treedef, *leaves)
        if key not in self._planned:
            parts = self._loss_fn, self._optimizer, self.config, target, placement
            arrays = [x for x in jax.tree.leaves((state, batch)) if isinstance(x, jax.Array)]
            program = Program(*parts, *shapes, self._faults)
            self._planned[key] = _Planned(program, device_bytes(arrays), self._saved)
        return self._planned[key]


def _check_usable(state: TrainState) -> None:
    for path, leaf in by_path(state, "state").items():
        if isinstance(leaf, jax.core.Tracer):
            raise JaxckptError(
                "train_step: the step is compiled already, and cannot be put under jit, scan or "
                "vmap. Call it directly, or use jaxckpt.plan in a step of your own."
            ) from None
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise JaxckptError(
                f"train_step: {path} was donated to an earlier step, and is gone. Use the state "
                "that the step returned, or turn donation off with "
                "memory=MemoryOptimizationConfig(enable_in_place_operations=False)."
            ) from None


def step_config(config: object, budget: object, fields: dict[str, Any]) -> Config:
    settings = replace(to_settings(config, "config", Config), fields, "train_step")
    if settings.snapshots is None and settings.snapshot_directory is not None:
        raise ConfigError(
            "snapshot_directory: nothing would be recorded there. "
            "Turn recording on with snapshots=CheckpointerConfig()."
        )
    return replace(settings, {"memory": memory_settings(settings.memory, budget)}, "train_step")


def train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    config: Config | None = None,
    *,
    budget: int | float | str | None = None,
    mesh: Mesh | None = None,
    target: str | None = None,
    saved: str | os.PathLike[str] | None = None,
    **fields: Any,
) -> TrainStep:
    """The fastest training step that fits `budget`, optimizer included.

    Args:
        loss_fn: A function of `(params, batch)` that returns a scalar or a `Loss`.
        optimizer: Any optax transformation.
        config: The step's settings.
        budget: Bytes per device, short for `memory.max_memory_usage`. With none, the step
            recomputes what `checkpointing` and its thresholds say.
        mesh: Makes the step data parallel over the mesh's axis `"data"`, by `sync`: `loss_fn` then
            sees one device's rows. With none, it sees the whole batch, sharded or not.
        target: Hardware to plan for, such as `"tpu-v5e:2x4"`. If it is absent, the step can be
            planned and compiled, but not run.
        saved: A file from `step.plan(...).save`, to use in place of a search.
        **fields: Settings that override those of `config`, such as `clip_norm=1.0`.
    """
    return TrainStep(loss_fn, optimizer, step_config(config, budget, fields), mesh, target, saved)
