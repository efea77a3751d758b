"""What each rank of `paceline test` runs. The arguments are a check's time limit, and the names of the checks."""

from __future__ import annotations

import faulthandler
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.cli.self_test import communication, offloading, training
from paceline._internal.cli.self_test.report import (
    FAILED,
    NOT_APPLICABLE,
    OK,
    RUNNING,
    SKIPPED,
    START,
    CheckError,
    Result,
)
from paceline._internal.cli.system import processor_name
from paceline._internal.core.settings import deepspeed, fsdp
from paceline._internal.core.settings.checkpointing import CHECKPOINT_EVERY, KEEP_BEST, PROJECT_DIR
from paceline._internal.core.settings.training import GLOBAL_BATCH_SIZE
from paceline._internal.runtime.devices import supports_bf16
from paceline._internal.runtime.distributed.world import gather_object

# A check returns nothing, or a sentence and the numbers that it measured.
_CHECKS: dict[str, Callable[[Accelerator], tuple[str, dict[str, Any]] | None]] = {
    "collectives": communication.check_tensor_collectives,
    "objects": communication.check_object_collectives,
    "loader": communication.check_loader,
    "training": training.check_configured_training,
    "bf16": partial(training.check_mixed_precision, precision="bf16"),
    "fp16": partial(training.check_mixed_precision, precision="fp16"),
    "resume": partial(training.check_resume, is_sharded=False),
    "sharding": training.check_sharding,
    "sharded_resume": partial(training.check_resume, is_sharded=True),
    "offloading": offloading.check_offloading,
    "all_reduce": communication.measure_all_reduce,
    "host_to_device": offloading.measure_host_to_device,
}
_SECONDS_AFTER_A_FAILURE = 20


def main(time_limit: float, names: list[str]) -> None:
    """The launcher judges the results, so an exit code other than 0 means a crash."""
    # These settings speak of the user's own model, data and folders.
    for setting in (
        GLOBAL_BATCH_SIZE,
        CHECKPOINT_EVERY,
        KEEP_BEST,
        PROJECT_DIR,
        fsdp.TRANSFORMER_LAYER_CLS_TO_WRAP,
        deepspeed.MOE_LAYER_CLS_NAMES,
    ):
        os.environ.pop(str(setting.env), None)
    faulthandler.dump_traceback_later(time_limit, exit=True)
    try:
        accelerator = Accelerator()
        _describe_setup(accelerator).send()
    except Exception as error:
        Result(START, FAILED, f"a rank raised {type(error).__name__}").send()
        raise
    for name in names:
        _run(name, accelerator, time_limit)


def _run(name: str, accelerator: Accelerator, time_limit: float) -> None:
    faulthandler.dump_traceback_later(time_limit, exit=True)
    Result(name, RUNNING).send()
    result = next(filter(None, gather_object([_reason_to_skip(name, accelerator)])), None)
    if result is None:
        try:
            result = Result(name, OK, *(_CHECKS[name](accelerator) or ("", {})))
        except Exception as error:
            if not isinstance(error, CheckError):
                traceback.print_exc()
            # The text of any other error may hold paths and addresses.
            cause = error if isinstance(error, CheckError) else f"raised {type(error).__name__}"
            result = Result(name, FAILED, f"rank {accelerator.process_index}: {cause}")
            result.send()
            # The other ranks may wait in a collective of this check. The job must then end, and start afresh.
            faulthandler.dump_traceback_later(min(time_limit, _SECONDS_AFTER_A_FAILURE), exit=True)
            torch.ones(1, device=accelerator.device).item()  # So must it if the error has left the device unusable.
    results = gather_object([result])
    if not all(isinstance(each, Result) and each.name == name for each in results):
        raise RuntimeError(f"The ranks are in different collectives after the check {name}.")
    next((each for each in results if each.status == FAILED), results[0]).send()


def _reason_to_skip(name: str, accelerator: Accelerator) -> Result | None:
    device = accelerator.device
    if name == "all_reduce" and accelerator.num_processes == 1:
        return Result(name, NOT_APPLICABLE, "there is one rank")
    if name == "host_to_device" and device.type in ("cpu", "mps"):
        return Result(name, NOT_APPLICABLE, f"{device.type} computes in the host's own memory")
    if device.type == "xla" and name in ("fp16", "offloading", "all_reduce", "host_to_device"):
        return Result(name, SKIPPED, "this check does not support xla")
    if device.type in ("mps", "xla") and name in ("sharding", "sharded_resume"):
        return Result(name, SKIPPED, f"FSDP does not run on {device.type}")
    if name == "bf16" and not _computes_in_bf16(device):
        return Result(name, SKIPPED, f"{_device_name(device)} has no bfloat16 arithmetic")
    return None


def _computes_in_bf16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else supports_bf16(device)


def _device_name(device: torch.device) -> str:
    if device.type not in ("cuda", "xpu"):
        return processor_name() if device.type == "cpu" else device.type
    properties = torch.get_device_module(device).get_device_properties(device)
    return f"{properties.name} ({properties.total_memory / 2**30:.0f} GiB)"


def _describe_setup(accelerator: Accelerator) -> Result:
    ranks = gather_object([(_device_name(accelerator.device), accelerator.is_local_main_process)])
    backend = str(torch.distributed.get_backend()) if torch.distributed.is_initialized() else None
    setup: dict[str, Any] = {
        "ranks": len(ranks),
        "nodes": sum(is_first for _, is_first in ranks),
        "distributed_type": accelerator.distributed_type.value,
        "mixed_precision": accelerator.mixed_precision,
        "device_type": accelerator.device.type,
        "devices": Counter(name for name, _ in ranks),
        "processor": processor_name(),
        "backend": backend,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "nccl": torch.cuda.nccl.version() if "nccl" in str(backend) else None,
    }
    summary = "{ranks} in all, {distributed_type} on {device_type}, precision {mixed_precision}".format(**setup)
    return Result(START, OK, summary, setup)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
