"""Switching the drop-in on and off for a whole Python environment."""

from __future__ import annotations

import os
import shlex
import sys
import sysconfig
from pathlib import Path

from paceline._internal.core.errors import UsageError

_MARK = "Written by `paceline dropin enable`."
# Python runs this line at start-up. It stays harmless if Paceline is uninstalled while enabled.
_START_UP_LINE = "import importlib.util as u; u.find_spec('paceline') and __import__('paceline').install()"


def switch_file() -> Path:
    # Such files run in name order, and an editable install's must come first.
    return Path(sysconfig.get_path("purelib")) / "zz_paceline_dropin.pth"


def command_file() -> Path:
    return Path(sysconfig.get_path("scripts")) / ("accelerate.cmd" if os.name == "nt" else "accelerate")


def is_enabled() -> bool:
    return switch_file().exists()


def enable() -> None:
    """An `accelerate` command that is already there is left alone: it imports `accelerate`, and so gets Paceline."""
    command = command_file()
    try:
        switch_file().write_text(f"# {_MARK}\n{_START_UP_LINE}\n", encoding="utf-8")
        if not command.exists() and not command.with_suffix(".exe").exists():
            command.write_text(_command_text(), encoding="utf-8")
            command.chmod(0o755)
    except OSError as error:
        if os.access(switch_file().parent, os.W_OK):
            switch_file().unlink(missing_ok=True)
        raise _not_writable(error) from None


def disable() -> None:
    command = command_file()
    try:
        switch_file().unlink(missing_ok=True)
        if command.is_file() and _MARK.encode() in command.read_bytes():
            command.unlink()
    except OSError as error:
        raise _not_writable(error) from None


def _command_text() -> str:
    if os.name == "nt":
        return f'@rem {_MARK}\n@"{sys.executable}" -m paceline %*\n'
    return f'#!/bin/sh\n# {_MARK}\nexec {shlex.quote(sys.executable)} -m paceline "$@"\n'


def _not_writable(error: OSError) -> UsageError:
    return UsageError(
        f"Cannot change {error.filename}: {error.strerror}. Use a virtual environment of your own, "
        "or `paceline launch`, which needs no change to the environment."
    )
