"""The RAM and the cores that this process may use, within the limits of its cgroups (versions 1 and 2)."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def total_ram(root: Path = _ROOT) -> int:
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits(root))])


def available_ram(root: Path = _ROOT) -> int:
    """What this process can still take before the node, or a cgroup that it is in, runs out."""
    import psutil

    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits(root))])


def usable_cores(root: Path = _ROOT) -> int:
    """The physical cores, within this process's affinity and its container's quota."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(allowed, psutil.cpu_count(logical=False) or allowed, *cpu_quotas(root))))


def cpu_quotas(root: Path = _ROOT) -> Iterator[float]:
    """The limits, in cores, of this process's cgroup and of those above it."""
    for folder, is_v1 in _cgroups("cpu", root):
        words = _words(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else _words(folder, "cpu.max")
        if _are_two_numbers(words):
            yield int(words[0]) / int(words[1])


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit with its usage. The page cache does not count, since the kernel drops it when it needs the room."""
    for folder, is_v1 in _cgroups("memory", root):
        files = ("memory.limit_in_bytes", "memory.usage_in_bytes") if is_v1 else ("memory.max", "memory.current")
        if _are_two_numbers(words := _words(folder, *files)):
            stat, prefix = _words(folder, "memory.stat"), "total_" if is_v1 else ""
            counters = dict(zip(stat[::2], stat[1::2], strict=True))
            page_cache = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
            yield int(words[0]), int(words[1]) - page_cache


def _cgroups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's cgroup and of each ancestor, and whether it is of version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # A container sees its own group at the top, whatever the path says.
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each, bool(controllers)


def _are_two_numbers(words: list[str]) -> bool:
    """False where the group does not exist, or has no limit."""
    return len(words) == 2 and all(word.isdigit() for word in words)


def _words(folder: Path, *files: str) -> list[str]:
    return [word for name in files for word in _read(folder / name).split()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
