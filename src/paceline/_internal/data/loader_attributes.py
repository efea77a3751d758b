"""The attributes that scripts know from Accelerate's loaders. Paceline's own code reads none of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from paceline._internal.core.attributes import FixedAttributes, require_unchanged
from paceline._internal.core.nested import slice_tensors
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.loader_state import LoaderState
from paceline._internal.data.sources.base import BatchSource
from paceline._internal.runtime.state_views import OF_ANOTHER_ACCELERATOR, state_view

_PREPARE_AGAIN = "Set it in accelerator.dataloader_config, and prepare the original loader again."
_MESH = "Pass Accelerator(parallelism_config=...), and prepare the original loader with that."


class LoaderAttributes(FixedAttributes):
    _fixed: ClassVar[Mapping[str, str]] = {
        "base_dataloader": "Prepare the other loader. Settings such as collate_fn can be assigned on this one.",
        **dict.fromkeys(("state", "accelerator_state", "gradient_state"), OF_ANOTHER_ACCELERATOR),
        "dl_state_dict": "Call load_state_dict.",
        **dict.fromkeys(("end_of_dataloader", "remainder"), "It follows from the batch. To end an epoch, use break."),
        **dict.fromkeys(("use_stateful_dataloader", "split_batches"), _PREPARE_AGAIN),
        **dict.fromkeys(("torch_device_mesh", "submesh_dp", "submesh_fsdp", "submesh_tp"), _MESH),
    }

    batch_source: BatchSource
    progress: LoaderState
    # Of the latest iteration that has been closed: the real samples in its last round, or 0 if it was left earlier.
    _last_round: int | None = None

    gradient_state = state_view("gradient_state", "owner")
    accelerator_state = state_view("state", "owner")

    @property
    def state(self) -> Any:
        """The Accelerator's `state`, unless the script's loader has an attribute of this name."""
        loader: Any = self.batch_source.loader
        return loader.state if hasattr(loader, "state") else self.accelerator_state

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the latest iteration has given its last batch."""
        return bool(self._samples_of_last_round())

    @property
    def remainder(self) -> int:
        """The samples that do not fill a batch on every rank. It is -1 until that is known, and if they are dropped."""
        samples, loader = self._samples_of_last_round(), self.batch_source.loader
        if samples is None or getattr(loader.batch_sampler, "drop_last", loader.drop_last):
            return -1
        if hasattr(self.batch_source, "slice_fn"):  # Rank 0 reads for all, and so finds out at the end only.
            return samples or -1
        try:
            return int(self.total_dataset_length % self.total_batch_size)  # type: ignore[attr-defined]
        except TypeError:
            return -1

    @property
    def synchronized_generator(self) -> torch.Generator | None:
        """The generator that all ranks take from rank 0 at the start of each epoch. A sampler's always is one."""
        order = self.progress.order
        return order.extra_generator or next(iter(order.generators()), None)

    @synchronized_generator.setter
    def synchronized_generator(self, generator: torch.Generator | None) -> None:
        if generator is None and self.progress.order.extra_generator is None:
            require_unchanged(self, "synchronized_generator", None, "Remove 'generator' from rng_types instead.")
        elif generator is not self.synchronized_generator:
            self.progress.order.extra_generator = generator

    @property
    def use_stateful_dataloader(self) -> bool:
        return self.batch_source.stateful

    @property
    def dl_state_dict(self) -> dict[str, Any]:
        """What `state_dict` returns."""
        return self.state_dict()  # type: ignore[attr-defined, no-any-return]

    @property
    def split_batches(self) -> bool:
        return bool(self.batch_source.sharder.split_batches)

    @property
    def slice_fn(self) -> Any:
        """Cuts a rank's batch out of the joined batches of all ranks, when batches are dispatched."""
        return getattr(self.batch_source, "slice_fn", None) or slice_tensors

    @slice_fn.setter
    def slice_fn(self, slice_fn: Any) -> None:
        if hasattr(self.batch_source, "slice_fn"):
            self.batch_source.slice_fn = None if slice_fn is slice_tensors else slice_fn
        else:
            require_unchanged(self, "slice_fn", slice_fn, "It is for loaders with dispatch_batches=True.")

    @property
    def torch_device_mesh(self) -> Any:
        """The `DeviceMesh` of the Accelerator's `parallelism_config`, if there is one."""
        return getattr(getattr(self, "accelerator_state", None), "device_mesh", None)

    @property
    def submesh_dp(self) -> Any:
        return self._submesh("dp_replicate")

    @property
    def submesh_fsdp(self) -> Any:
        return self._submesh("dp_shard")

    @property
    def submesh_tp(self) -> Any:
        return self._submesh("tp")

    def _submesh(self, axis: str) -> Any:
        mesh = self.torch_device_mesh
        return mesh[axis] if mesh is not None and axis in mesh.mesh_dim_names else None

    def _note_end(self, current: LoaderIteration) -> None:
        self._last_round = _last_round_of(current)

    def _samples_of_last_round(self) -> int | None:
        current = active_iterations.over(self)
        return _last_round_of(current) if current is not None and id(current.loader) == id(self) else self._last_round


def _last_round_of(current: LoaderIteration) -> int:
    return current.info.round_real if current.is_last and hasattr(current, "info") else 0
