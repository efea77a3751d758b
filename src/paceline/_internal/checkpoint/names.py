"""The names of a checkpoint's files. Those of unsharded state are the ones that Accelerate uses."""

from __future__ import annotations

import re

MANIFEST = "paceline_manifest.json"
SCALER = "scaler.pt"
STRUCTURE = "structure.pt"
TORCHDATA = "dl_state_dict.bin"
OPTIMIZATIONS = "callback_Optimizations_0.pkl"

SAVED_WITH_OPTIMIZE = (
    "{} was saved with optimize, and this run is without it. Everything is loaded, but the rounding may differ from "
    "that of an unbroken run. To avoid that, launch with --optimize."
)
SAVED_WITHOUT_OPTIMIZE = (
    "{} was saved without optimize, so this run chooses its optimisations at the first batch. Everything is loaded, "
    "but the rounding may differ from that of an unbroken run."
)

_STATE_FILE = re.compile(
    r"model(_\d+)?\.safetensors|(pytorch_model|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin"
    r"|scaler\.pt|(custom_checkpoint|random_states|callback_\w+)_\d+\.pkl"
)
_OF_ONE_RANK = re.compile(r"random_states_(\d+)\.pkl|(?:.*/)?__(\d+)_\d+\.distcp")
_CALLBACK = re.compile(r"callback_\w+_\d+(\.pkl|_sharded/.*)")
_NUMBERED = re.compile(r"checkpoint_(\d+)")


def _nth(stem: str, index: int, extension: str) -> str:
    return f"{stem}_{index}{extension}" if index else stem + extension


def safe_model(index: int) -> str:
    return _nth("model", index, ".safetensors")


def pickled_model(index: int) -> str:
    return _nth("pytorch_model", index, ".bin")


def optimizer(index: int) -> str:
    return _nth("optimizer", index, ".bin")


def scheduler(index: int) -> str:
    return _nth("scheduler", index, ".bin")


def custom(index: int) -> str:
    return f"custom_checkpoint_{index}.pkl"


def callback(name: str) -> str:
    return f"callback_{name}.pkl"


def rank_state_file(rank: int) -> str:
    return f"random_states_{rank}.pkl"


def sharded_model(index: int) -> str:
    return f"pytorch_model_fsdp_{index}"


def sharded(file: str) -> str:
    """The folder that stands in for a file when its state holds DTensors."""
    return f"{file.partition('.')[0]}_sharded"


def engine(index: int) -> str:
    return _nth("engine", index, "")


def numbered(number: int) -> str:
    return f"checkpoint_{number}"


def number_of(folder: str) -> int | None:
    match = _NUMBERED.fullmatch(folder)
    return int(match[1]) if match else None


def rank_of(file: str) -> int | None:
    """The rank whose own state a file holds."""
    match = _OF_ONE_RANK.fullmatch(file)
    return int(match[1] or match[2]) if match else None


def is_state_file(file: str) -> bool:
    return _STATE_FILE.fullmatch(file) is not None


def is_callback_state(file: str) -> bool:
    return _CALLBACK.fullmatch(file) is not None


def is_model_file(file: str) -> bool:
    return is_state_file(file) and file.startswith(("model", "pytorch_model"))
