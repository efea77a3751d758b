"""Describes the public interface of whichever Paceline is imported, as a flat mapping that JSON can hold."""

import argparse
import enum
import importlib
import inspect
import pkgutil
import warnings

MODULES = [
    "accelerator",
    "big_modeling",
    "data_loader",
    "hooks",
    "inference",
    "launchers",
    "local_sgd",
    "logging",
    "optimizer",
    "parallelism_config",
    "scheduler",
    "state",
    "tracking",
    "commands.accelerate_cli",
    "commands.config",
    "commands.launch",
    "integrations.transformers",
    "utils",
]


def public_modules():
    utils = importlib.import_module("paceline.utils")
    names = [*MODULES, *(f"utils.{each.name}" for each in pkgutil.iter_modules(utils.__path__))]
    return [importlib.import_module(name) for name in ["paceline", *(f"paceline.{name}" for name in names)]]


def public_names(module):
    names = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
    return [name for name in names if not inspect.ismodule(getattr(module, name))]


def default_of(value):
    if isinstance(value, enum.Enum):
        return f"={value.value!r}"
    if value is inspect.Parameter.empty:
        return ""
    return f"={value!r}" if value is None or isinstance(value, (int, float, str, tuple)) else "=..."


def parameters_of(function):
    """As in the source: `name`, `name=default`, `*args`, `*` and `**kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception class.
        return ["*args"]
    words = []
    for each in parameters:
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + default_of(each.default))
    return words


def describe(value):
    if isinstance(value, type) and issubclass(value, enum.Enum):
        return {"members": {member.name: member.value for member in value}}
    if callable(value):
        return {"parameters": parameters_of(value)}
    return {"value": value} if isinstance(value, (str, list)) else {}


def members_of(kind):
    """What Paceline's classes define, as opposed to what they inherit from torch or Python."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("paceline")]
    names = {name for base in own for name in [*vars(base), *getattr(base, "__dataclass_fields__", ())]}
    return sorted(name for name in names if not name.startswith("_"))


def instances():
    import torch

    import paceline

    accelerator = paceline.Accelerator(cpu=True)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prepared = accelerator.prepare(optimizer, scheduler, torch.utils.data.DataLoader(range(2)))
    hooks = [paceline.hooks.AlignDevicesHook(), paceline.hooks.CpuOffload("cpu"), paceline.hooks.SequentialHook()]
    return [accelerator, accelerator.state, accelerator.gradient_state, paceline.PartialState(), *prepared, *hooks]


def python_interface():
    found, homes = {}, {}
    for module in public_modules():
        for name in public_names(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value) and homes.setdefault(id(value), path) != path:
                found[path] = {"same_as": homes[id(value)]}
                continue
            found[path] = {} if name == "default_config_file" else describe(value)
            if isinstance(value, type) and not issubclass(value, enum.Enum):
                for member in members_of(value):
                    attribute = getattr(value, member, None)
                    found[f"{path}:{member}"] = describe(attribute) if inspect.isroutine(attribute) else {}
    for instance in instances():
        for name in vars(instance):
            if not name.startswith("_"):
                found.setdefault(f"{homes[id(type(instance))]}:{name}", {})
    return found


def command_line(parser, command="paceline"):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= command_line(subparser, f"{command} {name}")
            continue
        for flag in action.option_strings or [f"<{action.dest}>"]:
            found[f"{command} {flag}"] = {"takes_value": action.nargs != 0, "choices": sorted(action.choices or [])}
    return found


def settings_of(settings):
    return {each.key: {"name": each.name, "variable": each.env, "default": repr(each.default)} for each in settings}
