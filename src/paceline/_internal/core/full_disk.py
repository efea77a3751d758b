"""One error for a write that found no room, whichever library was writing."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from paceline._internal.core.errors import PacelineError

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


class NoRoomError(PacelineError, OSError):
    """The disk is full, or a quota is used up."""


@contextmanager
def full_disk_explained(place: object, kind: type[OSError] = NoRoomError) -> Iterator[None]:
    """`place` is the file or the folder that the user knows, which need not be the one that is being written."""
    try:
        yield
    except Exception as error:
        code = _code_of(error)
        if code not in _NO_ROOM or isinstance(error, kind):
            raise
        explained = kind(f"Cannot write {place}: {os.strerror(code)}. Make room there, or write to another disk.")
        explained.errno = code
        raise explained from error


def _code_of(error: Exception) -> int:
    """torch raises a RuntimeError while it handles the system's error, and safetensors has only its text."""
    for each in (error, error.__context__ if type(error) is RuntimeError else None):
        if isinstance(each, OSError) and each.errno:
            return each.errno
    found = re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error))
    return int(found[1] or found[2]) if found else 0
