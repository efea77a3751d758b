"""Temporary changes to environment variables."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])
_TEST_METHOD_PREFIXES = ("test", "setUp", "tearDown")


@contextmanager
def _restoring(covers: Callable[[str], bool]) -> Iterator[None]:
    before = {name: value for name, value in os.environ.items() if covers(name)}
    try:
        yield
    finally:
        for name in [name for name in os.environ if covers(name) and name not in before]:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def patch_environment(**kwargs: object) -> Iterator[None]:
    """Set environment variables inside a block, and restore them afterwards.

    Args:
        **kwargs: The variables. Names are put in capitals, and values are turned into strings.
    """
    variables = {name.upper(): str(value) for name, value in kwargs.items()}
    with _restoring(variables.__contains__):
        os.environ.update(variables)
        yield


@contextmanager
def clear_environment() -> Iterator[None]:
    """Run a block with no environment variables."""
    with _restoring(lambda name: True):
        os.environ.clear()
        yield


def purge_accelerate_environment(func_or_cls: _Decorated) -> _Decorated:
    """Undo what a function, or each test method of a class, does to `ACCELERATE_*` and `PACELINE_*` variables.

    Args:
        func_or_cls: The function or the test class to decorate.
    """
    restore = _restoring(lambda name: name.startswith(("ACCELERATE_", "PACELINE_")))
    if not isinstance(func_or_cls, type):
        return restore(func_or_cls)

    def wrap_tests(cls: type) -> None:
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if name.startswith(_TEST_METHOD_PREFIXES):
                setattr(cls, name, restore(method))

    def wrap_subclass(cls: type, /, **kwargs: Any) -> None:
        super(func_or_cls, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        wrap_tests(cls)

    wrap_tests(func_or_cls)
    func_or_cls.__init_subclass__ = classmethod(wrap_subclass)  # type: ignore[assignment]
    return func_or_cls
