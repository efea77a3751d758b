"""Compiling prepared models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.core.enums import DynamoBackend
from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import KwargsHandler
from paceline._internal.core.settings import compilation as settings
from paceline._internal.core.settings import conflict
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.cuda_graphs import guard_gradients, uses_cuda_graphs
from paceline._internal.strategies.regional_compilation import compile_in_place, has_compiled_regions, regions_of
from paceline._internal.strategies.unwrap import extract_model_from_parallel, fsdp_units


@dataclass
class TorchDynamoPlugin(KwargsHandler):
    """Arguments of `torch.compile`. Those left out come from the launcher's `--dynamo_*` settings.

    Args:
        backend: The compiler, such as `inductor`. With `no`, the default, nothing is compiled.
        mode: `default`, `reduce-overhead`, `max-autotune` or `max-autotune-no-cudagraphs`.
        fullgraph: Whether a break in the graph is an error.
        dynamic: Whether to compile for varying shapes from the start.
        options: The backend's options, instead of a mode.
        disable: True to leave models uncompiled.
        use_regional_compilation: Whether to compile repeated blocks one by one, so that the first step comes sooner.

    Example:
        ```python
        from paceline import Accelerator
        from paceline.utils import TorchDynamoPlugin

        plugin = TorchDynamoPlugin(backend="inductor", use_regional_compilation=True)
        accelerator = Accelerator(dynamo_plugin=plugin)
        ```
    """

    backend: DynamoBackend | str | None = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: Any = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        self.backend = DynamoBackend(settings.DYNAMO_BACKEND.resolve(self.backend).value)
        self.mode = settings.DYNAMO_MODE.resolve(self.mode).value
        self.fullgraph = settings.DYNAMO_USE_FULLGRAPH.resolve(self.fullgraph).value
        self.dynamic = settings.DYNAMO_USE_DYNAMIC.resolve(self.dynamic).value
        self.use_regional_compilation = settings.DYNAMO_USE_REGIONAL_COMPILATION.resolve(
            self.use_regional_compilation
        ).value

    def to_kwargs(self) -> dict[str, Any]:
        """The arguments for `torch.compile` that differ from its defaults."""
        arguments = {
            "backend": None if self.backend == DynamoBackend.NO else str(self.backend).lower(),
            "mode": None if self.mode == "default" else self.mode,
            "fullgraph": self.fullgraph or None,
            "dynamic": self.dynamic,
            "options": self.options,
            "disable": self.disable or None,
        }
        return {name: value for name, value in arguments.items() if value is not None}


def compile_model(model: nn.Module, plugin: TorchDynamoPlugin, blocks: Sequence[nn.Module] | None = None) -> nn.Module:
    """Compile what a strategy returned, or only these blocks of it, unless it is compiled already."""
    arguments = plugin.to_kwargs()
    if "backend" not in arguments or plugin.disable or has_compiled_regions(model):
        return model
    _check(arguments)
    bare = extract_model_from_parallel(model)
    is_engine = bare is not model and not isinstance(model, (DistributedDataParallel, nn.DataParallel))
    units = fsdp_units(bare)
    if uses_cuda_graphs(arguments):
        guard_gradients(bare, units)
    if blocks is not None:
        for block in blocks:
            compile_in_place(block, arguments)
    # Gathering a block's weights is a break in any graph that spans blocks.
    elif plugin.use_regional_compilation or (units and plugin.fullgraph):
        if getattr(getattr(bare, "config", None), "use_cache", False) is True:
            warn(
                "With a key-value cache each block is compiled anew, and torch leaves those after the eighth "
                "uncompiled. For training, set model.config.use_cache = False before prepare."
            )
        for _, region in regions_of(bare):
            compile_in_place(region, arguments)
    elif units or is_engine:
        compile_in_place(bare, arguments)
    else:
        return cast(nn.Module, torch.compile(model, **arguments))
    return model


def _check(arguments: dict[str, Any]) -> None:
    available = torch.compiler.list_backends(exclude_tags=())
    if arguments["backend"] not in available:
        usable = ", ".join(name for name in map(str.lower, DynamoBackend.list()) if name in available)
        raise SettingError(f"This torch has no compiler backend {arguments['backend']!r}. Use one of {usable}.")
    if "mode" in arguments and "options" in arguments:
        raise conflict(f"mode={arguments['mode']!r}", "options", "A mode is a set of options: pass one of them.")
