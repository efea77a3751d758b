"""What a batch's loss is a mean over."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from paceline._internal.core.transformers_private import batches as private

_IGNORED = -100
_DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# These have a label for each token, and yet their loss is a mean over samples.
_TRANSCRIBERS = ("ForCTC", "ForRNNT", "ForTDT")


def count_labels(trainer: Any, batch: Any) -> torch.Tensor | None:
    """The labels that the loss predicts. None if the batch has none, or if its loss is known to count samples."""
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), torch.Tensor):
        return None
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper.
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith(_TRANSCRIBERS) for name in names):
        return None
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    is_decoder = any(name.endswith(_DECODERS) for name in names) and not has_encoder
    if isinstance(shifted := batch.get("shift_labels"), torch.Tensor):
        labels = shifted
    elif labels.ndim > 1 and (is_decoder or private.knows_loss_shifts_labels(trainer)):
        labels = labels[..., 1:]
    return labels.ne(_IGNORED).sum()


def recount(trainer: Any, batches: list[Any], items: Any) -> Any:
    """The `num_items_in_batch` that makes a loss the mean over this rank's batch, in place of Trainer's `items`.

    transformers 4 also counts each sequence's first label, which is not predicted.
    """
    if items is None:
        return None
    counts = [count for batch in batches if (count := count_labels(trainer, batch)) is not None]
    if len(counts) < len(batches):
        return None
    total, layout = torch.stack(counts).sum().to(trainer.args.device), trainer.accelerator.parallelism_config
    # Under context parallelism a rank sums the losses of its part, and gradients are averaged over the parts.
    return total / layout.cp_size if layout is not None and layout.cp_enabled else total
