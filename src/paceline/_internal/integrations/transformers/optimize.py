"""`optimize` under Trainer: its checkpoints record the decisions, and label smoothing builds no logits."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.nn import functional
from transformers.trainer import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from paceline._internal.accelerator.optimizing import optimizations_of
from paceline._internal.checkpoint.names import SAVED_WITH_OPTIMIZE, SAVED_WITHOUT_OPTIMIZE
from paceline._internal.core.settings.optimizations import MEMORY_BUDGET, OPTIMIZE
from paceline._internal.core.transformers_private import trainer as private
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.runtime import process

FILE = "paceline_optimize.json"


def is_wanted(trainer: Any) -> bool:
    return bool(OPTIMIZE.resolve().value or MEMORY_BUDGET.resolve().value)


def _save(save: Callable[..., Any], trainer: Any, output_dir: Any, *args: Any, **kwargs: Any) -> Any:
    result = save(trainer, output_dir, *args, **kwargs)
    optimizations = optimizations_of(trainer.accelerator)
    if optimizations is not None and optimizations.is_saved and trainer.args.should_save:
        Path(output_dir, FILE).write_text(json.dumps(optimizations.state_dict(), indent=1) + "\n")
    return result


def _wrap(wrap: Callable[..., Any], trainer: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
    """A second `train()` frees the Accelerator, and then prepares no model that is wrapped already."""
    wrapped, optimizations = wrap(trainer, model, training, *args, **kwargs), optimizations_of(trainer.accelerator)
    if training and optimizations is not None and wrapped is model and model is not trainer.model:
        optimizations.add(model)
    return wrapped


def _load(load: Callable[..., Any], trainer: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    """The model is prepared by now. Older versions of transformers also call this without a checkpoint."""
    result = load(trainer, checkpoint, *args, **kwargs)
    optimizations = optimizations_of(trainer.accelerator)
    if checkpoint is None:
        return result
    world, file = process.current().world, Path(checkpoint, FILE)
    content = world.broadcast_object(file.read_bytes() if world.rank == 0 and file.is_file() else None)
    is_on = optimizations is not None and optimizations.is_saved
    if is_on != (content is not None):
        process.warn((SAVED_WITHOUT_OPTIMIZE if is_on else SAVED_WITH_OPTIMIZE).format(checkpoint))
    elif optimizations is not None and content is not None:
        optimizations.load_state_dict(json.loads(content))
    return result


def _smooth(plain: Callable[..., Any], smoother: Any, model_output: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer's smoothed loss is torch's, but is written with `log_softmax`, which would build lazy logits."""
    lazy = sys.modules.get("paceline._internal.optimizations.loss.lazy_logits")
    logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
    is_known = not args and kwargs.keys() <= {"shift_labels", "num_items_in_batch"}
    if lazy is None or not lazy.is_unbuilt(logits) or not is_known or labels.shape != logits.shape[:-1]:
        return plain(smoother, model_output, labels, *args, **kwargs)
    if kwargs.get("shift_labels"):
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    is_ignored = labels == smoother.ignore_index
    labels = labels.clamp(min=0).masked_fill(is_ignored, -100).reshape(-1)
    rows = logits.reshape(-1, logits.shape[-1]).float()
    total = functional.cross_entropy(rows, labels, reduction="sum", label_smoothing=smoother.epsilon)
    count = kwargs.get("num_items_in_batch")
    count = (~is_ignored).sum() if count is None else count
    return total / (count.to(total.device) if hasattr(count, "to") else count)


PATCHES = [
    Patch(Trainer, private.WRAP_MODEL, _wrap, ("model", "training")),
    Patch(Trainer, private.SAVE_OPTIMIZER, _save, ("output_dir",)),
    Patch(Trainer, private.LOAD_OPTIMIZER, _load, ("checkpoint",)),
    Patch(LabelSmoother, "__call__", _smooth, ("model_output", "labels", "shift_labels")),
]
