"""TRL shards a reference model by itself, from the fields of the FSDP plugin."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.distributed import fsdp

from paceline._internal.integrations.transformers.overrides import extended
from paceline._internal.integrations.transformers.patches import Patch

_TRL = sys.modules["trl.models.utils"]


def _shard(prepare_fsdp: Callable[..., Any], model: Any, accelerator: Any) -> Any:
    if _knows_only_fsdp1:  # Older releases would give FSDP1 the values of FSDP2.
        return accelerator.prepare_model(model).eval()

    def on_the_models_mesh(fully_shard: Callable[..., Any], *args: Any, mesh: Any = None, **kwargs: Any) -> Any:
        """`sync_ref_model` adds the two models' weights, which must lie on one mesh."""
        return fully_shard(*args, mesh=accelerator._strategy.mesh.for_fsdp() if mesh is None else mesh, **kwargs)

    with extended(fsdp, "fully_shard", on_the_models_mesh):
        return prepare_fsdp(model, accelerator)


_has_function = hasattr(_TRL, "prepare_fsdp")
_knows_only_fsdp1 = _has_function and "fsdp_version" not in _TRL.prepare_fsdp.__code__.co_names
PATCHES = [Patch(_TRL, "prepare_fsdp", _shard, ("model", "accelerator"))] if _has_function else []
