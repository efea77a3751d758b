"""Shallow models that stand for a deep one, whose blocks repeat."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from paceline._internal.core.torch_private.fake_tensors import fake_like

# For some lists, the blocks to keep.
Depths = Mapping[nn.ModuleList, range]


class Stack(NamedTuple):
    """A list of blocks that goes on after the first `depth` by repeating the last `period`."""

    blocks: nn.ModuleList
    depth: int
    period: int

    @property
    def repeats(self) -> int:
        return (len(self.blocks) - self.depth) // self.period


def find_stacks(module: nn.Module) -> Iterator[Stack]:
    """Those that are worth shortening."""
    for child in module.children():
        if not isinstance(child, nn.ModuleList):
            yield from find_stacks(child)
            continue
        types = getattr(getattr(module, "config", None), "layer_types", None) or ()
        kinds = [(_kind_of(block), *types[at : at + 1]) for at, block in enumerate(child)]
        stacks = []
        for period in range(1, len(kinds) // 2):
            start = max((at + 1 for at in range(len(kinds) - period) if kinds[at] != kinds[at + period]), default=0)
            # FSDP treats the first and the last block differently, so a whole period must lie between them.
            least = start + period + 2
            stacks.append(Stack(child, least + (len(kinds) - least) % period, period))
        best = min(stacks, key=lambda each: 2 * each.depth + each.period, default=None)
        if best is not None and 2 * best.depth + best.period < len(kinds):
            yield best


def variants(stacks: list[Stack]) -> list[tuple[Depths, int]]:
    """The shallowest model, and then deeper ones, each with how often the whole model repeats what it adds."""
    base = {each.blocks: range(each.depth) for each in stacks}
    counts = sorted({each.repeats for each in stacks})
    found: list[tuple[Depths, int]] = [(base, 0)]
    for times in counts:
        grown = {each.blocks: range(each.depth + each.period) for each in stacks if each.repeats == times}
        found.append((base | grown, times))
    return found


def fake_copy(model: nn.Module, depths: Depths) -> nn.Module:
    """Of a model on the meta device, with fake tensors, and with only some blocks of those lists."""
    others = (block for blocks, kept in depths.items() for at, block in enumerate(blocks) if at not in kept)
    left_out = {each for block in others for each in block.modules()}
    copies: dict[int, Any] = {}
    for module in (each for each in model.modules() if each not in left_out):
        for each in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
            if isinstance(each, Tensor) and id(each) not in copies:
                fake = fake_like(each)
                copies[id(each)] = nn.Parameter(fake, each.requires_grad) if isinstance(each, nn.Parameter) else fake
    for blocks, kept in depths.items():
        copies[id(blocks)] = nn.ModuleList(copy.deepcopy(blocks[at], copies) for at in kept)
    return copy.deepcopy(model, copies)


def _kind_of(block: nn.Module) -> Hashable:
    """Its weights, and options such as the kind of its attention."""
    weights = [(name, each.shape, each.requires_grad) for name, each in block.named_parameters()]
    options = [each for module in block.modules() for each in vars(module).values() if isinstance(each, (str, bool))]
    return (*map(type, block.modules()), *weights, *options)
