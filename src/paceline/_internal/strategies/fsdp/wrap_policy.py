"""Choosing FSDP's units: the modules whose weights are gathered at one time."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.settings.fsdp import AUTO_WRAP_POLICY, class_names
from paceline._internal.core.transformers_private.model import no_split_modules

_DEFAULT_UNIT_SIZE = 100_000_000


def get_module_class_from_name(module: nn.Module, name: str) -> type[nn.Module] | None:
    """The class of that name, if the module or any module inside it is an instance of it.

    Args:
        module: The model to search.
        name: The name of a class, such as `"LlamaDecoderLayer"`.
    """
    kinds = (kind for each in module.modules() for kind in type(each).__mro__)
    return next((kind for kind in kinds if kind.__name__ == name), None)


def get_parameters_from_modules(
    modules: Iterable[nn.Module] | str | None, model: nn.Module, device: torch.device | None
) -> set[nn.Parameter]:
    """The parameters of some modules.

    Args:
        modules: The modules, or a regular expression that matches their whole names in `model`.
        model: The model that holds them.
        device: Where to move those modules, if anywhere.
    """
    if isinstance(modules, str):
        try:
            pattern = re.compile(modules)
        except re.error as error:
            raise SettingError(f"ignored_modules is {modules!r}, which is no regular expression: {error}.") from None
        modules = [module for name, module in model.named_modules() if pattern.fullmatch(name)]
    chosen = [module if device is None else module.to(device) for module in modules or ()]
    return {parameter for module in chosen for parameter in module.parameters()}


def wrap_policy(model: nn.Module, policy: Any, names: Sequence[str] | None, min_num_params: int | None) -> Any:
    """A function or object of the kinds that `torch.distributed.fsdp.wrap` has, or `None` for a single unit."""
    from torch.distributed.fsdp import wrap

    by_function = {
        wrap.transformer_auto_wrap_policy: "TRANSFORMER_BASED_WRAP",
        wrap.size_based_auto_wrap_policy: "SIZE_BASED_WRAP",
    }
    name = AUTO_WRAP_POLICY.resolve(policy).value if isinstance(policy, str) else by_function.get(policy)
    if name is None and policy is not None:
        return policy
    if name == "NO_WRAP":
        return None
    if name == "SIZE_BASED_WRAP" or (name is None and min_num_params and not names):
        size = _DEFAULT_UNIT_SIZE if min_num_params is None else min_num_params
        return functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=size)
    classes = _named_classes(model, class_names(names).split(",")) if names else _declared_classes(model)
    return functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=classes) if classes else None


def find_units(model: nn.Module, policy: Any, ignored: set[nn.Parameter]) -> list[nn.Module]:
    """The units below the root, each after those inside it."""
    if policy is None:
        return []
    chosen: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> int:
        """Returns how many weights the units found here hold."""
        total = sum(parameter.numel() for parameter in module.parameters() if parameter not in ignored)
        taken = 0
        if policy(module=module, recurse=True, nonwrapped_numel=total):
            taken = sum(visit(child) for child in module.children())
            is_asked = policy(module=module, recurse=False, nonwrapped_numel=total - taken)
            # FSDP gathers weights when a unit is called, and containers are never called.
            if is_asked and total > taken and module is not model and type(module).forward is not nn.Module.forward:
                chosen[module], taken = None, total
        return taken

    visit(model)
    splitting = set(_units_that_split_a_tie(model, list(chosen)))
    return [unit for unit in chosen if unit not in splitting]


def _units_that_split_a_tie(model: nn.Module, units: list[nn.Module]) -> Iterator[nn.Module]:
    """A weight belongs to one unit, so one that is shared must go to a unit that holds all its users."""
    paths: dict[object, list[str]] = {}
    for name, owner in (*model.named_parameters(remove_duplicate=False), *model.named_modules(remove_duplicate=False)):
        paths.setdefault(owner, []).append(name)
    for unit in units:
        inside = tuple(f"{path}." for path in paths[unit])
        if not all(path.startswith(inside) for parameter in unit.parameters() for path in paths[parameter]):
            yield unit


def _named_classes(model: nn.Module, names: Sequence[str]) -> set[type[nn.Module]]:
    found = {name: get_module_class_from_name(model, name) for name in names}
    if not any(found.values()) and not _declared_classes(model):
        present = {type(module).__name__ for module in model.modules()}
        raise SettingError(
            f"FSDP is to wrap {', '.join(names)}, but {type(model).__name__} has no module of that class."
            f"{suggestion(names[0], present) or ' Name one that it has, or leave the names out.'}"
        )
    # A run's models may differ, so names that fit another one leave this one to its own list.
    return {kind for kind in found.values() if kind} or _declared_classes(model)


def _declared_classes(model: nn.Module) -> set[type[nn.Module]]:
    names = {name for module in model.modules() for name in no_split_modules(module)}
    return {type(module) for module in model.modules() if type(module).__name__ in names}
