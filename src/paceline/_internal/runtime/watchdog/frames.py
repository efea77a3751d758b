"""Reading the stack of the thread that trains."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sysconfig
from pathlib import Path
from types import FrameType

import torch

from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.core.torch_private.module import CALL_FRAME_NAME

_FRAMEWORKS = tuple(f"{folder}{os.sep}" for folder in (PACKAGE_FOLDER, Path(torch.__file__).parent))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_WAIT_CALL = re.compile(r"(?<!\bos)\.wait\(")
_SYNCHRONIZING_LINE = re.compile(r"wait|synchronize|run_backward|\.(item|cpu|tolist)\(")
_SYNCHRONIZING_FILE = re.compile(r"torch.(distributed.(?!checkpoint)|nn.parallel.)")


def waits_for_ranks(frame: FrameType) -> bool:
    """Whether a thread that stays in this frame waits for other ranks, even if no collective is on record.

    Gloo does not record sends and receives, and nothing records the making of a group.
    """
    is_c10d = frame.f_code.co_filename.endswith(f"{os.sep}distributed_c10d.py")
    return is_c10d or (not _is_standard(frame) and bool(_WAIT_CALL.search(_source(frame))))


def may_wait_for_collective(frame: FrameType, device: torch.device) -> bool:
    """Whether an unfinished collective may be what holds a thread in this frame.

    On an accelerator any line can wait for the device, and so for what is queued on it.
    """
    source = _source(frame)
    if "sleep(" in source:
        return False
    return device.type != "cpu" or frame.f_code.co_filename.startswith(_FRAMEWORKS) or not source or "wait" in source


def surely_waits_for_collective(frame: FrameType) -> bool:
    """Whether the call in this frame is known to need the unfinished collective. A long `torch.save` may not."""
    return bool(_SYNCHRONIZING_LINE.search(_source(frame)) or _SYNCHRONIZING_FILE.search(frame.f_code.co_filename))


def describe_stack(frame: FrameType | None) -> tuple[list[str], str]:
    """The innermost lines outside torch, Paceline and Python, and the function that the first of them has called."""
    chosen: list[FrameType] = []
    called: list[str] = []
    has_own_code = False
    while frame is not None:
        if frame.f_code.co_filename.startswith(_FRAMEWORKS) or _is_standard(frame):
            if not chosen and not _is_wrapper(frame):
                called.insert(0, frame.f_code.co_name)
        elif len(chosen) < 2 or not (has_own_code or _is_installed(frame)):  # Under Trainer the script is far out.
            chosen.append(frame)
            has_own_code = has_own_code or not _is_installed(frame)
        frame = frame.f_back
    return [_describe_line(each) for each in chosen], _name_of_call(chosen[0], called) if chosen and called else ""


def _name_of_call(caller: FrameType, called: list[str]) -> str:
    """`called` has the outermost function first. A decorator may reach the one in the line through helpers."""
    written = re.findall(r"(\w+)\(", _source(caller))
    return next((name for name in called if name in written), called[0])


def _is_wrapper(frame: FrameType) -> bool:
    """A decorator's inner function has a name that the script has never used."""
    return frame.f_code.co_name == CALL_FRAME_NAME or bool(frame.f_code.co_flags & inspect.CO_NESTED)


def _is_installed(frame: FrameType) -> bool:
    return "-packages" + os.sep in frame.f_code.co_filename


def _is_standard(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_STANDARD_LIBRARY) and not _is_installed(frame)


def _source(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()


def _describe_line(frame: FrameType) -> str:
    file, source = frame.f_code.co_filename.rpartition("-packages" + os.sep)[2], _source(frame)[:60]
    return f"{file}:{frame.f_lineno or 0} in {frame.f_code.co_name}" + f": {source}" * bool(source)
