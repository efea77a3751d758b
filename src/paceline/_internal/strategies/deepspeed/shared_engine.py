"""Several models under one optimizer. An engine takes one module, so it gets one that holds them all."""

from __future__ import annotations

from typing import Any

from torch import nn


class JoinedModels(nn.ModuleList):
    def forward(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        return self[index](*args, **kwargs)


class SharedEngineModel(nn.Module):
    """One of those models, as `prepare` returns it. Its calls go through the engine, which prepares the backward pass.

    Attributes:
        module: The model.
        engine: The engine of all the models.
    """

    module: nn.Module
    engine: Any

    def __init__(self, engine: Any, index: int) -> None:
        super().__init__()
        self.module, self.index_in_engine = engine.module[index], index
        vars(self)["engine"] = engine  # As a submodule, it would add the other models' parameters.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.engine(self.index_in_engine, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """An engine shows its model's attributes too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)
