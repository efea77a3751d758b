"""The hook that brings a module's inputs and offloaded weights to the device on which it runs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.devices import Device, SkipKeys, as_device, move, stays_put
from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.bigmodel.hooks.base import Arguments, ModelHook, hooks_of
from paceline._internal.bigmodel.hooks.lazy_tables import make_lazy, make_plain
from paceline._internal.bigmodel.hooks.uncompiled import uncompiled
from paceline._internal.bigmodel.mmap_tensors import is_mapped, require_unchanged, sources_of, spill
from paceline._internal.bigmodel.offload_folder import OffloadedWeightsLoader, stored_in
from paceline._internal.bigmodel.placeholders import drop_cached_weight, vacate
from paceline._internal.bigmodel.prefetch import Prefetcher
from paceline._internal.bigmodel.tensors import (
    META,
    Replacements,
    Slot,
    TiedCopies,
    bare,
    is_parameter_subclass,
    join,
    placed,
    set_module_tensor_to_device,
    slots,
    tied_groups,
)
from paceline._internal.core.nested import find_device
from paceline._internal.runtime.devices import CPU

_swapping = threading.RLock()  # It also guards the prefetcher, which all of a model's hooks share.
_restored = Replacements()


class Scope(Protocol):
    """Work that a dispatched model does around a module's forward."""

    def begin(self, module: nn.Module) -> None: ...

    def end(self, module: nn.Module) -> None: ...


class AlignDevicesHook(ModelHook):
    """Moves a module's inputs, and its offloaded weights, to the device on which it runs.

    Args:
        execution_device: That device. With None the inputs stay where they are.
        offload: Between calls, keep the weights in `weights_map`, and meta tensors in the module.
        io_same_device: Return the output on the device of the input.
        weights_map: The offloaded tensors, by their names in the module. Default: the module's own, on the CPU.
        offload_buffers: Offload buffers too.
        place_submodules: Look after the tensors of submodules too.
        skip_keys: Keys of inputs and outputs that are not moved.
        tied_params_map: Copies of tied tensors that exist already. See `set_module_tensor_to_device`.
    """

    # `dispatch_model` sets these two. They are not pickled.
    prefetcher: Prefetcher | None = None
    scopes: tuple[Scope, ...] = ()

    def __init__(
        self,
        execution_device: Device | None = None,
        offload: bool = False,
        io_same_device: bool = False,
        weights_map: Mapping[str, Tensor] | None = None,
        offload_buffers: bool = False,
        place_submodules: bool = False,
        skip_keys: SkipKeys = None,
        tied_params_map: TiedCopies | None = None,
    ) -> None:
        self.execution_device = execution_device
        self.offload = offload
        self.io_same_device = io_same_device
        self.weights_map = weights_map
        self.offload_buffers = offload_buffers
        self.place_submodules = place_submodules
        self.skip_keys = skip_keys
        self.tied_params_map = tied_params_map
        self.original_devices: dict[str, torch.device] = {}
        self.input_device: torch.device | None = None
        self._displaced: list[tuple[Slot, Tensor]] = []
        self._threads: set[int] = set()  # Those that loaded the weights for one call.
        self._users: set[object] = set()  # The weights stay until the last thread or block is done with them.

    def __repr__(self) -> str:
        names = ("execution_device", "offload", "io_same_device", "offload_buffers", "place_submodules", "skip_keys")
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "prefetcher": None, "scopes": (), "_threads": set(), "_users": set()}

    def init_hook(self, module: nn.Module) -> nn.Module:
        if self.offload:
            self.take_weights(module)
        if self.execution_device is not None:
            for first, *tied in tied_groups(slots(module, self.place_submodules)):
                if not first.tensor.is_meta:
                    set_module_tensor_to_device(
                        module, first.name, self.execution_device, tied_params_map=self.tied_params_map
                    )
                    for slot in tied:
                        slot.put(first.tensor)
        return module

    def take_weights(self, module: nn.Module) -> None:
        """Leave placeholders in the module for the tensors that `weights_map` has.

        Args:
            module: The module.
        """
        found = slots(module, self.place_submodules)
        # Mapped weights return as CPU tensors. Told of a meta device, PEFT would rewrite the checkpoint's files.
        is_ours = isinstance(getattr(self.weights_map, "dataset", None), OffloadedWeightsLoader)
        self.original_devices = {s.name: CPU if is_ours and s.tensor.is_meta else s.tensor.device for s in found}
        leaving = [slot for slot in found if may_be_offloaded(slot, self.offload_buffers)]
        if self.weights_map is None:
            self.weights_map = {slot.name: bare(slot.tensor).cpu() for slot in leaving if not slot.tensor.is_meta}
        for slot in leaving:
            if slot.name in self.weights_map:
                if is_ours:  # Another kind of map may have to read the tensor to tell its shape.
                    _require_fit(slot.tensor, stored_in(self.weights_map, slot.name))
                vacate(slot)
                make_lazy(slot, self._read)

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        if self.offload or self.scopes:
            uncompiled(_begin_call)(self, module)
        if self.io_same_device:
            self.input_device = find_device([args, kwargs])
        if self.execution_device is None or stays_put(self.execution_device):
            return args, kwargs
        device = as_device(self.execution_device)
        return move(args, device), move(kwargs, device, self.skip_keys)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        if self._threads or self.scopes:
            uncompiled(_end_call)(self, module)
        if self.io_same_device and self.input_device is not None and self.input_device != META:
            return move(output, self.input_device, self.skip_keys)
        return output

    def detach_hook(self, module: nn.Module) -> nn.Module:
        if not self.offload:
            return module
        self._put_placeholders_back()
        weights = self.weights_map if self.weights_map is not None else {}
        for slot in slots(module, self.place_submodules):
            make_plain(slot.owner)
            old, device = slot.tensor, self.original_devices.get(slot.name, META)
            if device != META and old.is_meta and slot.name in weights:
                slot.put(_restored.of(old, functools.partial(_restore, old, stored_in(weights, slot.name), device)))
            elif device != META and not old.is_meta:
                set_module_tensor_to_device(module, slot.name, device)
        return module

    def load(
        self, module: nn.Module, user: object, device: Device | None, fetched: Mapping[int, Tensor] | None = None
    ) -> None:
        """Put the weights in the module, until `unload` is called for the same user.

        Args:
            module: The module.
            user: Stands for the thread or the block that needs the weights.
            device: Where the weights go. None means the CPU.
            fetched: Copies that are there already, by the `id` of their sources.
        """
        with _swapping:
            if not self._displaced:
                self._swap_in(module, device, fetched or {})
            self._users.add(user)

    def load_ready(self, user: object, swaps: list[tuple[Slot, Tensor, Tensor]]) -> None:
        """`load`, for weights that need no copy.

        Args:
            user: Stands for the thread or the block that needs the weights.
            swaps: Each slot, with its placeholder and its weight.
        """
        if not self._displaced:
            for slot, _, weight in swaps:
                slot.put(weight)
            self._displaced = [(slot, placeholder) for slot, placeholder, _ in swaps]
        self._users.add(user)

    def unload(self, user: object) -> None:
        """Put the placeholders back, unless another user still needs the weights.

        Args:
            user: Stands for the thread or the block that needs the weights.
        """
        with _swapping:
            self._users.discard(user)
            if not self._users:
                for slot, placeholder in self._displaced:
                    slot.put(placeholder)
                    drop_cached_weight(slot)
                self._displaced = []

    def _put_placeholders_back(self) -> None:
        """A forward that raised an error has left the weights in the module."""
        self._users.clear()
        self.unload(None)

    def _give_way(self, module: nn.Module) -> None:
        self.detach_hook(module)

    def _swap_in(self, module: nn.Module, device: Device | None, fetched: Mapping[int, Tensor]) -> None:
        vacant = [(slot, old) for slot in slots(module, self.place_submodules) if (old := slot.tensor).is_meta]
        loaded: dict[int, Tensor] = {}
        for slot, old in vacant:
            if id(old) in loaded:
                continue
            try:
                loaded[id(old)] = self._weight_for(slot.name, old, device, fetched)
            except KeyError:
                raise WeightsError(
                    f"{slot.name} of this {type(module).__name__} is on the meta device, and its offload hook has no "
                    "values for it. Load its weights before offloading the model."
                ) from None
        for slot, old in vacant:
            slot.put(loaded[id(old)])
        self._displaced = vacant

    def _weight_for(
        self, name: str, placeholder: Tensor, device: Device | None, fetched: Mapping[int, Tensor]
    ) -> Tensor:
        data = stored_in(self.weights_map if self.weights_map is not None else {}, name)
        _require_fit(placeholder, data)
        copy = fetched.get(id(data))
        if copy is not None and copy.dtype in (data.dtype, placeholder.dtype):  # The model may have been cast since.
            data = copy
        if data.dtype != placeholder.dtype:
            data = data.to(placeholder.dtype)
        return placed(placeholder, data, CPU if device is None else as_device(device))

    def _read(self, name: str, placeholder: Tensor) -> Tensor:
        """A weight for another module's forward. It is not put into its own module, so it goes with its last use."""
        if self.weights_map is None or name not in self.weights_map:
            return placeholder
        with _swapping:
            fetched = self.prefetcher.peek(self) if self.prefetcher is not None else {}
        return self._weight_for(name, placeholder, self.execution_device, fetched)


def _begin_call(hook: AlignDevicesHook, module: nn.Module) -> None:
    thread = threading.get_ident()
    with _swapping:
        for scope in hook.scopes:
            scope.begin(module)
        fetched = hook.prefetcher.arrive(hook) if hook.prefetcher is not None else None
        if hook.offload and -thread not in hook._users:  # `ModelScope` uses the negative number.
            hook.load(module, thread, hook.execution_device, fetched)
            hook._threads.add(thread)


def _end_call(hook: AlignDevicesHook, module: nn.Module) -> None:
    thread = threading.get_ident()
    with _swapping:
        hook._threads.discard(thread)
        hook.unload(thread)
        for scope in hook.scopes:
            scope.end(module)


def _require_fit(placeholder: Tensor, data: Tensor) -> None:
    """transformers resizes an embedding's placeholder, or gives a head's hook to a larger head."""
    if placeholder.shape != data.shape and not is_parameter_subclass(placeholder):
        raise WeightsError(
            f"An offloaded weight has the shape {tuple(data.shape)}, but its layer now has {tuple(placeholder.shape)}. "
            "Load the model again, and call remove_hook_from_submodules(model) before you resize or replace layers."
        )


def _restore(placeholder: Tensor, data: Tensor, device: torch.device) -> Tensor:
    require_unchanged(sources_of([data]))
    _require_fit(placeholder, data)
    converted = bare(data).to(placeholder.dtype)
    if converted.dtype != data.dtype and is_mapped(data) and device == CPU:
        converted = spill(converted)  # The whole model may not fit in RAM.
    return placed(placeholder, converted, device)


def may_be_offloaded(slot: Slot, offload_buffers: bool) -> bool:
    return not slot.is_buffer or (offload_buffers and slot.is_persistent)


def offload_hook_of(module: nn.Module) -> AlignDevicesHook | None:
    return next((hook for hook in hooks_of(module) if isinstance(hook, AlignDevicesHook) and hook.offload), None)


def has_offloaded_params(module: nn.Module) -> bool:
    """Whether this very module, not one inside it, has a hook that offloads its weights.

    Args:
        module: The module.
    """
    return offload_hook_of(module) is not None


def is_offloaded(model: nn.Module) -> bool:
    """Whether any part of the model is offloaded."""
    return any(has_offloaded_params(module) for module in model.modules())


@contextmanager
def align_module_device(module: nn.Module, execution_device: Device | None = None) -> Iterator[None]:
    """A block in which the module's own weights have their values, even if they are offloaded.

    Args:
        module: The module.
        execution_device: Where the weights are during the block. Default: where the module runs.
    """
    hook = offload_hook_of(module)
    with ExitStack() as stack:
        if hook is not None:
            hook.load(module, stack, hook.execution_device if execution_device is None else execution_device)
            stack.callback(hook.unload, stack)
        if execution_device is not None:
            for slot in slots(module, recurse=hook is not None and hook.place_submodules):
                original = slot.tensor
                if original.device != as_device(execution_device):
                    set_module_tensor_to_device(module, slot.name, execution_device, clear_cache=False)
                    stack.callback(_move_back, slot, original)
        yield


def _move_back(slot: Slot, original: Tensor) -> None:
    """Optimizers and tied modules hold the original, so it returns, with whatever was written meanwhile."""
    if not slot.tensor.is_meta:
        original.data = placed(slot.tensor, bare(slot.tensor), original.device).data
    slot.put(original)


def get_state_dict_offloaded_model(model: nn.Module) -> dict[str, Any]:
    """A state dict with values for the offloaded tensors. Those on disk stay mapped, and so take no RAM.

    Args:
        model: The model.
    """
    state = model.state_dict()
    converted: dict[int, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        hook = offload_hook_of(module)
        if hook is None or hook.weights_map is None:
            continue
        for slot in slots(module, hook.place_submodules):
            name = join(prefix, slot.name)
            if slot.tensor.is_meta and name in state and slot.name in hook.weights_map:
                if id(slot.tensor) not in converted:
                    converted[id(slot.tensor)] = bare(
                        _restore(slot.tensor, stored_in(hook.weights_map, slot.name), CPU)
                    )
                state[name] = converted[id(slot.tensor)]
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.is_meta:
            raise WeightsError(f"{name} is on the meta device, so it has no values to save. Load its weights first.")
    return state
