"""Steps of planning a device map, for libraries that have a planner of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torch import nn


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
        name, module = next(pair for pair in modules_to_treat if f"{parameter}.".startswith(f"{pair[0]}."))
        module_size += module_sizes[name] - module_sizes[parameter]
        names.append(name)
        modules.append(module)
    return module_size, names, modules
