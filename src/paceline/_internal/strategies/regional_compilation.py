"""Compiling a model in parts. Repeated blocks share one compiled program, so the first step comes sooner."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper, has_forward_wrapper, wrap_forward
from paceline._internal.core.torch_private.module import SUBMODULES_ATTRIBUTE
from paceline._internal.strategies.cuda_graphs import copy_inference_outputs, uses_cuda_graphs
from paceline._internal.strategies.unwrap import extract_model_from_parallel, fsdp_units, is_compiled_module

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class _CompiledForward(ForwardWrapper):
    """Leaves the module's class, names and hooks as they are, and those of FSDP or DeepSpeed outside the graph."""

    def __init__(self, function: Forward, arguments: dict[str, Any]) -> None:
        super().__init__(function)
        self.arguments = arguments
        self.compiled: tuple[Forward, Forward] | None = None  # The source, and what was made of it.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"compiled": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if self.compiled is None or self.compiled[0] is not self.__wrapped__:
            self.compiled = self.__wrapped__, torch.compile(self.__wrapped__, **self.arguments)
        outputs = self.compiled[1](*args, **kwargs)
        return copy_inference_outputs(outputs) if uses_cuda_graphs(self.arguments) else outputs


def compile_in_place(module: nn.Module, arguments: dict[str, Any]) -> None:
    wrap_forward(module, _CompiledForward, arguments)


def has_compiled_regions(module: nn.Module) -> bool:
    """Whether the module, or any module in it, is compiled.

    Args:
        module: The model to search.
    """
    return any(is_compiled_module(each) or has_forward_wrapper(each, _CompiledForward) for each in module.modules())


def regions_of(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each repeated block, and each largest part beside them that has weights. Without such blocks: the module."""
    if not isinstance(module, _CONTAINERS) and not any(map(_holds_repeated_blocks, module.modules())):
        if not name or next(module.parameters(), None) is not None:
            yield name, module
        return
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}".lstrip(".")
        if _holds_repeated_blocks(module) and not isinstance(child, _CONTAINERS):
            yield path, child
        else:
            yield from regions_of(child, path)


def _holds_repeated_blocks(module: nn.Module) -> bool:
    children = list(module.children())
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    # FSDP gives each block a class of its own, all with one name.
    return is_list and len(children) > 1 and len({type(child).__name__ for child in children}) == 1


def compile_regions(module: nn.Module, **compile_kwargs: Any) -> nn.Module:
    """A model that shares `module`'s weights, and whose repeated blocks and other parts are compiled one by one.

    A model that is wrapped or sharded already cannot be copied, so it is compiled in place.

    Args:
        module: The model.
        **compile_kwargs: Arguments of `torch.compile`.

    Example:
        ```python
        from torch import nn
        from paceline.utils import compile_regions, has_compiled_regions

        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        assert has_compiled_regions(compile_regions(model, backend="eager"))
        ```
    """
    bare = extract_model_from_parallel(module, keep_torch_compile=False)
    if bare is not module or fsdp_units(module):
        compile_regions_fsdp2(bare, **compile_kwargs)
        return module
    twin = _copy_of_structure(module)
    for name, region in list(regions_of(twin)):
        compiled: Any = torch.compile(region, **compile_kwargs)
        if not name:
            return compiled  # type: ignore[no-any-return]
        twin.set_submodule(name, compiled)
    return twin


def compile_regions_fsdp2(module: nn.Module, **compile_kwargs: Any) -> nn.Module:
    """Like `compile_regions`, but in place, so that hooks added later still run. It returns the same model.

    Args:
        module: The model.
        **compile_kwargs: Arguments of `torch.compile`.
    """
    for _, region in regions_of(module):
        compile_in_place(region, compile_kwargs)
    return module


def compile_regions_deepspeed(module: nn.Module, **compile_kwargs: Any) -> None:
    """Compile the regions of the model inside a DeepSpeed engine, in place.

    Args:
        module: The engine's `module`.
        **compile_kwargs: Arguments of `torch.compile`.
    """
    compile_regions_fsdp2(module, **compile_kwargs)


def _copy_of_structure(module: nn.Module) -> nn.Module:
    """New modules around the same tensors. A deep copy is what binds a patched `forward` to the new module."""
    shared = [
        value
        for each in module.modules()
        for name, value in vars(each).items()
        if name != SUBMODULES_ATTRIBUTE and not callable(value)
    ]
    return copy.deepcopy(module, {id(value): value for value in shared})


def get_module_children_bottom_up(model: nn.Module, return_fqns: bool = False) -> list[Any]:
    """Every module after all of those inside it, and so `model` last.

    Args:
        model: The model to list.
        return_fqns: Whether to give pairs of each module's full name and the module.
    """

    def visit(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for child_name, child in module.named_children():
            yield from visit(f"{name}.{child_name}".lstrip("."), child)
        yield name, module

    return [pair if return_fqns else pair[1] for pair in visit("", model)]
