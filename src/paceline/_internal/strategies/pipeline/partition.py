"""Deciding which stage runs which block, and which ranks hold which weights. This needs no process group."""

from __future__ import annotations

import bisect
import dis
import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.torch_private.module import buffer_table, parameter_table, submodule_table
from paceline._internal.strategies.parallelism_handlers import TorchPipelineParallelConfig

_BEFORE, _AFTER = "before", "after"


@dataclass(frozen=True)
class Partition:
    """Stage `s` is on rank `s % ranks`.

    Attributes:
        blocks: The names of the modules between which the model can be cut, in the order of their calls.
        starts: The index of each stage's first block.
        holders: For each module with weights of its own, the ranks that hold them.
        buffer_holders: The rank that has a buffer's true value, for the buffers that only one rank computes with.
    """

    blocks: list[str]
    starts: list[int]
    ranks: int
    holders: dict[nn.Module, frozenset[int]]
    buffer_holders: dict[str, int]

    @property
    def stages(self) -> int:
        return len(self.starts)

    def blocks_of(self, stage: int) -> range:
        return range(*[*self.starts, len(self.blocks)][stage : stage + 2])

    def parameters_of(self, rank: int) -> set[torch.Tensor]:
        owners = (module for module, ranks in self.holders.items() if rank in ranks)
        return {parameter for module in owners for parameter in module.parameters(recurse=False)}


def partition_model(model: nn.Module, ranks: int, config: TorchPipelineParallelConfig) -> Partition:
    stages, points = ranks * config.stages_on_each_rank, list(config.split_points or ())
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in (*points, *(config.shared_modules or ())):
        if name not in modules and name not in dict(model.named_parameters(remove_duplicate=False)):
            raise SettingError(f"pp_handler names {name}, which the model lacks.{suggestion(name, modules)}")
    root, blocks = _find_blocks(modules, stages, points)
    sides = dict(_sides(modules, root))
    if points:
        starts = _checked_starts(points, blocks, stages)
    else:
        costs = [_cost(modules[name]) for name in blocks]
        for name, side in sides.items():
            costs[0 if side == {_BEFORE} else -1] += _cost(modules[name]) if name in modules else 0
        starts = balanced_starts(costs, stages)
    places = {name: {(bisect.bisect(starts, index) - 1) % ranks} for index, name in enumerate(blocks)}
    places |= {name: {0 if each == _BEFORE else ranks - 1 for each in side} for name, side in sides.items()}
    shared = {name: set(range(ranks)) for name in config.shared_modules or ()}

    def ranks_for(name: str) -> set[int]:
        paths = list(itertools.accumulate(name.split("."), "{}.{}".format))
        return set().union(*(each.get(path, ()) for each in (places, shared) for path in paths)) or set(range(ranks))

    in_blocks = tuple(f"{name}." for name in blocks)
    buffers = {name: ranks_for(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    # What comes before the blocks runs on every stage.
    sole = {n: min(each) for n, each in buffers.items() if len(each) == 1 and (each != {0} or n.startswith(in_blocks))}
    wanted = {name: ranks_for(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    return Partition(blocks, starts, ranks, _holders(modules, wanted), sole)


def balanced_starts(costs: Sequence[int], stages: int) -> list[int]:
    """The first index of each of so many runs, whose costs are as even as can be."""
    before = [0, *itertools.accumulate(costs)]
    best = {end: (before[end] ** 2, [0]) for end in range(1, len(before))}
    for _ in range(1, stages):
        best = {
            end: min(
                (cost + (before[end] - before[at]) ** 2, [*runs, at]) for at, (cost, runs) in best.items() if at < end
            )
            for end in range(min(best) + 1, len(before))
        }
    return best[len(costs)][1]


def _cost(module: nn.Module) -> int:
    """Each weight costs about one product for each token, except in a table that is only looked up."""
    owners = (each for each in module.modules() if not isinstance(each, (nn.Embedding, nn.EmbeddingBag)))
    return sum(parameter.numel() for each in owners for parameter in each.parameters(recurse=False))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _find_blocks(modules: dict[str, nn.Module], stages: int, points: list[str]) -> tuple[str, list[str]]:
    """The name of the largest list of layers, and its entries. Failing that, any module's children serve."""
    for only_lists in (True, False):
        found = {
            path: list(_entries(module, path))
            for path, module in modules.items()
            if isinstance(module, (nn.ModuleList, nn.Sequential)) == only_lists
        }
        fitting = [path for path, entries in found.items() if len(entries) >= stages and set(points) <= set(entries)]
        if fitting:
            root = max(fitting, key=lambda path: _size(modules[path]))
            return root, found[root]
    if points:
        raise SettingError(
            f"split_points must name {stages - 1} of the layers in one list, as in model.layers.8, and leave each of "
            f"the {stages} stages at least one. These do not: {', '.join(points)}."
        )
    raise SettingError(
        f"{type(modules['']).__name__} has no list of {stages} or more layers with weights, so it cannot be cut into "
        f"{stages} stages. Use fewer, or keep its blocks in an nn.ModuleList."
    )


def _entries(module: nn.Module, path: str) -> Iterator[str]:
    children = {name: child for name, child in submodule_table(module).items() if child is not None and _size(child)}
    names = list(children)
    if not isinstance(module, (nn.ModuleList, nn.Sequential)):
        mentions = _mentions(type(module))
        names.sort(key=lambda name: mentions.index(name) if name in mentions else len(mentions))
    for name in names:
        child = children[name]
        # A Sequential in another kind of list may have a residual connection around it.
        if type(child) is nn.ModuleList or type(child) is type(module) is nn.Sequential:
            yield from _entries(child, _join(path, name))
        else:
            yield _join(path, name)


def _mentions(kind: type[nn.Module]) -> list[str]:
    """The attributes that the code of a class's `forward` reads, in order."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    reads = dis.get_instructions(code) if code else ()
    return [each.argval for each in reads if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]


def _sides(modules: dict[str, nn.Module], root: str) -> Iterator[tuple[str, set[str]]]:
    """For each module and tensor beside the way to the blocks, whether it is used before them, after them, or both.

    The code of `forward` tells, or else the order in which they were assigned. A first run checks the answer.
    """
    path, ancestors = "", list[nn.Module]()
    for step in root.split(".") if root else ():
        module = modules[path]
        ancestors.insert(0, module)
        # A subclass may leave the work to `super().forward`.
        kinds = (kind for each in ancestors for kind in type(each).__mro__ if issubclass(kind, nn.Module))
        mentions = next((found for kind in kinds if step in (found := _mentions(kind))), [])
        at = max((index for index, name in enumerate(mentions) if name == step), default=0)
        children = list(submodule_table(module))
        for name in (*children, *parameter_table(module), *buffer_table(module)):
            side = {_BEFORE if index < at else _AFTER for index, each in enumerate(mentions) if each == name}
            if not side and name in children:
                side = {_BEFORE if children.index(name) < children.index(step) else _AFTER}
            if name != step:
                yield _join(path, name), side or {_BEFORE, _AFTER}
        path = _join(path, step)


def _checked_starts(points: list[str], blocks: list[str], stages: int) -> list[int]:
    starts = [0, *map(blocks.index, points)]
    if len(starts) != stages:
        raise SettingError(f"{stages} stages need {stages - 1} split_points, not {len(points)}.")
    if starts != sorted(set(starts)):
        raise SettingError(
            f"split_points are {', '.join(points)}, but each begins a stage: name them in order, and after {blocks[0]}."
        )
    return starts


def _holders(modules: dict[str, nn.Module], wanted: dict[str, set[int]]) -> dict[nn.Module, frozenset[int]]:
    """A rank holds all of a module's own weights or none, and with a tied weight every module that has it."""
    slots = [(modules[name.rpartition(".")[0]], name.rpartition(".")[2], ranks) for name, ranks in wanted.items()]
    found: dict[object, frozenset[int]] = {}
    is_settled = False
    while not is_settled:
        is_settled = True
        for module, name, ranks in slots:
            keys = module, parameter_table(module)[name]
            joined = frozenset(ranks).union(*(found.get(key, ()) for key in keys))
            is_settled &= all(found.get(key) == joined for key in keys)
            found.update(dict.fromkeys(keys, joined))
    return {module: found[module] for module, _, _ in slots}
