"""Reading DeepSpeed's checkpoint by parameter, so that any layout can load it. DeepSpeed need not be installed."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.serialization import load_pickled, refusal
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_slices, local_tensor
from paceline._internal.strategies.state.elsewhere import is_elsewhere
from paceline._internal.strategies.state.saved import Address, Destination, SavedState, map_tensors

# The classes, beyond those that torch allows, that DeepSpeed's files may hold.
ENGINE_TYPES = frozenset(
    {
        "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
    }
)


class _Flat(NamedTuple):
    """A tensor that the optimizer updated on one rank, with its state."""

    master: torch.Tensor
    state: Mapping[str, Any]
    group: int


class _Piece(NamedTuple):
    flat: _Flat
    offset: int
    numel: int


class _Attributes:
    """Stands for each of DeepSpeed's classes."""

    def __init__(self, *values: Any) -> None:
        self.values = values


_PROGRESS = ("global_steps", "global_samples", "skipped_steps", "lr_scheduler")
_STAND_INS = [(type(path.rpartition(".")[2], (_Attributes,), {}), path) for path in ENGINE_TYPES]


class ZeroFiles:
    """The files of one tag. They are mapped, so a rank reads only what it loads.

    Attributes:
        progress: The engine's counts, its `lr_scheduler`'s state and its `loss_scaler`'s attributes.
        has_names: False without ZeRO, where the optimizer's tensors are only numbered.
    """

    def __init__(self, folder: Path, source: str, options: Mapping[str, Any]) -> None:
        self.source, self._folder, self._options = source, folder, options
        self._pieces: dict[str, list[_Piece]] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._groups: list[dict[str, Any]] = []
        if any(folder.glob("*expert_*")) or any(folder.glob("*mp_rank_01*")) or (folder / "offloaded_tensors").exists():
            raise self._refusal("it was saved with DeepSpeed's experts, tensor parallelism or NVMe offload")
        self._is_stage_3 = not (folder / "mp_rank_00_model_states.pt").exists()
        self._model = self._model_file(0)
        self.progress = {key: self._model.get(key) for key in _PROGRESS}
        self.has_names = self._model["optimizer"] is None
        if self.has_names:
            self._find_partitions()
        if self._is_stage_3:
            self._find_frozen()

    def weights(self, prefix: str = "", groups: Sequence[Sequence[str]] = ()) -> SavedState:
        """The state dict of the model whose names begin with `prefix`. `groups` is as for `optimizer`."""
        self._name_by_position(groups)
        aliases, module = self._model.get("shared_params") or {}, self._model["module"]
        outline, readers = {}, {}
        for name in (each for each in module if each.startswith(prefix)):
            own, held = name.removeprefix(prefix), aliases.get(name, name)
            if held in self._pieces:
                outline[own] = self._outline(held, self._pieces[held][0].flat.master)
                readers[own,] = partial(self._read, held, None)
            elif not self._is_stage_3 or not _is_placeholder(name, module[name], self._model["buffer_names"]):
                outline[own] = module[name]
        return _Assembled(self.source, outline, readers)

    def optimizer(self, groups: Sequence[Sequence[str]], options: Sequence[Mapping[str, Any]]) -> SavedState:
        """The state dict of an optimizer whose groups have these parameters, and these options where none are saved."""
        self._name_by_position(groups)
        known = {name: pieces[0].flat for name, pieces in self._pieces.items() if pieces[0].flat.group >= 0}
        if lost := known.keys() - {name for group in groups for name in group}:
            raise self._mismatch(f"it trained {min(lost)}, which this optimizer does not have")
        outline: dict[str, Any] = {"state": {}, "param_groups": []}
        readers: dict[Address, Any] = {}
        count, saved_groups = 0, iter(range(len(self._groups)))
        for names, own in zip(groups, options, strict=True):
            number = next(saved_groups, None) if names else None  # DeepSpeed drops empty groups.
            if names and (number is None or any(known[name].group != number for name in names if name in known)):
                raise self._mismatch("its optimizer had other parameter groups")
            saved = (
                {}
                if number is None
                else {key: each for key, each in self._groups[number].items() if key != "param_names"}
            )
            outline["param_groups"].append({**own, **saved, "params": list(range(count, count + len(names)))})
            for index, name in enumerate(names, count):
                for key, value in known[name].state.items() if name in known else ():
                    if self._is_elementwise(key, value, known[name]):
                        readers["state", index, key] = partial(self._read, name, key)
                        value = self._outline(name, value)
                    outline["state"].setdefault(index, {})[key] = value
            count += len(names)
        return _Assembled(self.source, outline, readers)

    def _find_partitions(self) -> None:
        shapes = self._model["param_shapes"]
        self._shapes = {name: torch.Size(shape) for group in shapes for name, shape in group.items()}
        first = self._optimizer_file(0)
        count = first["partition_count"] if self._is_stage_3 else max(first["partition_count"])
        if "loss_scaler" in first:
            self.progress["loss_scaler"] = vars(first["loss_scaler"])
        before = [0] * len(shapes)
        for rank in range(count):
            saved = self._optimizer_file(rank) if rank else first
            inner = saved["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"]
            if not isinstance(inner, Mapping):
                raise self._refusal("it was saved with elastic_checkpoint")
            flats = self._flats(
                inner, saved["fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"]
            )
            for index, flat in enumerate(flats):
                if self._is_stage_3:
                    self._add_in_a_row(flat, shapes[index], rank, count)
                else:
                    paddings = saved.get("param_alignment_paddings")
                    self._add_overlaps(flat, shapes[index], paddings and paddings[index], before[index])
                    before[index] += flat.master.numel()
        for name, shape in self._shapes.items():
            if sum(each.numel for each in self._pieces.get(name, ())) != shape.numel():
                raise self._refusal(f"its shards do not add up to {name}")

    def _find_frozen(self) -> None:
        shapes = self._model.get("frozen_param_shapes") or {}
        self._shapes |= {name: torch.Size(shape) for name, shape in shapes.items()}
        count = len(list(self._folder.glob("zero_pp_rank_*_model_states.pt")))
        for rank in range(count if shapes else 0):
            for name, shard in self._model_file(rank)["frozen_param_fragments"].items():
                self._add_in_a_row(_Flat(shard, {}, -1), [name], rank, count)

    def _name_by_position(self, groups: Sequence[Sequence[str]]) -> None:
        """Without ZeRO the file has no names for the optimizer's tensors, so they pair up as in torch."""
        saved, groups = self._model["optimizer"], [group for group in groups if group]
        if saved is None or self._pieces or not groups:
            return
        inner, module = saved.get("optimizer_state_dict", saved), self._model["module"]
        is_flat, sizes = "fp32_groups_flat" in saved, [len(group["params"]) for group in inner["param_groups"]]
        if sizes != [1 if is_flat else len(each) for each in groups] or any(n not in module for g in groups for n in g):
            raise self._mismatch("its optimizer had other parameter groups")
        self._shapes = {name: module[name].shape for group in groups for name in group}
        masters = saved.get("fp32_groups") or [[module[name] for name in group] for group in groups]
        flats = self._flats(inner, saved["fp32_groups_flat"] if is_flat else [m for group in masters for m in group])
        for flat, names in zip(flats, groups if is_flat else [[name] for name in self._shapes], strict=True):
            self._add_in_a_row(flat, names, 0, 1)
        tied = {module[name].data_ptr(): name for name in self._shapes}
        self._model["shared_params"] = {
            name: tied[each.data_ptr()]
            for name, each in module.items()
            if torch.is_tensor(each) and each.data_ptr() in tied
        }

    def _flats(self, inner: Mapping[str, Any], masters: Sequence[torch.Tensor]) -> list[_Flat]:
        self._groups = inner["param_groups"]
        places = [(key, number) for number, group in enumerate(self._groups) for key in group["params"]]
        return [
            _Flat(master.detach(), inner["state"].get(key, {}), number)
            for master, (key, number) in zip(masters, places, strict=True)
        ]

    def _add_in_a_row(self, flat: _Flat, names: Any, rank: int, count: int) -> None:
        """The flat tensor holds one shard of each parameter, padded to an equal share."""
        offset = 0
        for name in names:
            whole = self._shapes[name].numel()
            size = math.ceil(whole / count)
            self._pieces.setdefault(name, []).append(_Piece(flat, offset, max(0, min(size, whole - rank * size))))
            offset += size
        if offset != flat.master.numel():
            raise self._refusal(f"its shards do not add up to {next(iter(names))}")

    def _add_overlaps(self, flat: _Flat, names: Any, paddings: Sequence[int] | None, before: int) -> None:
        """The whole parameters lie in a row, and the flat tensor is the part of it that follows `before` elements."""
        begins = -before
        for number, name in enumerate(names):
            whole = self._shapes[name].numel()
            first, last = max(begins, 0), min(begins + whole, flat.master.numel())
            if first < last:
                self._pieces.setdefault(name, []).append(_Piece(flat, first, last - first))
            begins += whole + (paddings[number] if paddings else 0)

    def _is_elementwise(self, key: str, value: Any, flat: _Flat) -> bool:
        if not torch.is_tensor(value) or key == "step" or (value.ndim == 0 and flat.master.ndim):
            return False
        if value.numel() < flat.master.numel() or not value.is_floating_point():
            raise self._refusal(f"its optimizer's {key} is not a floating-point value for each element")
        return True

    def _read(self, name: str, key: str | None, start: int, stop: int) -> torch.Tensor:
        parts, begins = [], 0
        for flat, offset, numel in self._pieces[name]:
            first, last = (offset + min(max(each - begins, 0), numel) for each in (start, stop))
            parts.append((flat.master if key is None else flat.state[key]).reshape(-1)[first:last])
            begins += numel
        return torch.cat(parts)

    def _outline(self, name: str, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(self._shapes[name], dtype=like.dtype, device="meta")

    def _model_file(self, rank: int) -> Any:
        return self._load(f"{f'zero_pp_rank_{rank}_' * self._is_stage_3}mp_rank_00_model_states.pt")

    def _optimizer_file(self, rank: int) -> Any:
        name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        return self._load(f"bf16_{name}" if (self._folder / f"bf16_{name}").exists() else name)["optimizer_state_dict"]

    def _load(self, name: str) -> Any:
        if not (self._folder / name).exists():
            raise self._refusal(f"this process does not see its {name}. Copy all nodes' files into one folder")
        with torch.serialization.safe_globals(_STAND_INS):  # type: ignore[arg-type]
            try:
                return load_pickled(self._folder / name, **{**self._options, "map_location": "cpu", "mmap": True})
            except pickle.UnpicklingError as error:
                raise refusal(error, f"{self.source}/{name}") or error from None

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.source} loads only under the DeepSpeed config and the number of processes that saved it, because "
            f"{reason}. Nothing was loaded."
        )

    def _mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.source} does not fit: {reason}. Nothing was loaded. Build the optimizer as the run that saved "
            "it did."
        )


def _is_placeholder(name: str, value: Any, buffers: Sequence[str]) -> bool:
    """Stage 3 leaves an empty tensor in place of a parameter."""
    return torch.is_tensor(value) and not value.numel() and name not in buffers


class _Assembled(SavedState):
    """A state in which `readers` give any flat range of the tensors that are on the meta device."""

    def __init__(
        self, source: str, outline: Any, readers: Mapping[Address, Callable[[int, int], torch.Tensor]]
    ) -> None:
        self.source, self.outline, self._readers = source, outline, readers

    def read_flat(self, address: Address, start: int, stop: int) -> torch.Tensor:
        reader = self._readers.get(address)
        return super().read_flat(address, start, stop) if reader is None else reader(start, stop)

    @torch.no_grad()
    def read(self, destination: Destination | None = None) -> Any:
        def place(address: Address, saved: torch.Tensor) -> torch.Tensor:
            target = destination(address, saved) if destination else None
            if is_elsewhere(target) or (is_dtensor(target) and target.device_mesh.get_coordinate() is None):
                return target  # type: ignore[return-value]
            part = local_slices(target) if is_dtensor(target) else ()
            if address not in self._readers:
                values = saved[part].clone()  # A view would keep the file mapped, and be shared between parameters.
            elif part:
                rows, row = part[0], saved.shape[1:]
                values = self._readers[address](rows.start * row.numel(), rows.stop * row.numel())
                values = values.view(rows.stop - rows.start, *row)[(slice(None), *part[1:])]
            else:
                values = self._readers[address](0, saved.numel()).view(saved.shape)
            if target is not None and values.numel():
                local_tensor(target).copy_(values)
            return values if target is None else target

        return map_tensors(place, self.outline)
