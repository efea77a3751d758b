"""Option objects that an `Accelerator` takes. They are mutable, and are read when they are used."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar


class KwargsHandler:
    """Base of the dataclasses that carry keyword arguments for a part of PyTorch."""

    _chosen: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        handler = super().__new__(cls)
        names = list(getattr(cls, "__dataclass_fields__", ()))
        vars(handler)["_chosen"] = {*names[: len(args)], *kwargs}
        return handler

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self._chosen.add(name)
        super().__setattr__(name, value)

    def was_chosen(self, name: str) -> bool:
        """Whether the caller set a field, even if to its default.

        Args:
            name: The field's name.
        """
        return name in self._chosen

    def to_dict(self) -> dict[str, Any]:
        """Every field."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_chosen"})

    def to_kwargs(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        defaults = {
            field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            for field in getattr(self, "__dataclass_fields__", {}).values()
        }
        return {name: value for name, value in self.to_dict().items() if value != defaults.get(name)}


_Handler = TypeVar("_Handler", bound=KwargsHandler)


def find_handler(handlers: Iterable[KwargsHandler], kind: type[_Handler]) -> _Handler | None:
    return next((each for each in handlers if isinstance(each, kind)), None)


@dataclass
class AutocastKwargs(KwargsHandler):
    """Arguments of `torch.autocast`.

    Args:
        enabled: False runs the forward pass in full precision.
        cache_enabled: Whether autocast caches the cast weights. None leaves that to torch.
    """

    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class GradScalerKwargs(KwargsHandler):
    """Arguments of the `torch.amp.GradScaler` that fp16 training uses.

    Args:
        init_scale: The first factor by which the loss is multiplied.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: The number of steps without an overflow after which the scale grows.
        enabled: False turns loss scaling off.
    """

    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    """Arguments of `torch.distributed.init_process_group`.

    Args:
        backend: Such as `"nccl"` or `"gloo"`. If you leave it out, the device chooses it.
        init_method: The URL through which the ranks find each other. The default reads the environment.
        timeout: How long a collective may wait before it fails. The default is torch's.
    """

    backend: str | None = "nccl"
    init_method: str | None = None
    timeout: timedelta | None = None


@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    """Gradient accumulation in detail.

    Args:
        num_steps: Batches per optimizer step.
        adjust_scheduler: Reported by `GradientState`. With either value a prepared scheduler waits for the optimizer.
        sync_with_dataloader: End the step on a loader's last batch, however few batches it has had.
        sync_each_batch: Average gradients over the ranks after every batch, which saves memory when sharding.
    """

    num_steps: int | None = None
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False


@dataclass
class DataLoaderConfiguration:
    """How `prepare` shards data loaders across the ranks.

    Args:
        split_batches: Cut every batch into one part per rank, instead of giving each rank whole batches.
        dispatch_batches: Rank 0 reads, and sends batches to the others. This is the default for an iterable dataset.
        even_batches: Fill the last batches with samples from the start of the epoch, so that all have one size.
        use_seedable_sampler: Make the shuffle a function of a seed and the epoch.
        data_seed: That seed. Default: `torch.initial_seed()` of the main process.
        non_blocking: Copy batches to the device without waiting. Useful with `pin_memory=True`.
        use_stateful_dataloader: Read through torchdata, so that a dataset's own state is saved with the position.
    """

    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass
class ProjectConfiguration:
    """Where a run keeps its files.

    Args:
        project_dir: The folder for checkpoints.
        logging_dir: The folder for trackers' files. Default: `project_dir`.
        automatic_checkpoint_naming: Number checkpoints under `project_dir`.
        total_limit: How many numbered checkpoints to keep.
        iteration: The number of the next checkpoint.
        save_on_each_node: Write on every node, for nodes that share no file system.
        keep_best: Beside the newest, keep this many numbered checkpoints with the best `metric` of `save_state`.
        best_mode: Whether the best metric is the `"min"`, which is the default, or the `"max"`.
        save_trainable_only: Leave out the frozen weights that the script builds again, such as the base model under
            LoRA. Loading checks that the model has them.
    """

    project_dir: str | os.PathLike[str] | None = None
    logging_dir: str | os.PathLike[str] | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False
    keep_best: int | None = None
    best_mode: str | None = None
    save_trainable_only: bool | None = None

    def __post_init__(self) -> None:
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: str | os.PathLike[str] | None = None) -> None:
        """Set the project folder, and the logging folder too if it has none.

        Args:
            project_dir: The folder for checkpoints.
        """
        self.project_dir = project_dir
        if self.logging_dir is None:
            self.logging_dir = project_dir
