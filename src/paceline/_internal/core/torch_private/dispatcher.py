"""Seeing each of torch's collectives before it starts, whoever calls it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# Gets the operation's name, its group, and a function that starts it. Returns what that function returns.
CollectiveHook = Callable[[str, dist.ProcessGroup, Callable[[], Any]], Any]
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

_hooks: list[CollectiveHook] = []
_kernels: list[torch.library.Library] = []


def add_collective_hook(hook: CollectiveHook) -> None:
    """Pass the collectives of every thread through the latest hook, also those that DDP starts from C++."""
    _hooks.append(hook)
    if _kernels:
        return
    _kernels.append(library := torch.library.Library("c10d", "IMPL"))
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "c10d":
            operator = getattr(torch.ops.c10d, name).default
            parameters = [each.name for each in operator._schema.arguments]
            if "process_group" in parameters:
                kernel = functools.partial(_kernel, name, operator, parameters.index("process_group"))
                library.impl(name, torch.compiler.disable(kernel), "BackendSelect", with_keyset=True)


def remove_collective_hook(hook: CollectiveHook) -> None:
    """With the last hook, torch gets its own kernels back. Call it again if `has_python_kernels` still holds."""
    if hook in _hooks:
        _hooks.remove(hook)
    if _kernels and not _hooks and not _another_thread_communicates():
        _kernels.pop()._destroy()


def has_python_kernels() -> bool:
    return bool(_kernels)


def _another_thread_communicates() -> bool:
    """Such a thread may be about to run one of the kernels, and would crash if it were freed."""
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    files = {frame.f_code.co_filename for frame in others}
    return any(file == __file__ or file.endswith(("distributed_c10d.py", "_ops.py")) for file in files)


def _kernel(name: str, operator: Any, group_index: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    start = functools.partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
    for latest in _hooks[-1:]:
        return latest(name, dist.ProcessGroup.unbox(args[group_index]), start)
    return start()
