"""Settings of `torch.compile`."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.enums import DynamoBackend
from paceline._internal.core.settings.parsers import boolean, choice
from paceline._internal.core.settings.setting import Setting


def _dynamo(name: str, parse: Any, default: Any, help: str) -> Setting[Any]:
    variable = f"ACCELERATE_{name.upper()}"
    return Setting(name, parse, default, help, "Compilation", variable, "dynamo_config", switch=parse is boolean)


DYNAMO_BACKEND = _dynamo("dynamo_backend", choice(*DynamoBackend.list()), "NO", "Compile models, as with inductor.")
DYNAMO_MODE = _dynamo(
    "dynamo_mode",
    choice("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "default",
    "The mode of torch.compile.",
)
DYNAMO_USE_FULLGRAPH = _dynamo("dynamo_use_fullgraph", boolean, False, "Make a break in the graph an error.")
DYNAMO_USE_DYNAMIC = _dynamo("dynamo_use_dynamic", boolean, None, "Compile for varying shapes from the start.")
DYNAMO_USE_REGIONAL_COMPILATION = _dynamo(
    "dynamo_use_regional_compilation", boolean, False, "Compile repeated blocks one by one, which starts sooner."
)
