"""Steps of planning a device map, for libraries that have a planner of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from paceline._internal.bigmodel.tensors import ClassNames, is_named, join
from paceline._internal.core.sizes import convert_file_size_to_int


def get_module_size_with_ties(
    tied_params: Iterable[str],
    module_size: int,
    module_sizes: Mapping[str, int],
    modules_to_treat: Sequence[tuple[str, nn.Module]],
) -> tuple[int, list[str], list[nn.Module]]:
    """The bytes of a module together with the modules that are tied to it, their names, and those modules.

    Args:
        tied_params: The names of the parameters outside the module that are tied to one of its own.
        module_size: The module's own bytes.
        module_sizes: What `compute_module_sizes` returned.
        modules_to_treat: Pairs of a name and a module that has no device yet. They hold the tied parameters.
    """
    names, modules = [], []
    for parameter in tied_params:
        name, module = next(pair for pair in modules_to_treat if _is_in(parameter, pair[0]))
        module_size += module_sizes.get(name, 0) - module_sizes.get(parameter, 0)
        names.append(name)
        modules.append(module)
    return module_size, names, modules


def get_module_leaves(module_sizes: Mapping[str, int]) -> list[str]:
    """The names that have no other name inside them.

    Args:
        module_sizes: What `compute_module_sizes` returned.
    """
    parents = {name.rpartition(".")[0] for name in module_sizes}
    return [name for name in module_sizes if name not in parents]


def fallback_allocate(
    modules: Sequence[tuple[str, Any]],
    module_sizes: Mapping[str, int],
    size_limit: int | str,
    no_split_module_classes: ClassNames = None,
    tied_parameters: Sequence[Sequence[str]] | None = None,
) -> tuple[str | None, nn.Module | None, list[tuple[str, Any]]]:
    """The name of the first module or part that fits, that module, and all the rest. If none fits, None twice.

    Args:
        modules: Pairs of a name and a module or tensor.
        module_sizes: What `compute_module_sizes` returned.
        size_limit: The room, in bytes or as text such as "1GB". A module needs room for those that are tied to it too.
        no_split_module_classes: Names of classes that must stay whole on one device.
        tied_parameters: What `find_tied_parameters` returned.
    """
    limit = convert_file_size_to_int(size_limit)

    def search(entries: list[tuple[str, Any]], outside: list[tuple[str, Any]]) -> Any:
        for index, (name, module) in enumerate(entries):
            before, after = entries[:index], entries[index + 1 :]
            others = [*outside, *before, *after]
            groups = [group for group in tied_parameters or () if any(_is_in(each, name) for each in group)]
            tied = [each for group in groups for each in group if any(_is_in(each, other) for other, _ in others)]
            if get_module_size_with_ties(tied, module_sizes.get(name, 0), module_sizes, others)[0] <= limit:
                return name, module, [*before, *after]
            found = search([(join(name, key), part) for key, part in parts_of(module)], others)
            if found is not None:
                return found[0], found[1], [*before, *found[2], *after]
        return None

    def parts_of(module: Any) -> list[tuple[str, Any]]:
        splits = isinstance(module, nn.Module) and not is_named(module, no_split_module_classes)
        children = list(module.named_children()) if splits else []
        return [*module.named_parameters(recurse=False), *children] if children else []

    return search(list(modules), []) or (None, None, list(modules))


def _is_in(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")
