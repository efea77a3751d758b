"""The list of what Paceline adds to transformers. Each feature is applied whole or not at all.

A feature is a module of this package, with any of these names:

- `PATCHES`, a list of `Patch`. All are checked before the first is applied.
- `attach(trainer)`, which runs at the end of every `Trainer.__init__`, and adds callbacks, for example.
- `is_wanted(trainer)`, which says whether this Trainer would miss the feature. If so, and the installed transformers
  does not fit, it gets a warning. The default is true.

The patches of a later feature wrap those of an earlier one.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from paceline._internal.core.import_hooks import when_imported
from paceline._internal.integrations.transformers.patches import Patch, runs_on_paceline

TRAINER, TRAINING_ARGS = "transformers.trainer", "transformers.training_args"
TRAINER_UTILS = "transformers.trainer_utils"


@dataclass(frozen=True)
class Feature:
    module: str
    promise: str  # It begins the sentence "... is off".
    after: str = TRAINER  # The module of transformers whose import brings the feature in.
    also_on_accelerate: bool = False


FEATURES = (
    # On Accelerate these two refuse the added keys, which would otherwise be ignored.
    Feature("config_keys", "Reading precision from accelerator_config", TRAINING_ARGS, also_on_accelerate=True),
    Feature("trainer", "Setting precision and handlers through accelerator_config", also_on_accelerate=True),
    Feature("last_checkpoint", "Passing over damaged checkpoints in get_last_checkpoint", TRAINER_UTILS),
    # These two load in Trainer's place, so whatever adds to a resume has to wrap them.
    Feature("other_layouts", "Resuming from a checkpoint of another layout"),
    Feature("zero_layouts", "Resuming between ZeRO and another layout"),
    # These three write inside the commit of "checkpoints".
    Feature("synced_reference", "Saving a reference model that TRL keeps in step"),
    Feature("trainable_only", "Saving only trainable weights"),
    Feature("weight_average", "Saving a WeightAverage in Trainer's checkpoints"),
    Feature("checkpoints", "Saving checkpoints that survive a crash, and restarting from them"),
    Feature("reference_models", "Sharding TRL's reference models with FSDP", "trl.models.utils"),
    Feature("oldest_release", "Mending the accumulation and the resuming of transformers 4.46"),
    Feature("label_smoothing", "Shifting the smoothed labels of a sharded or compiled language model"),
    Feature("second_training", "Refusing a second train() on a used DeepSpeed engine"),
    Feature("monitoring", "Reporting the throughput in Trainer's steps, folder and trackers"),
    Feature("pipeline", "Counting the tokens and saving the weights of a pipeline"),
    Feature("global_batch", "Training with a global batch size"),
    Feature("fetching_ahead", "Leaving the right repeats out of gather(with_grad=True)"),
    Feature("context_parallel", "Joining the losses and predictions of a split sequence"),
    Feature("clipping", "Clipping gradients that are sharded in several ways"),
    Feature("packing", "Letting SFTTrainer pack sequences under cp_size", "trl.trainer.sft_trainer"),
    Feature("optimize", "Recording the decisions of optimize in checkpoints"),
    Feature("check", "Leaving checkpoints and trackers alone during `paceline check`"),
)

_applied: dict[Feature, ModuleType] = {}
_misfits: dict[Feature, tuple[ModuleType | None, str]] = {}
_warned: set[Feature] = set()


def extend_transformers() -> None:
    """Apply each feature once the module that it needs is imported. Doing this again changes nothing."""
    for name in dict.fromkeys(feature.after for feature in FEATURES):
        when_imported(name, functools.partial(_extend, name))


def is_on(module: str) -> bool:
    """Whether the feature in this module has been applied."""
    return any(feature.module == module for feature in _applied)


def _extend(imported: str) -> None:
    on_paceline = runs_on_paceline()
    for feature in FEATURES:
        is_new = feature not in _applied and feature not in _misfits
        if feature.after == imported and is_new and (on_paceline or feature.also_on_accelerate):
            _apply(feature)
    if imported == TRAINER:
        Patch(sys.modules[TRAINER].Trainer, "__init__", _attach).apply()


def _apply(feature: Feature) -> None:
    try:
        module = importlib.import_module(f"{__package__}.{feature.module}")
    except (ImportError, AttributeError) as error:  # A name that the feature needs has left transformers.
        _misfits[feature] = None, str(error)
        return
    patches = getattr(module, "PATCHES", ())
    reason = next(filter(None, (patch.misfit() for patch in patches)), None)
    if reason is not None:
        _misfits[feature] = module, reason
        return
    for patch in patches:
        patch.apply()
    _applied[feature] = module


def _attach(initialize: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    from paceline._internal.runtime.process import warn

    initialize(trainer, *args, **kwargs)
    for module in _applied.values():
        if hasattr(module, "attach"):
            module.attach(trainer)
    for feature, (unfit, reason) in _misfits.items():
        if feature not in _warned and getattr(unfit, "is_wanted", lambda _: True)(trainer):
            _warned.add(feature)
            warn(
                f"{feature.promise} is off, because transformers {sys.modules['transformers'].__version__} does not "
                f"fit Paceline's extension: {reason}. docs/trainer.md lists the versions that do."
            )
