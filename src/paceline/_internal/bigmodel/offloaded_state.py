"""The values of an offloaded model's tensors, for saving."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from paceline._internal.bigmodel.devices import Device, as_device
from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.bigmodel.hooks.align_devices import align_module_device, has_offloaded_params
from paceline._internal.bigmodel.tensors import join


def get_state_dict_from_offload(
    module: nn.Module, module_name: str, state_dict: dict[str, Any], device_to_put_offload: Device = "cpu"
) -> dict[str, Any]:
    """Fill in the entries of a state dict that belong to one module, which may be offloaded, and return the dict.

    Args:
        module: The module.
        module_name: The full name of one of its tensors, such as `blocks.0.linear.weight`.
        state_dict: It is changed in place, and gets no new keys.
        device_to_put_offload: Where offloaded tensors are loaded to. Other tensors stay where they are.
    """
    prefix, device = module_name.rpartition(".")[0], as_device(device_to_put_offload)
    offloaded = has_offloaded_params(module)
    with align_module_device(module, device if offloaded else None):
        for key, value in module.state_dict().items():
            name = join(prefix, key)
            if name not in state_dict:
                continue
            if not isinstance(value, Tensor):
                state_dict[name] = value
            elif not value.is_meta:
                # On the CPU it may be mapped from the very file that the caller is about to overwrite.
                state_dict[name] = value.clone() if offloaded and value.is_cpu else value
            elif name == module_name:
                raise WeightsError(
                    f"{name} has no values in this module: it was never loaded, or an enclosing module offloads it. "
                    "In that case use get_state_dict_offloaded_model(model)."
                )
    return state_dict
