"""Models that are too big for one device."""

from paceline._internal.bigmodel.device_map.infer import get_balanced_memory, infer_auto_device_map
from paceline._internal.bigmodel.device_map.validate import check_device_map
from paceline._internal.bigmodel.dispatch import cpu_offload, disk_offload, dispatch_model, load_checkpoint_and_dispatch
from paceline._internal.bigmodel.hooks.cpu_offload import cpu_offload_with_hook
from paceline._internal.bigmodel.hooks.layerwise_casting import attach_layerwise_casting_hooks
from paceline._internal.bigmodel.loading import load_checkpoint_in_model
from paceline._internal.bigmodel.meta_init import init_empty_weights, init_on_device

__all__ = [
    "attach_layerwise_casting_hooks",
    "check_device_map",
    "cpu_offload",
    "cpu_offload_with_hook",
    "disk_offload",
    "dispatch_model",
    "get_balanced_memory",
    "infer_auto_device_map",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
    "load_checkpoint_in_model",
]
