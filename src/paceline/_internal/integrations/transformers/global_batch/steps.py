"""Running all the batches of an optimizer step inside Trainer's one call of `training_step`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import has_length

from paceline._internal.core.transformers_private import batches as private
from paceline._internal.core.transformers_private.saving import LOAD_RANDOM_STATE
from paceline._internal.data.batch_info import StepPosition
from paceline._internal.integrations.transformers.global_batch import weights
from paceline._internal.integrations.transformers.global_batch.accelerator import own_loop_error
from paceline._internal.integrations.transformers.global_batch.loader import training_loader
from paceline._internal.runtime import rng
from paceline._internal.runtime.process import warn

Fetched = tuple[list[Any], Any]  # What `get_batch_samples` returns: the batches, and `num_items_in_batch`.
_POLICY_FILE = "paceline_steps.json"


class _BegunStep(NamedTuple):
    first: Fetched
    random_state: rng.RandomState
    fetch_next: Callable[[], Fetched]


class _StandIn(dict[str, Any]):
    """What Trainer takes for a step's batch. It has no tokens, so that Trainer's own counting adds nothing."""


class Steps:
    """For one call of `train`. A batch is fetched when the one before is done, as the prepared loader expects."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._build_loader, self._fetch = trainer.get_train_dataloader, trainer.get_batch_samples
        self._train_on, self._count_operations = trainer.training_step, trainer.floating_point_ops
        self._save_random_state = getattr(trainer, private.SAVE_RANDOM_STATE)
        self._begun: _BegunStep | None = None

    def methods(self) -> dict[str, Callable[..., Any]]:
        """What Trainer is to call in place of its methods of these names."""
        return {
            "get_train_dataloader": functools.partial(training_loader, self._trainer, self._build_loader),
            "get_batch_samples": self._begin,
            "training_step": self._run,
            "floating_point_ops": lambda inputs: 0 if isinstance(inputs, _StandIn) else self._count_operations(inputs),
            private.SAVE_RANDOM_STATE: self._save,
            LOAD_RANDOM_STATE: self._resume,
        }

    def _begin(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Fetched:
        fetch = functools.partial(self._fetch, epoch_iterator, 1, *args, **kwargs)
        first: Fetched = fetch()
        batches = first[0]
        if not batches:
            return first
        self._begun = _BegunStep(first, rng.capture(self._trainer.accelerator.device), fetch)
        self._seed_alike()
        names = (self._input_name, "attention_mask") if isinstance(batches[0], Mapping) else ()
        return [_StandIn((name, torch.zeros(0, dtype=torch.int64)) for name in names if name in batches[0])], None

    def _run(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Returns the mean loss of the whole step, on every rank."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if self._begun is None or not isinstance(inputs, _StandIn):
            raise own_loop_error(accelerator.setting)
        ((batch,), items), random_state, fetch_next = self._begun
        self._begun = None  # It holds Trainer's iterator, which must close when Trainer lets go of it.
        rng.restore(random_state, accelerator.device)
        sums = torch.zeros(2, device=trainer.args.device)
        tokens = torch.zeros((), dtype=torch.int64, device=trainer.args.device)
        counts_tokens = trainer.args.include_num_input_tokens_seen not in (False, "no")
        while True:
            info = accelerator.training_iteration.info
            weight = weights.count_labels(trainer, batch) if items is None else items
            weight = info.size if weight is None else weight
            if not info.is_padding:  # Before the loss, which may take entries out of the batch.
                trainer.current_flos += float(self._count_operations(batch))
                tokens += self._count_tokens(batch) if counts_tokens else 0
            with accelerator.weighing(weight):
                loss = self._train_on(model, batch, items)
            if not info.is_padding:
                sums += _weighted(loss, weight)
            if self._position.is_ending:
                break
            trainer.control = trainer.callback_handler.on_substep_end(trainer.args, trainer.state, trainer.control)
            (batch,), items = fetch_next()
        if counts_tokens:
            trainer.state.num_input_tokens_seen += int(accelerator.data_group.all_reduce(tokens))
        total, total_weight = accelerator.data_group.all_reduce(sums)
        return torch.where(total_weight > 0, total / total_weight, 0.0)

    @property
    def _position(self) -> StepPosition:
        position: StepPosition = self._trainer.accelerator.training_iteration.info.step
        return position

    @property
    def _input_name(self) -> str:
        return str(getattr(self._trainer.model, "main_input_name", "input_ids"))

    def _seed_alike(self) -> None:
        """Callbacks count on all ranks to draw the same numbers, for instance to choose which layers to freeze."""
        accelerator = self._trainer.accelerator
        seed = rng.derive_seed(accelerator.training_iteration.seed, "step begins", self._position.first)
        rng.reseed(seed, accelerator.device)

    def _count_tokens(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping) or self._input_name not in batch:
            return 0  # Trainer warns of that.
        trainer, inputs = self._trainer, batch[self._input_name]
        if trainer.args.include_num_input_tokens_seen == "non_padding":
            if "attention_mask" in batch:
                return batch["attention_mask"].count_nonzero().to(trainer.args.device)
            if (padding := getattr(trainer.processing_class, "pad_token_id", None)) is not None:
                return inputs.ne(padding).sum().to(trainer.args.device)
        return inputs.numel()

    def _save(self, output_dir: str) -> None:
        """The step policy has a state only if `training_step` draws random numbers between two backward passes."""
        self._save_random_state(output_dir)
        state = self._trainer.accelerator.policy.state_dict()
        if self._trainer.args.should_save and any(state.values()):
            Path(output_dir, _POLICY_FILE).write_text(json.dumps(state))

    def _resume(self, checkpoint: str) -> None:
        """The generators' saved states are not loaded: randomness follows from a batch's position."""
        if (file := Path(checkpoint, _POLICY_FILE)).exists():
            self._trainer.accelerator.policy.load_state_dict(json.loads(file.read_bytes()))
        self._check_position()

    def _check_position(self) -> None:
        """Trainer finds its place in the data from the number of steps alone."""
        trainer = self._trainer
        state, loader = trainer.state, trainer.callback_handler.train_dataloader
        if trainer.args.ignore_data_skip or not state.epoch or not has_length(loader) or not len(loader):
            return
        if abs(state.epoch * len(loader) - state.global_step) >= 1:
            warn(
                f"The checkpoint's {state.global_step} steps were {state.epoch:.3g} epochs, and with "
                f"{trainer.accelerator.setting} they are {state.global_step / len(loader):.3g}, so some samples are "
                "repeated or left out. Resume with the data and the global batch size that the run began with."
            )


def _weighted(loss: torch.Tensor, weight: Any) -> torch.Tensor:
    """The loss times its weight, and the weight. A mean over no label is NaN, and must not spread."""
    loss = loss.detach().float().mean()
    weight = weight.reshape(()).to(loss) if isinstance(weight, torch.Tensor) else torch.full_like(loss, weight)
    return torch.stack([torch.where(weight > 0, loss * weight, 0.0), weight])
