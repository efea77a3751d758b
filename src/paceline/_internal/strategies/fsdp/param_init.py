"""Giving every rank the same weights before they are split, and following weights that are replaced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.core.errors import CollectiveError, SettingError
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed.group import Group

# From each parameter that sharding replaced to its shard, for as long as anything holds the old one.
_successors: Any = WeakIdKeyDictionary()


def laid_out_like(whole: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a tensor that every rank has."""
    if not is_dtensor(model):
        return whole.to(model.device)
    shard = distribute_tensor(whole.detach(), model.device_mesh, model.placements, src_data_rank=None)
    # A shard may be a view, which would keep the whole alive.
    return shard.to(model.device, copy=True)


def anywhere(condition: bool, group: Group) -> bool:
    """`Group.any` counts the answers, and so fails in the fake group that simulates a large run."""
    return bool(group.all_reduce(torch.tensor(int(condition)), "max"))


def slot_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def names_by_parameter(model: nn.Module) -> dict[torch.Tensor, list[str]]:
    names: dict[torch.Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


class Weights:
    """Brings a model's tensors to the device one module at a time, so that the whole never has to fit there.

    Args:
        peers: The ranks that get rank 0's values.
        widens: Give trainable 16-bit weights fp32, as mixed precision needs.
        initialise: Gives values to a module on the meta device.
    """

    def __init__(
        self, model: nn.Module, peers: Group, widens: bool, initialise: Callable[[nn.Module], None] | None
    ) -> None:
        self._model, self._peers, self._widens, self._initialise = model, peers, widens, initialise
        self._originals = dict(model.named_parameters(remove_duplicate=False))
        self._filled: set[str] = set()
        _refuse_weights_of_sharded_models(self._originals)
        self._ties, self._valueless = self._agree()
        self._names_of = {name: names for names in self._ties for name in names}
        self._paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
        self._retie()

    def fill(self, module: nn.Module) -> None:
        """Make the module's own parameters and buffers ready for sharding."""
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if self._initialise is not None and any(each.is_meta for each in own):
            self._initialise(module)
        for name, parameter in list(module.named_parameters(recurse=False)):
            names = self._names_of.get(self._paths.get(module, "") + name)
            if names is None or names[0] in self._filled or is_dtensor(parameter):
                continue
            if self._widens and parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
                parameter.data = parameter.data.float()
            arrived = self._arrive(parameter, names[0])
            if arrived is not parameter:
                arrived = nn.Parameter(arrived, parameter.requires_grad)
            self._filled.add(names[0])
            for each in names:
                setattr(*slot_of(self._model, each), arrived)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if not is_dtensor(buffer):
                setattr(module, name, self._arrive(buffer, self._paths.get(module, "") + name))

    def free_replaced(self, modules: Iterable[nn.Module]) -> None:
        """Free these modules' whole weights, where shards have replaced them. Optimizers may still hold them."""
        for module in modules:
            for name, _ in module.named_parameters(recurse=False):
                names = self._names_of.get(self._paths.get(module, "") + name, ())
                if names and all(is_dtensor(getattr(*slot_of(self._model, each))) for each in names):
                    old = self._originals[names[0]]
                    if type(old) is nn.Parameter:
                        old.data, old.grad = old.new_empty(0), None

    def finish(self) -> None:
        for name, old in self._originals.items():
            new = getattr(*slot_of(self._model, name))
            if new is not old:
                note_successors({old: new})

    def _arrive(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if name in self._valueless:
            return tensor
        if tensor.is_meta:
            if self._peers.rank == 0:
                raise SettingError(f"param_init_fn left {name} on the meta device. Make it call module.to_empty first.")
            tensor = torch.empty_like(tensor, device=self._peers.device)
        elif tensor.device != self._peers.device or not tensor.is_contiguous():
            tensor.data = tensor.to(self._peers.device).detach().contiguous()
        if self._peers.size > 1 and tensor.numel():
            self._peers.broadcast(tensor.data)
        return tensor

    def _agree(self) -> tuple[list[list[str]], set[str]]:
        """Rank 0's ties, which the meta device may have broken elsewhere, and its tensors without values."""
        model = self._model
        tensors = {**self._originals, **dict(model.named_buffers(remove_duplicate=False))}
        outline = {name: f"{tuple(each.shape)} in {each.dtype}" for name, each in tensors.items()}
        valueless = {name for name, each in tensors.items() if each.is_meta and self._initialise is None}
        own = (outline, list(names_by_parameter(model).values()), valueless)
        first, ties, valueless = self._peers.broadcast_object(own)
        differing = next((name for name in (*first, *outline) if first.get(name) != outline.get(name)), None)
        if anywhere(differing is not None, self._peers):
            detail = differing and (
                f"{differing} is {first.get(differing, 'missing')} on rank 0 and "
                f"{outline.get(differing, 'missing')} on rank {self._peers.rank}"
            )
            found = next(filter(None, self._peers.all_gather_object("prepare", detail)))
            raise CollectiveError(f"The processes have different models: {found}. Build the same model on each.")
        return ties, valueless

    def _retie(self) -> None:
        for first, *others in self._ties:
            for name in others:
                setattr(*slot_of(self._model, name), self._originals[first])


def _refuse_weights_of_sharded_models(parameters: dict[str, nn.Parameter]) -> None:
    shared = next((name for name, parameter in parameters.items() if parameter in _successors), None)
    if shared is not None:
        raise SettingError(
            f"{shared} also belongs to a model that is sharded already, and a weight can be sharded once only. "
            "Put the models that share it into one module, and prepare that."
        )


def note_successors(shards: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """From now on, whoever holds one of the keys means its shard."""
    for old, new in shards.items():
        _watch_optimizers()
        _successors[old] = new


def current_parameters(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors that were listed before sharding, as they are now."""
    return list(dict.fromkeys(_successors.get(each, each) for each in parameters) if _successors else parameters)


def follow_shards(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that was built before sharding at the shards, and split any state that it has."""
    if not _successors:
        return
    for group in optimizer.param_groups:
        for old in group["params"]:
            if old in _successors and old in optimizer.state:
                new = _successors[old]
                optimizer.state[new] = {
                    name: laid_out_like(value, new)
                    if getattr(value, "shape", None) == new.shape and new.ndim
                    else value
                    for name, value in optimizer.state.pop(old).items()
                }
        group["params"][:] = current_parameters(group["params"])


@functools.cache
def _watch_optimizers() -> None:
    """An optimizer that is never prepared would otherwise go on stepping weights that the model has left."""
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: follow_shards(optimizer))
