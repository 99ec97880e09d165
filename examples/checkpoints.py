"""Saving a run with Orbax, and resuming it."""

import json
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

import jaxckpt


class ResumeError(Exception):
    """A folder's checkpoints cannot be resumed."""


class Checkpoints:
    """The newest state of one run. `settings` are what must stay the same if it is to go on."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._settings = folder, json.loads(json.dumps(settings))
        # Orbax publishes a checkpoint only once it is whole, and then deletes the one before.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        # Orbax counts batches. `state.step` counts updates, and so leaves out any that was skipped.
        latest = self._manager.latest_step()
        self.batches_done: int = latest or 0
        self.figures: dict[str, Any] = {}
        if latest is not None:  # Orbax would delete any other folder that has a number for a name.
            stored = self._restore(settings=ocp.args.JsonRestore(), figures=ocp.args.JsonRestore())
            saved, self.figures = stored["settings"], stored["figures"]
            for name, value in self._settings.items():
                if saved.get(name) != value:
                    raise ResumeError(
                        f"{str(folder)!r} holds a run whose {name} is {saved.get(name)}, not "
                        f"{value}. Resume it as it was started, or give a new --checkpoints."
                    )

    def save(self, batches_done: int, state: jaxckpt.TrainState, figures: dict[str, Any]) -> None:
        """Frozen weights are left out, since the model's own files have them. `figures` are what
        the run has reported so far."""
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state.replace(model_state=None)),
            settings=ocp.args.JsonSave(self._settings),
            figures=ocp.args.JsonSave(figures),
        )
        self._manager.save(batches_done, args=items)

    def resume(self, first: jaxckpt.TrainState) -> jaxckpt.TrainState:
        """The saved state, laid out as `first`, which is used up. With none saved, `first`."""
        if not self.batches_done:
            return first
        trained = first.replace(model_state=None)
        layout = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), trained
        )
        for array in jax.tree.leaves(trained):  # The budget has no room for two states.
            array.delete()
        state = self._restore(state=ocp.args.StandardRestore(layout))["state"]
        return state.replace(model_state=first.model_state)

    def _restore(self, **items: Any) -> Any:
        try:
            return self._manager.restore(self.batches_done, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax passes on the errors of each library that it reads with.
            raise ResumeError(
                f"{str(self._folder)!r} has no usable checkpoint {self.batches_done} ({error}). "
                "Give a new --checkpoints to start again."
            ) from error
