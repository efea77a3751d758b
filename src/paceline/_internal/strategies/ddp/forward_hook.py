"""The hook on DDP's forward pass. Importing this module imports dynamo, which is slow, so only DDP does it."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.strategies.ddp.trainable import WrapperFollower, followers


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_forward(wrapper: DistributedDataParallel, inputs: Any) -> None:
    follower = followers.get(wrapper)
    if isinstance(follower, WrapperFollower) and torch.is_grad_enabled():
        follower.before_forward(wrapper)
