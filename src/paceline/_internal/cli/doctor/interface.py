"""Looking names up in the drop-in itself, so that the doctor has no list of them to keep true."""

from __future__ import annotations

import dis
import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

from paceline._internal.compat import left_out
from paceline._internal.compat.finder import install
from paceline._internal.compat.missing import no_such_module, no_such_name
from paceline._internal.core.attributes import FixedAttributes
from paceline._internal.core.errors import suggestion


@dataclass(frozen=True)
class Ref:
    """Something of the drop-in's.

    Attributes:
        path: Its name in messages.
        is_instance: It is some instance of the class `value`.
        is_bound: It is the method `value` of some instance.
    """

    path: str = field(compare=False)
    value: object
    is_instance: bool = False
    is_bound: bool = False


@dataclass(frozen=True)
class Missing:
    """A name that the drop-in lacks. `is_left_out` says that Accelerate is known to have it."""

    message: str
    is_left_out: bool = False


def is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == "accelerate"


@functools.cache
def module(name: str) -> Ref | Missing:
    try:
        return Ref(name, _import(name))
    except ImportError:
        return Missing(no_such_module(name), left_out.reason_for_module(name) is not None)


def accelerator() -> Ref:
    return Ref("Accelerator", _import("accelerate").Accelerator, is_instance=True)


def public_names(owner: Ref) -> list[str]:
    return [name for name in getattr(owner.value, "__all__", dir(owner.value)) if not name.startswith("_")]


def member(owner: Ref, name: str) -> Ref | Missing | None:
    """`None` if it exists, or may, and nothing more is known about it."""
    if isinstance(owner.value, ModuleType):
        return _member_of_module(owner.path, name)
    if not isinstance(owner.value, type):
        return None
    kind, path = owner.value, f"{owner.value.__name__}.{name}"
    found = inspect.getattr_static(kind, name, None)
    if isinstance(found, property) and owner.is_instance:
        return _instance_named_in(getattr(found.fget, "__annotations__", {}).get("return"))
    if inspect.isroutine(found) and not hasattr(found, "__set__"):
        is_plain = inspect.isfunction(found)
        return Ref(path, getattr(kind, name), is_bound=is_plain and owner.is_instance)
    if owner.is_instance and name in (attributes := _instance_attributes(kind)):
        return _instance_named_in(attributes[name])
    if hasattr(kind, name) or (owner.is_instance and hasattr(kind, "__getattr__")):
        return None
    known = [each for each in (*dir(kind), *_instance_attributes(kind)) if each.startswith("_") == name.startswith("_")]
    hint = " It is private to Accelerate." if name.startswith("_") else suggestion(name, known)
    reason = left_out.NAMES.get(name)
    return Missing(f"Paceline's {kind.__name__} has no {name!r}.{f' {reason}' if reason else hint}", bool(reason))


def result_of(function: Ref) -> Ref | None:
    """What a call gives, if that is an instance of one of the drop-in's classes."""
    if function.is_instance:
        return None
    if isinstance(function.value, type):
        return Ref(function.value.__name__, function.value, is_instance=True)
    return _instance_named_in(getattr(function.value, "__annotations__", {}).get("return"))


def fixed_attributes(kind: object) -> Mapping[str, str]:
    """The attributes that refuse a new value, each with what to do instead."""
    return kind._fixed if isinstance(kind, type) and issubclass(kind, FixedAttributes) else {}


def _import(name: str) -> ModuleType:
    install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


@functools.cache
def _member_of_module(path: str, name: str) -> Ref | Missing | None:
    owner = _import(path)
    if hasattr(owner, name):
        found = getattr(owner, name)
        is_foreign = isinstance(found, ModuleType) and not found.__name__.startswith(("paceline", "accelerate"))
        return None if is_foreign else Ref(f"{path}.{name}", found)
    child = module(f"{path}.{name}") if hasattr(owner, "__path__") else None
    if isinstance(child, Ref) or (child is not None and child.is_left_out):
        return child
    return Missing(no_such_name(path, name), name in left_out.NAMES)


def _instance_named_in(annotation: object) -> Ref | None:
    names = set(re.findall(r"[\w\[]+", str(annotation))) - {"None"}
    if len(names) != 1 or not (name := names.pop()).isidentifier():
        return None
    found = _member_of_module("accelerate.utils", name)
    is_class = isinstance(found, Ref) and isinstance(found.value, type) and not issubclass(found.value, str)
    return result_of(found) if isinstance(found, Ref) and is_class else None


@functools.cache
def _instance_attributes(kind: type) -> dict[str, object]:
    """The attributes that a class declares or its methods assign, with their annotations."""
    attributes: dict[str, object] = dict.fromkeys(fixed_attributes(kind))
    for base in kind.__mro__:
        for function in filter(inspect.isfunction, vars(base).values()):
            stores = (each for each in dis.get_instructions(inspect.unwrap(function)) if each.opname == "STORE_ATTR")
            attributes = dict.fromkeys(each.argval for each in stores) | attributes
    for base in reversed(kind.__mro__):
        attributes |= inspect.get_annotations(base)
    return attributes
