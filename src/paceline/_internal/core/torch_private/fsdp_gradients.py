"""Taking whole gradients out of FSDP2 before it has reduced them, and having it reduce them later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paceline._internal.core.torch_private.fsdp import _records

if TYPE_CHECKING:
    from torch import Tensor, nn


def take_unreduced_gradients(root: nn.Module) -> dict[Tensor, Tensor]:
    """Those of backward passes that did not synchronise, by their shards. FSDP forgets them."""
    taken = {}
    for each in _records([root]):
        if hasattr(each, "_unsharded_param"):
            each.accumulate_unsharded_grad_if_needed()
            widened = each.unsharded_accumulated_grad
            if (gradient := each._unsharded_param.grad if widened is None else widened) is not None:
                taken[each.sharded_param] = gradient
            each.unsharded_accumulated_grad = each._unsharded_param.grad = None
    return taken


def reduce_gradients(root: Any, gradients: Mapping[Tensor, Tensor]) -> None:
    """Add their average over the ranks to the shards' gradients, as the end of a backward pass does."""
    for each in _records([root]):
        each.unsharded_accumulated_grad = gradients.get(each.sharded_param)
    root._get_fsdp_state()._root_post_backward_final_callback()
