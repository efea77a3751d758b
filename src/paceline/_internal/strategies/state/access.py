"""What checkpoints ask of a strategy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from paceline._internal.bigmodel.hooks.align_devices import get_state_dict_offloaded_model, is_offloaded
from paceline._internal.bigmodel.reloading import load_offloaded_part
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.torch_private.fsdp import offloaded_shards
from paceline._internal.core.torch_private.module import apply_to_tensors
from paceline._internal.runtime import xla
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.runtime.transfers import staged_copies
from paceline._internal.strategies.state.model_tensors import bare, live_tensors, reshard
from paceline._internal.strategies.state.parts import WeightPart
from paceline._internal.strategies.state.saved import Address, SavedState, map_tensors
from paceline._internal.strategies.unwrap import without_compile_prefix

# Every rank holds the whole model; it has DTensors; or another library holds it and writes its files.
Layout = Literal["replicated", "dtensor", "engine"]
# These choose an optimizer's kernels, and what suits one device may not run on another.
KERNEL_OPTIONS = ("foreach", "fused", "capturable")
# An engine's folder holds one of these: its own files, whole weights, or a note that another model's folder has them.
ENGINE_TAG, ENGINE_WEIGHTS, SHARED_ENGINE = "engine", "weights.pt", "shared.txt"


class OptimizerState(NamedTuple):
    """What one rank adds to an optimizer's checkpoint.

    Attributes:
        outline: If `state_dict` lacks tensors that other ranks have: the whole, with tensors on the meta device.
    """

    state_dict: Any
    outline: Any = None


class StateAccess:
    """Gets and sets state that is replicated or made of DTensors, which a script can make under any strategy."""

    def __init__(self, process: DistributedContext) -> None:
        self.process = process

    def layout_of(self, model: nn.Module) -> Layout:
        reshard(model)
        return "dtensor" if any(map(is_dtensor, model.parameters())) else "replicated"

    def is_sharded(self, optimizer: Any) -> bool:
        """Whether this rank loads only a part of the optimizer's state."""
        return any(map(is_dtensor, parameters_of(optimizer)))

    def communicates(self, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> bool:
        """Whether both saving and loading use collectives, so that no rank can do either alone."""
        return any(map(self._consolidates, optimizers)) or any(self.layout_of(each) != "replicated" for each in models)

    def why_all_must_save(self, optimizers: Sequence[Any]) -> str | None:
        """The start of a sentence, if a checkpoint that one rank saves alone would be incomplete."""
        return None

    def get_model_state(self, model: nn.Module) -> dict[str, Any]:
        """This rank's state dict, under the names that the model has without any wrapper."""
        reshard(model)
        if is_offloaded(model):
            return without_compile_prefix(get_state_dict_offloaded_model(bare(model)))
        return without_compile_prefix(xla.state_dict_on_host(bare(model)))

    def part_of(self, weight: torch.Tensor) -> WeightPart:
        """What this rank holds of a parameter or a buffer."""
        return WeightPart(weight)

    def release_gathered(self, model: nn.Module) -> None:
        """Drop every whole copy of a sharded weight, so that the next forward pass sees a change of the shards."""
        reshard(model)

    def allocate(self, model: nn.Module) -> None:
        """Give memory to a model that was prepared on the meta device, to get its values from a checkpoint."""
        if not any(each.is_meta for each in model.parameters()):
            return
        saved, offloaded = {id(each) for each in live_tensors(model).values()}, offloaded_shards(model)
        for name, buffer in model.named_buffers():
            if buffer.is_meta and id(buffer) not in saved:
                raise SettingError(
                    f"The buffer {name} is on the meta device, and no checkpoint holds it. "
                    "Build the model under init_empty_weights(), which leaves buffers real."
                )

        def allocated(tensor: torch.Tensor) -> torch.Tensor:
            device = "cpu" if tensor in offloaded else self.process.device
            return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor

        apply_to_tensors(model, allocated)

    def set_model_state(
        self, model: nn.Module, saved: SavedState, sources: Mapping[str, str], options: Mapping[str, Any]
    ) -> None:
        """`sources` gives each of the model's names its name in `saved`. `options` are those of `load_state_dict`."""
        module = bare(model)
        live = module.state_dict()
        own_name = without_compile_prefix({name: name for name in live})
        sources = {own_name.get(name, name): source for name, source in sources.items()}
        shards = {(source,): live[name] for name, source in sources.items() if is_dtensor(live.get(name))}
        loaded = saved.read((lambda address, _: shards.get(address)) if shards else None)
        state = type(live)((name, loaded[source]) for name, source in sources.items())
        # Modules read their version from here, and safetensors does not keep it.
        vars(state).update(getattr(loaded, "__dict__", None) or vars(live))
        load_offloaded_part(module, state)
        with staged_copies(self.process.device):
            module.load_state_dict(state, **options)

    def optimizer_as_built(self, optimizer: Any) -> Any:
        """An object with the `param_groups` that the script gave the optimizer, by which checkpoints number them."""
        return optimizer

    def parameter_names(self, optimizer: Any, models: Sequence[nn.Module]) -> list[list[tuple[int, str] | None]]:
        """For each parameter of those groups, the number of its model and its name there."""
        found: dict[torch.Tensor, tuple[int, str]] = {}
        for index, model in enumerate(models):
            reshard(model)
            for name, parameter in without_compile_prefix(dict(bare(model).named_parameters())).items():
                found.setdefault(parameter, (index, name))
        return [list(map(found.get, group["params"])) for group in self.optimizer_as_built(optimizer).param_groups]

    def check_optimizer_state(self, optimizer: Any, saved: SavedState) -> None:
        """Raise if `set_optimizer_state` could not take it, although its groups fit."""

    def get_optimizer_state(self, optimizer: Any, group: Group, writers: Sequence[int]) -> OptimizerState:
        """All ranks of `group` call. State that is not sharded is needed on the ranks in `writers` only."""
        if self._consolidates(optimizer):
            state = None
            for rank in writers:  # Each consolidation makes every rank forget the one before.
                optimizer.consolidate_state_dict(to=rank)
                state = optimizer.state_dict() if rank == group.rank else state
            return OptimizerState(state)
        for parameter in filter(is_dtensor, parameters_of(optimizer)):
            if any(each.numel() > 1 and not is_dtensor(each) for each in tensors_in(optimizer.state.get(parameter))):
                raise UnsupportedError(
                    f"{type(_unwrapped(optimizer)).__name__} keeps plain tensors for a sharded parameter, so it is not "
                    "known how the ranks' shards fit together. Use an optimizer that supports DTensor."
                )
        return OptimizerState(optimizer.state_dict())

    def set_optimizer_state(self, optimizer: Any, saved: SavedState) -> None:
        """The saved parameter groups must have the sizes of the optimizer's."""
        groups = saved.outline.get("param_groups", ()) if isinstance(saved.outline, Mapping) else ()
        keys = (key for group in groups for key in group["params"])
        parameter_at = dict(zip(keys, parameters_of(optimizer), strict=False))

        def destination(address: Address, like: torch.Tensor) -> torch.Tensor | None:
            parameter = parameter_at.get(address[1]) if address[0] == "state" and len(address) > 2 else None
            if not is_dtensor(parameter) or address[-1] == "step":
                return None
            if like.shape == parameter.shape:
                return torch.zeros_like(parameter, dtype=like.dtype)
            whole = torch.empty(like.shape, dtype=like.dtype, device=parameter.device)
            return type(parameter).from_local(whole, parameter.device_mesh, run_check=False) if like.ndim else None

        state = saved.read(destination if self.is_sharded(optimizer) else None)
        defaults = getattr(optimizer, "defaults", {})
        for group, own in zip(state["param_groups"] if groups else (), optimizer.param_groups, strict=False):
            # Only what the constructor was given: the fast path also writes into the groups.
            group.update({key: own[key] for key in KERNEL_OPTIONS if key in own and own[key] is defaults.get(key)})
        with staged_copies(self.process.device):
            optimizer.load_state_dict(state)

    def get_object_state(self, owner: Any) -> Any:
        """That of any object with a state dict. All ranks call."""
        return xla.on_host(owner.state_dict())

    def set_object_state(self, owner: Any, saved: SavedState, beside_shards: bool) -> None:
        """Load any object with a state dict. Beside a sharded model it may hold DTensors, as a weight average does."""
        live: dict[Address, Any] = {}
        if beside_shards:
            map_tensors(live.setdefault, owner.state_dict())
        shards = {address: torch.zeros_like(each) for address, each in live.items() if is_dtensor(each)}

        def destination(address: Address, like: torch.Tensor) -> torch.Tensor | None:
            """A tensor of another shape comes whole, for its owner to judge."""
            return shards[address] if address in shards and shards[address].shape == like.shape else None

        owner.load_state_dict(saved.read(destination if shards else None))

    def get_rank_state(self, models: Sequence[nn.Module]) -> dict[str, Any]:
        """What the strategy itself remembers on this rank."""
        return {}

    def set_rank_state(self, models: Sequence[nn.Module], state: Mapping[str, Any], group: Group) -> None:
        """The ranks of `group` call this before the weights are loaded. `state` may be of another strategy."""

    def save_engine(self, model: nn.Module, folder: Path, **options: Any) -> None:
        """Write a model whose layout is `engine`, with its optimizer, into `folder`. All ranks call."""
        raise NotImplementedError

    def can_load_engine(self, model: nn.Module, folder: Path) -> bool:
        """Whether `load_engine` takes these files, which is so if the same layout wrote them."""
        return False

    def set_engine_progress(self, model: nn.Module, progress: Mapping[str, Any]) -> None:
        """Give an engine whose state was set piece by piece what it counts itself. `progress` may be empty."""

    def load_engine(self, model: nn.Module, folder: Path, **options: Any) -> None:
        """The reverse of `save_engine`."""
        raise NotImplementedError

    def _consolidates(self, optimizer: Any) -> bool:
        """Whether it collects its state on request, as torch's `ZeroRedundancyOptimizer` does."""
        return hasattr(_unwrapped(optimizer), "consolidate_state_dict")


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)
