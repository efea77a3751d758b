"""Settings that a training script reads."""

from __future__ import annotations

from paceline._internal.core.enums import PrecisionType
from paceline._internal.core.settings.parsers import boolean, choice, integer, text
from paceline._internal.core.settings.setting import Setting

CPU = Setting(
    "cpu",
    boolean,
    False,
    "Train on the CPU, even where there is an accelerator.",
    topic="Hardware",
    env="ACCELERATE_USE_CPU",
    switch=True,
)
TORCH_DEVICE: Setting[str | None] = Setting(
    "torch_device", text, None, "The device of a single process.", env="ACCELERATE_TORCH_DEVICE", flag=False
)
MIXED_PRECISION = Setting(
    "mixed_precision",
    choice(*PrecisionType.list()),
    "no",
    "The precision of the forward pass: no, fp16, bf16 or fp8.",
    env="ACCELERATE_MIXED_PRECISION",
)
GRADIENT_ACCUMULATION_STEPS = Setting(
    "gradient_accumulation_steps",
    integer(1),
    1,
    "Batches per optimizer step, on each rank.",
    env="ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
)
GLOBAL_BATCH_SIZE: Setting[int | None] = Setting(
    "global_batch_size",
    integer(1),
    None,
    "Samples per optimizer step over all processes. Gives the same result on any number of them.",
    env="PACELINE_GLOBAL_BATCH_SIZE",
)
SYNC_EACH_BATCH = Setting(
    "sync_each_batch",
    boolean,
    False,
    "Average gradients after every batch of a step. FSDP then holds only their shards, and sends more.",
    env="PACELINE_SYNC_EACH_BATCH",
    switch=True,
)
SCHEDULER_UNIT = Setting(
    "scheduler_unit",
    choice("process", "step"),
    "process",
    "Whether a prepared scheduler advances once per process or once per optimizer step: process or step.",
    env="PACELINE_SCHEDULER_UNIT",
)
FAST_PATH = Setting(
    "fast_path",
    boolean,
    True,
    "false turns off fused optimizer kernels, DDP's bucket views and copying batches ahead.",
    env="PACELINE_FAST_PATH",
)
REPLICA_CHECK_EVERY = Setting(
    "replica_check_every",
    integer(0),
    200,
    "Optimizer steps between comparisons of the ranks' copies of the weights. 0 turns them off, and those of streams.",
    env="PACELINE_REPLICA_CHECK_EVERY",
)
DEBUG = Setting(
    "debug",
    boolean,
    False,
    "Compare shapes between processes before every reduce and broadcast too, and show the launcher's own log.",
    env="ACCELERATE_DEBUG_MODE",
    switch=True,
)
LOG_LEVEL: Setting[str | None] = Setting(
    "log_level",
    choice("DEBUG", "INFO", "WARNING", "WARN", "ERROR", "CRITICAL", "NOTSET"),
    None,
    "The level of loggers from get_logger.",
    env="ACCELERATE_LOG_LEVEL",
    flag=False,
)
