"""The key-value stores of a job's rendezvous."""

from __future__ import annotations

import os
import socket
import sys
from datetime import timedelta

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from paceline._internal.runtime.environments.detect import LOOPBACK
from paceline._internal.runtime.network import is_loopback


def serve_store(host: str, port: int, timeout: timedelta = timedelta(minutes=5), shared: bool = False) -> TCPStore:
    """Open a store that others reach at `host`. Port 0 picks a free one. Raises `OSError` if the port is taken.

    torch listens on every interface, so it is handed a socket, which for a loopback `host` stays on loopback.
    A `shared` store also answers when this process later asks torch for a store on that port.
    """
    if is_loopback(host):
        own_name = LOOPBACK if host == "localhost" else host
        listener = socket.create_server((own_name, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    else:
        own_name, both = LOOPBACK, socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", port), family=family, dualstack_ipv6=both)
    port = listener.getsockname()[1]
    return TCPStore(
        own_name,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=shared,
        master_listen_fd=listener.detach(),
        use_libuv=has_libuv(),
    )


def connect_store(host: str, port: int, timeout: timedelta) -> TCPStore:
    return TCPStore(host, port, is_master=False, timeout=timeout, wait_for_workers=False, use_libuv=has_libuv())


def has_libuv() -> bool:
    """torch's wheels for Windows lack it, yet `TCPStore` asks for it by default. `USE_LIBUV` is torch's own switch."""
    return os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"
