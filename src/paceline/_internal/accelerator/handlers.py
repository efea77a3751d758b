"""The entries of `kwargs_handlers`, as attributes. transformers 4 passes DDP's options by assigning one."""

from __future__ import annotations

from typing import Any

import torch

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.callback import Callback
from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import InitProcessGroupKwargs, KwargsHandler
from paceline._internal.loop.callbacks.registry import CallbackHandle
from paceline._internal.runtime.process import warn
from paceline._internal.runtime.profiling import ProfileKwargs
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs, wrapper_of


def replace_handler(accelerator: AcceleratorBase, kind: type[KwargsHandler], handler: KwargsHandler | None) -> None:
    if handler is not None and not isinstance(handler, kind):
        raise SettingError(f"This handler is a {type(handler).__name__}, but it must be a {kind.__name__}, or None.")
    options = accelerator._strategy.options
    others = [each for each in options.handlers if not isinstance(each, kind)]
    options.handlers = others if handler is None else [*others, handler]


def handler_property(kind: type[KwargsHandler]) -> Any:
    return property(
        lambda self: self._strategy.options.handler(kind),
        lambda self, handler: replace_handler(self, kind, handler),
        doc=f"The `{kind.__name__}` of `kwargs_handlers`, if there is one.",
    )


class Handlers(AcceleratorBase):
    _unread_ddp_handler: CallbackHandle | None = None

    init_handler: InitProcessGroupKwargs | None = handler_property(InitProcessGroupKwargs)
    profile_handler: ProfileKwargs | None = handler_property(ProfileKwargs)

    @property
    def ddp_handler(self) -> DistributedDataParallelKwargs | None:
        """The options of DDP, for the models that are prepared from now on."""
        return self._strategy.options.handler(DistributedDataParallelKwargs)

    @ddp_handler.setter
    def ddp_handler(self, handler: DistributedDataParallelKwargs | None) -> None:
        differs, models = handler != self.ddp_handler, self._loop.prepared.models
        replace_handler(self, DistributedDataParallelKwargs, handler)
        is_late = differs and handler is not None and any(wrapper_of(each) is not None for each in models)
        self._note_ddp_handler_is_read()
        if is_late:  # Unless another model is prepared next.
            self._unread_ddp_handler = self._loop.callbacks.add(_LateHandlerWarning(self))

    def _note_ddp_handler_is_read(self) -> None:
        if self._unread_ddp_handler is not None:
            self._unread_ddp_handler.remove()
            self._unread_ddp_handler = None


class _LateHandlerWarning(Callback):
    def __init__(self, accelerator: Handlers) -> None:
        self._accelerator = accelerator

    def on_before_backward(self, loss: torch.Tensor) -> None:
        self._accelerator._note_ddp_handler_is_read()
        warn("ddp_handler was assigned after prepare(model), so DDP has kept its earlier options. Assign it before.")
