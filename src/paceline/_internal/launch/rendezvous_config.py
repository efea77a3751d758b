"""Which machines take part in a job, and where they meet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved, Setting, conflict, machines
from paceline._internal.runtime.environments.detect import LOOPBACK

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class RendezvousConfig:
    """Attributes:
    fewest, most: The number of machines. They differ in an elastic job.
    is_host: Whether this machine keeps the store. None leaves that to whichever has the address.
    options: Those of torch's rendezvous.
    """

    fewest: int = 1
    most: int = 1
    machine_rank: int = 0
    address: str = LOOPBACK
    port: int = 0
    is_host: bool | None = True
    run_id: str = "none"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


def machine_range(count: int | str) -> tuple[int, int]:
    bounds = str(count).split(":")
    return int(bounds[0]), int(bounds[-1])


def plan_venue(settings: Mapping[Setting[Any], Resolved[Any]]) -> RendezvousConfig:
    count, rank = settings[machines.NUM_MACHINES], settings[machines.MACHINE_RANK]
    options = dict(settings[machines.RDZV_CONF].value)
    fewest, most = machine_range(count.value)
    if (rank.value or 0) >= most:
        raise conflict(rank, count, "Machines are numbered from 0.")
    address, port = settings[machines.MAIN_PROCESS_IP].value, settings[machines.MAIN_PROCESS_PORT].value
    run_id = options.pop("rdzv_id", "none")
    if most == 1:
        return RendezvousConfig(port=port, run_id=run_id)
    address, written_port = _split_endpoint(options.pop("rdzv_endpoint", None) or address or "")
    if not address:
        raise SettingError(f"{count} needs a place to meet. Pass --main_process_ip with machine 0's name or address.")
    backend = options.pop("rdzv_backend", settings[machines.RDZV_BACKEND].value)
    is_static = backend == "static" and fewest == most
    if is_static and rank.value is None:
        raise SettingError(
            f"{count} needs this machine's number. Pass --machine_rank 0 on {address} and 1 to {most - 1} on the "
            "others, or --rdzv_backend c10d on all."
        )
    is_host = options.pop("is_host", rank.value == 0 if is_static else None)
    options.setdefault("join_timeout", options.pop("timeout", 900))
    return RendezvousConfig(
        fewest, most, rank.value or 0, address, written_port or port or DEFAULT_PORT, is_host, run_id, options
    )


def _split_endpoint(endpoint: str) -> tuple[str | None, int | None]:
    if endpoint.count(":") > 1 and not endpoint.startswith("["):
        return endpoint, None  # A bare IPv6 address.
    try:
        parts = urlsplit(f"//{endpoint}")
        return parts.hostname, parts.port
    except ValueError:
        raise SettingError(f"{endpoint!r} is no address. Write a host name or an IP address.") from None
