"""`train_step`, and the step that it returns."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, cast

import jax
import optax
from jax.sharding import Mesh

from jaxckpt._common.shardings import device_bytes, partitioned_devices
from jaxckpt._common.trees import Skeleton, by_path, flatten, is_array, split_arrays
from jaxckpt._config import Config, memory_settings, replace, to_settings
from jaxckpt._errors import ConfigError, JaxckptError
from jaxckpt._ir.faults import Faults
from jaxckpt._plan import Plan, make_plan
from jaxckpt._search.plan_files import PlanFile, read_plan
from jaxckpt._settings import StepSettings
from jaxckpt._snapshots.store import GradientCheckpointer
from jaxckpt._step.loss import StepLoss
from jaxckpt._step.placement import Placement, check_mesh
from jaxckpt._step.program import CHECKS, StepProgram
from jaxckpt._step.replicas import drift
from jaxckpt._step.start import first_state
from jaxckpt._step.state import TrainState, check_arrays
from jaxckpt._step.update import GRADIENT, UPDATES, Metrics
from jaxckpt._targets.target import Target, find_target
from jaxckpt._train.comparison import step_comparison
from jaxckpt._train.planning import identity, plan_step
from jaxckpt._train.recording import Recorder
from jaxckpt._update import with_extra_args
from jaxckpt._verify.comparison import Comparison, comparison_of

OTHER_MODEL = (
    "train_step: this step was started with a model of another structure or mode. "
    "Make a step for each."
)


class _Planned:
    """The step for one shape of state and batch. Each part is made when it is first asked for."""

    def __init__(self, program: StepProgram, resident_bytes: int, saved: PlanFile | None) -> None:
        self._placement = program.loss.placement
        with self._placement.context():
            self._decision = plan_step(program, resident_bytes, saved)
        self._choice = self._decision.choice
        self._program = cast(StepProgram, self._decision.problem.program_for(self._choice.variants))

    @functools.cached_property
    def plan(self) -> Plan:
        program, recipe, loss = self._program, self._choice.recipe, self._program.loss
        with self._placement.context():
            plan = make_plan(loss.function, self._decision, identity(loss), loss.version)

        def compare(planned: Callable[..., Any], args: Any, kwargs: Any) -> Comparison:
            if len(args) == 2 and isinstance(args[0], TrainState) and not kwargs:
                _check_usable(args[0])
                return step_comparison(program, recipe, *args)
            if not kwargs and not (loss.state.key is None and loss.state.model_state is None):
                raise ConfigError(
                    "plan.verify: this is a step's plan, so give it the state from step.init and a "
                    "batch, as in plan.verify(state, batch)."
                )
            return comparison_of(planned, loss.function, args, kwargs)

        return dataclasses.replace(plan, _compare=compare)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        with self._placement.context():
            return self._decision.compiler.executable(self._choice)

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        program = self._program
        if self._placement.data_parallel:
            batch = jax.device_put(batch, jax.tree.map(lambda x: x.sharding, program.loss.batch))
        if program.storage is not None:  # It moves once, and then stays.
            state = program.storage.put(state)
        return self.compiled(state, batch)


class TrainStep:
    """A training step, as `train_step` makes it. Call it with a state and a batch.

    Examples:
        >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
        >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
        >>> state, metrics = step(state, batch)
        >>> int(state.step)
        1
    """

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
        self.config, self._settings, self._mesh = config, StepSettings.of(config), mesh
        self._user_loss = loss_fn
        self._skeleton: Skeleton | None = None  # Of a model whose leaves are not all arrays.
        self._optimizer = with_extra_args(optimizer, "optimizer")
        self._target_name, self._saved = target, None if saved is None else read_plan(saved)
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

        Args:
            params: The parameters, or `jax.ShapeDtypeStruct`s for them.
            key: A random key. If it is given, the loss gets one by that keyword.
            model_state: What the optimizer leaves alone, such as batch statistics. If it is
                given, the loss gets it by that keyword.

        Returns:
            A `TrainState` of arrays, or of shapes if it was given shapes.

        Raises:
            ConfigError: A leaf is not an array, or a parameter is not floating point.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: (w * x).sum(), optax.adam(1e-3))
            >>> step.init(jnp.ones(3)).params
            Array([1., 1., 1.], dtype=float32)
        """
        given = self._arrays_of(params), key, model_state
        return first_state(given, self._optimizer, self._settings, self._placement(given))

    def model(self, state: TrainState) -> Any:
        """What `init` was given as `params`, with the arrays of `state`, which it shares.

        Args:
            state: A state of this step.

        Returns:
            The parameters, with any functions, flags and strings back in their places.

        Examples:
            >>> step = jaxckpt.train_step(lambda p, x: (p["w"] * x).sum(), optax.sgd(0.1))
            >>> step.model(step.init({"name": "linear", "w": jnp.ones(())}))["name"]
            'linear'
        """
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

        def mixed_precision_loss(params: Any, batch: Any, **given: Any) -> Any:
            return fun(*self._settings.cast((params, batch)), **given)

        return fun if self._settings.compute_dtype is None else mixed_precision_loss

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """One update. By default `state` is donated, and so used up.

        Args:
            state: From `init`, or from the previous call.
            batch: A pytree of arrays, whose leading axis is the rows.

        Returns:
            The next state, and a dict of `"loss"`, `"grad_norm"`, `"skipped"` and the loss's own.

        Raises:
            BudgetError: No plan fits the budget.
            ConfigError: The state or the batch cannot be used.
            JaxckptError: The state is used up, or the loss cannot be traced.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
            >>> state, metrics = step(state, batch)
            >>> float(state.params), float(metrics["grad_norm"])
            (0.5, 2.0)
        """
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
        """The plan of the whole step, optimizer included. Arguments may be shapes.

        Args:
            state: From `init`, or from the previous call.
            batch: A pytree of arrays, whose leading axis is the rows.

        Returns:
            The `Plan` that the step follows for these shapes. Its `fn` is the rewritten loss.

        Raises:
            BudgetError: No plan fits the budget.
            ConfigError: The state or the batch cannot be used.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
            >>> step.plan(state, batch).overhead
            0.0
        """
        return self._plan_for(state, batch).plan

    def compile(self, state: TrainState, batch: Any) -> jax.stages.Compiled:
        """The program that the step runs. Arguments may be shapes.

        Args:
            state: From `init`, or from the previous call.
            batch: A pytree of arrays, whose leading axis is the rows.

        Returns:
            The compiled step, to ask for its memory or its text.

        Raises:
            BudgetError: No plan fits the budget.
            ConfigError: The state or the batch cannot be used.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
            >>> step.compile(state, batch).memory_analysis().temp_size_in_bytes < 1024
            True
        """
        return self._plan_for(state, batch).compiled

    def _placement(self, arguments: Any) -> Placement:
        return Placement.of(self._mesh, self._settings.has_replicas, arguments)

    def _target(self, placement: Placement) -> Target:
        overlapped = placement.data_parallel and self._settings.bucket_bytes is not None
        return find_target(self._target_name, placement.mesh, overlapped=overlapped)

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
            arrays = [x for x in jax.tree.leaves((state, batch)) if isinstance(x, jax.Array)]
            program = self._program(target, placement, *shapes)
            self._planned[key] = _Planned(program, device_bytes(arrays), self._saved)
        return self._planned[key]

    def _program(
        self, target: Target, placement: Placement, state: TrainState, batch: Any
    ) -> StepProgram:
        loss = StepLoss(
            function=self._loss_fn,
            settings=self._settings,
            target=target,
            placement=placement,
            state=state,
            batch=batch,
            faults=self._faults,
        )
        return StepProgram(
            target=target,
            memory=self._settings.memory,
            devices=partitioned_devices(placement.mesh) // placement.devices,
            loss=loss,
            optimizer=self._optimizer,
        )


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

    Returns:
        A `TrainStep`. It plans and compiles at its first call, and again for each shape of batch.

    Raises:
        ConfigError: An argument or a setting cannot be used.

    Examples:
        >>> def loss(w, x):
        ...     return ((w - x) ** 2).mean()
        >>> step = jaxckpt.train_step(loss, optax.sgd(0.25), budget="1MiB", microbatches=2)
        >>> state = step.init(jnp.zeros(()))
        >>> for _ in range(3):
        ...     state, metrics = step(state, jnp.ones(4))
        >>> float(state.params), float(metrics["loss"])
        (0.875, 0.0625)
    """
    return TrainStep(loss_fn, optimizer, step_config(config, budget, fields), mesh, target, saved)
