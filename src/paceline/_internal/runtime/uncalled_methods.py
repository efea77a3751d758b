"""Private methods of Accelerate's classes. Programs replace them, and Paceline never calls them."""

from __future__ import annotations

import inspect

from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.runtime.process import Warnings

UNCALLED_METHODS = """
    AcceleratedOptimizer._switch_parameters Accelerator._clip_grad_norm_dtensor_aware Accelerator._do_sync
    Accelerator._get_devices Accelerator._get_named_parameters Accelerator._get_parameters_to_remap
    Accelerator._prepare_ao Accelerator._prepare_cp Accelerator._prepare_deepspeed Accelerator._prepare_device_mesh
    Accelerator._prepare_fsdp2 Accelerator._prepare_megatron_lm Accelerator._prepare_one Accelerator._prepare_te
    Accelerator._prepare_tp Accelerator._remap_optimizer_parameters AcceleratorState._check_initialized
    AlignDevicesHook._maybe_get_fp16_statistics AlignDevicesHook._offload_weights AlignDevicesHook._onload_weights
    BatchSamplerShard._iter_with_no_split BatchSamplerShard._iter_with_split DataLoaderDispatcher._fetch_batches
    DataLoaderDispatcher._update_state_dict DataLoaderShard._update_state_dict
    DeepSpeedPlugin._deepspeed_config_checks DeepSpeedPlugin._set_selected DeepSpeedPlugin._unselect
    GradientState._add_dataloader GradientState._remove_dataloader ParallelismConfig._get_mesh
    ParallelismConfig._set_size ParallelismConfig._validate_accelerator PartialState._goes_first
    PartialState._prepare_backend
""".split()  # noqa: SIM905

warn_once = Warnings().once


def never_called(target: str) -> str:
    return (
        f"{target} was replaced, but Paceline never calls it, so the replacement reaches only code that calls it by "
        "that name. If the run depends on it, use Paceline's own setting for the purpose, or run on Accelerate."
    )


def warn_of_uncalled_methods(*owners: object) -> None:
    """Assigning to a class cannot be observed without a metaclass, so this looks at objects or classes in use."""
    for owner in owners:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        own = {base.__name__ for base in bases if base.__module__.startswith("paceline.")}
        for target in UNCALLED_METHODS:
            kind, name = target.split(".")
            if kind in own and _is_foreign(inspect.getattr_static(owner, name, None)):
                warn_once(target, never_called(target))


def _is_foreign(method: object) -> bool:
    function = getattr(method, "__func__", method)
    file = function.__code__.co_filename if inspect.isfunction(function) else ""
    return callable(function) and not file.startswith(str(PACKAGE_FOLDER))
