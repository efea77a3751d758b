"""Addresses and interfaces of this node."""

from __future__ import annotations

import ipaddress
import os
import socket

import psutil


def is_loopback(host: str) -> bool:
    """Whether `host` is written as a loopback address. A node's own name may resolve to one, yet be reachable."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def own_address_towards(host: str) -> str:
    """The address that `host` sees this node at. No packet is sent. Raises `OSError` if there is no route."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_this_node(host: str) -> bool:
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.bind(target)
    except OSError:
        return False
    return True


def gloo_variables(main_host: str) -> dict[str, str]:
    """Point gloo at the interface that leads to `main_host`. It would go by the host name, which is often 127.0.1.1."""
    if "GLOO_SOCKET_IFNAME" in os.environ or os.name != "posix":
        return {}
    try:
        address = own_address_towards(main_host)
    except OSError:
        return {}
    if is_loopback(address) and not is_loopback(main_host):
        return {}
    names = [name for name, entries in psutil.net_if_addrs().items() if address in (each.address for each in entries)]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}
