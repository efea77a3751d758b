"""The whole interface, with Accelerate's parameter names and defaults."""

import enum
import importlib
import inspect
from pathlib import Path

from tests.support.harness import Cases

cases = Cases(__file__)
NAMES = [line for line in (Path(__file__).parent / "surface.txt").read_text().splitlines() if line[0] != "#"]
CLASSES = ("accelerate.Accelerator", "accelerate.PartialState")


def comparable(default):
    if isinstance(default, enum.Enum):
        return default.value
    if default is inspect.Parameter.empty:
        return "required"
    return default if default is None or isinstance(default, (int, float, str, tuple)) else "an object"


def describe(value):
    if isinstance(value, type) and issubclass(value, enum.Enum):
        return {member.name: member.value for member in value}
    if not callable(value):
        return "property" if isinstance(value, property) else value
    parameters = inspect.signature(value).parameters.values()
    return [(each.name, each.kind.name, comparable(each.default)) for each in parameters]


@cases.recorded
def interface():
    found = {}
    for name in NAMES:
        module, _, attribute = name.rpartition(".")
        try:
            value = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError):
            continue
        found[name] = describe(value)
        for member in dir(value) if name in CLASSES else ():
            if not member.startswith("_"):
                found[f"{name}.{member}"] = describe(getattr(value, member))
        if name in CLASSES and value.__module__.startswith("paceline"):
            found |= {f"{name}.{attribute}": "property" for attribute in vars(value())}
    return found


def accepts_the_same_calls(ours, theirs):
    """Ours may have further optional parameters, after theirs."""
    if isinstance(theirs, dict):
        return theirs.items() <= ours.items()
    if not isinstance(theirs, list) or not all(isinstance(each, tuple) for each in theirs):
        return ours == theirs
    if [kind for _, kind, _ in theirs] == ["VAR_POSITIONAL", "VAR_KEYWORD"]:
        return True  # A decorator hides their parameters.
    positional = [each for each in theirs if each[1] == "POSITIONAL_OR_KEYWORD"]
    added = [each for each in ours if each not in theirs]
    return (
        ours[: len(positional)] == positional
        and all(each in ours for each in theirs)
        and all(default != "required" or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_name_resolves():
    assert set(NAMES) - cases.results(interface, 1)[0].keys() == set()


def test_signatures_match_accelerates():
    ours, theirs = cases.results(interface, 1)[0], cases.results(interface, 1, library="accelerate")[0]
    assert len(theirs) > 250
    differences = [
        f"{name}:\n  ours   {ours.get(name)}\n  theirs {expected}"
        for name, expected in theirs.items()
        if name not in ours or not accepts_the_same_calls(ours[name], expected)
    ]
    assert not differences, "\n".join(differences)
