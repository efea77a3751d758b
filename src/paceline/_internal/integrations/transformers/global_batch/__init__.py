"""`global_batch_size` under Trainer.

Trainer is shown one batch for each optimizer step, and no accumulation. So its counts of steps and epochs, its schedule
and its position in a checkpoint do not depend on the number of ranks. Inside its one call of `training_step`, all the
batches of the step are run as a loop of one's own would run them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from transformers import trainer as trainer_module
from transformers.trainer import Trainer

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.settings.training import GLOBAL_BATCH_SIZE
from paceline._internal.core.transformers_private import batches as private
from paceline._internal.core.transformers_private.saving import LOAD_RANDOM_STATE
from paceline._internal.integrations.transformers.global_batch import arguments, refusals, weights
from paceline._internal.integrations.transformers.global_batch.accelerator import TrainerAccelerator
from paceline._internal.integrations.transformers.global_batch.loader import training_loader
from paceline._internal.integrations.transformers.global_batch.steps import Steps
from paceline._internal.integrations.transformers.overrides import replaced
from paceline._internal.integrations.transformers.patches import Patch

# A version that lacks one of these is refused, not warned of, since the user has asked for the option.
_NEEDED = (
    Patch(Trainer, "get_batch_samples", parameters=("epoch_iterator", "num_batches")),
    Patch(Trainer, "training_step", parameters=("model", "inputs", "num_items_in_batch")),
    Patch(Trainer, "floating_point_ops", parameters=("inputs",)),
    Patch(Trainer, LOAD_RANDOM_STATE, parameters=("checkpoint",)),
    Patch(Trainer, private.SAVE_RANDOM_STATE, parameters=("output_dir",)),
)


def is_wanted(trainer: Any) -> bool:
    return GLOBAL_BATCH_SIZE.resolve().value is not None


def attach(trainer: Any) -> None:
    if _is_on(trainer):
        arguments.use_one_device(trainer)


def misfit() -> str | None:
    """Why the installed transformers cannot have a global batch size, if it cannot."""
    reason = next(filter(None, (patch.misfit() for patch in _NEEDED)), None)
    return reason and f"in transformers {transformers.__version__}, {reason}. It needs 4.46 or later"


def _is_on(trainer: Any) -> bool:
    return isinstance(getattr(trainer, "accelerator", None), TrainerAccelerator)


def _create_accelerator(create: Callable[[Any], None], trainer: Any) -> None:
    setting = GLOBAL_BATCH_SIZE.resolve()
    if setting.value is None:
        return create(trainer)
    # A subclass may do minutes of work in its constructor, so what its class rules out is refused now.
    if reason := misfit() or refusals.of_class(type(trainer)):
        raise UnsupportedError(refusals.message(trainer, setting, reason))
    arguments.take_over(trainer.args, setting)
    with _accumulation_left_open():
        create(trainer)
    TrainerAccelerator.adopt(trainer.accelerator, trainer.args)


@contextmanager
def _accumulation_left_open() -> Iterator[None]:
    """Trainer gives its Accelerator a number of accumulation steps, which would contradict the global batch size."""
    plugin = vars(trainer_module).get("GradientAccumulationPlugin")
    if plugin is None:
        yield
        return
    with replaced(trainer_module, "GradientAccumulationPlugin", lambda num_steps=None, **rest: plugin(**rest)):
        yield


def _get_train_dataloader(build: Callable[[Any], Any], trainer: Any) -> Any:
    """Scripts size their schedules by this loader's length, also before they train."""
    return training_loader(trainer, lambda: build(trainer)) if _is_on(trainer) else build(trainer)


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_on(trainer):
        return train(trainer, *args, **kwargs)
    if reason := refusals.of_trainer(trainer):
        raise UnsupportedError(refusals.message(trainer, trainer.accelerator.setting, reason))
    # Set on the object, these come before the methods of any subclass, which they then call once per batch.
    with ExitStack() as stack:
        for name, method in Steps(trainer).methods().items():
            stack.enter_context(replaced(trainer, name, method))
        return train(trainer, *args, **kwargs)


def _count_items(count: Callable[..., Any], trainer: Any, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
    items = count(trainer, batch_samples, *args, **kwargs)
    return weights.recount(trainer, batch_samples, items) if _is_on(trainer) else items


def _get_batch_samples(fetch: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    batches, items = fetch(trainer, *args, **kwargs)
    return batches, weights.recount(trainer, batches, items) if _is_on(trainer) else items


PATCHES = [
    Patch(Trainer, "create_accelerator_and_postprocess", _create_accelerator),
    Patch(Trainer, "get_train_dataloader", _get_train_dataloader),
    Patch(Trainer, "train", _train),
]
if hasattr(Trainer, private.COUNT_ITEMS):
    PATCHES.append(Patch(Trainer, private.COUNT_ITEMS, _count_items, ("batch_samples",)))
elif hasattr(Trainer, "get_batch_samples"):
    PATCHES.append(Patch(Trainer, "get_batch_samples", _get_batch_samples))
