"""Keeping the ranks in step when one of DeepSpeed's writes fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def write_errors_deferred(engine: nn.Module) -> Iterator[None]:
    """DeepSpeed has barriers between its writes. A rank that raised before one would leave the others in it."""
    errors: list[Exception] = []

    def deferring(write: Callable[..., Any]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            try:
                write(*arguments, **options)
            except Exception as error:
                errors.append(error)

        return call

    writer = vars(engine).get("checkpoint_engine")
    writes = [(writer, "makedirs"), (writer, "save"), (engine, "_copy_recovery_script"), (engine, "_write_latest_tag")]
    with ExitStack() as stack:
        for owner, name in writes:
            if hasattr(type(owner), name) and name not in vars(owner):
                vars(owner)[name] = deferring(getattr(owner, name))
                stack.callback(vars(owner).pop, name)
        yield
    if errors:
        raise errors[0]
