"""Which nodes take part in a job, and the address of their rendezvous."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved, Setting, conflict, nodes
from paceline._internal.runtime.environments.detect import LOOPBACK

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class RendezvousConfig:
    """The size and the endpoint of a job's rendezvous.

    Attributes:
        min_nodes: The smallest number of nodes. It is below `max_nodes` in an elastic job only.
        is_host: Whether this node hosts the store. None leaves that to the node that has the address.
        options: The options of torch's rendezvous.
    """

    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int = 0
    address: str = LOOPBACK
    port: int = 0
    is_host: bool | None = True
    run_id: str = "none"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


def node_range(count: int | str) -> tuple[int, int]:
    bounds = str(count).split(":")
    return int(bounds[0]), int(bounds[-1])


def plan_rendezvous(settings: Mapping[Setting[Any], Resolved[Any]]) -> RendezvousConfig:
    count, rank = settings[nodes.NUM_MACHINES], settings[nodes.MACHINE_RANK]
    options = dict(settings[nodes.RDZV_CONF].value)
    min_nodes, max_nodes = node_range(count.value)
    if (rank.value or 0) >= max_nodes:
        raise conflict(rank, count, "Nodes are numbered from 0.")
    address, port = settings[nodes.MAIN_PROCESS_IP].value, settings[nodes.MAIN_PROCESS_PORT].value
    run_id = options.pop("rdzv_id", "none")
    if max_nodes == 1:
        return RendezvousConfig(port=port, run_id=run_id)
    address, written_port = _split_endpoint(options.pop("rdzv_endpoint", None) or address or "")
    if not address:
        raise SettingError(f"{count} needs a rendezvous address. Pass --main_process_ip with node 0's name or address.")
    backend = options.pop("rdzv_backend", settings[nodes.RDZV_BACKEND].value)
    is_static = backend == "static" and min_nodes == max_nodes
    if is_static and rank.value is None:
        raise SettingError(
            f"{count} needs this node's number. Pass --machine_rank 0 on {address} and 1 to {max_nodes - 1} on the "
            "others, or --rdzv_backend c10d on all."
        )
    is_host = options.pop("is_host", rank.value == 0 if is_static else None)
    options.setdefault("join_timeout", options.pop("timeout", 900))
    return RendezvousConfig(
        min_nodes, max_nodes, rank.value or 0, address, written_port or port or DEFAULT_PORT, is_host, run_id, options
    )


def _split_endpoint(endpoint: str) -> tuple[str | None, int | None]:
    if endpoint.count(":") > 1 and not endpoint.startswith("["):
        return endpoint, None  # A bare IPv6 address.
    try:
        parts = urlsplit(f"//{endpoint}")
        return parts.hostname, parts.port
    except ValueError:
        raise SettingError(f"{endpoint!r} is no address. Write a host name or an IP address.") from None
