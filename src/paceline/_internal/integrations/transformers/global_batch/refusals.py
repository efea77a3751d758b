"""Why a Trainer's result would depend on the number of ranks, whatever Paceline does. Each reason is a clause."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from paceline._internal.core.settings import Resolved
from paceline._internal.data.loader import PreparedLoader

_GROUPS_PROMPTS = "its sampler repeats prompts by the number of ranks, and its rewards are compared across ranks"
_RUNNING_MEAN = "its loss uses a running mean of the rewards of all ranks"
_TRL_REASONS = {
    "GRPOTrainer": _GROUPS_PROMPTS,
    "RLOOTrainer": _GROUPS_PROMPTS,
    "KTOTrainer": "its loss uses an estimate of the KL divergence over the batches that the ranks have at one time",
    "BCOTrainer": _RUNNING_MEAN,
}
# These take plain batches, and a batch's loss depends on that batch alone.
_TRL_EXACT = {"Base", "SFT", "DPO", "Reward", "ORPO", "CPO", "PRM"}


def message(trainer: Any, setting: Resolved[Any], reason: str) -> str:
    return (
        f"{setting} cannot give this {type(trainer).__name__} the same result on any number of ranks: {reason}. "
        "Without that setting it trains as usual."
    )


def classes_from(library: str, kind: type) -> list[str]:
    """The names of the class and of its bases that the library defines."""
    return [each.__name__ for each in kind.__mro__ if each.__module__.partition(".")[0] == library]


def of_class(kind: type) -> str | None:
    names = [name for name in classes_from("trl", kind) if name.endswith("Trainer")]
    for name in names:
        if name in _TRL_REASONS:
            return _TRL_REASONS[name]
    for name in names:
        if name.lstrip("_").removesuffix("Trainer") not in _TRL_EXACT:
            return f"TRL's {name} makes its batches in a way of its own, which may depend on the number of ranks"
    return None


def of_trainer(trainer: Any) -> str | None:
    args, kind = trainer.args, type(trainer)
    if reason := of_class(kind):
        return reason
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        return 'train_sampling_strategy="batch_rebalance" forms batches by the number of ranks. Use "group_by_length"'
    if args.optim in ("lomo", "adalomo"):
        return "LOMO updates the weights after every batch. Use another optimizer"
    if "DPOTrainer" in classes_from("trl", kind) and hasattr(trainer, "running"):
        return f'with loss_type="bco_pair", {_RUNNING_MEAN}'
    if classes_from("sentence_transformers", kind):
        losses = trainer.loss.values() if isinstance(trainer.loss, Mapping) else [trainer.loss]
        parts = [part for loss in losses if isinstance(loss, nn.Module) for part in loss.modules()]
        if any(getattr(part, "gather_across_devices", False) for part in parts):
            return "its loss takes negatives from all ranks. Set gather_across_devices=False"
    return None


def of_loader(loader: Any) -> str | None:
    if not isinstance(loader, PreparedLoader) or loader.is_unsharded:
        return (
            f"its get_train_dataloader returns a {type(loader).__name__} that was not prepared. Return "
            "self.accelerator.prepare(loader), for a DataLoader over all the data"
        )
    return None
