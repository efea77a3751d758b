"""Seeing each of torch's collectives before it starts, whoever calls it. The dispatcher's interface is private."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Gets the operation's name, its group, and a function that starts it. Returns what that function returns.
Interceptor = Callable[[str, dist.ProcessGroup, Callable[[], Any]], Any]
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

_interceptors: list[Interceptor] = []


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Pass the collectives of every thread through `interceptor`, also those that DDP starts from C++."""
    _register_kernels()
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.pop()


def timeout_of(channel: dist.ProcessGroup) -> timedelta:
    """How long a collective on `channel` may wait."""
    try:
        backend: Any = channel._get_backend(channel._device_types[0])
        timeout: timedelta = backend.options._timeout
    except (AttributeError, IndexError):  # MPI has no options.
        return dist.default_pg_timeout
    return timeout


@functools.cache
def _register_kernels() -> torch.library.Library:
    """They stay for good: another thread may be inside one at any time."""
    library = torch.library.Library("c10d", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "c10d":
            operator = getattr(torch.ops.c10d, name).default
            parameters = [each.name for each in operator._schema.arguments]
            if "process_group" in parameters:
                kernel = functools.partial(_kernel, name, operator, parameters.index("process_group"))
                library.impl(name, torch.compiler.disable(kernel), "BackendSelect", with_keyset=True)
    return library


def _kernel(name: str, operator: Any, group_index: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    start = functools.partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
    for innermost in _interceptors[-1:]:
        return innermost(name, dist.ProcessGroup.unbox(args[group_index]), start)
    return start()
