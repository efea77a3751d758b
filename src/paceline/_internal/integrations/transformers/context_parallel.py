"""Trainer's losses and predictions when a sequence is split over ranks.

Trainer takes what the model returns for whole sequences, and hands it to loss functions and metrics that do so too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from transformers.trainer import Trainer

from paceline._internal.core.transformers_private.batches import COUNT_ITEMS, SPLIT_INPUTS
from paceline._internal.integrations.transformers import whole_sequences
from paceline._internal.integrations.transformers.overrides import extended, overrides_of, package_of, replaced
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.strategies.fsdp.context_parallel import current_parts
from paceline._internal.strategies.fsdp.context_positions import own_counting
from paceline._internal.strategies.fsdp.sequence_parts import Parts


def is_wanted(trainer: Any) -> bool:
    layout = trainer.accelerator.parallelism_config
    return layout is not None and bool(layout.cp_enabled)


class _OnWhole:
    """A loss function that gets whole outputs and labels. Every rank of a sequence computes the same loss."""

    def __init__(self, function: Callable[..., Tensor], parts: Parts, inputs: Mapping[str, Any]) -> None:
        self._function, self._parts = function, parts
        self._rows, self._has_token_labels = _layout(parts, inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, outputs: Any, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
        parts = self._parts
        if isinstance(labels, Tensor) and self._has_token_labels:
            labels = parts.whole(labels)
        if kwargs.get("num_items_in_batch") is not None:
            kwargs["num_items_in_batch"] = parts.items_of_whole(kwargs["num_items_in_batch"])
        outputs = parts.whole_outputs(outputs, self._rows, self._has_token_labels)
        return parts.share_of(self._function(outputs, labels, *args, **kwargs))


def _layout(parts: Parts, inputs: Mapping[str, Any]) -> tuple[int, bool]:
    """The number of samples, and whether there is a label for each token."""
    return len(parts.buffers[0]), parts.is_buffer(inputs.get("labels"))


def _split(prepare: Callable[..., Any], trainer: Any, model: Any, inputs: Any) -> Any:
    if not is_wanted(trainer):
        return prepare(trainer, model, inputs)
    if whole_sequences.are_needed(trainer, inputs):
        return whole_sequences.block_and_inputs(prepare, trainer, model, inputs)
    tokens, labels, aside = inputs.get("input_ids"), inputs.get("labels"), {}
    if isinstance(tokens, Tensor) and isinstance(labels, Tensor) and labels.shape[:2] != tokens.shape[:2]:
        aside["labels"] = inputs.pop("labels")  # Trainer would shift and split a label of a whole sample.
    has_positions = "position_ids" in inputs
    open_block, inputs = prepare(trainer, model, inputs)
    inputs.update(aside)
    if not has_positions and own_counting(model):  # Trainer has counted from 0.
        del inputs["position_ids"]
    return functools.partial(_block, trainer, open_block, inputs), inputs


@contextmanager
def _block(trainer: Any, open_block: Callable[[], Any], inputs: Mapping[str, Any]) -> Iterator[None]:
    with open_block(), ExitStack() as stack:
        if (parts := current_parts()) is not None:
            for name in ("compute_loss_func", "label_smoother"):
                if callable(function := getattr(trainer, name, None)):
                    stack.enter_context(replaced(trainer, name, _OnWhole(function, parts, inputs)))
            if any(package_of(each) == "trl" for each in overrides_of(trainer, "compute_loss")):
                # SFTTrainer calls those two from a compute_loss of its own, which multiplies as Trainer's does.
                parts.loss_gets_multiplied = _multiplies(trainer) and "labels" in inputs
                gather = functools.partial(_gather_from_parts, parts)
                stack.enter_context(extended(trainer.accelerator, "gather_for_metrics", gather))
        yield


def _gather_from_parts(parts: Parts, gather: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    """TRL adds up counts of tokens. `gather_for_metrics` would give it those of a sequence's first part only."""
    gathered = gather(value, *args, **kwargs)
    is_count = isinstance(value, Tensor) and value.ndim == 0
    return parts.of_all_ranks(gathered.detach()).flatten() if is_count else gathered


def _multiplies(trainer: Any) -> bool:
    """Whether a loss is multiplied by the number of processes, given a count of its items."""
    takes_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
    return bool(trainer.args.average_tokens_across_devices and takes_count)


def _count_items(count: Callable[..., Any], trainer: Any, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
    """transformers 4 rounds down when it shares the count among the parts, so it gets a multiple to share."""
    if not is_wanted(trainer) or trainer.args.average_tokens_across_devices:
        return count(trainer, batch_samples, *args, **kwargs)
    times = trainer.accelerator.parallelism_config.non_data_parallel_size
    items = count(trainer, batch_samples * times, *args, **kwargs)
    return None if items is None else items / times


def _compute_loss(
    compute: Callable[..., Any],
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    with ExitStack() as stack:
        if (parts := current_parts()) is not None:
            multiplies = _multiplies(trainer) and num_items_in_batch is not None
            if parts.script_has_whole:
                given = model, inputs, return_outputs, num_items_in_batch, multiplies
                return whole_sequences.trainers_own_loss(compute, trainer, *given)
            stack.enter_context(replaced(parts, "loss_gets_multiplied", multiplies))
        return compute(trainer, model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)


def _predict(
    predict: Callable[..., Any],
    trainer: Any,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kw: Any,
) -> Any:
    if not is_wanted(trainer):
        return predict(trainer, model, inputs, prediction_loss_only, *args, **kw)
    # The block leaves the tensors that it gets cut, and compute_metrics may be given the inputs.
    inputs = {name: each.detach() if isinstance(each, Tensor) else each for name, each in inputs.items()}
    with ExitStack() as stack:
        if not prediction_loss_only:
            stack.enter_context(extended(trainer, "compute_loss", _with_whole_outputs))
        loss, *rest = predict(trainer, model, inputs, prediction_loss_only, *args, **kw)
    if loss is not None:
        # Each rank has the loss of its part, and `gather_for_metrics` takes one value for each shard of the data.
        group = trainer.accelerator._strategy.mesh.group("cp")
        loss = group.all_reduce(loss.clone()) / group.size
    return loss, *rest


def _with_whole_outputs(compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if (parts := current_parts()) is None or parts.script_has_whole:  # transformers 4 evaluates without a block.
        return compute(model, inputs, *args, **kwargs)
    layout = _layout(parts, inputs)  # Trainer may take the labels out.
    result = compute(model, inputs, *args, **kwargs)
    return (result[0], parts.whole_outputs(result[1], *layout)) if isinstance(result, tuple) else result


PATCHES = [
    Patch(Trainer, COUNT_ITEMS, _count_items, ("batch_samples",)),
    Patch(Trainer, SPLIT_INPUTS, _split, ("model", "inputs")),
    Patch(Trainer, "compute_loss", _compute_loss, ("model", "inputs", "return_outputs", "num_items_in_batch")),
    Patch(Trainer, "prediction_step", _predict, ("model", "inputs", "prediction_loss_only")),
]
