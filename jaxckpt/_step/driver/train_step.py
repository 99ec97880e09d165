"""`train_step`, and the step that it returns."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import optax
from jax.sharding import Mesh

from jaxckpt._common.likeness import description
from jaxckpt._common.shardings import spec_of, with_devices
from jaxckpt._common.trees import (
    Skeleton,
    by_path,
    flatten,
    is_array,
    split_arrays,
)
from jaxckpt._config import Config, to_flag
from jaxckpt._errors import ConfigError, FunctionError, UsedUpError
from jaxckpt._graph.source import level_of_user
from jaxckpt._plan import Plan
from jaxckpt._rewrites.precision.mixed_loss import in_precision
from jaxckpt._search.plan_files import read_plan
from jaxckpt._search.tuning import is_real
from jaxckpt._settings import StepSettings
from jaxckpt._step.driver.checks import check_runnable, check_state, check_usable, is_used_up
from jaxckpt._step.driver.configuring import step_config, warn_of_unread
from jaxckpt._step.driver.donating import without_twins
from jaxckpt._step.driver.for_plain_jax import model_of
from jaxckpt._step.driver.held_out import evaluate_batches
from jaxckpt._step.driver.latest import LatestState
from jaxckpt._step.driver.losses import assumed_arguments, with_optional_state
from jaxckpt._step.driver.planned import Planned
from jaxckpt._step.driver.plans import Plans
from jaxckpt._step.driver.programs import Programs
from jaxckpt._step.driver.watch import SkipWatch
from jaxckpt._step.inputs.feed import Feed
from jaxckpt._step.inputs.padding import without_known_padding
from jaxckpt._step.inputs.placement import check_mesh
from jaxckpt._step.program.evaluation import WEIGHT
from jaxckpt._step.program.metrics import MetricRules, Metrics
from jaxckpt._step.program.replicas import drift
from jaxckpt._step.program.step_program import CHECKS
from jaxckpt._step.program.update import FATE, GRADIENT, UPDATES
from jaxckpt._step.start.first_state import FirstState
from jaxckpt._step.start.makers import Makers, is_function
from jaxckpt._step.state import TrainState
from jaxckpt._targets.target import find_target
from jaxckpt._update import with_extra_args

if TYPE_CHECKING:
    from jaxckpt._snapshots.store import GradientCheckpointer
    from jaxckpt._step.driver.recording import Recorder

T = TypeVar("T")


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
        self._user_loss = _checked_loss(loss_fn)
        check_mesh(mesh)
        warn_of_unread(config, has_mesh=mesh is not None)
        self.config, self._settings, self._mesh = config, StepSettings.of(config), mesh
        self._skeleton: Skeleton | None = None  # For a model whose leaves are not all arrays.
        self._optimizer = with_extra_args(optimizer, "optimizer")
        programs = Programs(self._settings, self._optimizer, mesh, target)
        self._plans = Plans(programs, None if saved is None else read_plan(saved), config.tune)
        if target is not None:
            find_target(target)
        self._recent: dict[object, Planned] = {}  # By the batch's shapes alone, for a quick call.
        self._latest = LatestState()
        self._watch: SkipWatch | None = None
        self._is_users_layout = mesh is None  # Whether the model expects shardings in its types.
        self._recorder: Recorder | None = None
        if config.snapshots is not None:  # Only then are the libraries for snapshots needed.
            from jaxckpt._step.driver import recording

            self._recorder = recording.Recorder(config)

    @property
    def snapshots(self) -> "GradientCheckpointer | None":
        """The recorded gradients, if the setting `snapshots` is on."""
        return None if self._recorder is None else self._recorder.store

    @property
    def latest(self) -> TrainState | None:
        """The newest state that `init` or a call made. After Ctrl-C it is whole."""
        return self._latest.state

    def init(
        self,
        params: Any,
        *,
        key: Any = None,
        model_state: Any = None,
        batch: Any = None,
        copy: bool = True,
        **arguments: Any,
    ) -> TrainState:
        """The first state. Each leaf is made or moved straight to its place.

        Args:
            params: The parameters, as JAX or NumPy arrays, or a function of no arguments that makes
                them, or `jax.ShapeDtypeStruct`s for them.
            key: A random key. If it is given, the loss gets one by that keyword.
            model_state: What the optimizer leaves alone, such as batch statistics or frozen
                weights, in any of those forms. If it is given, the loss gets it by that keyword.
            batch: A batch or its shapes. The step is then planned first, and the plan also decides
                where each leaf lives. A sharding that a leaf was given is kept.
            copy: Whether the caller's arrays stay valid. Otherwise the state takes them over.
            **arguments: With `batch`, those that the step will be called with. One that the loss
                needs, and that is not given here, is taken to be a number.

        Returns:
            A `TrainState` of arrays, or of shapes if it was given shapes.

        Raises:
            BudgetError: With `batch`, no plan fits the budget.
            ConfigError: A leaf is not an array, or a parameter is not floating point.
            JaxckptError: A function for `params` or `model_state` takes arguments, or fails.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: (w * x).sum(), optax.adam(1e-3))
            >>> step.init(lambda: jnp.ones(3), batch=jnp.ones((8, 3))).params
            Array([1., 1., 1.], dtype=float32)
        """
        makers = Makers(self._mesh)
        if is_function(params):
            params = makers.result_of(params, "params")
        if is_function(model_state):
            model_state = makers.result_of(model_state, "model_state")
        return self._start((params, key, model_state), makers, batch, copy, arguments)

    def _start(
        self,
        given: tuple[Any, Any, Any],
        makers: Makers,
        batch: Any,
        copy: bool,
        arguments: dict[str, Any],
    ) -> TrainState:
        if arguments and batch is None:
            raise FunctionError(
                f"step.init: it takes no {next(iter(arguments))!r}. It takes the loss's own "
                "arguments only together with a batch to plan for."
            )
        copy, given = to_flag(copy, "copy"), (self._arrays_of(given[0]), *given[1:])
        self._plans.leave_layout()
        given = without_known_padding(given)
        placement = self._plans.programs.placement((given, batch))
        is_sharded = any(
            any(spec_of(x)) and x.sharding.mesh.explicit_axes for x in jax.tree.leaves(given)
        )
        self._is_users_layout = self._mesh is None or is_sharded
        start = FirstState(given, makers, self._optimizer, self._settings, placement)
        if start.is_traced:
            if batch is not None:
                raise ConfigError(
                    "step.init: with `batch` it plans, which it cannot do under jit or eval_shape. "
                    "Call it directly. Given shapes for `params`, it returns shapes."
                )
            return start.unplaced(*given)
        self._latest.state = self._watch = None
        state = self._placed_start(start, batch, copy, arguments)
        self._latest.state = state if is_real(state) else None
        return state

    def _placed_start(
        self, start: FirstState, batch: Any, copy: bool, arguments: dict[str, Any]
    ) -> TrainState:
        self._plans.leave_home()
        mesh = start.placement.mesh
        is_absent = mesh is not None and not find_target(mesh=mesh).present
        if batch is None:
            abstract = start.is_abstract or is_absent
            return with_devices(start.shapes) if abstract else start.made(start.shapes, copy, None)
        assumed = {
            k: v for k, v in assumed_arguments(self._user_loss).items() if k not in arguments
        }
        feed = Feed.for_call(batch, assumed | arguments)
        try:
            planned = self._plans.for_start(self._as_called(self._user_loss), start, feed, copy)
        except Exception as error:
            if assumed:
                names = ", ".join(assumed)
                error.add_note(f"step.init took {names} to be a number. If not, give it here too.")
            raise
        home, self._recent = planned.program.stored_state, {}
        if start.is_abstract or not planned.program.target.present:
            return with_devices(home)
        if (placement := planned.program.job.placement).further:
            start = dataclasses.replace(start, placement=placement)
        return start.made(home, copy, planned.spare_bytes)

    def model(self, state: TrainState) -> Any:
        """What `init` was given as `params`, with the arrays of `state`, which it shares.

        Args:
            state: A state of this step.

        Returns:
            The parameters, with any functions, flags and strings back in their places. Plain JAX
            can compute on them, however the plan has sharded, padded or streamed them.

        Raises:
            ConfigError: `state` is not a `TrainState`.
            JaxckptError: The state was donated to a later step.

        Examples:
            >>> step = jaxckpt.train_step(lambda p, x: (p["w"] * x).sum(), optax.sgd(0.1))
            >>> step.model(step.init({"name": "linear", "w": jnp.ones(())}))["name"]
            'linear'
        """
        return self._whole(model_of(state, self._is_users_layout).params)

    def _whole(self, params: Any) -> Any:
        return params if self._skeleton is None else self._skeleton.fill(jax.tree.leaves(params))

    def _arrays_of(self, params: Any) -> Any:
        """`params`, with None for what is not an array if it has flags, functions or strings."""
        skeleton = split_arrays(params)[1]
        if all(type(leaf) in (int, float, complex) for leaf in skeleton.static.values()):
            return params
        is_equal = self._skeleton is not None and vars(self._skeleton) == vars(skeleton)
        self._skeleton = self._same_model(self._skeleton, skeleton, is_equal)
        return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, params)

    def _same_model(self, first: T | None, given: T, is_equal: bool) -> T:
        """The static parts of the step's `first` model, which the `given` ones must be like."""
        if first is None:
            return given
        if not is_equal:
            if description(given) != description(first):
                raise ConfigError(
                    "train_step: this step was started with a model of another structure or mode. "
                    "Make a step for each."
                )
            # What its functions read may have changed, so trace again. The cache spares the rest.
            self._plans.forget()
            self._recent = {}
        return first

    def _as_called(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`loss_fn`, as a function of the state's arrays."""

        def whole_model_loss(params: Any, batch: Any, /, **given: Any) -> Any:
            return loss_fn(self._whole(params), batch, **given)

        return in_precision(loss_fn if self._skeleton is None else whole_model_loss, self._settings)

    def __call__(
        self, state: TrainState, batch: Any, **arguments: Any
    ) -> tuple[TrainState, Metrics]:
        """One update. By default `state` is donated, and so used up.

        Args:
            state: From `init`, or from the previous call.
            batch: A pytree of arrays, whose leading axis is the rows.
            **arguments: For the loss, which gets each whole, by its keyword. Arrays and numbers may
                change in each step. Any other value, such as a flag, is compiled for.

        Returns:
            The next state, and a dict of `"loss"`, `"grad_norm"`, `"skipped"` and the loss's own.

        Raises:
            BudgetError: No plan fits the budget.
            ConfigError: The state or the batch cannot be used.
            JaxckptError: The state is used up, the loss cannot be traced, or 100 updates in a row
                were skipped because their gradients were not finite.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> state, batch = step.init(jnp.zeros(())), jnp.ones(4)
            >>> state, metrics = step(state, batch)
            >>> float(state.params), float(metrics["grad_norm"])
            (0.5, 2.0)
        """
        if self._recorder is not None:
            self._recorder.make_room()
        if self._watch is not None:
            self._watch.check()
        state, metrics = self._run(state, Feed.for_call(batch, arguments))
        _raise_failed_checks(metrics)
        self._latest.state = state
        if FATE in metrics:
            self._watch = self._watch or SkipWatch(list(by_path(state.params, "params")))
            self._watch.unread.append(metrics.pop(FATE))
        if self._recorder is not None:
            grads, updates = metrics.pop(GRADIENT), metrics.pop(UPDATES)
            self._recorder.offer(grads, metrics["grad_norm"], metrics["skipped"], updates)
        if "drift" in metrics:
            metrics["drift"] = drift(metrics["drift"])
        return state, metrics

    def _run(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        if self._donates and isinstance(state, TrainState) and state is not self._latest.state:
            if is_used_up(state):  # On a mesh, jax 0.10 may crash.
                check_usable(state)
            state = without_twins(state, self._latest.state)
        # Reading the type of every leaf of the state would cost more than a small step does.
        # A compiled program checks them itself, before it runs or donates anything.
        leaves, treedef = flatten(batch)
        kind = (treedef, *(getattr(leaf, "shape", None) for leaf in leaves))
        if (recent := self._recent.get(kind)) is None:
            planned, ready = self._checked(state, batch)
        else:
            try:
                return self._latest.run(recent, state, batch)
            except UsedUpError:
                raise
            except (TypeError, ValueError, RuntimeError):
                planned, ready = self._checked(state, batch)
                if planned is recent and ready is state and not recent.is_elsewhere(state):
                    raise
        self._latest.state = state = ready  # A restored state must not run beside that of `init`.
        if self._plans.needs_tuning(planned, state, batch):  # There was no room for a copy.
            faster, state = self._latest.tune(planned, state, batch)
            self._plans.take_tuned(planned, faster)
            planned = faster
        self._recent[kind] = planned
        if self._plans.shapes.has_seen_many:
            planned.shrink()
        if planned.is_elsewhere(state):  # Moving uses the state up, so what may fail comes first.
            planned.program.feeding.placed(batch)
            state = self._latest.move(planned, state)
        return self._latest.run(planned, state, batch)

    def _checked(self, state: TrainState, batch: Any) -> tuple[Planned, TrainState]:
        """Check a call in full. Returns its plan, and a state that is safe to donate."""
        check_usable(state)
        self._plans.programs.check_devices(state, batch)
        planned = self._plan_for(state, batch)
        check_runnable(state, batch, planned.program.donates)
        # Even the latest state may have twins, if the user has edited it in place.
        return planned, without_twins(state, None) if self._donates else state

    @property
    def _donates(self) -> bool:
        return self._settings.memory.enable_in_place_operations

    def evaluate(
        self,
        state: TrainState,
        batch: Any,
        *,
        loss_fn: Callable[..., Any] | None = None,
        **arguments: Any,
    ) -> Metrics:
        """The loss and its metrics, within the budget, with no gradient. `state` stays as it is.

        Args:
            state: From `init`, or from a call of the step.
            batch: A pytree of arrays, whose leading axis is the rows.
            loss_fn: Another loss, such as one without dropout. Each function is compiled once.
            **arguments: For the loss, as in a call of the step.

        Returns:
            A dict of `"loss"` and the loss's own metrics.

        Raises:
            BudgetError: No plan fits the budget.
            ConfigError: The state, the batch or `loss_fn` cannot be used.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> float(step.evaluate(step.init(jnp.zeros(())), jnp.array([1.0, 3.0]))["loss"])
            5.0
        """
        metrics = self._evaluate(state, batch, loss_fn, arguments)
        del metrics[WEIGHT]
        return metrics

    def evaluate_all(
        self,
        state: TrainState,
        batches: Iterable[Any],
        *,
        loss_fn: Callable[..., Any] | None = None,
        **arguments: Any,
    ) -> Metrics:
        """`evaluate` over many batches. It waits for the device only at the end.

        Args:
            state: From `init`, or from a call of the step.
            batches: Any iterable of batches, which may differ in size.
            loss_fn: Another loss, as in `evaluate`.
            **arguments: For the loss, as in a call of the step.

        Returns:
            A dict of `"loss"`, which is the mean by `Loss.weight`, and the loss's own metrics,
            each combined by its rule in `combine_metrics`.

        Raises:
            BudgetError: No plan fits the budget.
            ConfigError: There is no batch, or the state, a batch or `loss_fn` cannot be used.

        Examples:
            >>> step = jaxckpt.train_step(lambda w, x: ((w - x) ** 2).mean(), optax.sgd(0.25))
            >>> batches = [jnp.array([1.0, 1.0, 1.0]), jnp.array([3.0])]
            >>> float(step.evaluate_all(step.init(jnp.zeros(())), batches)["loss"])
            3.0
        """
        return evaluate_batches(
            lambda batch: self._evaluate(state, batch, loss_fn, arguments),
            batches,
            MetricRules(self._settings.metric_rules),
            has_replicas=self._mesh is not None and self._settings.has_replicas,
        )

    def _evaluate(
        self,
        state: TrainState,
        batch: Any,
        loss_fn: Callable[..., Any] | None,
        arguments: dict[str, Any],
    ) -> Metrics:
        called = self._user_loss if loss_fn is None else with_optional_state(_checked_loss(loss_fn))
        batch = Feed.for_call(batch, arguments)
        check_state(state)
        check_runnable(state, batch)
        self._plans.programs.check_devices(state, batch)
        name = self._user_loss if loss_fn is None else loss_fn
        runner = self._plans.for_evaluation(name, self._as_called(called), state, batch)
        metrics = runner.evaluate(state.replace(opt_state=None), batch)
        _raise_failed_checks(metrics)
        return metrics

    def plan(self, state: TrainState, batch: Any, **arguments: Any) -> Plan:
        """The plan of the whole step, optimizer included. Arguments may be shapes.

        Args:
            state: From `init`, or from the previous call.
            batch: A pytree of arrays, whose leading axis is the rows.
            **arguments: For the loss, as in a call of the step.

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
        planned = self._plan_for(state, batch := Feed.for_call(batch, arguments))
        if self._plans.needs_tuning(planned, state, batch):
            warnings.warn(
                "step.plan: this plan is not tuned yet, since the device has no room for a copy of "
                "the state. Call the step once, and then ask for its plan.",
                stacklevel=level_of_user(),
            )
        return planned.plan

    def compile(self, state: TrainState, batch: Any, **arguments: Any) -> jax.stages.Compiled:
        """The program that the step runs. Arguments may be shapes.

        Args:
            state: From `init`, or from the previous call.
            batch: A pytree of arrays, whose leading axis is the rows.
            **arguments: For the loss, as in a call of the step.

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
        return self._plan_for(state, Feed.for_call(batch, arguments)).compiled

    def _plan_for(self, state: TrainState, batch: Any) -> Planned:
        return self._plans.for_training(self._as_called(self._user_loss), state, batch)


def _checked_loss(loss_fn: Any) -> Callable[..., Any]:
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn: {loss_fn!r} is not a function of (params, batch).")
    return loss_fn


def _raise_failed_checks(metrics: Metrics) -> None:
    """Remove the results of the loss's `checkify.check`s from `metrics`, and raise any failure."""
    if CHECKS in metrics:
        jax.device_get(metrics.pop(CHECKS)).throw()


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
        loss_fn: A function of `(params, batch)` that returns a scalar, a `Loss`, or a pair
            of a scalar and a dict of metrics.
        optimizer: Any optax transformation.
        config: The step's settings.
        budget: Bytes per device, short for `memory.max_memory_usage`. With none, the step
            recomputes what `checkpointing` and its thresholds say.
        mesh: The devices that the step may use. `loss_fn` still sees the whole batch, and no
            result changes.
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
