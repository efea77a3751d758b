"""Resuming a sharded Trainer from a checkpoint of an unsharded one, and the reverse.

Trainer reads only the files that it would write itself. Unsharded, it also misreads its own: `save_pretrained` gives a
mixture's stacked experts the names that they have on the Hub, and Trainer skips the names that the model lacks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.modeling_utils import PreTrainedModel
from transformers.trainer import Trainer

from paceline._internal.bigmodel.checkpoint_files import Checkpoint
from paceline._internal.checkpoint.trainer_format import api
from paceline._internal.checkpoint.trainer_format.files import on_main
from paceline._internal.core.transformers_private.saving import LOAD_BEST_MODEL, LOAD_MODEL
from paceline._internal.core.transformers_private.trainer import LOAD_OPTIMIZER
from paceline._internal.integrations.transformers.overrides import replaced
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.runtime import process
from paceline._internal.strategies.state.model_tensors import bare
from paceline._internal.strategies.state.whole import BroadcastState
from paceline._internal.strategies.unwrap import without_compile_prefix

SHARDED_OPTIMIZERS = ("optimizer_0", "optimizer.bin")
_RENAMES_WEIGHTS = "save_original_format" in inspect.signature(PreTrainedModel.save_pretrained).parameters


def _load_weights(load: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any, model: Any = None) -> None:
    if not _load_in_its_place(trainer, Path(resume_from_checkpoint), trainer.model if model is None else model):
        load(trainer, resume_from_checkpoint, model)


def _load_best(load: Callable[..., Any], trainer: Any) -> None:
    """The best checkpoint may be from before the run was resumed in another layout."""
    if not _load_in_its_place(trainer, Path(trainer.state.best_model_checkpoint), trainer.model):
        load(trainer)


def _load_in_its_place(trainer: Any, folder: Path, model: Any) -> bool:
    """Returns False, and loads nothing, if Trainer can read the folder itself."""
    world = process.current().world
    if trainer.is_fsdp_enabled:
        if world.broadcast_object(_is_sharded(folder) or not folder.is_dir()):
            return False
        state = on_main(f"read {folder}", lambda: whole_weights(folder, model))
        api.load_weights(trainer.accelerator, model, BroadcastState(state, str(folder), world), adapter_only=True)
    elif trainer.is_deepspeed_enabled:
        return False
    elif _is_sharded(folder):
        api.load_fsdp_model(None, trainer.accelerator, model, folder, adapter_only=True)
    elif state := _renamed(folder, model):
        bare(model).load_state_dict(state)
    else:
        return False
    return True


def _load_optimizer(load: Callable[..., Any], trainer: Any, checkpoint: Any) -> Any:
    """`load_fsdp_optimizer` reads every form into every layout."""
    is_sharded = checkpoint is not None and any(Path(checkpoint, each).exists() for each in SHARDED_OPTIMIZERS)
    if trainer.is_deepspeed_enabled or not is_sharded:
        return load(trainer, checkpoint)
    with replaced(trainer, "is_fsdp_enabled", True):
        return load(trainer, checkpoint)


def whole_weights(folder: Path, model: Any) -> Mapping[str, Any]:
    return _renamed(folder, model) or dict(Checkpoint(folder))


def _is_sharded(folder: Path) -> bool:
    return any(folder.glob(f"{api.FSDP_MODEL_NAME}*"))


def _renamed(folder: Path, wrapped: Any) -> Mapping[str, Any] | None:
    """The weights under the model's own names, if the folder has them under others."""
    model = bare(wrapped)
    # FSDP gives the model a class of its own.
    kind: Any = next(each for each in type(model).__mro__ if not each.__module__.startswith("torch."))
    if not (isinstance(model, PreTrainedModel) and _RENAMES_WEIGHTS and any(folder.glob("model*.safetensors"))):
        return None
    saved, own = set(Checkpoint(folder)), set(without_compile_prefix(model.state_dict()))
    if not (saved - own and own - saved) or getattr(model, "hf_quantizer", None):
        return None
    loaded, report = kind.from_pretrained(folder, dtype="auto", output_loading_info=True)
    state: dict[str, Any] = loaded.state_dict()
    return state if not report["missing_keys"] and state.keys() == own else None


PATCHES = [
    Patch(Trainer, LOAD_MODEL, _load_weights, ("resume_from_checkpoint", "model")),
    Patch(Trainer, LOAD_OPTIMIZER, _load_optimizer, ("checkpoint",)),
    Patch(Trainer, LOAD_BEST_MODEL, _load_best),
]
