"""Under `cp_size`, a `compute_loss` or a `forward` of the user's gets whole sequences from Trainer.

Such code was written without a thought of parts. Only the transformers models that it calls run on them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.integrations.transformers.overrides import extended, overrides_of, package_of, replaced
from paceline._internal.strategies.fsdp import context_heads as heads
from paceline._internal.strategies.fsdp.context_parallel import current_parts
from paceline._internal.strategies.fsdp.context_positions import has_string

_TRL_ON_PARTS = "SFTTrainer.compute_loss"
_TRL_ON_WHOLE = ("RewardTrainer.compute_loss", "DPOTrainer.compute_loss")


def are_needed(trainer: Any, inputs: Any) -> bool:
    overrides = [each for each in overrides_of(trainer, "compute_loss") if _name(each) != _TRL_ON_PARTS]
    for each in overrides:
        if package_of(each) == "trl" and (_name(each) not in _TRL_ON_WHOLE or "input_ids" not in inputs):
            raise UnsupportedError(
                f"Under cp_size, a step splits one batch of input_ids, and {_name(each)} runs the model on other "
                "sequences. Use dp_shard_size or tp_size instead of cp_size."
            )
    model = _model(trainer)
    if not heads.is_above_all_attention(model):
        return False
    return bool(overrides) or (heads.has_own_forward(model) and not heads.asks_for_parts(model))


def block_and_inputs(prepare: Callable[..., Any], trainer: Any, model: Any, inputs: Any) -> Any:
    """Of what Trainer adds to a batch, the user's code gets only what it looks for, since it may change the labels."""
    tokens, labels = inputs["input_ids"], inputs.get("labels")
    given = {"input_ids": tokens} | ({"labels": labels} if getattr(labels, "shape", None) == tokens.shape else {})
    for name, value in prepare(trainer, model, given)[1].items():
        if name not in inputs and any(has_string(each, name) for each in overrides_of(trainer, "compute_loss")):
            inputs[name] = value
    return functools.partial(_block, trainer, torch.arange(tokens.shape[1], device=tokens.device)), inputs


@contextmanager
def _block(trainer: Any, positions: torch.Tensor) -> Iterator[None]:
    with trainer.accelerator.maybe_context_parallel([positions], [0]), extended(trainer, "compute_loss", _on_whole):
        yield


def _on_whole(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parts = current_parts()
    assert parts is not None
    if kwargs.get("num_items_in_batch") is not None:
        # A summed loss gets multiplied by the number of processes, and all ranks of a sequence have the whole sum.
        kwargs["num_items_in_batch"] = kwargs["num_items_in_batch"] * parts.group.size
    with replaced(parts, "script_has_whole", True):
        return compute(*args, **kwargs)


def trainers_own_loss(
    compute: Callable[..., Any], trainer: Any, model: Any, inputs: Any, with_outputs: bool, items: Any, multiplies: bool
) -> Any:
    """A model may return a mean, or add a router's loss, and Trainer would multiply those by `cp_size` as well."""
    parts = current_parts()
    assert parts is not None
    times = parts.group.size if multiplies else 1
    reads_outputs = with_outputs or trainer.compute_loss_func or trainer.label_smoother
    with replaced(parts, "needs_only_loss", not reads_outputs and not heads.has_own_forward(_model(trainer))):
        items = None if items is None else items / times
        result = compute(trainer, model, inputs, return_outputs=with_outputs, num_items_in_batch=items)
    return (result[0] / times, result[1]) if with_outputs else result / times


def _model(trainer: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if heads.is_peft_wrapper(model) else model


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", "") if package_of(function) == "trl" else ""
