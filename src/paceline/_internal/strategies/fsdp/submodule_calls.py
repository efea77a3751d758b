"""Gathering the root unit's weights for a call that goes around the model's `forward`.

FSDP gathers them in a hook on the model. But PEFT's `generate` calls the model inside it, T5's calls its encoder, and a
script may call any submodule. Only a call starts a collective: methods that run no layer can still be used on one rank.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method

from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper, wrap_forward
from paceline._internal.core.torch_private.fsdp import holds_shards, mark_as_managed, own_shards

_METHOD = "_paceline_call_as_forward"


class GatheringForward(ForwardWrapper):
    def __init__(self, function: Forward, root: Any) -> None:
        super().__init__(function)
        self.root = root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not holds_shards(self.root):
            return self.__wrapped__(*args, **kwargs)
        try:
            return getattr(self.root, _METHOD)(self.__wrapped__, *args, **kwargs)
        finally:
            # A weight that the script then read directly would get a gradient that FSDP might never reduce.
            self.root.reshard()


def gather_for_submodule_calls(model: Any) -> None:
    shards = own_shards(model)
    vars(model)[_METHOD] = _call
    register_fsdp_forward_method(model, _METHOD)
    for module in model.modules():
        if hasattr(type(module), "generate"):
            mark_as_managed(module)
        is_callable = type(module).forward is not nn.Module.forward
        if module is not model and is_callable and not shards.isdisjoint(module.parameters()):
            wrap_forward(module, GatheringForward, model)


def _call(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
