"""The public modules, and the objects in them that a user is meant to call."""

import enum
import importlib
import inspect
import json

from tests.support.harness import ROOT

SOURCE = ROOT / "src"
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((SOURCE / "paceline").rglob("*.py"))
    if "_internal" not in path.parts
}
MODULES = [name for name in FILES if "._" not in name]


def callables():
    """Each public function, class and method once, by its name.

    The classes of the first release also have methods without an underscore that only Paceline calls. Theirs count if
    they are in that release's list. All of the Accelerator's count.
    """
    released = json.loads((ROOT / "tests" / "released" / "names.json").read_text())
    released = {key.rpartition(".")[2] for key in released}
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in vars(module).get("__all__", ()):
            value = getattr(module, name)
            if not callable(value) or (
                isinstance(value, type) and issubclass(value, (enum.Enum, enum.EnumMeta, BaseException))
            ):
                continue
            found[name] = value
            for member, method in inspect.getmembers(value, inspect.isroutine) if isinstance(value, type) else ():
                is_own = member[0] != "_" and (getattr(method, "__module__", None) or "").startswith("paceline.")
                # A new class that derives from a released one's base adds only the methods that it defines itself.
                is_new = is_own and name not in released and not is_of_released_base(method, value, released)
                is_public = name == "Accelerator" or is_new or f"{name}:{member}" in released
                if is_own and is_public and method not in found.values():
                    found[f"{name}.{member}"] = method
    return found


def is_of_released_base(method, kind, released):
    base = next((each for each in kind.__mro__[1:] if method.__name__ in vars(each)), None)
    is_inherited = base is not None and method.__name__ not in vars(kind)
    return is_inherited and any(each.__name__ in released for each in descendants(base))


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]
