"""The modules that `accelerate.X` and `paceline.X` have in common."""

INTERFACE_VERSION = "1.16.0"

MODULES = frozenset(
    {
        "accelerator",
        "big_modeling",
        "checkpointing",
        "commands",
        "data_loader",
        "hooks",
        "inference",
        "launchers",
        "local_sgd",
        "logging",
        "memory_utils",
        "optimizer",
        "parallelism_config",
        "scheduler",
        "state",
        "tracking",
        "utils",
    }
)
