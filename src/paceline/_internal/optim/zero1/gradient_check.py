"""Checking that the ranks have the same gradients, since only the owner's are used."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from paceline._internal.core.errors import UsageError
from paceline._internal.runtime.distributed.group import Group

_TOLERANCE = 1e-3  # Unlike nodes may round a norm differently.


def require_same_gradients(parameters: Sequence[torch.Tensor], group: Group) -> None:
    """Compares norms. It waits for the device, so it is not for every step. All ranks call."""
    first, *others = group.all_gather_object("optimizer.step", _norms(parameters))
    for rank, norms in enumerate(others, start=1):
        if len(norms) != len(first) or not all(map(_is_close, first, norms)):
            raise UsageError(
                f"Ranks 0 and {rank} have different gradients, and with shard_optimizer one rank updates each "
                "weight for all. Nothing was updated. Run the last forward and backward pass before optimizer.step() "
                "through the model that prepare() returned and outside no_sync, or remove shard_optimizer."
            )


def _norms(parameters: Sequence[torch.Tensor]) -> list[float | None]:
    found = [_norm(each.grad).to(parameters[0].device) for each in parameters if each.grad is not None]
    values = iter(torch.stack(found).tolist() if found else ())
    return [None if each.grad is None else next(values) for each in parameters]


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.detach().coalesce().values() if gradient.is_sparse else gradient.detach()
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm


def _is_close(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=_TOLERANCE) or not (math.isfinite(first) or math.isfinite(second))
