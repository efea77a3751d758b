"""Tuning glibc's allocator for jobs on the CPU.

glibc maps each large tensor afresh and unmaps it when it is freed, so every step pays a page fault for each 4 KB of it.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved, conflict

_VARIABLE = "GLIBC_TUNABLES"
_KERNEL_SWITCH = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# With the first release of glibc that knows them.
_TUNABLES = {
    "huge_pages": ((2, 35), "glibc.malloc.hugetlb=1"),
    "keep_freed": ((2, 26), f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**62}"),
}


def allocator_environment(choice: Resolved[str], is_on_cpu: bool) -> dict[str, str]:
    """The default gives way to the user's own tuning, and to a system that lacks the feature."""
    present = [each for each in os.environ.get(_VARIABLE, "").split(":") if each]
    # A flag overrides what an outer launcher has set.
    ours = {each for _, known in _TUNABLES.values() for each in known.split(":")}
    inherited = [each for each in present if each not in ours]
    if choice.value not in _TUNABLES:
        return {} if inherited == present else {_VARIABLE: ":".join(inherited)}
    if not choice.is_given and (not is_on_cpu or inherited != present):
        return {}
    if choice.is_given and choice.value == "huge_pages" and not has_huge_pages():
        raise SettingError(f"{choice} needs transparent huge pages, which are off on this system. Remove it.")
    release, tunables = _TUNABLES[choice.value]
    own = [each for each in inherited if each.startswith("glibc.malloc.")]
    own += [name for name in os.environ if name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_"))]
    if not own and glibc_release() >= release:
        return {_VARIABLE: ":".join([*inherited, tunables])}
    if not choice.is_given:
        return {}
    if own:
        raise conflict(choice, f"{own[0]} in the environment", "Keep one of them.")
    raise SettingError(f"{choice} needs glibc {release[0]}.{release[1]} or later, which this system lacks. Remove it.")


def has_huge_pages() -> bool:
    return _KERNEL_SWITCH.exists() and "[never]" not in _KERNEL_SWITCH.read_text()


def glibc_release() -> tuple[int, ...]:
    """Empty under another C library."""
    with contextlib.suppress(AttributeError, IndexError, ValueError, OSError):
        return tuple(map(int, (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[-1].split(".")[:2]))
    return ()
