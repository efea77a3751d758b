"""What Accelerate has and Paceline leaves out, and why. Error messages, `paceline doctor` and the docs share this."""

from __future__ import annotations

_MEGATRON = "Megatron-LM is not supported. `ParallelismConfig` gives tensor, context and sharded data parallelism."

MODULES: dict[str, str] = {
    "test_utils": "These are the helpers of Accelerate's own tests. `paceline test` checks an installation.",
    "utils.megatron_lm": _MEGATRON,
}

NAMES: dict[str, str] = {
    "MegatronLMPlugin": _MEGATRON,
}


def reason_for_module(module: str) -> str | None:
    """`module` starts with `accelerate.` or `paceline.`. A package's reason holds for all that is in it."""
    path = module.partition(".")[2] + "."
    return next((reason for name, reason in MODULES.items() if path.startswith(f"{name}.")), None)
