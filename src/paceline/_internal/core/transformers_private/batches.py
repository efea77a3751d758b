"""What `Trainer` keeps private about its batches."""

from __future__ import annotations

from typing import Any

# `(trainer, batch_samples, device)` counts labels, in training and in evaluation. It came with transformers 4.57.
COUNT_ITEMS = "_get_num_items_in_batch"
# `(trainer, model, inputs)` returns a function that opens the block of context parallelism, and the inputs for it.
SPLIT_INPUTS = "_prepare_context_parallel_inputs"
# `(trainer, output_dir)` runs on every rank, in each save that can be resumed from.
SAVE_RANDOM_STATE = "_save_rng_state"


def train_batch_size(trainer: Any) -> int:
    """The training loader's batch size, which `auto_find_batch_size` lowers."""
    return int(trainer._train_batch_size)


def set_train_batch_size(trainer: Any, size: int) -> None:
    trainer._train_batch_size = size


def use_one_device(trainer: Any) -> None:
    """Keep a process that sees several GPUs from wrapping its model in `nn.DataParallel`."""
    trainer.args._n_gpu = 1
    set_train_batch_size(trainer, trainer.args.train_batch_size)


def knows_loss_shifts_labels(trainer: Any) -> bool:
    """Whether Trainer has found that the model predicts each label from the position before. Older ones don't look."""
    return bool(getattr(trainer, "_loss_shifts_labels", False))
