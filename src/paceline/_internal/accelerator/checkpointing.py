"""Saving and loading a run."""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.checkpoint import export
from paceline._internal.checkpoint.dataloader_state import ResumePoint, SavedPosition
from paceline._internal.checkpoint.manager import CheckpointManager
from paceline._internal.checkpoint.training_state import Hook, TrainingState
from paceline._internal.checkpoint.weights import save_model
from paceline._internal.core.callback import Callback, StepEvent
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings.checkpointing import CHECKPOINT_EVERY, PROJECT_DIR
from paceline._internal.loop.callbacks.check_recorder import is_recording
from paceline._internal.loop.seeds import LoaderSeeds
from paceline._internal.runtime.environments import sagemaker


class Checkpointing(AcceleratorBase):
    _seeds: LoaderSeeds

    def _set_up_checkpointing(self, checkpoint_every: int | str | timedelta | None) -> None:
        if self.project_configuration.project_dir is None:
            self.project_configuration.set_directories(PROJECT_DIR.resolve().value)
        run = TrainingState(self._loop, partial(getattr, self, "_seeds"))
        every = CHECKPOINT_EVERY.resolve(checkpoint_every)
        if is_recording():
            every = replace(every, value=None)
        is_beside_trainer = checkpoint_every is None and "transformers.training_args" in sys.modules
        if every.value is not None and is_beside_trainer and self.project_configuration.project_dir is None:
            # Trainer scripts often build an Accelerator of their own only to ask for the rank.
            self._loop.callbacks.add(_RefuseSteps(str(every)))
            every = replace(every, value=None)
        self._checkpoints = CheckpointManager(run, partial(getattr, self, "project_configuration"), every)
        self._custom_objects = run.custom

    def _finish_checkpointing(self) -> None:
        self._checkpoints.finish()

    @property
    def save_iteration(self) -> int:
        """The lowest number that the next numbered checkpoint can get."""
        return self.project_configuration.iteration

    def save_state(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        safe_serialization: bool = True,
        *,
        blocking: bool = True,
        metric: float | Tensor | None = None,
        **save_model_func_kwargs: Any,
    ) -> Any:
        """Save everything that is prepared or registered, and the random state. Call it on all ranks.

        The checkpoint appears whole or not at all, also where it replaces another.

        Args:
            output_dir: A path or a URL. Default: the next numbered folder in `project_dir/checkpoints`.
            safe_serialization: False to write the weights with `torch.save`.
            blocking: False to return as soon as the state is copied, and write it in the background.
            metric: A number that ranks this checkpoint, such as the validation loss. `best_checkpoint` and
                `ProjectConfiguration(keep_best=...)` go by it.
            **save_model_func_kwargs: Options of DeepSpeed's `save_checkpoint`.

        Returns:
            The checkpoint's folder, or with `blocking=False` a `concurrent.futures.Future` of it.

        Example:
            ```python
            import torch
            from paceline import Accelerator

            accelerator = Accelerator()
            model = accelerator.prepare(torch.nn.Linear(4, 1))
            accelerator.save_state("checkpoint")
            accelerator.load_state("checkpoint")
            ```
        """
        return self._checkpoints.save(output_dir, safe_serialization, blocking, save_model_func_kwargs, metric)

    def best_checkpoint(self) -> str:
        """The folder of the whole checkpoint under `project_dir` that has the best metric. Call it on all ranks.

        It waits for a save in the background, and raises `CheckpointError` if no checkpoint has a metric.

        Example:
            ```python
            import torch
            from paceline import Accelerator, ProjectConfiguration

            accelerator = Accelerator(project_config=ProjectConfiguration("ranked", keep_best=1))
            model = accelerator.prepare(torch.nn.Linear(4, 1))
            for loss in (0.5, 0.3, 0.4):
                accelerator.save_state(metric=loss)
            accelerator.load_state(accelerator.best_checkpoint())
            ```
        """
        return self._checkpoints.best()

    def load_state(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        load_kwargs: Mapping[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Verify a checkpoint and load it. Loaders get their order back, but not their position: see `resume`.

        Args:
            input_dir: A path or a URL. Default: the newest good numbered checkpoint.
            load_kwargs: Arguments of `torch.load`. `{"weights_only": False}` lets pickled code run.
            **load_model_func_kwargs: `strict`, `assign`, `map_location`, or options of DeepSpeed's `load_checkpoint`.
        """
        self._checkpoints.load(input_dir, dict(load_kwargs or {}), load_model_func_kwargs)

    def resume(
        self,
        *,
        input_dir: str | os.PathLike[str] | None = None,
        load_kwargs: Mapping[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> ResumePoint:
        """Load the newest good checkpoint under `project_dir`, if any. Loaders go on with the next unseen batch.

        Call it on all ranks, after `prepare`.

        Args:
            input_dir: A path or a URL, to load that very checkpoint.
            load_kwargs: Arguments of `torch.load`. `{"weights_only": False}` lets pickled code run.
            **load_model_func_kwargs: `strict`, `assign`, `map_location`, or options of DeepSpeed's `load_checkpoint`.

        Returns:
            `.epoch` to loop from, and `.step`, the optimizer steps that are done. Both are 0 on a first run.

        Example:
            ```python
            import torch
            from paceline import Accelerator

            accelerator = Accelerator(project_dir="run")
            model = accelerator.prepare(torch.nn.Linear(4, 1))
            for epoch in range(accelerator.resume().epoch, 2):
                accelerator.save_state()
            ```
        """
        return self._checkpoints.resume(input_dir, dict(load_kwargs or {}), load_model_func_kwargs)

    def saved_position(
        self, *, input_dir: str | os.PathLike[str] | None = None, load_kwargs: Mapping[str, Any] | None = None
    ) -> SavedPosition:
        """Read where `resume` would go on, and load nothing. Call it on all ranks, before or after `prepare`.

        It is for a script that must first rebuild what the saved run added as it went, such as parameter groups, or a
        loader for each epoch.

        Args:
            input_dir: A path or a URL, to read that very checkpoint.
            load_kwargs: Arguments of `torch.load`. `{"weights_only": False}` lets pickled code run.

        Returns:
            `.epoch` and `.step` as `resume` gives them, and `.epochs_begun`, which is one more than `.epoch` if the
            save was in the middle of an epoch. All are 0 on a first run.

        Example:
            ```python
            from paceline import Accelerator

            accelerator = Accelerator(project_dir="run")
            print(accelerator.saved_position().epochs_begun)
            ```
        """
        return self._checkpoints.saved_position(input_dir, dict(load_kwargs or {}))

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Include more objects in checkpoints. The main process's state is saved, and every rank loads it.

        Args:
            *objects: Each needs `state_dict` and `load_state_dict`. Register them in the same order in every run.
        """
        for index, each in enumerate(objects):
            if not all(callable(getattr(each, name, None)) for name in ("state_dict", "load_state_dict")):
                raise SettingError(
                    f"Argument {index} of register_for_checkpointing is a {type(each).__name__}, which cannot be "
                    "saved. Give it the methods state_dict() and load_state_dict(state)."
                )
        self._custom_objects.extend(objects)

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call a function on every rank before each save. Returns a handle whose `remove()` undoes this.

        Args:
            hook: Called as `hook(models, weights, folder)`. Files that it writes into `folder` become part of the
                checkpoint. State dicts that it removes from `weights` are not saved. Those of sharded models are not
                in that list.
        """
        return _register(self._checkpoints.run.save_hooks, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call a function on every rank once a checkpoint is verified. Returns a handle whose `remove()` undoes this.

        Args:
            hook: Called as `hook(models, folder)`. Models that it removes from `models` are not loaded. Sharded models
                are not in that list.
        """
        return _register(self._checkpoints.run.load_hooks, hook)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Like `torch.save`, on the main process, or with `save_on_each_node` on one rank of each node.

        Args:
            obj: What to save.
            f: A path, a URL or an open binary file.
            safe_serialization: Write a dict of tensors as safetensors.
        """
        export.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)

    def save_model(
        self,
        model: nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Save a model's weights as `from_pretrained` loads them. If it is sharded, all ranks must call.

        Args:
            model: The model, prepared or not.
            save_directory: A path or a URL. Earlier weights in it are replaced.
            max_shard_size: Bytes, or text such as `"5GB"`. A larger tensor gets a file of its own.
            safe_serialization: False to write with `torch.save`.
        """
        if warning := sagemaker.loss_warning(save_directory):
            self._loop.usage.warnings.once("model not uploaded", warning)
        on_each_node = self.project_configuration.save_on_each_node
        self._loop.before_save(save_directory)
        save_model(self._strategy, model, save_directory, max_shard_size, safe_serialization, on_each_node)


class _RefuseSteps(Callback):
    def __init__(self, setting: str) -> None:
        self._setting = setting

    def on_step_end(self, step: StepEvent) -> None:
        raise SettingError(
            f"{self._setting} needs a project folder. Pass Accelerator(project_dir=...), or launch with --project_dir."
        )


def _register(hooks: OrderedDict[int, Hook], hook: Hook) -> RemovableHandle:
    if not callable(hook):
        raise SettingError(f"The hook is a {type(hook).__name__}, but it must be a function.")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
