"""Keeping a forked child from finalising its parent's objects.

A finaliser that runs in the child may close the parent's connections, delete its files, or abort on joining a thread
that exists in the parent only, as that of a `TCPStore` does.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_was_collecting = True
_inherited: list[object] = []


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Fork inside this block, so that the child collects nothing before it calls `keep_inherited_objects`."""
    global _was_collecting
    was_collecting = _was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def keep_inherited_objects(*replaced: object) -> None:
    """In the child: collect only what is made from now on, and keep alive what the child is about to replace."""
    _inherited.extend(replaced)
    gc.freeze()
    if _was_collecting:
        gc.enable()
