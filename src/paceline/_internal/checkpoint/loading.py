"""Loading a verified checkpoint into a run: read and check everything, and only then change anything."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from paceline._internal.checkpoint import frozen, matching, names, rank_state, serialization
from paceline._internal.checkpoint.conversion import EngineFolders, fit_scheduler
from paceline._internal.checkpoint.dataloader_state import ResumePoint, SavedPosition, saved_position
from paceline._internal.checkpoint.errors import CheckpointError, DamagedCheckpointError, run_on_all_ranks
from paceline._internal.checkpoint.reading import open_state
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.checkpoint.verification import Opened
from paceline._internal.checkpoint.zero_files import ENGINE_TYPES
from paceline._internal.core.errors import SettingError
from paceline._internal.loop.callbacks.weight_average import WeightAverage
from paceline._internal.runtime import process
from paceline._internal.strategies.state.model_tensors import bare
from paceline._internal.strategies.state.saved import SavedState
from paceline._internal.strategies.unwrap import extract_model_from_parallel

_CONVERSION_OPTIONS = {"strict", "load_module_strict", "load_module_only", "load_optimizer_states"}


def read_position(checkpoint: Opened, file_options: dict[str, Any]) -> SavedPosition:
    """All ranks call. A checkpoint of Accelerate's has no position."""

    def read() -> SavedPosition:
        own = rank_state.own_part(_read_rank_file(checkpoint, 0, file_options))
        return saved_position(own["loaders"], own["steps"]) if own else SavedPosition()

    return run_on_all_ranks(checkpoint.group, "saved_position", read)[0]


def _read_rank_file(checkpoint: Opened, rank: int, file_options: dict[str, Any]) -> dict[str, Any]:
    name = names.rank_state_file(rank)
    if name not in checkpoint.files:
        raise DamagedCheckpointError(
            f"The checkpoint {checkpoint.origin} is damaged: {name} is missing. Load another one."
        )
    # Generators' states must stay on the CPU, wherever the rest goes.
    state: dict[str, Any] = open_state(checkpoint, name, file_options | {"map_location": "cpu"}).outline
    return state


class CheckpointLoader:
    """All ranks call `read` and then `apply`.

    Args:
        position: Also put the loaders where they were.
        file_options: Arguments of `torch.load`.
        model_options: Arguments of the model's `load_state_dict`, and `map_location`.

    Attributes:
        unused_averages: The names of saved weight averages that no callback has taken.
    """

    def __init__(
        self,
        run: TrainingState,
        checkpoint: Opened,
        position: bool,
        file_options: dict[str, Any],
        model_options: dict[str, Any],
    ) -> None:
        self._run, self._checkpoint, self._position, self._group = run, checkpoint, position, checkpoint.group
        self._file_options, self._model_options = dict(file_options), dict(model_options)
        self._steps: list[Callable[[], None]] = []
        self._weights: dict[int, SavedState] = {}
        self._engines, self._sharded = run.models("engine"), run.models("dtensor")
        self._own: dict[str, Any] = {}
        self.unused_averages: set[str] = set()
        self._left_out: dict[nn.Module, frozen.LeftOut] = {}
        location = self._model_options.pop("map_location", None)
        if location not in (None, "cpu", "on_device"):
            raise SettingError(f'map_location is {location!r}, but it must be "cpu" or "on_device".')
        if location == "on_device":
            self._file_options.setdefault("map_location", run.loop.strategy.process.device)
        unknown = self._model_options.keys() - {"strict", "assign"}
        if unknown and not self._engines:
            raise SettingError(
                f"load_state got {', '.join(sorted(unknown))}. It takes strict, assign and map_location."
            )
        self._folders = EngineFolders(run, checkpoint, self._file_options)
        # These get their state piece by piece, like any other model, and the rest load DeepSpeed's files themselves.
        self._converted = {at: each for at, each in self._engines.items() if not self._folders.is_native(at, each)}
        self._engines = {at: each for at, each in self._engines.items() if at not in self._converted}
        if self._converted and (unknown := self._model_options.keys() - _CONVERSION_OPTIONS):
            raise SettingError(
                f"load_state got {', '.join(sorted(unknown))}, which DeepSpeed takes only for a checkpoint of its own "
                f"layout, and {checkpoint.origin} has another. Leave that out."
            )

    def read(self) -> None:
        if frozen.FILE in self._checkpoint.files:
            self._verify_frozen()
        run_on_all_ranks(self._group, "load_state (read)", self._read)
        if self._checkpoint.manifest is None:
            self._warn_of_gaps()
        if self._position:
            self._warn_of_unused_files()

    def apply(self) -> ResumePoint:
        run, own = self._run, rank_state.own_part(self._own)
        # This comes before the weights, so that nothing stays of what the strategy does to them meanwhile.
        restore_strategy = partial(run.access.set_rank_state, run.loop.prepared.models, own, self._group)
        run_on_all_ranks(self._group, "load_state (strategy)", restore_strategy)
        if run.load_hooks:
            run_on_all_ranks(self._group, "load_state (hooks)", self._call_hooks)
        return run_on_all_ranks(self._group, "load_state (apply)", self._apply)[self._group.rank]

    def _verify_frozen(self) -> None:
        checkpoint, models = self._checkpoint, self._run.loop.prepared.models
        is_strict = self._model_options.get("strict", self._model_options.get("load_module_strict", True))
        for index, left_out in frozen.read(checkpoint.path, self._group).items():
            if left_out and index < len(models):
                frozen.verify(self._run.access, models[index], left_out, self._group, checkpoint.origin, is_strict)
                self._left_out[bare(models[index])] = left_out

    def _read(self) -> None:
        run, prepared = self._run, self._run.loop.prepared
        self._read_rank_state()
        for index in range(len(prepared.models)):
            choices = names.safe_model(index), names.pickled_model(index), names.sharded_model(index)
            name = next(filter(self._has, choices), None)
            if name is not None and index not in self._engines:
                self._weights[index] = self._stored(name, index in self._sharded | self._converted, root="model")
            elif self._folders.holds(index) and index not in self._engines:
                self._weights[index] = self._folders.weights(index)
        if self._engines and self._file_options.get("weights_only") is not False:
            self._inspect_engine_files()
        if not run.load_hooks:
            self._fit_models(run.replicated_models())
        involves_engines = bool(run.models("engine")) or any(map(self._folders.holds, range(len(prepared.models))))
        if not self._model_options.get("load_module_only"):
            self._read_optimizers(involves_engines)
        for index, scheduler in enumerate(prepared.schedulers):
            stored = self._required(names.scheduler(index), "a prepared scheduler")
            if involves_engines and len(scheduler.optimizers) == 1:
                fit_scheduler(stored, scheduler, run.access.optimizer_as_built(scheduler.optimizers[0]))
            self._steps.append(partial(run.access.set_object_state, scheduler, stored, False))
        self._read_custom()
        self._read_callbacks()
        if run.scaler is not None and self._has(names.SCALER):
            self._steps.append(partial(run.access.set_object_state, run.scaler, self._stored(names.SCALER), False))
        elif run.scaler is not None:
            process.warn(f"{self._checkpoint.origin} has no {names.SCALER}, so fp16's loss scale starts afresh.")

    def _read_optimizers(self, involves_engines: bool) -> None:
        access, is_wanted = self._run.access, self._model_options.get("load_optimizer_states", True)
        for index, optimizer in enumerate(self._run.loop.prepared.optimizers if is_wanted else ()):
            if involves_engines and not self._folders.models_of(optimizer).isdisjoint(self._engines):
                continue
            stored = self._folders.optimizer(optimizer) if involves_engines else None
            stored = stored or self._required(
                names.optimizer(index), "a prepared optimizer", access.is_sharded(optimizer)
            )
            matching.check_optimizer(access.optimizer_as_built(optimizer), stored)
            access.check_optimizer_state(optimizer, stored)
            self._steps.append(partial(access.set_optimizer_state, optimizer, stored))
        for index, model in self._converted.items():
            files = self._folders.files(index)
            self._steps.append(partial(access.set_engine_progress, model, files.progress if files else {}))

    def _inspect_engine_files(self) -> None:
        checkpoint, folders = self._checkpoint, tuple(f"{names.engine(index)}/" for index in self._engines)
        files = sorted(file for file in checkpoint.files if file.startswith(folders) and file.endswith(".pt"))
        for file in files[self._group.rank :: self._group.size]:
            serialization.require_only(ENGINE_TYPES, checkpoint.path / file, f"{checkpoint.origin}/{file}")

    def _read_rank_state(self) -> None:
        world, saved = self._run.world, self._saved_ranks()
        self._own = _read_rank_file(self._checkpoint, world.rank % saved, self._file_options)
        if world.rank >= saved:
            self._own = rank_state.borrowed(self._own)
        if self._position and (own := rank_state.own_part(self._own)):
            self._run.positions.check(own["loaders"])

    def _saved_ranks(self) -> int:
        ranks = [names.rank_of(file) for file in self._checkpoint.files if names.is_state_file(file)]
        return 1 + max((rank for rank in ranks if rank is not None), default=0)

    def _warn_of_gaps(self) -> None:
        checkpoint, world, saved = self._checkpoint, self._run.world, self._saved_ranks()
        if rank_state.own_part(self._own):
            process.warn(f"{checkpoint.origin} has lost its {names.MANIFEST}, so it is loaded without verification.")
        elif self._position:
            process.warn(
                f"{checkpoint.origin} was saved by Accelerate, which records no epoch, step or position, so they start "
                "at zero. To go on where it stopped, use load_state and skip_first_batches this one time."
            )
        is_stateful = any(loader.batch_source.stateful for loader in self._run.loop.prepared.loaders)
        if is_stateful and self._has(names.TORCHDATA):
            process.warn(
                f"Accelerate's {names.TORCHDATA} in {checkpoint.origin} is not used, so loaders start at the beginning "
                "of an epoch. Use skip_first_batches this one time."
            )
        if saved < world.size:
            process.warn(
                f"{checkpoint.origin} has no {names.rank_state_file(saved)}: it is lost, or fewer processes saved the "
                "checkpoint. Processes without a file of their own keep their random state."
            )

    def _warn_of_unused_files(self) -> None:
        """`load_state` may be meant to load a part, such as the weights for an evaluation. `resume` is not."""
        prepared = self._run.loop.prepared
        models, optimizer = len(prepared.models), names.optimizer(len(prepared.optimizers))
        unused = [names.safe_model(models), names.pickled_model(models), names.sharded_model(models), optimizer]
        unused += [names.engine(models), names.sharded(optimizer), names.scheduler(len(prepared.schedulers))]
        if found := list(filter(self._has, unused)):
            process.warn(
                f"Nothing is prepared for {', '.join(found)} of {self._checkpoint.origin}, so that state starts "
                "afresh. Call resume() after every model, optimizer and scheduler is prepared."
            )

    def _read_custom(self) -> None:
        custom, saved = self._run.custom, 0
        while self._has(names.custom(saved)) or self._has(names.sharded(names.custom(saved))):
            saved += 1
        if saved > len(custom):
            raise CheckpointError(
                f"{self._checkpoint.origin} holds {saved} registered objects, and this run has {len(custom)}. Nothing "
                "was loaded. Pass the same objects to register_for_checkpointing, in the same order, before loading."
            )
        for index, each in enumerate(custom):
            stored = self._required(names.custom(index), "a registered object")
            self._steps.append(partial(self._run.access.set_object_state, each, stored, bool(self._sharded)))

    def _read_callbacks(self) -> None:
        callbacks, origin = self._run.loop.callbacks.with_state(), self._checkpoint.origin
        unused = {file.partition("/")[0] for file in self._checkpoint.files if names.is_callback_state(file)}
        if names.OPTIMIZATIONS in unused and names.OPTIMIZATIONS not in map(names.callback, callbacks):
            unused.remove(names.OPTIMIZATIONS)
            if self._run.loop.prepared.optimizers:
                process.warn(names.SAVED_WITH_OPTIMIZE.format(origin))
        for name, callback in callbacks.items():
            file = names.callback(name)
            if file == names.OPTIMIZATIONS and file not in unused:
                if self._run.loop.prepared.optimizers:
                    process.warn(names.SAVED_WITHOUT_OPTIMIZE.format(origin))
                continue
            if unused.isdisjoint(choices := {file, names.sharded(file)}):
                outcome = "keeps its state"
                if isinstance(callback, WeightAverage):
                    outcome = "starts at that checkpoint's weights"
                    self._steps.append(callback.restart)
                process.warn(f"{origin} has no {file}, so the callback {type(callback).__name__} {outcome}.")
                continue
            unused -= choices
            self._steps.append(self.read_callback(name, callback))
        averages = {file for file in unused if file.startswith(f"callback_{WeightAverage.__name__}_")}
        self.unused_averages = {re.sub(r"^callback_|(\.pkl|_sharded)$", "", file) for file in averages}
        unused -= averages
        if unused and self._position:
            process.warn(
                f"No callback takes {', '.join(sorted(unused))} of {origin}. Call add_callback before resume()."
            )

    def read_callback(self, name: str, callback: Any) -> Callable[[], None]:
        """Returns the function that loads it."""
        stored = self._required(names.callback(name), "a callback")
        beside_shards = bool(self._sharded or self._engines or self._converted)
        return partial(self._run.access.set_object_state, callback, stored, beside_shards)

    def _call_hooks(self) -> None:
        models = [extract_model_from_parallel(model) for model in self._run.replicated_models()]
        for hook in list(self._run.load_hooks.values()):
            hook(models, str(self._checkpoint.path))
        self._fit_models(models)

    def _fit_models(self, whole: list[nn.Module]) -> None:
        options = {name: value for name, value in self._model_options.items() if name in ("strict", "assign")}
        access, is_strict = self._run.access, options.get("strict", self._model_options.get("load_module_strict", True))
        steps: list[Callable[[], None]] = []
        for index, model in (self._run.numbered(whole) | self._sharded | self._converted).items():
            if index not in self._weights:
                raise self._lacks(names.safe_model(index), "a prepared model")
            if index in self._sharded:
                access.allocate(model)
            saved, live = self._weights[index], access.get_model_state(model)
            absent = self._left_out.get(bare(model), {}).keys() - saved.outline.keys()
            live, own_options = frozen.without(live, absent), options | ({"strict": False} if absent else {})
            unchecked = matching.self_loading_modules(model)
            sources = matching.check_model(live, saved, is_strict, unchecked)
            if not options.get("assign"):
                matching.require_memory(live, sources)
            steps.append(partial(access.set_model_state, model, saved, sources, own_options))
        self._steps[:0] = steps

    def _apply(self) -> ResumePoint:
        run, options = self._run, self._model_options
        if any(bare(model) in self._left_out for model in self._engines.values()):
            options = options | {"load_module_strict": False}
        for index, model in self._engines.items():
            run.access.load_engine(model, self._checkpoint.path / names.engine(index), **options)
        for step in self._steps:
            step()
        for parameter in [] if self._engines or self._converted else run.loop.prepared.parameters():
            parameter.grad = None  # It belongs to weights that are gone.
        start = rank_state.restore(run, self._own, self._position)
        if self._position:
            run.positions.end_skipped_loop()
        return start

    def _has(self, name: str) -> bool:
        return any(file == name or file.startswith(f"{name}/") for file in self._checkpoint.files)

    def _stored(self, name: str, is_for_shards: bool = False, root: str = "state") -> SavedState:
        # Each rank needs only a slice of a whole file, and mapping it reads no more than that.
        mapped = {"mmap": True, "map_location": "cpu"} if is_for_shards else {}
        return open_state(self._checkpoint, name, self._file_options | mapped, root)

    def _required(self, name: str, purpose: str, is_for_shards: bool = False) -> SavedState:
        if self._has(names.sharded(name)):
            return self._stored(names.sharded(name))
        self._require(name, purpose)
        return self._stored(name, is_for_shards)

    def _require(self, name: str, purpose: str) -> None:
        if not self._has(name):
            raise self._lacks(name, purpose)

    def _lacks(self, name: str, purpose: str) -> CheckpointError:
        checkpoint = self._checkpoint
        kind = DamagedCheckpointError if checkpoint.manifest is None else CheckpointError
        return kind(
            f"{checkpoint.origin} has no {name} for {purpose}. Prepare and register the same objects, and the same "
            "hooks, as the run that saved it."
        )
