"""Every public name, argument, command, flag and setting of the first release is still there. See record.py."""

import importlib
import json
from pathlib import Path

import pytest

from tests.released import interface
from tests.support.harness import Cases

cases = Cases(__file__)


def stored(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def accepts_the_same_calls(now, then):
    """Today's function may have further optional parameters, and defaults where there were none."""

    def by_position(words):
        return words[: next((index for index, word in enumerate(words) if word.startswith("*")), len(words))]

    def is_kept(old, new):
        return new == old or ("=" not in old and new.startswith(f"{old}="))

    keeps_order = len(by_position(now)) >= len(by_position(then)) and all(map(is_kept, by_position(then), now))
    keeps_names = all(any(is_kept(old, new) for new in now) for old in then if old != "*")
    return keeps_order and keeps_names and all("=" in word or word[0] == "*" or word in then for word in now)


@pytest.mark.parametrize(
    ("now", "is_accepted"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 c=2 d=3", True),
        ("b=1 a * c=2", False),
        ("a b=2 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_comparison_of_signatures(now, is_accepted):
    assert accepts_the_same_calls(now.split(), ["a", "b=1", "*", "c=2"]) == is_accepted


def is_kept(value, then):
    if "same_as" in then:
        return value is resolve(then["same_as"])
    now = interface.describe(value)
    if "parameters" in then:
        return accepts_the_same_calls(now["parameters"], then["parameters"])
    return then["members"].items() <= now["members"].items() if "members" in then else then.items() <= now.items()


@cases.on(1)
def test_names_signatures_and_members():
    instances = {type(each): each for each in interface.instances()}
    changed = []
    for key, then in stored("names").items():
        path, _, member = key.partition(":")
        try:
            value = resolve(path)
            if member and not then and member in getattr(value, "__dataclass_fields__", ()):
                continue
            if member:
                value = getattr(value if hasattr(value, member) else instances.get(value), member)
        except (ImportError, AttributeError):
            changed.append(f"{key} is gone")
            continue
        if not is_kept(value, then):
            changed.append(f"{key} was {then}, and is {interface.describe(value)}")
    assert not changed, "\n".join(changed)


def test_commands_and_flags():
    from paceline._internal.cli.main import build_parser

    now = interface.command_line(build_parser())
    for flag, then in stored("flags").items():
        assert now[flag]["takes_value"] == then["takes_value"], flag
        assert not now[flag]["choices"] or set(then["choices"]) <= set(now[flag]["choices"]), flag


def test_config_keys_and_environment_variables():
    from paceline._internal.core.settings import all_settings

    now = interface.settings_of(all_settings())
    assert {key: now.get(key) for key in stored("settings")} == stored("settings")


def test_documented_modules_and_the_installed_script():
    from paceline.api import Accelerator
    from paceline.cli.main import main
    from paceline.core.errors import UsageError

    import paceline

    assert Accelerator is paceline.Accelerator
    assert main is importlib.import_module("paceline.__main__").main
    assert UsageError is paceline.errors.UsageError is paceline.core.errors.UsageError
    for module in ("paceline.api", "paceline.core.errors"):
        exec(f"from {module} import *", names := {})
        assert names["SettingError"] is paceline.SettingError
    for module in ("paceline.nothing", "paceline.core.nothing", "paceline.tracking.nothing"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(module)
