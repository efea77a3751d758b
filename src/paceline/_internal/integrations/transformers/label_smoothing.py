"""With label smoothing, Trainer shifts the labels only if it knows the model's class by name.

FSDP renames the class, and `torch.compile` wraps it. A language model would then learn to repeat its input.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer import Trainer

from paceline._internal.integrations.transformers.overrides import replaced
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.strategies.state.model_tensors import bare
from paceline._internal.strategies.unwrap import is_peft_model


def is_wanted(trainer: Any) -> bool:
    return trainer.label_smoother is not None


def _is_causal(model: Any) -> bool:
    model = bare(model)
    model = bare(model.base_model.model) if is_peft_model(model) else model
    return type(model).__name__.removeprefix("FSDP") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _shift_labels(compute_loss: Callable[..., Any], trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_wanted(trainer) or not _is_causal(model):
        return compute_loss(trainer, model, *args, **kwargs)
    with replaced(trainer, "label_smoother", partial(trainer.label_smoother, shift_labels=True)):
        return compute_loss(trainer, model, *args, **kwargs)


PATCHES = [Patch(Trainer, "compute_loss", _shift_labels, ("model", "inputs"))]
