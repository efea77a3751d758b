"""Older releases of TRL wrap a reference model in FSDP1, with the plugin's fields, which hold FSDP2's values."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from paceline._internal.integrations.transformers.patches import Patch

_TRL = sys.modules["trl.models.utils"]


def _shard_with_fsdp2(prepare_fsdp: Callable[..., Any], model: Any, accelerator: Any) -> Any:
    return accelerator.prepare_model(model).eval()


_knows_only_fsdp1 = hasattr(_TRL, "prepare_fsdp") and "fsdp_version" not in _TRL.prepare_fsdp.__code__.co_names
PATCHES = [Patch(_TRL, "prepare_fsdp", _shard_with_fsdp2, ("model", "accelerator"))] if _knows_only_fsdp1 else []
