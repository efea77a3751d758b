"""Which of Trainer's methods a script has replaced, and replacing some for the length of a call."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


def package_of(function: Any) -> str:
    """Where its code is from, past Paceline's patches. `functools.wraps` does not hide other people's."""
    return str(getattr(_unpatched(function), "__globals__", {}).get("__name__", "")).partition(".")[0]


def overrides_of(instance: Any, name: str) -> list[Any]:
    """The functions that run before transformers' own method of this name does."""
    found = [vars(each)[name] for each in (instance, *type(instance).__mro__) if name in vars(each)]
    return [_unpatched(each) for each in found if package_of(each) not in ("transformers", "paceline")]


def are_done_before_super(overrides: list[Any]) -> bool:
    """Whether each ends with its one call of the method that it overrides, and so cannot look at what that wrote."""
    return all(inspect.isfunction(each) and _ends_with_super(each.__code__) for each in overrides)


@functools.cache
def _ends_with_super(code: Any) -> bool:
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return False
    if not isinstance(function, ast.FunctionDef) or not isinstance(last := function.body[-1], (ast.Expr, ast.Return)):
        return False
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.attr == function.name]
    return isinstance(last.value, ast.Call) and uses == [last.value.func]


def _unpatched(function: Any) -> Any:
    function = getattr(function, "__func__", function)
    while hasattr(function, "__wrapped__") and getattr(function, "__globals__", {}).get("__name__", "").startswith(
        "paceline."
    ):
        function = function.__wrapped__
    return function


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an instance or a module inside a block."""
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before


def extended(owner: Any, name: str, extension: Callable[..., Any]) -> Any:
    """Inside a block, `owner.name(...)` calls `extension(original, ...)`. Unlike a `Patch`, it wraps overrides too."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return extension(original, *args, **kwargs)

    return replaced(owner, name, method)
