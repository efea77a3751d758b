"""The error for a name of Accelerate's that Paceline lacks."""

from __future__ import annotations

import opcode
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import NoReturn


def missing_name(module: str, name: str, asker: FrameType) -> Exception:
    """`hasattr` needs an `AttributeError`, but `from ... import` would drop that one's message."""
    message = f"Paceline has no {name!r} in {module}. docs/compatibility.md lists what it leaves out."
    is_import = asker.f_code.co_code[asker.f_lasti] == opcode.opmap["IMPORT_FROM"]
    return ImportError(message) if is_import and f"{module}.{name}" not in sys.modules else AttributeError(message)


def explaining(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def explain(name: str) -> NoReturn:
        raise missing_name(module, name, sys._getframe(1))

    return explain
