"""Moving whole tensors between the main process and their shards, one at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.param_init import laid_out_like, local_part
from paceline._internal.strategies.unwrap import extract_model_from_parallel, without_compile_prefix


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def reshard(model: nn.Module) -> None:
    """Drop the gathered weights that a forward pass has left in the model."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def sharded_state(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors, under the names that it has without any wrapper."""
    reshard(model)
    return without_compile_prefix(extract_model_from_parallel(model).state_dict(keep_vars=True))


def gather_state(state: Mapping[str, Any], world: Group, everywhere: bool = False) -> dict[str, Any]:
    """Whole tensors on the main process's CPU, and an empty dict on the others. Tied tensors stay tied."""
    keeps = everywhere or world.rank == 0
    wholes: dict[int, Any] = {}
    for value in state.values():
        if id(value) not in wholes:
            whole: Any = value.detach() if isinstance(value, torch.Tensor) else value
            if isinstance(value, DTensor):
                whole = whole.to(world.device).full_tensor()
            wholes[id(value)] = whole.to("cpu", copy=True) if keeps and isinstance(whole, torch.Tensor) else whole
            if not keeps:
                wholes[id(value)] = None
    return {name: wholes[id(value)] for name, value in state.items()} if keeps else {}


class _Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Incoming:
    """A flat state that only the main process needs to have."""

    def __init__(self, state: Mapping[Any, Any] | None, world: Group) -> None:
        self._state, self._world = state or {}, world
        self.entries: dict[Any, Any] = world.broadcast_object(
            {
                name: _Outline(value.shape, value.dtype) if isinstance(value, torch.Tensor) else value
                for name, value in (self._state if world.rank == 0 else {}).items()
            }
        )

    def receive(self, name: Any) -> Any:
        entry, world = self.entries[name], self._world
        if not isinstance(entry, _Outline):
            return entry
        whole = torch.empty(entry.shape, dtype=entry.dtype, device=world.device)
        if world.rank == 0:
            whole.copy_(self._state[name].detach())
        return world.broadcast(whole) if whole.numel() else whole

    def shapes(self) -> dict[Any, torch.Size | None]:
        return {name: entry.shape if isinstance(entry, _Outline) else None for name, entry in self.entries.items()}


def compare(targets: Mapping[str, Any], shapes: Mapping[str, torch.Size | None], strict: bool) -> LoadResult:
    """Raise, before anything is overwritten, unless a state of these shapes fits the model's tensors."""
    given = {id(targets[name]) for name in shapes if name in targets}
    result = LoadResult(
        [name for name, target in targets.items() if id(target) not in given],
        [name for name in shapes if name not in targets],
    )
    faults = [
        f"{name} has shape {tuple(shape)}, and the model's has {tuple(own)}"
        for name, shape in shapes.items()
        if shape is not None and (own := _whole_shape(targets.get(name))) not in (None, shape)
    ]
    if strict:
        faults += [f"{name} is missing" for name in result.missing_keys]
        faults += [f"{name} is not in the model" for name in result.unexpected_keys]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise SettingError(f"The state does not fit the model: {'; '.join(faults[:3])}{more}. Build the same model.")
    return result


def _whole_shape(target: Any) -> Any:
    return getattr(target, "ds_shape", getattr(target, "shape", None))  # DeepSpeed's shards are empty tensors.


def arriving(
    model: nn.Module, state: Mapping[str, Any], world: Group, strict: bool
) -> tuple[LoadResult, Iterator[tuple[torch.Tensor, torch.Tensor]]]:
    """Each of the model's tensors with its new whole value, from the main process's `state`."""
    targets, incoming = sharded_state(model), Incoming(without_compile_prefix(state or {}), world)
    result = compare(targets, incoming.shapes(), strict)

    def pairs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for name in incoming.entries:
            if isinstance(targets.get(name), torch.Tensor):
                yield targets[name], incoming.receive(name)
        load_extra_state(model, {name: entry for name, entry in incoming.entries.items() if name in targets})

    return result, pairs()


def load_extra_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """What modules save through `get_extra_state`."""
    modules = without_compile_prefix(
        {f"{path}._extra_state".lstrip("."): each for path, each in extract_model_from_parallel(model).named_modules()}
    )
    for name in modules.keys() & state.keys():
        if not isinstance(state[name], (_Outline, torch.Tensor)):
            modules[name].set_extra_state(state[name])


def load_whole(model: nn.Module, state: Mapping[str, Any], world: Group, strict: bool = True) -> LoadResult:
    materialise(model, world.device)
    result, pairs = arriving(model, state, world, strict)
    with torch.no_grad():
        for target, whole in pairs:
            local_part(target).copy_(local_part(laid_out_like(whole, target)))
    return result


def materialise(model: nn.Module, device: torch.device) -> None:
    """Give memory to a model that was prepared on the meta device, so that it can be loaded."""
    if not _any_on_meta(model.parameters()):
        return
    saved = sharded_state(model)
    lost = [name for name, each in model.named_buffers() if each.is_meta and not any(each is s for s in saved.values())]
    if lost:
        raise SettingError(
            f"The buffer {lost[0]} is on the meta device, and no checkpoint holds it. "
            "Build the model under init_empty_weights(), which leaves buffers real."
        )
    model._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each)


def _any_on_meta(tensors: Iterable[torch.Tensor]) -> bool:
    return any(each.is_meta for each in tensors)
