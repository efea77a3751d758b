"""The training job that is to be planned."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """The fields are the flags of `paceline plan`, with sizes in bytes.

    Attributes:
        reserve: The part of each device that tensors may not fill.
        model_dtype: The name of the type in which the script loads the weights.
    """

    model: str
    num_processes: int
    device_memory: int
    seq_len: int
    global_batch_size: int
    reserve: int = 0
    devices_per_node: int = 8
    mixed_precision: str = "bf16"
    model_dtype: str = "float32"
    optimizer: str = "adamw"
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    quantization: str | None = None
    optimize: tuple[str, ...] = ()
    padded: bool = False
    cpu: bool = False
    trust_remote_code: bool = False

    @property
    def room(self) -> int:
        return self.device_memory - self.reserve
