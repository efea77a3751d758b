"""Finding the blocks that are worth compiling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

from paceline._internal.core.torch_private.compiler import global_hook_tables
from paceline._internal.core.torch_private.module import hook_tables


class Block:
    """Attributes:
    place: Its number among the model's blocks.
    compiled_calls: The shapes of the arguments with which it has run compiled.
    was_observed: Hooks or the like watched its last forward pass, so that it ran the plain code.
    """

    def __init__(self, module: nn.Module, place: int) -> None:
        self.module, self.place = module, place
        self.compiled_calls: set[object] = set()
        self.was_observed = False
        numbers = {getattr(each, "layer_idx", None) for each in module.modules()} - {None}
        self.cache_index: int | None = numbers.pop() if len(numbers) == 1 else None
        inner = (each for each in module.modules() if each is not module)
        self._hook_tables = global_hook_tables() + [table for each in inner for table in hook_tables(each)]

    def has_hooks_inside(self) -> bool:
        return any(self._hook_tables)


def find_blocks(model: nn.Module) -> list[Block]:
    return [Block(each, place) for place, each in enumerate(dict.fromkeys(_repeated(model, may_be_stages=True)))]


def _repeated(module: nn.Module, may_be_stages: bool) -> Iterator[nn.Module]:
    """The members of a list that share a class. If no two are alike, as in a ResNet's stages, the blocks in them."""
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    members = [each for each in module.children() if is_list and _is_block(each)]
    classes = Counter(type(each).__name__ for each in members)
    members = [each for each in members if classes[type(each).__name__] > 1]
    shapes = {tuple(weight.shape for weight in each.parameters()) for each in members}
    for child in module.children():
        if child not in members:
            yield from _repeated(child, may_be_stages)
        elif may_be_stages and len(shapes) == len(members):
            yield from list(_repeated(child, may_be_stages=False)) or [child]
        else:
            yield child


def _is_block(module: nn.Module) -> bool:
    """A single layer has nothing to fuse."""
    has_parts = next(module.children(), None) is not None and next(module.parameters(), None) is not None
    return has_parts and not isinstance(module, (nn.ModuleList, nn.ModuleDict))
