"""The errors for a module or a name of Accelerate's that Paceline lacks."""

from __future__ import annotations

import opcode
import sys

from paceline._internal.compat import left_out

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_SEE = "docs/compatibility.md lists what it leaves out."


def no_such_module(module: str) -> str:
    return " ".join(filter(None, [f"Paceline has no module {module!r}.", left_out.reason_for_module(module), _SEE]))


def no_such_name(module: str, name: str) -> str:
    reason = left_out.NAMES.get(name) or left_out.reason_for_module(f"{module}.{name}")
    return " ".join(filter(None, [f"Paceline has no {name!r} in {module}.", reason, _SEE]))


def missing_name(module: str, name: str, asker: FrameType) -> Exception:
    """`hasattr` needs an `AttributeError`, but `from ... import` would drop that one's message."""
    is_import = asker.f_code.co_code[asker.f_lasti] == opcode.opmap["IMPORT_FROM"]
    kind = ImportError if is_import and f"{module}.{name}" not in sys.modules else AttributeError
    return kind(no_such_name(module, name))
